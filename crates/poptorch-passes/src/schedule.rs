//! The order in which a step's nodes run.

use std::collections::HashMap;

use poptorch_ir::{Graph, GraphError, Node, Rewriter};
use poptorch_primitive::Primitive;

use crate::order::{Firmness, Precedence};
use crate::query::{state_writers, storage, ty};

/// Keeps the order of the nodes, but writes each state as early as is safe, so that its gradient is still in cache and
/// is soon freed.
///
/// A writer waits for every node that can fault, so that a step that fails changes nothing, and for the other readers
/// of the old value, so that it can write in place. No node that can fault may depend on a writer.
pub(crate) fn schedule(graph: &Graph) -> Result<Graph, GraphError> {
    let (nodes, writes_state): (Vec<_>, _) = (graph.nodes().collect(), state_writers(graph));
    let writers: HashMap<_, _> = (graph.updates())
        .map(|(state, value)| (state, graph.producer(storage(graph, value)).index()))
        .filter(|&(_, writer)| writes_state[writer])
        .collect();

    // One more item stands for the point after which nothing faults.
    let (safe, mut precedence) = (nodes.len(), Precedence::new(nodes.len() + 1));
    for (at, (_, node)) in nodes.iter().enumerate() {
        for &input in node.inputs() {
            precedence.add(graph.producer(input).index(), at, Firmness::Required);
            if let Some(&writer) = writers.get(&storage(graph, input)) {
                precedence.add(at, writer, Firmness::Preferred);
            }
        }
        if node.primitive().is_some_and(Primitive::can_fault) {
            precedence.add(at, safe, Firmness::Required);
        } else if writes_state[at] {
            precedence.add(safe, at, Firmness::Required);
        }
    }

    let urgency: Vec<_> = nodes.iter().map(|(id, node)| urgency(graph, node, writes_state[id.index()])).collect();
    let mut rewriter = Rewriter::new(graph);
    let order = precedence.order(|at| urgency.get(at).copied().unwrap_or(Urgency::Source));
    order.into_iter().filter(|&at| at != safe).for_each(|at| rewriter.copy(nodes[at].0));
    rewriter.finish()
}

/// Of the nodes that can run, the first kind goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Source,
    /// Views and maps of scalars cost next to nothing, and a writer may be waiting for one.
    Trivial,
    Writer,
    InTurn,
}

fn urgency(graph: &Graph, node: &Node, writes_state: bool) -> Urgency {
    match node.primitive() {
        None => Urgency::Source,
        Some(_) if writes_state => Urgency::Writer,
        Some(Primitive::View(_)) => Urgency::Trivial,
        Some(Primitive::Map(_)) if ty(graph, node.outputs()[0]).shape.elements() == 1 => Urgency::Trivial,
        Some(_) => Urgency::InTurn,
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn a_writer_follows_the_readers_of_views_and_precedes_the_rest() {
        let before = "
            %w = weight f32[2,2]
            %new = neg %w
            %t = transpose %w order=[]
            %read = exp %t
            %rest = tanh %read
            output y %rest
            update %w %new";
        check(
            schedule,
            before,
            expect![[r#"
            %w = weight f32[2,2]
            %t = prim.view %w transpose=[1,0] : f32[2,2]
            %read = prim.map %t shape=[2,2] expr="(f32) exp(a0)" : f32[2,2]
            %new = prim.map %w shape=[2,2] expr="(f32) neg(a0)" : f32[2,2]
            %rest = prim.map %read shape=[2,2] expr="(f32) tanh(a0)" : f32[2,2]
            output "y" %rest
            update %w %new
        "#]],
        );
    }

    #[test]
    fn a_writer_follows_every_fault() {
        let before = "
            %w = weight f32[2]
            %x = input i32[2]
            %new = neg %w
            %y = div %x %x
            %z = abs %y
            output z %z
            update %w %new";
        check(
            schedule,
            before,
            expect![[r#"
            %w = weight f32[2]
            %x = input i32[2]
            %y = prim.map %x %x shape=[2] expr="(i32,i32) div(a0,a1)" : i32[2]
            %new = prim.map %w shape=[2] expr="(f32) neg(a0)" : f32[2]
            %z = prim.map %y shape=[2] expr="(i32) abs(a0)" : i32[2]
            output "z" %z
            update %w %new
        "#]],
        );
    }

    #[test]
    fn writers_that_wait_for_each_other_still_run() {
        let before = "
            %a = weight f32[2]
            %b = weight f32[2]
            %p = add %a %b
            %q = sub %a %b
            update %a %p
            update %b %q";
        check(
            schedule,
            before,
            expect![[r#"
            %a = weight f32[2]
            %b = weight f32[2]
            %p = prim.map %a %b shape=[2] expr="(f32,f32) add(a0,a1)" : f32[2]
            %q = prim.map %a %b shape=[2] expr="(f32,f32) sub(a0,a1)" : f32[2]
            update %a %p
            update %b %q
        "#]],
        );
    }
}

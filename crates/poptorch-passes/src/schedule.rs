//! The order in which a step's nodes run.

use std::collections::HashMap;

use poptorch_ir::{Graph, GraphError, Node, Rewriter, TensorId};
use poptorch_primitive::Primitive;

use crate::order::{Firmness, Precedence};
use crate::query::{state_writers, storage, ty};

/// The elements of a vector with one for each channel, at most.
const SMALL: usize = 4096;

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
    let mut faulting = graph.faulting_nodes().peekable();
    for (at, (id, node)) in nodes.iter().enumerate() {
        for &input in node.inputs() {
            precedence.add(graph.producer(input).index(), at, Firmness::Required);
            if let Some(&writer) = writers.get(&storage(graph, input)) {
                precedence.add(at, writer, Firmness::Preferred);
            }
        }
        if faulting.next_if_eq(id).is_some() {
            precedence.add(at, safe, Firmness::Required);
        } else if writes_state[at] {
            precedence.add(safe, at, Firmness::Required);
        }
    }

    let mut urgency: Vec<Urgency> = Vec::with_capacity(nodes.len());
    for (id, node) in &nodes {
        let is_on_weights = |&input: &TensorId| {
            let source = storage(graph, input);
            graph.state(source).is_some()
                || graph.constant(source).is_some()
                || urgency[graph.producer(source).index()] == Urgency::OnWeights
        };
        urgency.push(urgency_of(graph, node, writes_state[id.index()], node.inputs().iter().all(is_on_weights)));
    }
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
    /// Small maps of weights alone, such as a batch norm's gain, would otherwise part the layers around them.
    OnWeights,
    InTurn,
}

fn urgency_of(graph: &Graph, node: &Node, writes_state: bool, is_on_weights: bool) -> Urgency {
    match node.primitive() {
        None => Urgency::Source,
        Some(_) if writes_state => Urgency::Writer,
        Some(Primitive::View(_)) => Urgency::Trivial,
        Some(Primitive::Map(_)) if ty(graph, node.outputs()[0]).shape.elements() == 1 => Urgency::Trivial,
        Some(Primitive::Map(map)) if is_on_weights && map.shape.elements() <= SMALL => Urgency::OnWeights,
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

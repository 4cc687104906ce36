use std::collections::HashMap;
use std::collections::hash_map::Entry;

use poptorch_ir::{Graph, GraphError, NodeId, NodeKind, Rewriter, TensorId};
use poptorch_primitive::Primitive;
use poptorch_tensor::Tensor;

/// What decides a node's values.
#[derive(PartialEq, Eq, Hash)]
enum Recipe<'a> {
    Constant(&'a Tensor),
    Primitive(&'a Primitive, Vec<TensorId>),
}

/// Keeps only the first of equal constants, and of equal primitives with the same operands.
pub(crate) fn merge_common(graph: &Graph) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    let mut first: HashMap<Recipe, NodeId> = HashMap::with_capacity(graph.nodes().len());
    for (id, node) in graph.nodes() {
        let recipe = match node.kind() {
            NodeKind::Constant(value) => Recipe::Constant(value),
            NodeKind::Primitive(primitive) => Recipe::Primitive(primitive, rewriter.inputs(id)),
            _ => {
                rewriter.copy(id);
                continue;
            }
        };
        match first.entry(recipe) {
            Entry::Occupied(twin) => {
                let outputs: Vec<_> = graph.node(*twin.get()).outputs().iter().map(|&old| rewriter.get(old)).collect();
                rewriter.replace(id, &outputs);
            }
            Entry::Vacant(place) => {
                place.insert(id);
                rewriter.copy(id);
            }
        }
    }
    rewriter.finish()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn equal_work_merges_but_equal_looking_state_does_not() {
        let before = "
            %a = weight f32[2]
            %b = weight f32[2]
            %c = constant f32[2] = [0.0,1.0]
            %d = constant f32[2] = [0.0,1.0]
            %negative_zero = constant f32[2] = [-0.0,1.0]
            %p = mul %a %c
            %q = mul %a %d
            %r = mul %b %negative_zero
            output p %p
            output q %q
            output r %r";
        check(
            merge_common,
            before,
            expect![[r#"
            %a = weight f32[2]
            %b = weight f32[2]
            %c = constant f32[2] = [0.0,1.0]
            %negative_zero = constant f32[2] = [-0.0,1.0]
            %p = prim.map %a %c shape=[2] expr="(f32,f32) mul(a0,a1)" : f32[2]
            %r = prim.map %b %negative_zero shape=[2] expr="(f32,f32) mul(a0,a1)" : f32[2]
            output "p" %p
            output "q" %p
            output "r" %r
        "#]],
        );
    }
}

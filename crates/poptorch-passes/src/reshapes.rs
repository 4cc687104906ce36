//! Moving reshapes out of fusion's way.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::{Layout, Map, Primitive, View};
use poptorch_tensor::Shape;

use crate::query::{made_by, state_writers, storage, ty, view_chain, view_of};
use crate::views::add_view;

/// Applies a map before the reshape of its operand rather than after it, so that it can join the operand's producer.
pub(crate) fn sink_reshapes(graph: &Graph) -> Result<Graph, GraphError> {
    let (mut rewriter, writes_state) = (Rewriter::new(graph), state_writers(graph));
    for (id, node) in graph.nodes() {
        let inputs = rewriter.inputs(id);
        let outputs = match node.primitive() {
            // State is written in place only in its own shape.
            Some(Primitive::Map(map)) if !writes_state[id.index()] => producer_shape(rewriter.graph(), &inputs)
                .map(|shape| add_reshaped(rewriter.builder_for(id), map, &inputs, &shape))
                .transpose()?,
            Some(Primitive::View(view)) => Some(vec![add_view(rewriter.builder_for(id), view.clone(), inputs[0])?]),
            _ => None,
        };
        match outputs {
            Some(outputs) => rewriter.replace(id, &outputs),
            None => rewriter.copy(id),
        }
    }
    rewriter.finish()
}

/// The shape in which the last of `inputs` to be computed was made, if a reshape hides it and all of them can take it
/// without a copy. An earlier producer is of no use, as the map usually cannot run until the last has.
fn producer_shape(graph: &Graph, inputs: &[TensorId]) -> Option<Shape> {
    let computed = inputs.iter().filter(|&&input| made_by(graph, storage(graph, input)).is_some());
    let last = *computed.max_by_key(|&&input| storage(graph, input))?;
    let (View::Reshape(_), made) = view_of(graph, last)? else { return None };
    let can_fuse = matches!(made_by(graph, made)?.0, Primitive::Map(_) | Primitive::Contraction(_));
    let shape = &ty(graph, made).shape;
    let reshape = View::Reshape(shape.clone());
    let is_free = |&input: &TensorId| layout(graph, input).and_then(|layout| reshape.apply(&layout)).is_some();
    (can_fuse && inputs.iter().all(is_free)).then(|| shape.clone())
}

/// How `tensor` indexes its storage, if that is row-major and no view needs a copy.
fn layout(graph: &Graph, tensor: TensorId) -> Option<Layout> {
    let views: Vec<_> = view_chain(graph, tensor).filter_map(|at| view_of(graph, at)).collect();
    let stored = Layout::row_major(&ty(graph, storage(graph, tensor)).shape);
    views.into_iter().rev().try_fold(stored, |layout, (view, _)| view.apply(&layout))
}

/// Adds `map`, computed in `shape`.
fn add_reshaped(
    builder: &mut Builder,
    map: &Map,
    inputs: &[TensorId],
    shape: &Shape,
) -> Result<Vec<TensorId>, GraphError> {
    let reshape = |builder: &mut Builder, tensors: &[TensorId], shape: &Shape| -> Result<Vec<_>, _> {
        tensors.iter().map(|&tensor| add_view(builder, View::Reshape(shape.clone()), tensor)).collect()
    };
    let inputs = reshape(builder, inputs, shape)?;
    let outputs = builder.primitive(Map::new(shape, map.expr.clone()).into(), &inputs)?;
    reshape(builder, &outputs, &map.shape)
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn maps_move_in_front_of_a_reshape() {
        let before = "
            %x = input f32[2,3,4]
            %w = weight f32[4,5]
            %b = weight f32[5]
            %p = matmul %x %w
            %s = add %p %b
            %y = relu %s
            output y %y";
        check(
            sink_reshapes,
            before,
            expect![[r#"
            %x = input f32[2,3,4]
            %w = weight f32[4,5]
            %b = weight f32[5]
            %3 = prim.view %x reshape=[6,4] : f32[6,4]
            %4 = prim.contraction %3 %w product="matmul" epilogue="(f32) a0" : f32[6,5]
            %5 = prim.view %b broadcast=[2,3,5] : f32[2,3,5]
            %6 = prim.view %5 reshape=[6,5] : f32[6,5]
            %7 = prim.map %4 %6 shape=[6,5] expr="(f32,f32) add(a0,a1)" : f32[6,5]
            %8 = prim.map %7 shape=[6,5] expr="(f32) max(a0,0.0:f32)" : f32[6,5]
            %y = prim.view %8 reshape=[2,3,5] : f32[2,3,5]
            output "y" %y
        "#]],
        );
    }

    #[test]
    fn no_operand_is_copied_for_it() {
        let before = "
            %x = input f32[2,3,4]
            %w = weight f32[4,5]
            %b = weight f32[3,5]
            %p = matmul %x %w
            %y = add %p %b
            output y %y";
        check(
            sink_reshapes,
            before,
            expect![[r#"
            %x = input f32[2,3,4]
            %w = weight f32[4,5]
            %b = weight f32[3,5]
            %3 = prim.view %x reshape=[6,4] : f32[6,4]
            %4 = prim.contraction %3 %w product="matmul" epilogue="(f32) a0" : f32[6,5]
            %p = prim.view %4 reshape=[2,3,5] : f32[2,3,5]
            %6 = prim.view %b broadcast=[2,3,5] : f32[2,3,5]
            %y = prim.map %p %6 shape=[2,3,5] expr="(f32,f32) add(a0,a1)" : f32[2,3,5]
            output "y" %y
        "#]],
        );
    }
}

//! The order in which a result's axes are stored.

use poptorch_ir::Graph;
use poptorch_primitive::{Computation, Layout, Primitive, Product, View};
use poptorch_program::Operand;
use poptorch_tensor::Shape;

/// The layout in which `computation` writes an output fastest, and its likely readers read it fastest.
pub(crate) fn preferred(computation: &Computation, inputs: &[Operand], output: usize) -> Layout {
    let shape = &computation.outputs()[output].shape;
    let order = match computation.primitive() {
        Primitive::Contraction(contraction) => match contraction.product {
            Product::Conv(_) | Product::ConvInputGrad(..) => Some(innermost(1, shape.rank())),
            _ => dominant_order(&inputs[2..]),
        },
        Primitive::Pool(_) | Primitive::PoolGrad(_) => Some(innermost(1, shape.rank())),
        Primitive::Map(_) | Primitive::Reduce(_) | Primitive::Assemble(_) => dominant_order(inputs),
        _ => None,
    };
    order.map_or_else(|| Layout::row_major(shape), |order| Layout::dense(shape, &order))
}

/// The layout of one partial result of a split reduction.
pub(crate) fn of_partials(computation: &Computation, inputs: &[Operand]) -> Layout {
    let shape = &computation.outputs()[0].shape;
    match computation.primitive() {
        Primitive::Contraction(contraction) if matches!(contraction.product, Product::ConvFilterGrad(_)) => {
            Layout::dense(shape, &innermost(0, shape.rank()))
        }
        _ => preferred(computation, inputs, 0),
    }
}

/// The layout that a view's input must have for its output to have `output`, if the view only rearranges.
pub(crate) fn unwind(view: &View, input: &Shape, output: &Layout) -> Option<Layout> {
    match view {
        View::Reshape(_) => View::Reshape(input.clone()).apply(output),
        View::Transpose(permutation) => {
            let mut inverse = vec![0; permutation.len()];
            permutation.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
            View::Transpose(inverse).apply(output)
        }
        _ => None,
    }
}

/// For each tensor, a layout that would spare a later reshape its copy, if there is such a reshape.
pub(crate) fn hints(graph: &Graph) -> Vec<Option<Layout>> {
    let mut hints: Vec<Option<Layout>> = vec![None; graph.tensor_count()];
    for (_, node) in graph.nodes().rev() {
        let (Some(Primitive::View(view)), &[input]) = (node.primitive(), node.inputs()) else { continue };
        let Some(ty) = graph.ty(input) else { continue };
        let sizes = |shape: &Shape| shape.iter().filter(|&&size| size > 1).count();
        let own =
            matches!(view, View::Reshape(new) if sizes(new) < sizes(&ty.shape)).then(|| Layout::row_major(&ty.shape));
        let later = hints[node.outputs()[0].index()].as_ref().and_then(|later| unwind(view, &ty.shape, later));
        if let Some(hint) = later.or(own) {
            hints[input.index()] = Some(hint);
        }
    }
    hints
}

/// The `hint`, if its neighbours are those of the `preferred` layout and so it is as fast to write.
pub(crate) fn settle(preferred: Layout, hint: Option<Layout>) -> Layout {
    let inner = |layout: &Layout| layout.order().iter().copied().rfind(|&axis| layout.shape()[axis] > 1);
    hint.filter(|hint| inner(hint) == inner(&preferred)).unwrap_or(preferred)
}

fn innermost(axis: usize, rank: usize) -> Shape {
    (0..rank).filter(|&other| other != axis).chain([axis]).collect()
}

/// The order of the first input that is not broadcast.
fn dominant_order(inputs: &[Operand]) -> Option<Shape> {
    inputs.iter().find(|input| input.layout.is_injective()).map(|input| input.layout.order())
}

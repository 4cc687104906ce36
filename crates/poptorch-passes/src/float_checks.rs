//! Stops a step at the first op that makes a NaN or an infinity.

use std::collections::HashSet;

use poptorch_ir::{Builder, Graph, GraphError, Node, NodeKind, Rewriter, TensorId};
use poptorch_primitive::{Expr, FloatCheck, Primitive, Reduce, Reduction, Term, View};
use poptorch_tensor::{DType, Tensor};

use crate::query::ty;
use crate::views::add_view;

const GRADIENT: &str = "the gradient of ";

/// Labels each op for the primitives of its gradient, which inherit the label. [`label_ops`] must follow them.
pub(crate) fn label_gradients(graph: &mut Graph) {
    graph.relabel(|node| op_in_layer(node).map(|label| format!("{GRADIENT}{label}")));
}

/// Puts each op's name in its label, which is all that is left of it once it is expanded.
pub(crate) fn label_ops(graph: &mut Graph) {
    let states: HashSet<_> = graph.states().map(|(_, state)| state.name.clone()).collect();
    graph.relabel(|node| match (node.kind(), node.label().and_then(|label| label.strip_prefix(GRADIENT))) {
        (NodeKind::Op(_), Some(own)) => Some(own.into()),
        (NodeKind::Primitive(_), _) => {
            node.label().filter(|label| states.contains(*label)).map(|weight| format!("the update of {weight}"))
        }
        _ => op_in_layer(node),
    });
}

fn op_in_layer(node: &Node) -> Option<String> {
    let NodeKind::Op(op) = node.kind() else { return None };
    Some(node.label().map_or_else(|| op.name().into(), |layer| format!("{} in {layer}", op.name())))
}

/// Passes each float that a primitive computes through a check.
pub(crate) fn check_floats(graph: &Graph) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    let is_float = |tensor: &TensorId| ty(graph, *tensor).dtype.is_float() && ty(graph, *tensor).shape.elements() > 0;
    for (id, node) in graph.nodes() {
        rewriter.copy(id);
        let Some(primitive) = node.primitive().filter(|primitive| computes(primitive)) else { continue };
        let operands: Vec<_> = node.inputs().iter().copied().filter(is_float).map(|old| rewriter.get(old)).collect();
        for old in node.outputs().iter().copied().filter(is_float) {
            let made = rewriter.get(old);
            let builder = rewriter.builder_for(id);
            let origin = match primitive {
                Primitive::Map(_) => greatest_magnitude(builder, &operands)?,
                _ => greatest_of_all(builder, &operands)?,
            };
            let origin = add_view(builder, View::Broadcast(ty(graph, old).shape.clone()), origin)?;
            let checked = builder.primitive(FloatCheck::default().into(), &[made, origin])?[0];
            rewriter.bind(old, checked);
        }
    }
    rewriter.finish()
}

/// Whether it can give a value that none of its operands holds.
fn computes(primitive: &Primitive) -> bool {
    !matches!(primitive, Primitive::View(_) | Primitive::Assemble(_) | Primitive::Gather(_) | Primitive::Random(_))
        && !matches!(primitive, Primitive::GatherElements(_) | Primitive::BitCast(_))
}

/// The greatest magnitude of `operands` at each position, which is NaN where any of them is.
fn greatest_magnitude(builder: &mut Builder, operands: &[TensorId]) -> Result<TensorId, GraphError> {
    let is_double = operands.iter().any(|&operand| ty(builder.graph(), operand).dtype == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    match (0..operands.len()).map(|arg| Term::arg(arg).cast(dtype).abs()).reduce(|a, b| a.max(b)) {
        Some(greatest) => Ok(builder.map(operands, &[greatest])?[0]),
        None => Ok(builder.constant(Tensor::scalar(dtype, 0.0))),
    }
}

/// The same over all positions, as a scalar.
fn greatest_of_all(builder: &mut Builder, operands: &[TensorId]) -> Result<TensorId, GraphError> {
    let mut greatest = greatest_magnitude(builder, &[])?;
    for &operand in operands {
        let magnitudes = greatest_magnitude(builder, &[operand])?;
        let of_magnitudes = ty(builder.graph(), magnitudes);
        let axes: Vec<_> = (0..of_magnitudes.shape.rank()).collect();
        let reduce = Reduce::new(Reduction::Max, &axes, Expr::identity(of_magnitudes.dtype));
        let own = builder.primitive(reduce.into(), &[magnitudes])?[0];
        let own = add_view(builder, View::Reshape([].into()), own)?;
        greatest = greatest_magnitude(builder, &[greatest, own])?;
    }
    Ok(greatest)
}

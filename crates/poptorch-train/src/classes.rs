//! Which axis of an output holds the classes.

use poptorch_ir::{Graph, NodeKind, TensorId};

/// Ops after which the last axis still means what it did, if it has kept its size.
const KEEPING_LAST: &[&str] =
    &["cast_like", "dropout", "flatten", "reshape", "slice", "softmax", "squeeze", "unsqueeze"];

/// Whether a linear layer makes the last axis of `output`, as it does a language model's logits. `graph` has been
/// [specialised](Graph::specialise).
///
/// This decides where the classes are if the labels would fit both axis 1 and the last.
pub fn ends_in_linear_layer(graph: &Graph, output: TensorId) -> bool {
    let width = |x: TensorId| graph.ty(x).and_then(|ty| ty.shape.last().copied());
    let size = |x: TensorId| graph.ty(x).map_or(0, |ty| ty.shape.elements());
    let mut node = graph.node(graph.producer(output));
    loop {
        let operand = match node.kind() {
            NodeKind::Op(op) if matches!(op.name(), "matmul" | "gemm") => return true,
            // The smaller operands are biases and scales.
            NodeKind::Op(op) if op.is_elementwise() => node.inputs().iter().rev().max_by_key(|&&x| size(x)),
            kind => node.inputs().first().filter(|_| KEEPING_LAST.contains(&kind.name())),
        };
        match operand.filter(|&&x| width(x) == width(output)) {
            Some(&operand) => node = graph.node(graph.producer(operand)),
            None => return false,
        }
    }
}

//! What a model does last, which decides whether a loss may read its output as logits.

use poptorch_ir::{Builder, Dim, Graph, GraphError, Node, NodeKind, TensorId};
use poptorch_tensor::DType;

/// Ops that leave the elements and their order as they are.
const RESHAPING: &[&str] = &["reshape", "flatten", "squeeze", "unsqueeze", "cast", "cast_like"];
/// Ops that pick or reorder elements, so that probabilities stay probabilities.
const REARRANGING: &[&str] = &["transpose", "slice", "gather", "concat", "clip", "reduce", "global_pool"];

/// The last op that changes the meaning of an output's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Softmax,
    /// A log-softmax, or any other logarithm.
    Logarithm,
    Sigmoid,
    HardSigmoid,
    None,
}

pub(crate) struct Ending {
    pub(crate) activation: Activation,
    /// The activation's operand, if the output has the same elements in the same order.
    pub(crate) logits: Option<TensorId>,
    /// A softmax's axis, which is negative if it counts from the end.
    pub(crate) axis: Option<i64>,
}

impl Ending {
    pub(crate) fn of(graph: &Graph, output: TensorId) -> Result<Self, GraphError> {
        let (mut node, mut is_in_order) = (graph.node(graph.producer(output)), true);
        while RESHAPING.contains(&node.kind().name()) || REARRANGING.contains(&node.kind().name()) {
            is_in_order &= RESHAPING.contains(&node.kind().name());
            node = graph.node(graph.producer(node.inputs()[0]));
        }
        let axis = softmax_axis(node)?;
        let activation = match node.kind().name() {
            "softmax" if axis.is_some() => Activation::Softmax,
            "softmax" | "log" => Activation::Logarithm,
            "sigmoid" => Activation::Sigmoid,
            "hard_sigmoid" => Activation::HardSigmoid,
            _ => Activation::None,
        };
        Ok(Self { activation, logits: node.inputs().first().copied().filter(|_| is_in_order), axis })
    }
}

/// The axis, if `node` is a plain softmax. An op keeps its attributes to itself, but can be compared with another.
fn softmax_axis(node: &Node) -> Result<Option<i64>, GraphError> {
    const MAX_RANK: i64 = 16;
    if !matches!(node.kind(), NodeKind::Op(op) if op.name() == "softmax") {
        return Ok(None);
    }
    let mut samples = Builder::new();
    let x = samples.input("x", DType::F32, [Dim::Any])?;
    for axis in -MAX_RANK..MAX_RANK {
        let sample = samples.softmax(x, axis)?;
        if samples.graph().node(samples.graph().producer(sample)).kind() == node.kind() {
            return Ok(Some(axis));
        }
    }
    Ok(None)
}

/// Whether `output` is a probability that a sigmoid has made, and not a logit.
pub fn ends_in_sigmoid(graph: &Graph, output: TensorId) -> bool {
    Ending::of(graph, output).is_ok_and(|it| matches!(it.activation, Activation::Sigmoid | Activation::HardSigmoid))
}

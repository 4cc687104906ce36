//! Where a graph reads its float initializers, and what for.

use std::collections::{HashMap, HashSet};

use crate::proto::{GraphProto, TensorProto};

/// What an op does with one of its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    /// A layer's weight, scale or bias.
    Parameter,
    /// A batch norm's running mean or variance.
    Statistic,
    /// A bound, a ratio, an exponent or the like.
    Setting,
    /// Sizes or axes, which must be known when the model is compiled.
    Shape,
    /// Only its type is read.
    Type,
    Operand,
}

impl Purpose {
    pub(super) fn of(op: &str, input: usize) -> Self {
        match (op, input) {
            ("BatchNormalization", 3 | 4) => Self::Statistic,
            ("BatchNormalization" | "Conv" | "Gemm" | "LayerNormalization" | "MatMul" | "PRelu", 1..) => {
                Self::Parameter
            }
            ("Clip" | "Dropout" | "Pow", 1..) | ("Pad", 2) => Self::Setting,
            ("Expand" | "Pad" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Unsqueeze", 1..) => Self::Shape,
            ("ConstantOfShape", _) | ("SequenceAt" | "SplitToSequence", 1) => Self::Shape,
            (_, 1) if op.starts_with("Reduce") => Self::Shape,
            ("Shape" | "Size", _) | ("CastLike", 1) => Self::Type,
            _ => Self::Operand,
        }
    }
}

/// One input of one node.
#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    pub(super) node: usize,
    pub(super) input: usize,
    pub(super) purpose: Purpose,
}

/// The uses of each value whose elements are read, in the graph's order.
pub(super) fn uses(graph: &GraphProto) -> HashMap<&str, Vec<Use>> {
    let mut uses = HashMap::<_, Vec<_>>::new();
    for (at, node) in graph.node.iter().enumerate() {
        for (input, name) in node.input.iter().enumerate() {
            let purpose = Purpose::of(node.op_type(), input);
            if purpose != Purpose::Type {
                uses.entry(name.as_str()).or_default().push(Use { node: at, input, purpose });
            }
        }
    }
    uses
}

/// The values that some shape is computed from.
pub(super) fn shape_sources(graph: &GraphProto) -> HashSet<&str> {
    let mut sources = HashSet::new();
    for node in graph.node.iter().rev() {
        let makes_shape = node.output.iter().any(|name| sources.contains(name.as_str()));
        sources.extend(node.input.iter().enumerate().filter_map(|(input, name)| {
            let purpose = Purpose::of(node.op_type(), input);
            (purpose == Purpose::Shape || (makes_shape && purpose != Purpose::Type)).then_some(name.as_str())
        }));
    }
    sources
}

/// Whether all elements are equal, as in a new bias or scale. Only such tensors are equal to others by chance.
pub(super) fn is_uniform(tensor: &TensorProto) -> bool {
    tensor.value().is_ok_and(|value| {
        let (bytes, size) = (value.bytes(), value.dtype().size());
        bytes.chunks_exact(size).all(|element| element == &bytes[..size])
    })
}

//! The ops that have counterparts in ONNX, which keep open dimensions open.

use poptorch_ir::{Graph, Op};
use poptorch_primitive::Primitive;
use poptorch_tensor::{DType, TensorType};
use serde::de::DeserializeOwned;

use super::walk::Value;
use super::writer::{Wire, Writer};
use super::{images, indexing, layers, sequences, tensors};

/// An op with its operands.
pub(super) struct Applied<'a> {
    pub(super) w: &'a Writer,
    pub(super) op: &'a Op,
    pub(super) operands: &'a [Value],
    /// The types of its results for the sample sizes.
    pub(super) results: &'a [TensorType],
    /// The op alone, specialised to those sizes.
    pub(super) sampled: &'a Graph,
}

/// Gives the op's results, or `None` if its counterpart cannot express these settings. It is then written through its
/// parts, and whatever the rule had added is dropped as unused.
pub(super) type Rule = fn(&Applied) -> Option<Vec<Wire>>;

pub(super) type Table = &'static [(&'static str, Rule)];

const TABLES: &[Table] = &[images::RULES, indexing::RULES, layers::RULES, sequences::RULES, tensors::RULES];

/// Each attribute's name in the graph, and in ONNX.
type Renamed = &'static [(&'static str, &'static str)];

/// Elementwise ops, their counterparts, and the attributes of those.
const ELEMENTWISE: &[(&str, &str, Renamed)] = &[
    ("abs", "Abs", &[]),
    ("add", "Add", &[]),
    ("ceil", "Ceil", &[]),
    ("div", "Div", &[]),
    ("elu", "Elu", &[("alpha", "alpha")]),
    ("erf", "Erf", &[]),
    ("exp", "Exp", &[]),
    ("floor", "Floor", &[]),
    ("gelu", "Gelu", &[]),
    ("hard_sigmoid", "HardSigmoid", &[("alpha", "alpha"), ("beta", "beta")]),
    ("hard_swish", "HardSwish", &[]),
    ("leaky_relu", "LeakyRelu", &[("slope", "alpha")]),
    ("log", "Log", &[]),
    ("max", "Max", &[]),
    ("min", "Min", &[]),
    ("mul", "Mul", &[]),
    ("neg", "Neg", &[]),
    ("reciprocal", "Reciprocal", &[]),
    ("relu", "Relu", &[]),
    ("sigmoid", "Sigmoid", &[]),
    ("softplus", "Softplus", &[]),
    ("sqrt", "Sqrt", &[]),
    ("sub", "Sub", &[]),
    ("tanh", "Tanh", &[]),
];

pub(super) fn write(op: &Applied) -> Option<Vec<Wire>> {
    match TABLES.iter().copied().flatten().find(|(name, _)| *name == op.op.name()) {
        Some((_, rule)) => rule(op),
        None => elementwise(op),
    }
}

fn elementwise(op: &Applied) -> Option<Vec<Wire>> {
    let (_, counterpart, attributes) = ELEMENTWISE.iter().find(|(name, ..)| *name == op.op.name())?;
    let settings: serde_json::Map<_, _> = op.settings()?;
    let mut node = op.w.node(counterpart, &op.wires());
    for (ours, theirs) in *attributes {
        node = node.float(theirs, settings.get(*ours)?.as_f64()?);
    }
    (op.is_single_or_half() && settings.len() == attributes.len()).then(|| vec![node.one()])
}

/// Binds an op's attributes, or leaves the rule if the op has others, which the rule would not know to honour.
macro_rules! settings {
    ($op:ident $(, $name:ident: $Type:ty)* $(,)?) => {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Settings {
            $($name: $Type,)*
        }
        #[allow(unused_variables, reason = "some attributes matter only to training")]
        let Settings { $($name),* } = $op.settings()?;
    };
}

pub(super) use settings;

impl Applied<'_> {
    pub(super) fn settings<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(&self.op.settings()).ok()
    }

    pub(super) fn wires(&self) -> Vec<Wire> {
        self.operands.iter().map(|operand| operand.wire).collect()
    }

    pub(super) fn is_open(&self) -> bool {
        self.operands.iter().any(|operand| operand.is_open)
    }

    /// Whether it gives floats of 32 bits or fewer. Runtimes have few activations for other types, and ONNX's
    /// attributes are too coarse for `f64`, so those are written as formulas.
    pub(super) fn is_single_or_half(&self) -> bool {
        matches!(self.results[0].dtype, DType::F32 | DType::F16 | DType::BF16)
    }

    /// Whether its parts would be the better choice, as they keep every digit of an `f64` setting.
    pub(super) fn would_round(&self, settings: &[f64]) -> bool {
        !self.is_single_or_half() && !self.is_open() && settings.iter().any(|&value| f64::from(value as f32) != value)
    }

    /// The first of its primitives for the sample sizes that `pick` accepts.
    pub(super) fn primitive<T>(&self, pick: impl Fn(&Primitive) -> Option<T>) -> Option<T> {
        self.sampled.expand().ok()?.nodes().find_map(|(_, node)| pick(node.primitive()?))
    }
}

/// `axis` counted from the start. Specialising has checked it.
pub(super) fn from_start(axis: i64, rank: usize) -> usize {
    (if axis < 0 { axis + rank as i64 } else { axis }) as usize
}

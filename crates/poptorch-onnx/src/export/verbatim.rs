//! Imported nodes that wait for their shapes, written back as they came, which keeps their dimensions open.

use prost::Message;

use super::rules::{Applied, settings};
use super::writer::{Attribute, Wire};
use crate::lossless::Lossless;
use crate::proto::{NodeProto, is_standard};

/// Ops whose rules give just what their deferred op gives, each with the first opset in which it means what it does in
/// the exported one.
const OPS: &[(&str, i64)] = &[
    ("ArgMax", 7),
    ("ArgMin", 7),
    ("Col2Im", 18),
    ("ConvInteger", 10),
    ("CumSum", 11),
    ("DepthToSpace", 7),
    ("DequantizeLinear", 10),
    ("DynamicQuantizeLinear", 11),
    ("EyeLike", 9),
    ("Hardmax", 13),
    ("LpNormalization", 7),
    ("MatMulInteger", 10),
    ("OneHot", 11),
    ("Pad", 11),
    ("QLinearConv", 10),
    ("QLinearMatMul", 10),
    ("QuantizeLinear", 10),
    ("ReduceL1", 18),
    ("ReduceL2", 18),
    ("ReduceSum", 13),
    ("ReduceSumSquare", 18),
    ("Resize", 13),
    ("ReverseSequence", 10),
    ("SpaceToDepth", 7),
    ("Split", 13),
    ("Unique", 11),
];

/// What the key of the deferred op that stands for all of `node` ends with, if the node can be written back.
pub(crate) fn key_of(node: &NodeProto, opset: i64) -> Option<String> {
    OPS.iter().find(|&&(op, since)| op == node.op_type() && (since..=super::encode::OPSET).contains(&opset))?;
    let (input, attribute) = (node.input.iter().map(|name| name.chars().take(1).collect()), node.attribute.clone());
    let bare = NodeProto { input: input.collect(), attribute, ..NodeProto::default() };
    is_standard(node.domain()).then(|| bare.encode_to_vec().iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(super) fn write(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, name: String, key: String, outputs: usize);
    let (hex, &(counterpart, _)) = (key.split_once(":node=")?.1, OPS.iter().find(|(known, _)| *known == name)?);
    let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok());
    let bare = Lossless::<NodeProto>::decode(&bytes.collect::<Option<Vec<_>>>()?[..]).ok()?;
    let mut wires = op.wires().into_iter();
    let inputs = bare.input.iter().map(|name| if name.is_empty() { Some(Wire::NONE) } else { wires.next() });
    let mut node = op.w.node(counterpart, &inputs.collect::<Option<Vec<_>>>()?);
    // Before opset 18, a split with no sizes counted its outputs.
    if name == "Split" && op.operands.len() == 1 && bare.attribute.iter().all(|it| it.name() != "num_outputs") {
        node = node.int("num_outputs", outputs);
    }
    let node =
        bare.attribute.iter().fold(node, |node, attribute| node.with("", Attribute::Copy(attribute.clone().into())));
    Some(node.unwidened(&op.results.iter().map(|ty| ty.dtype).collect::<Vec<_>>()))
}

//! Rules for layers, activations and losses.

use poptorch_ir::Padding;
use poptorch_primitive::{Contraction, Primitive, Product, Scores, SoftmaxKind, Window};
use poptorch_tensor::DType;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::rules::{Applied, Table, settings};
use super::windows::{self, Pads};
use super::writer::Wire;

pub(super) const RULES: Table = &[
    ("batch_norm", batch_norm),
    ("class_loss", |op| class_loss(op, "mean")),
    ("class_losses", |op| class_loss(op, "none")),
    ("clip", clip),
    ("conv", conv),
    ("dropout", dropout),
    ("gelu_tanh", gelu_tanh),
    ("gemm", gemm),
    ("global_pool", global_pool),
    ("matmul", matmul),
    ("pool", pool),
    ("prelu", prelu),
    ("prelu_broadcast", prelu_broadcast),
    ("softmax", softmax),
    ("value_loss", value_loss),
];

fn batch_norm(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, epsilon: f64, momentum: f64, variance: IgnoredAny);
    let node = op.w.node("BatchNormalization", &op.wires()).float("epsilon", epsilon).float("momentum", 1.0 - momentum);
    (!op.would_round(&[epsilon])).then(|| vec![node.one()])
}

fn class_loss(op: &Applied, reduction: &str) -> Option<Vec<Wire>> {
    settings!(op, scores: Scores);
    let [x, labels] = op.operands else { return None };
    let counterpart = if scores == Scores::Logits { "SoftmaxCrossEntropyLoss" } else { "NegativeLogLikelihoodLoss" };
    let node = op.w.node(counterpart, &[x.wire, op.w.cast(labels.wire, DType::I64)]).int("ignore_index", -100);
    let node = node.text("reduction", reduction);
    (op.is_single_or_half() || op.is_open()).then(|| vec![node.one()])
}

fn clip(op: &Applied) -> Option<Vec<Wire>> {
    let [_, low, high] = op.operands else { return None };
    (op.is_single_or_half() && low.rank() == 0 && high.rank() == 0).then(|| vec![op.w.op("Clip", &op.wires())])
}

/// The sizes are read from the op's primitive, which has one for each axis.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(dead_code, reason = "the fields are named so that any others are refused")]
pub(super) struct Sliding {
    strides: IgnoredAny,
    dilations: IgnoredAny,
    padding: Padding,
}

impl Sliding {
    /// How to state the padding, which `windows` hold for the sample sizes.
    fn pads(&self, op: &Applied, windows: &[Window]) -> Option<Pads> {
        // ONNX Runtime's own "same" padding ignores dilations, and crops where a stride is longer than a window.
        let is_plain = windows.iter().all(|window| window.dilation == 1 && window.size >= window.stride);
        let is_fixed = |window: &Window| window.stride == 1 || window.size == 1;
        match self.padding {
            Padding::Explicit(_) => Some(Pads::Explicit),
            _ if !op.is_open() || windows.iter().all(is_fixed) => Some(Pads::Explicit),
            Padding::SameUpper if is_plain => Some(Pads::Same("SAME_UPPER")),
            Padding::SameLower if is_plain => Some(Pads::Same("SAME_LOWER")),
            _ => None,
        }
    }
}

fn conv(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, sliding: Sliding, groups: usize);
    let windows = op.primitive(|primitive| match primitive {
        Primitive::Contraction(Contraction { product: Product::Conv(conv), .. }) => Some(conv.windows.clone()),
        _ => None,
    })?;
    // "Same" padding also depends on the filters' size.
    let has_fixed_taps = !op.operands.get(1)?.is_open || matches!(sliding.padding, Padding::Explicit(_));
    let pads = sliding.pads(op, &windows).filter(|_| has_fixed_taps)?;
    Some(vec![windows::slide(op.w.node("Conv", &op.wires()), &windows, pads).int("group", groups).one()])
}

fn dropout(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, ratio: f64, when: String, key: u64);
    let (w, x) = (op.w, op.operands.first()?.wire);
    Some(vec![match when.as_str() {
        "training" => x,
        // ONNX has no ratio of 1.
        "always" if ratio as f32 == 1.0 => w.op("Expand", &[w.scalar(x.dtype, 0.0), w.shape(x)]),
        "always" => w.op("Dropout", &[x, w.scalar(DType::F32, ratio), w.scalar(DType::Bool, true)]),
        _ => return None,
    }])
}

fn gelu_tanh(op: &Applied) -> Option<Vec<Wire>> {
    op.is_single_or_half().then(|| vec![op.w.node("Gelu", &op.wires()).text("approximate", "tanh").one()])
}

fn gemm(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, transposed: [bool; 2], alpha: f64, beta: f64);
    let node = op.w.node("Gemm", &op.wires()).flag("transA", transposed[0]).flag("transB", transposed[1]);
    let suits = !op.would_round(&[alpha, beta]) && (op.results[0].dtype.is_float() || op.is_open());
    suits.then(|| vec![node.float("alpha", alpha).float("beta", beta).one()])
}

fn global_pool(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, statistic: String);
    let ([x], w) = (op.operands, op.w) else { return None };
    let (pool, reduction) = match statistic.as_str() {
        "mean" => ("GlobalAveragePool", "ReduceMean"),
        "max" => ("GlobalMaxPool", "ReduceMax"),
        _ => return None,
    };
    Some(vec![match op.is_single_or_half() {
        true => w.op(pool, &[x.wire]),
        false => w.op(reduction, &[x.wire, w.ints(2..x.rank())]),
    }])
}

fn matmul(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    Some(vec![op.w.op("MatMul", &op.wires())])
}

fn pool(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, pooling: IgnoredAny, size: IgnoredAny, sliding: Sliding, rounding: IgnoredAny);
    let pool =
        op.primitive(|primitive| if let Primitive::Pool(pool) = primitive { Some(pool.clone()) } else { None })?;
    Some(vec![windows::pool(op.w, op.operands.first()?.wire, &pool, sliding.pads(op, &pool.windows)?)?])
}

fn prelu(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, slope] = op.operands else { return None };
    Some(vec![leak(op, x.wire, op.w.unsqueeze(slope.wire, slope.rank()..x.rank().saturating_sub(1)))])
}

fn prelu_broadcast(op: &Applied) -> Option<Vec<Wire>> {
    let [x, slope] = op.operands else { return None };
    // ONNX's slope may not widen the result.
    (!slope.is_open && x.ty == op.results[0]).then(|| vec![leak(op, x.wire, slope.wire)])
}

fn leak(op: &Applied, x: Wire, slope: Wire) -> Wire {
    let w = op.w;
    match op.is_single_or_half() {
        true => w.op("PRelu", &[x, slope]),
        false => w.op("Where", &[w.test("Greater", &[x, w.scalar(x.dtype, 0.0)]), x, w.op("Mul", &[x, slope])]),
    }
}

fn softmax(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, kind: SoftmaxKind, axis: i64);
    let counterpart = if kind == SoftmaxKind::Log { "LogSoftmax" } else { "Softmax" };
    Some(vec![op.w.node(counterpart, &op.wires()).int("axis", axis).one()])
}

fn value_loss(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, penalty: String);
    let ([x, target], w) = (op.operands, op.w) else { return None };
    let working = if op.is_single_or_half() { DType::F32 } else { x.ty.dtype };
    let [x, target] = [x, target].map(|operand| w.cast(operand.wire, working));
    let error = w.op("Sub", &[x, target]);
    let each = match penalty.as_str() {
        "squared" => w.op("Mul", &[error, error]),
        "absolute" => w.op("Abs", &[error]),
        "logistic" if op.is_single_or_half() || op.is_open() => {
            w.op("Sub", &[w.op("Softplus", &[x]), w.op("Mul", &[x, target])])
        }
        _ => return None,
    };
    Some(vec![w.node("ReduceMean", &[each]).int("keepdims", 0).one()])
}

//! Rules for the layers of transformers and of recurrent networks.

use poptorch_ir::{Activation, ScoreStage};
use poptorch_tensor::DType;
use serde::Deserialize;

use super::rules::{Applied, Table, from_start, settings};
use super::walk::Value;
use super::writer::{Attribute, Wire};

pub(super) const RULES: Table = &[
    ("attention", attention),
    ("einsum", einsum),
    ("layer_norm", |op| norm(op, Centre::Mean)),
    ("recurrent", recurrent),
    ("rms_norm", |op| norm(op, Centre::Zero)),
];

fn einsum(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, equation: String);
    Some(vec![op.w.node("Einsum", &op.wires()).text("equation", &equation).one()])
}

/// What a norm measures the deviation from.
#[derive(PartialEq)]
enum Centre {
    Mean,
    Zero,
}

fn norm(op: &Applied, centre: Centre) -> Option<Vec<Wire>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Axes {
        From(i64),
        Listed(Vec<i64>),
    }
    settings!(op, axes: Axes, epsilon: f64);
    let ((x, parameters), w) = (op.operands.split_first()?, op.w);
    let axes: Vec<_> = match axes {
        Axes::From(first) => (from_start(first, x.rank())..x.rank()).collect(),
        Axes::Listed(axes) => axes.iter().map(|&axis| from_start(axis, x.rank())).collect(),
    };
    let first = *axes.iter().min()?;
    let is_usual = |each: &Value| each.ty.dtype == x.ty.dtype && *each.ty.shape == x.ty.shape[first..];
    let are_last = axes.len() == x.rank() - first;
    if centre == Centre::Mean && op.is_single_or_half() && are_last && parameters.iter().all(is_usual) {
        let mut inputs = op.wires();
        if parameters.is_empty() {
            let sizes = w.node("Shape", &[x.wire]).int("start", first).typed(DType::I64);
            inputs.push(w.op("Expand", &[w.scalar(x.ty.dtype, 1.0), sizes]));
        }
        let node = w.node("LayerNormalization", &inputs).int("axis", first as i64 - x.rank() as i64);
        return Some(vec![node.float("epsilon", epsilon).one()]);
    }
    let is_double = op.operands.iter().any(|each| each.ty.dtype == DType::F64);
    let wide = |each: &Value| w.cast(each.wire, if is_double { DType::F64 } else { DType::F32 });
    let (x, mean) = (wide(x), |x| w.op("ReduceMean", &[x, w.ints(axes.iter().copied())]));
    let centred = if centre == Centre::Mean { w.op("Sub", &[x, mean(x)]) } else { x };
    let squares = w.op("Pow", &[centred, w.scalar(x.dtype, 2.0)]);
    let variance = w.op("Add", &[mean(squares), w.scalar(x.dtype, epsilon)]);
    let normal = w.op("Div", &[centred, w.op("Sqrt", &[variance])]);
    Some(vec![parameters.iter().zip(["Mul", "Add"]).fold(normal, |y, (each, by)| w.op(by, &[y, wide(each)]))])
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Attention {
    scale: Option<f64>,
    softcap: Option<f64>,
    causal: Option<i64>,
    scores: Option<ScoreStage>,
    hidden_score: Option<f64>,
    /// The keys are then transposed already.
    was_spelt_out: bool,
    blind_is_nan: bool,
}

/// The opset has no Attention, so the products and the softmax are written out, as PyTorch's exporters do.
fn attention(op: &Applied) -> Option<Vec<Wire>> {
    let (it, w): (Attention, _) = (op.settings()?, op.w);
    let ([query, key, value], masks) = op.operands.split_first_chunk()?;
    let is_double = [query, key, value].iter().any(|x| x.ty.dtype == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    let (number, rank) = (|value: f64| w.scalar(dtype, value), query.rank());
    let count = |x: Wire, axis: usize| w.reshape(w.size(x, axis), &[]);
    let for_each_head = |x: &Value| match (&query.ty.shape[..], &x.ty.shape[..]) {
        ([.., heads, _, _], [.., shared, _, _]) if heads > shared && *shared > 1 => {
            let heads = count(query.wire, rank - 3);
            let picks = w.op("Div", &[w.count_to(heads), w.op("Div", &[heads, count(x.wire, x.rank() - 3)])]);
            w.node("Gather", &[w.cast(x.wire, dtype), picks]).int("axis", -3).one()
        }
        _ => w.cast(x.wire, dtype),
    };
    if op.operands[..3].iter().any(|x| x.rank() < 2) {
        return None;
    }

    let (mut keys, last) = (for_each_head(key), key.rank() - 1);
    if !it.was_spelt_out {
        keys = w.transpose(keys, (0..last - 1).chain([last, last - 1]));
    }
    let products = w.op("MatMul", &[w.cast(query.wire, dtype), keys]);
    let scaled = match it.scale {
        Some(1.0) => products,
        Some(scale) => w.op("Mul", &[products, number(scale)]),
        None => w.op("Div", &[products, w.op("Sqrt", &[w.cast(count(query.wire, rank - 1), dtype)])]),
    };
    let capped =
        it.softcap.map(number).map_or(scaled, |cap| w.op("Mul", &[w.op("Tanh", &[w.op("Div", &[scaled, cap])]), cap]));

    let causal = it.causal.map(|offset| {
        let last_seen = w.op("Add", &[w.count_to(count(query.wire, rank - 2)), w.scalar(DType::I64, offset)]);
        w.test("LessOrEqual", &[w.count_to(count(keys, last)), w.unsqueeze(last_seen, [1])])
    });
    let (mut masked, mut terms) = (capped, Vec::new());
    for mask in masks.iter().map(|mask| mask.wire).chain(causal) {
        match (mask.dtype, it.hidden_score) {
            (DType::Bool, Some(hidden)) => masked = w.op("Where", &[mask, masked, number(hidden)]),
            (DType::Bool, None) => terms.push(w.op("Where", &[mask, number(0.0), number(f64::NEG_INFINITY)])),
            _ => terms.push(w.cast(mask, dtype)),
        }
    }
    let bias = terms.into_iter().reduce(|a, b| w.op("Add", &[a, b]));
    let masked = bias.map_or(masked, |bias| w.op("Add", &[masked, bias]));
    let mut probabilities = w.op("Softmax", &[masked]);
    if bias.is_some() && !it.blind_is_nan && !(masks.is_empty() && it.causal >= Some(0)) {
        let is_blind = w.test("Equal", &[w.op("ReduceMax", &[masked, w.ints([-1])]), number(f64::NEG_INFINITY)]);
        probabilities = w.op("Where", &[is_blind, number(0.0), probabilities]);
    }

    let result = w.op("MatMul", &[probabilities, for_each_head(value)]);
    Some(match it.scores {
        None => vec![result],
        Some(ScoreStage::Scaled) => vec![result, scaled],
        Some(ScoreStage::Capped) => vec![result, capped],
        Some(ScoreStage::Masked) => vec![result, masked],
        Some(ScoreStage::Probabilities) => vec![result, probabilities],
        Some(_) => return None,
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recurrent {
    cell: String,
    direction: String,
    batch_first: bool,
    activations: Vec<Activation>,
    clip: Option<f64>,
    hidden_size: Option<usize>,
    #[serde(default)]
    pytorch_order: bool,
}

fn recurrent(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, layer: Recurrent, given: Vec<String>);
    let (([x, input, hidden], optional), w) = (op.operands.split_first_chunk()?, op.w);
    // Weights that are cut by a computed shape count as open, though a stated size leaves them no choice.
    let hidden_size = layer.hidden_size.or(hidden.ty.shape.last().copied().filter(|_| !hidden.is_open))?;
    // ONNX Runtime has these layers only in `f32`, and only with the steps first.
    if !(op.is_single_or_half() || op.is_open()) {
        return None;
    }
    let reordered = |x, order: &[usize]| if layer.batch_first { w.transpose(x, order.iter().copied()) } else { x };
    // ONNX has an order of its own for the gates, of which a bias holds two sets.
    let gates = |x, sets: usize| {
        let places: &[usize] = match layer.cell.as_str() {
            "gru" | "gru_reset_first" if layer.pytorch_order => &[1, 0, 2],
            "lstm" | "coupled_lstm" if layer.pytorch_order => &[0, 3, 1, 2],
            _ => return x,
        };
        let places = (0..sets).flat_map(|set| places.iter().map(move |place| set * places.len() + place));
        let rows = w.ints(places.flat_map(|place| place * hidden_size..(place + 1) * hidden_size));
        w.node("Gather", &[x, rows]).int("axis", 1).one()
    };
    let mut inputs = vec![reordered(x.wire, &[1, 0, 2]), gates(input.wire, 1), gates(hidden.wire, 1)];
    inputs.resize(8, Wire::NONE);
    for (name, operand) in given.iter().zip(optional) {
        match name.as_str() {
            "bias" => inputs[3] = gates(operand.wire, 2),
            "lengths" => inputs[4] = w.cast(operand.wire, DType::I32),
            "hidden_state" => inputs[5] = reordered(operand.wire, &[1, 0, 2]),
            "cell_state" => inputs[6] = reordered(operand.wire, &[1, 0, 2]),
            "peepholes" => inputs[7] = operand.wire,
            _ => return None,
        }
    }
    let node = match layer.cell.as_str() {
        "plain" => w.node("RNN", &inputs),
        "gru" => w.node("GRU", &inputs).int("linear_before_reset", 1),
        "gru_reset_first" => w.node("GRU", &inputs),
        "lstm" => w.node("LSTM", &inputs),
        "coupled_lstm" => w.node("LSTM", &inputs).int("input_forget", 1),
        _ => return None,
    };
    let directions = [("forward", "forward"), ("backward", "reverse"), ("both", "bidirectional")];
    let (_, direction) = directions.into_iter().find(|(ours, _)| *ours == layer.direction)?;
    let mut node = node.text("direction", direction).int("hidden_size", hidden_size);
    if let Some(limit) = layer.clip {
        node = node.float("clip", limit);
    }
    let activations = layer.activations.iter().map(activation).collect::<Option<Vec<_>>>()?;
    if !activations.is_empty() {
        node = node.with("activations", Attribute::Texts(activations.iter().map(|&(name, _)| name.into()).collect()));
    }
    for (at, name) in ["activation_alpha", "activation_beta"].into_iter().enumerate() {
        let values: Vec<_> = activations.iter().filter_map(|(_, numbers)| Some(*numbers.get(at)? as f32)).collect();
        node = if values.is_empty() { node } else { node.with(name, Attribute::Floats(values)) };
    }
    let results = node.many(&vec![None; op.results.len()]).into_iter().enumerate();
    Some(results.map(|(at, y)| reordered(y, if at == 0 { &[2, 0, 1, 3] } else { &[1, 0, 2] })).collect())
}

fn activation(activation: &Activation) -> Option<(&'static str, Vec<f64>)> {
    Some(match *activation {
        Activation::Affine(a, b) => ("Affine", vec![a, b]),
        Activation::Elu(a) => ("Elu", vec![a]),
        Activation::HardSigmoid(a, b) => ("HardSigmoid", vec![a, b]),
        Activation::LeakyRelu(a) => ("LeakyRelu", vec![a]),
        Activation::Relu => ("Relu", vec![]),
        Activation::ScaledTanh(a, b) => ("ScaledTanh", vec![a, b]),
        Activation::Sigmoid => ("Sigmoid", vec![]),
        Activation::Softplus => ("Softplus", vec![]),
        Activation::Softsign => ("Softsign", vec![]),
        Activation::Tanh => ("Tanh", vec![]),
        Activation::ThresholdedRelu(a) => ("ThresholdedRelu", vec![a]),
        _ => return None,
    })
}

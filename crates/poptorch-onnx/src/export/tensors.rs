//! Rules for ops that make, rearrange or reduce tensors.

use poptorch_ir::{ReducedAxes, ZeroSize};
use poptorch_tensor::DType;

use super::rules::{Applied, Table, from_start, settings};
use super::walk::list;
use super::writer::Wire;

pub(super) const RULES: Table = &[
    ("cast_like", |op| Some(vec![op.operands.first()?.wire])),
    ("concat", concat),
    ("deferred", super::verbatim::write),
    ("det", |op| Some(vec![op.w.op("Det", &op.wires())])),
    ("detach", |op| Some(op.wires())),
    ("expand", expand),
    ("fill", fill),
    ("flatten", flatten),
    ("log_sum_exp", log_sum_exp),
    ("pad", pad),
    ("pow", pow),
    ("random", random),
    ("reduce", reduce),
    ("reshape", reshape),
    ("shape", |op| Some(vec![op.w.shape(op.operands.first()?.wire)])),
    ("slice", slice),
    ("squeeze", squeeze),
    ("transpose", transpose),
    ("unsqueeze", unsqueeze),
];

fn concat(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64);
    Some(vec![op.w.node("Concat", &op.wires()).int("axis", axis).one()])
}

fn expand(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, shape] = op.operands else { return None };
    Some(vec![list(op.w, shape).map_or(x.wire, |shape| op.w.op("Expand", &[x.wire, shape]))])
}

fn fill(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, dtype: DType, value: f64);
    let (w, value) = (op.w, op.w.scalar(dtype, value));
    Some(vec![list(w, op.operands.first()?).map_or(value, |shape| w.op("Expand", &[value, shape]))])
}

fn flatten(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64);
    Some(vec![op.w.node("Flatten", &op.wires()).int("axis", axis).one()])
}

fn log_sum_exp(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, reduced: ReducedAxes);
    let [x, axes] = op.operands else { return None };
    let node = op.w.node("ReduceLogSumExp", &[x.wire, list(op.w, axes).unwrap_or(Wire::NONE)]);
    let suits = x.ty.dtype.is_float() && (x.is_open || x.ty.shape.elements() > 0);
    suits.then(|| vec![node.int("keepdims", reduced == ReducedAxes::Keep).one()])
}

fn pad(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, amounts] = op.operands else { return None };
    Some(vec![list(op.w, amounts).map_or(x.wire, |amounts| op.w.op("Pad", &[x.wire, amounts]))])
}

fn pow(op: &Applied) -> Option<Vec<Wire>> {
    let [base, exponent] = op.operands else { return None };
    base.ty.dtype.is_float().then(|| vec![op.w.op("Pow", &[base.wire, op.w.cast(exponent.wire, base.ty.dtype)])])
}

fn random(op: &Applied) -> Option<Vec<Wire>> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "snake_case", deny_unknown_fields)]
    enum Law {
        Uniform { low: f64, high: f64 },
        Normal { mean: f64, deviation: f64 },
    }
    settings!(op, dtype: DType, law: Law, key: u64);
    let (w, zero) = (op.w, op.w.scalar(if dtype == DType::F64 { dtype } else { DType::F32 }, 0.0));
    let like = [list(w, op.operands.first()?).map_or(zero, |shape| w.op("Expand", &[zero, shape]))];
    let node = match law {
        Law::Uniform { low, high } => w.node("RandomUniformLike", &like).float("low", low).float("high", high),
        Law::Normal { mean, deviation } => {
            w.node("RandomNormalLike", &like).float("mean", mean).float("scale", deviation)
        }
    };
    Some(vec![node.one()])
}

fn reduce(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, statistic: String, reduced: ReducedAxes);
    let [x, axes] = op.operands else { return None };
    let counterpart = match statistic.as_str() {
        // Runtimes disagree on what no elements reduce to.
        _ if !x.is_open && x.ty.shape.elements() == 0 => return None,
        "sum" => "ReduceSum",
        "mean" => "ReduceMean",
        "product" => "ReduceProd",
        "max" => "ReduceMax",
        "min" => "ReduceMin",
        _ => return None,
    };
    // The total of a mean may not fit the type, nor the extreme of no elements that a wider type would give.
    let (w, dtype) = (op.w, x.ty.dtype);
    let is_widened = !dtype.is_float() && dtype.size() < 8;
    let data = if is_widened { w.cast(x.wire, DType::I64) } else { x.wire };
    let node = w.node(counterpart, &[data, list(w, axes).unwrap_or(Wire::NONE)]);
    let y = node.int("keepdims", reduced == ReducedAxes::Keep).one();
    Some(vec![match counterpart {
        "ReduceMax" if is_widened => w.op("Max", &[y, w.scalar(DType::I64, dtype.range().0)]),
        "ReduceMin" if is_widened => w.op("Min", &[y, w.scalar(DType::I64, dtype.range().1)]),
        _ => y,
    }])
}

fn reshape(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, zero: ZeroSize);
    let [x, shape] = op.operands else { return None };
    let may_be_empty = zero == ZeroSize::Empty && shape.constant_ints().is_none_or(|sizes| sizes.contains(&0));
    let shape = list(op.w, shape).unwrap_or_else(|| op.w.ints::<i64>([]));
    Some(vec![op.w.node("Reshape", &[x.wire, shape]).flag("allowzero", may_be_empty).one()])
}

fn slice(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, starts, ends, axes, steps] = op.operands else { return None };
    let [starts, ends, axes, steps] = [starts, ends, axes, steps].map(|ints| list(op.w, ints).unwrap_or(Wire::NONE));
    Some(vec![if starts == Wire::NONE { x.wire } else { op.w.op("Slice", &[x.wire, starts, ends, axes, steps]) }])
}

fn squeeze(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, axes] = op.operands else { return None };
    Some(vec![op.w.op("Squeeze", &[x.wire, list(op.w, axes).unwrap_or(Wire::NONE)])])
}

fn transpose(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, order: Vec<i64>);
    let [x] = op.operands else { return None };
    Some(vec![match order[..] {
        [] => op.w.transpose(x.wire, (0..x.rank()).rev()),
        _ => op.w.transpose(x.wire, order.iter().map(|&axis| from_start(axis, x.rank()))),
    }])
}

fn unsqueeze(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, axes] = op.operands else { return None };
    Some(vec![list(op.w, axes).map_or(x.wire, |axes| op.w.op("Unsqueeze", &[x.wire, axes]))])
}

//! Rules for ops that index, sort, count or mask.

use poptorch_ir::{Combine, Order, ReducedAxes};
use poptorch_primitive::ScanKind;
use poptorch_tensor::DType;

use super::primitives::{combining, sorted_positions};
use super::rules::{Applied, Table, from_start, settings};
use super::walk::{Value, list};
use super::writer::Wire;

pub(super) const RULES: Table = &[
    ("arg_extreme", arg_extreme),
    ("argsort", argsort),
    ("gather", |op| gather(op, "Gather")),
    ("gather_elements", |op| gather(op, "GatherElements")),
    ("gather_nd", gather_nd),
    ("nonzero", nonzero),
    ("one_hot", one_hot),
    ("range", range),
    ("scan", scan),
    ("scatter", scatter),
    ("scatter_elements", scatter_elements),
    ("scatter_nd", scatter_nd),
    ("tile", tile),
    ("triangle", triangle),
];

fn index(op: &Applied, indices: &Value) -> Wire {
    op.w.cast(indices.wire, DType::I64)
}

/// `x`, which has one element, with no axes.
fn scalar(op: &Applied, x: &Value, dtype: DType) -> Wire {
    match x.constant().and_then(|value| value.scalars().next()) {
        Some(value) => op.w.scalar(dtype, value),
        None => op.w.cast(if x.rank() == 0 { x.wire } else { op.w.reshape(x.wire, &[]) }, dtype),
    }
}

fn arg_extreme(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64, order: Order, reduced: ReducedAxes);
    let node = op.w.node(if order == Order::Descending { "ArgMax" } else { "ArgMin" }, &op.wires());
    Some(vec![node.int("axis", axis).int("keepdims", reduced == ReducedAxes::Keep).typed(DType::I64)])
}

fn argsort(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64, order: Order);
    let (x, count) = match op.operands {
        [x] => (x, op.w.size(x.wire, from_start(axis, x.rank()))),
        [x, count] => (x, list(op.w, count)?),
        _ => return None,
    };
    Some(vec![sorted_positions(op.w, x.wire, count, axis, order)])
}

fn gather(op: &Applied, counterpart: &'static str) -> Option<Vec<Wire>> {
    settings!(op, axis: i64);
    let [x, indices] = op.operands else { return None };
    Some(vec![op.w.node(counterpart, &[x.wire, index(op, indices)]).int("axis", axis).one()])
}

fn gather_nd(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, batch_axes: usize);
    let [x, indices] = op.operands else { return None };
    let node = op.w.node("GatherND", &[x.wire, index(op, indices)]).int("batch_dims", batch_axes);
    (indices.ty.shape.last() != Some(&0)).then(|| vec![node.one()])
}

fn nonzero(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let x = op.operands.first().filter(|x| x.rank() > 0)?;
    Some(vec![op.w.node("NonZero", &[op.w.cast(x.wire, DType::Bool)]).typed(DType::I64)])
}

/// ONNX's OneHot counts a negative index from the end.
fn one_hot(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let ([indices, classes], w) = (op.operands, op.w) else { return None };
    Some(vec![w.test("Equal", &[w.unsqueeze(index(op, indices), [-1]), w.count_to(scalar(op, classes, DType::I64))])])
}

fn range(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let dtype = match op.results[0].dtype {
        DType::F16 | DType::BF16 => DType::F32,
        dtype if dtype.is_float() || dtype == DType::I32 => dtype,
        _ => DType::I64,
    };
    Some(vec![op.w.op("Range", &op.operands.iter().map(|x| scalar(op, x, dtype)).collect::<Vec<_>>())])
}

fn scan(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, kind: ScanKind, axis: i64);
    let x = op.operands.first().filter(|_| kind == ScanKind::Sum)?;
    Some(vec![op.w.op("CumSum", &[x.wire, op.w.scalar(DType::I64, axis)])])
}

/// With the indexed axis moved to the front, each index is a vector of one for ScatterND.
fn scatter(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64, combine: Combine);
    let ([x, indices, updates], w) = (op.operands, op.w) else { return None };
    let axis = from_start(axis, x.rank());
    let to_front =
        |x: &Value, count| w.transpose(x.wire, (axis..axis + count).chain(0..axis).chain(axis + count..x.rank()));
    let inputs = [to_front(x, 1), w.unsqueeze(index(op, indices), [-1]), to_front(updates, indices.rank())];
    let updated = combining(w.node("ScatterND", &inputs), combine)?;
    Some(vec![w.transpose(updated, (1..=axis).chain([0]).chain(axis + 1..x.rank()))])
}

fn scatter_elements(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, axis: i64, combine: Combine);
    let [x, indices, updates] = op.operands else { return None };
    let node = op.w.node("ScatterElements", &[x.wire, index(op, indices), updates.wire]).int("axis", axis);
    Some(vec![combining(node, combine)?])
}

fn scatter_nd(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, combine: Combine);
    let [x, indices, updates] = op.operands else { return None };
    Some(vec![combining(op.w.node("ScatterND", &[x.wire, index(op, indices), updates.wire]), combine)?])
}

fn tile(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op);
    let [x, repeats] = op.operands else { return None };
    Some(vec![list(op.w, repeats).map_or(x.wire, |repeats| op.w.op("Tile", &[x.wire, repeats]))])
}

fn triangle(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, part: String);
    let [x, diagonal] = op.operands else { return None };
    Some(vec![op.w.node("Trilu", &[x.wire, scalar(op, diagonal, DType::I64)]).int("upper", part == "upper").one()])
}

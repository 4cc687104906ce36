//! Ops that take parts of tensors, or put parts together.
//!
//! Sizes may still be open here, so positions are worked out by ops on shapes, which fold when they are known.

use poptorch_ir::{Builder, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::elementwise::with_number;
use super::{Outputs, one};
use crate::error::Result;
use crate::node::Node;

pub(super) fn concat(n: &mut Node) -> Outputs {
    let (parts, axis) = (n.all_operands()?, n.int("axis")?);
    let axis = n.given("axis", axis)?;
    one(n.concat(&parts, axis))
}

pub(super) fn gather(n: &mut Node) -> Outputs {
    let ([x, indices], axis) = (n.operands()?, n.int("axis")?.unwrap_or(0));
    one(n.gather(x, indices, axis))
}

pub(super) fn slice(n: &mut Node) -> Outputs {
    let ([x], starts, ends) = (n.operands()?, n.list("starts", 1, 10)?, n.list("ends", 2, 10)?);
    let (starts, ends, none) = (n.given("starts", starts)?, n.given("ends", ends)?, n.vector(&[])?);
    let (axes, steps) = (n.list("axes", 3, 10)?, if n.opset < 10 { None } else { n.optional(4) });
    one(n.slice(x, starts, ends, axes.unwrap_or(none), steps.unwrap_or(none)))
}

pub(super) fn split(n: &mut Node) -> Outputs {
    let ([x], axis, count) = (n.operands()?, n.int("axis")?.unwrap_or(0), n.proto.output.len());
    let (shape, axes) = (n.shape(x)?, n.vector(&[axis])?);
    let whole = n.gather(shape, axes, 0)?;
    let sizes = n.list("split", 1, 13)?;
    if n.opset >= 18 && n.int("num_outputs")?.is_some_and(|stated| stated != count as i64) {
        return Err(n.invalid("has a `num_outputs` that is not its number of outputs"));
    }
    // Equal parts are rounded up, and the last takes what is left.
    let rounded_up = with_number(n, Builder::add, whole, count as f64 - 1.0)?;
    let equal = with_number(n, Builder::div, rounded_up, count.max(1) as f64)?;
    let (mut start, mut parts) = (n.vector(&[0])?, Vec::new());
    for part in 0..count as i64 {
        let position = n.vector(&[part])?;
        let size = sizes.map_or(Ok(equal), |sizes| n.gather(sizes, position, 0))?;
        let end = n.add(start, size)?;
        parts.push(n.slice(x, start, end, axes, [])?);
        start = end;
    }
    if sizes.is_some() || n.opset < 18 {
        // Slices clamp, so this reshape is what fails if the parts do not add up to the whole.
        let mark = n.constant(Tensor::scalar(DType::Bool, true));
        let covered = n.expand(mark, start)?;
        n.reshape(covered, whole)?;
    }
    Ok(parts)
}

pub(super) fn pad(n: &mut Node) -> Outputs {
    let ([x], pads) = (n.operands()?, n.list("pads", 1, 11)?);
    let pads = n.given("pads", pads)?;
    n.choice("mode", &["constant"])?;
    let fill = match n.opset {
        ..11 => n.float("value")?.map(|value| n.scalar(value, x)).transpose()?,
        _ => n.optional(2),
    };
    if n.opset >= 18 && n.optional(3).is_some() {
        n.refuse("the input `axes`");
        return Ok(vec![x]);
    }
    if n.graph().constant(pads).is_some_and(|pads| pads.scalars().all(|pad| pad.to_i128() >= 0)) {
        return one(surround(n, x, pads, fill));
    }
    // Negative pads crop. That comes last, as they may take away more than `x` has.
    let added = with_number(n, Builder::max, pads, 0.0)?;
    let (padded, removed) = (surround(n, x, added, fill)?, n.sub(added, pads)?);
    let sides = n.reshape(removed, [2, -1])?;
    let [first, second] = [0_i64, 1].map(|side| n.constant(Tensor::scalar(DType::I64, side)));
    let (starts, after, shape) = (n.gather(sides, first, 0)?, n.gather(sides, second, 0)?, n.shape(padded)?);
    let ends = n.sub(shape, after)?;
    one(n.slice(padded, starts, ends, [], []))
}

fn surround(n: &mut Node, x: TensorId, amounts: TensorId, fill: Option<TensorId>) -> Result<TensorId> {
    let padded = n.pad(x, amounts)?;
    let Some(fill) = fill.filter(|&fill| !n.is_zero(fill)) else { return Ok(padded) };
    let (mark, shape) = (n.constant(Tensor::scalar(DType::Bool, true)), n.shape(x)?);
    let marks = n.expand(mark, shape)?;
    let is_inside = n.pad(marks, amounts)?;
    Ok(n.select(is_inside, padded, fill)?)
}

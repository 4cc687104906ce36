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

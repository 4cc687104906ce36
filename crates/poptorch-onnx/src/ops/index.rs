//! Ops that take parts of tensors, or put parts together.

use super::{Outputs, one};
use crate::node::Node;
use crate::weights::padding_index;

pub(super) fn concat(n: &mut Node) -> Outputs {
    let (parts, axis) = (n.all_operands()?, n.int("axis")?);
    let axis = n.given("axis", axis)?;
    one(n.concat(&parts, axis))
}

pub(super) fn gather(n: &mut Node) -> Outputs {
    let ([x, indices], axis) = (n.operands()?, n.int("axis")?.unwrap_or(0));
    let rows = n.gather(x, indices, axis)?;
    let Some(padding) = padding_index(n.proto).filter(|_| axis == 0) else { return Ok(vec![rows]) };
    // PyTorch gives an embedding's padding row no gradient.
    let padding = n.scalar(padding.into(), indices)?;
    let is_padding = n.equal(indices, padding)?;
    let (is_padding, still) = (n.unsqueeze(is_padding, [-1])?, n.detach(rows)?);
    one(n.select(is_padding, still, rows))
}

pub(super) fn slice(n: &mut Node) -> Outputs {
    let ([x], starts, ends) = (n.operands()?, n.list("starts", 1, 10)?, n.list("ends", 2, 10)?);
    let (starts, ends, none) = (n.given("starts", starts)?, n.given("ends", ends)?, n.vector(&[])?);
    let (axes, steps) = (n.list("axes", 3, 10)?, if n.opset < 10 { None } else { n.optional(4) });
    one(n.slice(x, starts, ends, axes.unwrap_or(none), steps.unwrap_or(none)))
}

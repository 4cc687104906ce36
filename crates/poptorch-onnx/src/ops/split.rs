//! Cutting a tensor into parts: at once, or by way of a sequence, as PyTorch's exporter writes it unoptimised.

use poptorch_ir::{Builder, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::elementwise::with_number;
use super::{Outputs, one};
use crate::error::Result;
use crate::node::Node;

/// The parts of a tensor along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    whole: TensorId,
    axis: i64,
    /// A vector with each part's size. The last part stops at the end of the axis.
    sizes: TensorId,
    own_axis: ReducedAxes,
}

impl Parts {
    fn at(self, n: &mut Node, position: TensorId) -> Result<TensorId> {
        let position = n.reshape(position, [1])?;
        let earlier = n.slice(self.sizes, [0], position, [], [])?;
        let (start, size) = (n.reduce_sum(earlier, [], ReducedAxes::Keep)?, n.gather(self.sizes, position, 0)?);
        let end = n.add(start, size)?;
        let part = n.slice(self.whole, start, end, [self.axis], [])?;
        Ok(if self.own_axis == ReducedAxes::Drop { n.squeeze(part, [self.axis])? } else { part })
    }
}

pub(super) fn split(n: &mut Node) -> Outputs {
    let ([whole], axis, count) = (n.operands()?, n.int("axis")?.unwrap_or(0), n.proto.output.len() as i64);
    let (length, given) = (length_along(n, whole, axis)?, n.list("split", 1, 13)?);
    if n.opset >= 18 && n.int("num_outputs")?.is_some_and(|stated| stated != count) {
        return Err(n.invalid("has a `num_outputs` that is not its number of outputs"));
    }
    let sizes = match given {
        Some(sizes) => n.reshape(sizes, [count])?,
        None => {
            let count = n.vector(&[count])?;
            let size = divide_up(n, length, count)?;
            n.expand(size, count)?
        }
    };
    if given.is_some() || n.opset < 18 {
        let total = n.reduce_sum(sizes, [], ReducedAxes::Keep)?;
        require_equal(n, total, length)?;
    }
    let parts = Parts { whole, axis, sizes, own_axis: ReducedAxes::Keep };
    (0..count).map(|position| n.vector(&[position]).and_then(|position| parts.at(n, position))).collect()
}

/// Only notes how to cut; the parts are made as `SequenceAt` asks for them.
pub(super) fn split_to_sequence(n: &mut Node) -> Outputs {
    let ([whole], axis, given) = (n.operands()?, n.int("axis")?.unwrap_or(0), n.optional(1));
    let own_axis = if n.int("keepdims")? == Some(0) && given.is_none() { ReducedAxes::Drop } else { ReducedAxes::Keep };
    let given = given.unwrap_or_else(|| n.constant(Tensor::scalar(DType::I64, 1_i64)));
    // A scalar is the size of every part and a vector lists them all, but which it is may not be known yet.
    let (length, shape, zero) = (length_along(n, whole, axis)?, n.shape(given)?, n.vector(&[0])?);
    let (rank, wide) = (n.shape(shape)?, n.cast(given, DType::I64)?);
    let (is_scalar, listed) = (n.equal(rank, zero)?, n.reshape(wide, [-1])?);
    let (total, listed_count) = (n.reduce_sum(listed, [], ReducedAxes::Keep)?, n.shape(listed)?);
    let (equal_count, covered) = (divide_up(n, length, total)?, n.select(is_scalar, length, total)?);
    require_equal(n, covered, length)?;
    let count = n.select(is_scalar, equal_count, listed_count)?;
    let parts = Parts { whole, axis, sizes: n.expand(listed, count)?, own_axis };
    let name = n.given("an output", n.proto.output.first())?;
    n.importer.sequences.insert(name, parts);
    Ok(vec![parts.sizes])
}

pub(super) fn sequence_at(n: &mut Node) -> Outputs {
    let [_, position] = n.operands()?;
    let Some(&parts) = n.importer.sequences.get(n.proto.input[0].as_str()) else {
        n.refuse("a sequence that does not come from SplitToSequence");
        return Ok(vec![position]);
    };
    one(parts.at(n, position))
}

fn length_along(n: &mut Node, x: TensorId, axis: i64) -> Result<TensorId> {
    let (shape, axes) = (n.shape(x)?, n.vector(&[axis])?);
    Ok(n.gather(shape, axes, 0)?)
}

/// `length / divisor` rounded up, where a divisor of 0 counts as 1.
fn divide_up(n: &mut Node, length: TensorId, divisor: TensorId) -> Result<TensorId> {
    let divisor = with_number(n, Builder::max, divisor, 1.0)?;
    let sum = n.add(length, divisor)?;
    let rounded = with_number(n, Builder::sub, sum, 1.0)?;
    Ok(n.div(rounded, divisor)?)
}

/// Slices clamp, so this reshape is what fails if the parts do not add up to the whole.
fn require_equal(n: &mut Node, total: TensorId, length: TensorId) -> Result<()> {
    let mark = n.constant(Tensor::scalar(DType::Bool, true));
    let covered = n.expand(mark, total)?;
    Ok(n.reshape(covered, length).map(drop)?)
}

//! Reading and writing single elements by index. Negative indices count from the end.

use poptorch_tensor::{Scalar, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, check_integer, check_rank, check_same_type, check_shape, exactly};
use crate::gather::resolve;
use crate::region::moved;
use crate::{Axis, BinaryOp, Elements, Fault, PrimitiveError, Region};

/// Takes data and indices that differ in size along one axis at most. Each index picks from its own line of the data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GatherElements {
    /// The axis that is indexed.
    pub axis: usize,
}

impl GatherElements {
    /// A gather along `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

impl Rules for GatherElements {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [data, indices] = exactly(inputs)?;
        check_indices(data, self.axis, indices)?;
        Ok(vec![TensorType::new(data.dtype, &indices.shape)])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        if operand == 0 { block.with(self.axis, 0..operands[0].shape[self.axis]) } else { block.clone() }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.try_for_each(|index| {
            let position = resolve(data.read(1, index), operands[0].shape[self.axis])?;
            data.write(2, index, data.read(0, &moved(index, self.axis, position)));
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        true
    }
}

/// What a scatter makes of an element and an update to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Combine {
    /// The update. Of several, the last stays.
    Replace,
    /// Their sum; for booleans, whether either is true.
    Add,
    /// Their product; for booleans, whether both are true.
    Mul,
    /// The greater, or NaN if either is.
    Max,
    /// The lesser, or NaN if either is.
    Min,
}

impl Combine {
    /// The element's new value, before it is rounded to its type.
    pub fn apply(self, old: Scalar, update: Scalar) -> Scalar {
        let op = match self {
            Self::Replace => return update,
            Self::Add => BinaryOp::Add,
            Self::Mul => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        };
        op.apply(old, update).unwrap_or(old)
    }
}

/// Takes data and indices, as a [`GatherElements`] does, and an update for each index. Gives the data with the updates
/// made, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Scatter {
    /// The axis that is indexed.
    pub axis: usize,
    /// How an update is made.
    pub combine: Combine,
}

impl Scatter {
    /// A scatter along `axis`.
    pub fn new(axis: usize, combine: Combine) -> Self {
        Self { axis, combine }
    }
}

impl Rules for Scatter {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [data, indices, updates] = exactly(inputs)?;
        check_indices(data, self.axis, indices)?;
        check_same_type(data.dtype, updates.dtype)?;
        check_shape("the updates", &updates.shape, &indices.shape)?;
        Ok(vec![data.clone()])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        Axis::parallel_except(&operands[0].shape, self.axis)
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        block.with(self.axis, 0..operands[operand].shape[self.axis])
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.for_each(|index| data.write(3, index, data.read(0, index)));
        self.region(operands, 1, block).try_for_each(|index| {
            let target = moved(index, self.axis, resolve(data.read(1, index), operands[0].shape[self.axis])?);
            data.write(3, &target, self.combine.apply(data.read(3, &target), data.read(2, index)));
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        true
    }
}

fn check_indices(data: &TensorType, axis: usize, indices: &TensorType) -> Result<(), PrimitiveError> {
    check_axis(axis, data.shape.rank())?;
    check_integer("an index", indices.dtype)?;
    check_rank("the indices", &indices.shape, data.shape.rank())?;
    check_shape("the indices", &indices.shape, &data.shape.with(axis, indices.shape[axis]))
}

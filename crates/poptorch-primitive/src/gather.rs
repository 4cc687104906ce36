//! Picking slices by index, and its gradient.

use poptorch_tensor::{Scalar, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, check_integer, check_rank, check_shape, exactly};
use crate::expr::{add, check_number};
use crate::region::moved;
use crate::{Elements, Fault, PrimitiveError, Region};

/// Takes the slices of the first input that a vector of indices names. Negative indices count from the end.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Gather {
    /// The axis that is indexed.
    pub axis: usize,
}

impl Gather {
    /// A gather along `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

impl Rules for Gather {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [data, indices] = exactly(inputs)?;
        check_indices(&data.shape, self.axis, indices)?;
        Ok(vec![TensorType::new(data.dtype, data.shape.with(self.axis, indices.shape[0]))])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        match operand {
            0 => block.with(self.axis, 0..operands[0].shape[self.axis]),
            1 => block[self.axis..=self.axis].into(),
            _ => block.clone(),
        }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.try_for_each(|index| {
            let position = resolve(data.read(1, &[index[self.axis]]), operands[0].shape[self.axis])?;
            data.write(2, index, data.read(0, &moved(index, self.axis, position)));
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        true
    }
}

/// Adds each slice of the first input to the slice of a tensor of zeros that a vector of indices names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ScatterAdd {
    /// The axis that is indexed.
    pub axis: usize,
    /// The output's size along that axis.
    pub size: usize,
}

impl ScatterAdd {
    /// A scatter along `axis` into `size` slices.
    pub fn new(axis: usize, size: usize) -> Self {
        Self { axis, size }
    }
}

impl Rules for ScatterAdd {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [updates, indices] = exactly(inputs)?;
        check_number(updates.dtype)?;
        check_indices(&updates.shape, self.axis, indices)?;
        check_shape("the indices", &indices.shape, &[updates.shape[self.axis]])?;
        Ok(vec![TensorType::new(updates.dtype, updates.shape.with(self.axis, self.size))])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        match operand {
            0 => block.with(self.axis, 0..operands[1].shape[0]),
            1 => Region::whole(&operands[1].shape),
            _ => block.clone(),
        }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.for_each(|index| data.write(2, index, Scalar::Int(0)));
        self.region(operands, 0, block).try_for_each(|index| {
            let target = moved(index, self.axis, resolve(data.read(1, &[index[self.axis]]), self.size)?);
            if block[self.axis].contains(&target[self.axis]) {
                data.write(2, &target, add(data.read(2, &target), data.read(0, index)));
            }
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        true
    }
}

fn check_indices(data: &Shape, axis: usize, indices: &TensorType) -> Result<(), PrimitiveError> {
    check_axis(axis, data.rank())?;
    check_integer("an index", indices.dtype)?;
    check_rank("the indices", &indices.shape, 1)
}

/// The position that `index` names in an axis of this `size`.
pub(crate) fn resolve(index: Scalar, size: usize) -> Result<usize, Fault> {
    let index = index.to_i128();
    let position = if index < 0 { index + size as i128 } else { index };
    usize::try_from(position).ok().filter(|&position| position < size).ok_or(Fault::Index { index, size })
}

//! Counting.

use poptorch_tensor::{DType, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::exactly;
use crate::expr::check_number;
use crate::{Elements, Fault, PrimitiveError, Region};

/// Takes nothing, and gives the vector 0, 1, 2 and so on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Iota {
    /// The type to which each number is cast.
    pub dtype: DType,
    /// The vector's length.
    pub count: usize,
}

impl Iota {
    /// The first `count` numbers.
    pub fn new(dtype: DType, count: usize) -> Self {
        Self { dtype, count }
    }
}

impl Rules for Iota {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [] = exactly(inputs)?;
        check_number(self.dtype)?;
        Ok(vec![TensorType::new(self.dtype, [self.count])])
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.for_each(|index| data.write(0, index, (index[0] as i64).into()));
        Ok(())
    }
}

//! The same bits as another type.

use poptorch_tensor::{DType, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{exactly, invalid};
use crate::{Elements, Fault, PrimitiveError, Region};

/// Reads each element's bits as a type of the same size. Any byte but 0 is `true`, and a NaN may lose its payload.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BitCast {
    /// The output's element type.
    pub to: DType,
}

impl BitCast {
    /// A bit cast to the type `to`.
    pub fn new(to: DType) -> Self {
        Self { to }
    }
}

impl Rules for BitCast {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        if x.dtype.size() != self.to.size() {
            let problem = format!("{} and {} differ in size; choose a type of the same size", x.dtype, self.to);
            return Err(invalid("to", problem));
        }
        Ok(vec![TensorType::new(self.to, &x.shape)])
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let bytes = &mut [0; 8][..self.to.size()];
        block.for_each(|index| {
            operands[0].dtype.write(data.read(0, index), bytes);
            data.write(1, index, self.to.read(bytes));
        });
        Ok(())
    }
}

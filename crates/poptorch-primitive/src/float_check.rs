use poptorch_tensor::TensorType;
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_float, check_shape, exactly};
use crate::{Elements, Fault, PrimitiveError, Region};

/// Copies its first input, and stops at a NaN or an infinity that was not handed down.
///
/// The second input, of the same shape, stands for what each element was made from. A NaN there excuses anything,
/// and an infinity excuses an infinity.
///
/// Integers are checked too, for having been narrowed without loss: each must equal what it was made from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FloatCheck {}

impl Rules for FloatCheck {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x, origin] = exactly(inputs)?;
        if !(x.dtype.is_integer() && origin.dtype.is_integer()) {
            check_float("the checked tensor", x.dtype)?;
            check_float("its origin", origin.dtype)?;
        }
        check_shape("its origin", &origin.shape, &x.shape)?;
        Ok(vec![x.clone()])
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.try_for_each(|index| {
            let (x, origin) = (data.read(0, index), data.read(1, index));
            if operands[0].dtype.is_integer() && x.to_i128() != origin.to_i128() {
                return Err(Fault::Overflow { value: origin.to_i128() });
            }
            let origin = origin.to_f64();
            match x.to_f64() {
                made if made.is_nan() && !origin.is_nan() => return Err(Fault::NotANumber),
                made if made.is_infinite() && origin.is_finite() => return Err(Fault::Infinity),
                _ => data.write(2, index, x),
            }
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        true
    }
}

//! A primitive's plain loops on raw memory.

use poptorch_primitive::Elements;
use poptorch_tensor::Scalar;

use crate::call::Call;

/// The elements of a call's operands. Only those in the block's regions may be asked for.
pub(crate) struct RawElements<'a>(&'a Call<'a>);

impl<'a> RawElements<'a> {
    pub(crate) fn new(call: &'a Call<'a>) -> Self {
        Self(call)
    }
}

impl Elements for RawElements<'_> {
    fn read(&self, operand: usize, index: &[usize]) -> Scalar {
        let (start, dtype) = (self.0.address(operand, index.iter().copied()), self.0.types[operand].dtype);
        // SAFETY: the element lies in the block's region.
        dtype.read(unsafe { std::slice::from_raw_parts(start, dtype.size()) })
    }

    fn write(&mut self, operand: usize, index: &[usize], value: Scalar) {
        let (start, dtype) = (self.0.address(operand, index.iter().copied()), self.0.types[operand].dtype);
        // SAFETY: the element lies in the block's region.
        dtype.write(value, unsafe { std::slice::from_raw_parts_mut(start, dtype.size()) });
    }
}

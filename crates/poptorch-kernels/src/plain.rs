//! A primitive's plain loops on raw memory.

use poptorch_primitive::{Elements, Layout};
use poptorch_tensor::{Scalar, TensorType};

pub(crate) struct RawElements<'a> {
    types: &'a [TensorType],
    layouts: &'a [Layout],
    pointers: &'a [*mut u8],
}

impl<'a> RawElements<'a> {
    /// # Safety
    /// Every element that is asked for must be valid to read or write.
    pub(crate) unsafe fn new(types: &'a [TensorType], layouts: &'a [Layout], pointers: &'a [*mut u8]) -> Self {
        Self { types, layouts, pointers }
    }

    fn place(&self, operand: usize, index: &[usize]) -> (*mut u8, usize) {
        let size = self.types[operand].dtype.size();
        (self.pointers[operand].wrapping_offset(self.layouts[operand].position(index) * size as isize), size)
    }
}

impl Elements for RawElements<'_> {
    fn read(&self, operand: usize, index: &[usize]) -> Scalar {
        let (start, size) = self.place(operand, index);
        // SAFETY: promised to `new`.
        self.types[operand].dtype.read(unsafe { std::slice::from_raw_parts(start, size) })
    }

    fn write(&mut self, operand: usize, index: &[usize], value: Scalar) {
        let (start, size) = self.place(operand, index);
        // SAFETY: promised to `new`.
        self.types[operand].dtype.write(value, unsafe { std::slice::from_raw_parts_mut(start, size) });
    }
}

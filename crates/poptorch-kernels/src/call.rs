use std::ops::Range;

use poptorch_primitive::{Layout, Region};
use poptorch_tensor::TensorType;

use crate::gemm::Packed;
use crate::{Packing, Scratch};

/// Everything that a kernel is given to run one block.
///
/// It is made only by [`Kernel::run`](crate::Kernel::run), whose caller vouches for the memory behind it. A function
/// that takes one may rely on those promises.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) block: &'a Region,
    pub(crate) types: &'a [TensorType],
    pub(crate) layouts: &'a [Layout],
    pub(crate) pointers: &'a [*mut u8],
    pub(crate) scratch: Scratch,
    /// The second operand once more, if the caller has it packed.
    pub(crate) packed: Option<(&'a Packing, *const u8)>,
}

impl<'a> Call<'a> {
    pub(crate) fn strides(&self, operand: usize) -> &'a [isize] {
        self.layouts[operand].strides()
    }

    /// The packed factor for some columns, from a step of the depth on, if there is one that can be cut there.
    pub(crate) fn packed_from(&self, columns: &Range<usize>, step: usize) -> Option<Packed> {
        self.packed.and_then(|(packing, start)| packing.from(start, columns, step))
    }

    /// The address of an operand's element, which may lie outside the operand. Missing indices are zero.
    #[inline]
    pub(crate) fn address<T>(&self, operand: usize, index: impl IntoIterator<Item = usize>) -> *mut T {
        let steps = index.into_iter().zip(self.strides(operand)).map(|(at, stride)| at as isize * stride);
        let position = self.layouts[operand].offset() + steps.sum::<isize>();
        self.pointers[operand].wrapping_offset(position * self.types[operand].dtype.size() as isize).cast()
    }

    /// The address of the first element of `region`.
    #[inline]
    pub(crate) fn corner<T>(&self, operand: usize, region: &[Range<usize>]) -> *mut T {
        self.address(operand, region.iter().map(|range| range.start))
    }
}

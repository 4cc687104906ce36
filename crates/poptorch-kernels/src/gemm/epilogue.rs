//! Takes finished sums through a contraction's expression to its outputs.

use std::ops::Range;

use crate::Scratch;
use crate::call::Call;
use crate::lanes::{Loop, Machine, Plane, Routine};
use crate::nest::{MAX_OPERANDS, Nest};
use crate::simd::Simd;

/// The operands of a contraction after its factors, seen as matrices. The routine's first argument is the sums.
pub(crate) struct Epilogue<'a> {
    machine: Machine<'a>,
    corners: [*mut u8; MAX_OPERANDS],
    outer_rows: Nest<MAX_OPERANDS>,
    inner_rows: Loop,
    columns: Loop,
}

impl<'a> Epilogue<'a> {
    /// A matrix that starts at `corner`. Its rows are loops over axes, each given as the axis, a count and a step.
    pub(crate) fn new<S: Simd>(
        routine: &'a Routine,
        call: &Call,
        corner: &[usize],
        rows: impl IntoIterator<Item = (usize, usize, usize)>,
        column_axis: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let level = |(axis, count, step): (usize, usize, usize)| {
            let strides = call.layouts[2..].iter().map(|layout| layout.strides()[axis] * step as isize);
            Loop::new(count, std::iter::once(0).chain(strides))
        };
        let mut corners = [std::ptr::null_mut(); MAX_OPERANDS];
        (1..routine.operands()).for_each(|at| corners[at] = call.address(at + 1, corner.iter().copied()));
        let mut outer_rows: Nest<MAX_OPERANDS> = rows.into_iter().map(level).collect();
        let (inner_rows, mut columns) = (outer_rows.pop(), level((column_axis, 0, 1)));
        columns.strides[0] = 1;
        Self { machine: Machine::new::<S>(routine, scratch), corners, outer_rows, inner_rows, columns }
    }

    /// Whether the outputs are stored down the rows, so that sums are best handed over in tall strips.
    pub(super) fn is_crosswise(&self) -> bool {
        self.inner_rows.strides[self.machine.routine().operands() - 1] == 1
    }

    /// # Safety
    /// `sums` holds these rows and columns, and each operand is valid there.
    pub(super) unsafe fn finish<S: Simd>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: *mut f32,
        pitch: usize,
    ) {
        let (mut run, across) = (self.inner_rows, Loop { size: columns.len(), ..self.columns });
        run.strides[0] = pitch as isize;
        let mut row = rows.start;
        while row < rows.end {
            let (mut offsets, within) =
                (self.outer_rows.offsets(row / self.inner_rows.size), row % self.inner_rows.size);
            for (at, offset) in offsets[..self.machine.routine().operands()].iter_mut().enumerate() {
                *offset += within as isize * run.strides[at] + columns.start as isize * across.strides[at];
            }
            let mut corners = self.machine.routine().moved(&self.corners, &offsets);
            corners[0] = sums.wrapping_add((row - rows.start) * pitch).cast();
            run.size = (self.inner_rows.size - within).min(rows.end - row);
            // SAFETY: promised by the caller.
            unsafe { self.machine.map_plane(simd, Plane { corners: &corners, rows: &run, columns: &across }) };
            row += run.size;
        }
    }
}

//! Takes finished sums through a contraction's expression to its outputs.

use std::ops::Range;

use super::ahead::Ahead;
use super::finish::{Finish, Matrix};
use crate::Scratch;
use crate::call::Call;
use crate::lanes::{Loop, Machine, Plane, Routine};
use crate::nest::{MAX_OPERANDS, Nest};
use crate::simd::Simd;

/// The operands of a contraction after its factors, seen as matrices. The routine's first argument is the sums.
pub(crate) struct Epilogue<'a> {
    machine: Machine<'a>,
    shape: Matrices,
}

struct Matrices {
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
        (1..routine.dtypes().len()).for_each(|at| corners[at] = call.address(at + 1, corner.iter().copied()));
        let mut outer_rows: Nest<MAX_OPERANDS> = rows.into_iter().map(level).collect();
        let (inner_rows, mut columns) = (outer_rows.pop(), level((column_axis, 0, 1)));
        columns.strides[0] = 1;
        Self {
            machine: Machine::new::<S>(routine, scratch),
            shape: Matrices { corners, outer_rows, inner_rows, columns },
        }
    }

    /// The same work for tiles in registers, if it is simple enough and the rows are evenly spaced.
    pub(crate) fn in_registers(&self) -> Option<Finish> {
        let (routine, Matrices { corners, outer_rows, inner_rows, columns }) = (self.machine.routine(), &self.shape);
        let matrix =
            |at: usize| Matrix { start: corners[at].cast(), down: inner_rows.strides[at], across: columns.strides[at] };
        let links = routine.as_chain().filter(|_| outer_rows.levels().is_empty())?;
        Finish::new(links, matrix, matrix(routine.dtypes().len() - 1))
    }

    /// Whether the outputs are stored down the rows, so that sums are best handed over in tall strips.
    pub(super) fn is_crosswise(&self) -> bool {
        self.shape.inner_rows.strides[self.machine.routine().dtypes().len() - 1] == 1
    }

    /// Has each row prefetch the operands of the next.
    pub(super) fn fetch_for_itself(&mut self) {
        self.machine.fetches = true;
    }

    /// Asks for the operands of these rows and columns.
    pub(crate) fn look_ahead(&self, rows: Range<usize>, columns: Range<usize>, ahead: &mut Ahead) {
        let dtypes = self.machine.routine().dtypes();
        for (run, corners) in self.shape.runs(self.machine.routine(), rows, columns.start) {
            for (at, corner) in corners[..dtypes.len()]
                .iter()
                .enumerate()
                .filter(|&(at, corner)| at > 0 && !corners[..at].contains(corner))
            {
                let (down, across) =
                    ((run.len(), self.shape.inner_rows.strides[at]), (columns.len(), self.shape.columns.strides[at]));
                let ((length, 1), (count, stride @ 1..)) = (if down.1 == 1 { (down, across) } else { (across, down) })
                else {
                    continue;
                };
                let size = dtypes[at].size();
                (0..count as isize)
                    .for_each(|line| ahead.run(corner.wrapping_offset(line * stride * size as isize), length * size));
            }
        }
    }

    /// # Safety
    /// `sums` holds these rows and columns, and each operand is valid there.
    pub(crate) unsafe fn finish<S: Simd>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: *mut f32,
        pitch: usize,
    ) {
        let (mut down, across) = (self.shape.inner_rows, Loop { size: columns.len(), ..self.shape.columns });
        down.strides[0] = pitch as isize;
        for (run, mut corners) in self.shape.runs(self.machine.routine(), rows.clone(), columns.start) {
            (corners[0], down.size) = (sums.wrapping_add((run.start - rows.start) * pitch).cast(), run.len());
            // SAFETY: promised by the caller.
            unsafe { self.machine.map_plane(simd, Plane { corners: &corners, rows: &down, columns: &across }) };
        }
    }
}

impl Matrices {
    /// Cuts `rows` into runs that are evenly spaced in every operand, and gives each with its corners.
    fn runs(
        &self,
        routine: &Routine,
        mut rows: Range<usize>,
        column: usize,
    ) -> impl Iterator<Item = (Range<usize>, [*mut u8; MAX_OPERANDS])> {
        std::iter::from_fn(move || {
            let (first, length) = (rows.clone().next()?, self.inner_rows.size);
            let (mut offsets, within) = (self.outer_rows.offsets(first / length), first % length);
            for (at, offset) in offsets[..routine.dtypes().len()].iter_mut().enumerate() {
                *offset += within as isize * self.inner_rows.strides[at] + column as isize * self.columns.strides[at];
            }
            rows.start = rows.end.min(first + length - within);
            Some((first..rows.start, routine.moved(&self.corners, &offsets)))
        })
    }
}

//! Takes filters to the points.

use std::ops::Range;

use super::stack::Stack;
use super::transform::{Evaluate, Transform};
use super::{Direction, TAPS};
use crate::call::Call;
use crate::gemm::{Ahead, parts};
use crate::simd::{Simd, memory};

/// The filters as a matrix of squares of taps, with a row for each channel that is summed.
pub(super) struct Weights {
    start: *const f32,
    row_stride: isize,
    column_stride: isize,
    tap_strides: [isize; 2],
    /// An input's gradient meets the taps in reverse.
    is_flipped: bool,
}

impl Weights {
    pub(super) fn new(call: &Call, direction: Direction) -> Self {
        let (strides, is_flipped) = (call.strides(1), direction == Direction::InputGrad);
        Self {
            start: call.address(1, []),
            row_stride: strides[usize::from(!is_flipped)],
            column_stride: strides[usize::from(is_flipped)],
            tap_strides: [strides[2], strides[3]],
            is_flipped,
        }
    }

    /// # Safety
    /// These rows and columns lie in the block's region. `to` has room for them, and `spare` for the taps of as many
    /// of its rows as a vector has lanes.
    pub(super) unsafe fn transform<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        to: Stack,
        spare: *mut f32,
    ) {
        let pitch = to.pitch as isize;
        let (first_tap, tap_step) = if self.is_flipped { ((TAPS - 1) * to.pitch, -pitch) } else { (0, pitch) };
        for part in parts(rows.clone(), S::LANES) {
            // SAFETY: promised by the caller.
            unsafe { self.rearrange(simd, &part, &columns, spare, to.pitch) };
            let (to, height, vectors) =
                (to.from(part.start - rows.start, 0), part.len(), columns.len().div_ceil(S::LANES));
            simd.compile(
                #[inline(always)]
                move || {
                    for row in 0..height {
                        for vector in 0..vectors {
                            let taps = spare.wrapping_add(row * TAPS * to.pitch + first_tap + vector * S::LANES);
                            let to = to.from(row, vector * S::LANES);
                            <Evaluate as Transform<3, _>>::square(
                                simd,
                                #[inline(always)]
                                // SAFETY: the taps were put there above.
                                |down, across| unsafe {
                                    simd.load(taps.offset((down * 3 + across) as isize * tap_step))
                                },
                                #[inline(always)]
                                // SAFETY: promised by the caller.
                                |down, across, value| unsafe { simd.store(to.point(down, across), value) },
                            );
                        }
                    }
                },
            );
        }
    }

    /// Asks for these rows and columns, if they are stored in runs.
    pub(super) fn look_ahead(&self, rows: Range<usize>, columns: Range<usize>, ahead: &mut Ahead) {
        let bytes = |count: usize| count * TAPS * size_of::<f32>();
        if self.row_stride == TAPS as isize {
            columns.for_each(|column| ahead.run(self.address(rows.start, column), bytes(rows.len())));
        } else if self.column_stride == TAPS as isize {
            rows.for_each(|row| ahead.run(self.address(row, columns.start), bytes(columns.len())));
        }
    }

    /// Stores each tap of each row as whole vectors of the columns, `pitch` apart.
    unsafe fn rearrange<S: Simd>(
        &self,
        simd: S,
        rows: &Range<usize>,
        columns: &Range<usize>,
        to: *mut f32,
        pitch: usize,
    ) {
        let (stride, width, are_taps_in_runs) = (self.column_stride, columns.len(), self.tap_strides == [3, 1]);
        let (corner, height) = (self.address(rows.start, columns.start), rows.len());
        simd.compile(
            #[inline(always)]
            // SAFETY: promised to `transform`.
            move || unsafe {
                if are_taps_in_runs && self.row_stride == TAPS as isize {
                    return memory::transpose(simd, (corner, stride), (height * TAPS, width), (to, pitch));
                }
                // The ninth tap is not worth a square of its own.
                let in_squares = if S::LANES > TAPS { TAPS } else { TAPS - 1 };
                for row in 0..height {
                    let (from, to) = (corner.offset(row as isize * self.row_stride), to.add(row * TAPS * pitch));
                    if are_taps_in_runs {
                        memory::transpose(simd, (from, stride), (in_squares, width), (to, pitch));
                    }
                    for tap in if are_taps_in_runs { in_squares } else { 0 }..TAPS {
                        let offset =
                            (tap / 3) as isize * self.tap_strides[0] + (tap % 3) as isize * self.tap_strides[1];
                        memory::gather(simd, from.offset(offset), stride, width, to.add(tap * pitch));
                    }
                }
            },
        );
    }

    fn address(&self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_offset(row as isize * self.row_stride + column as isize * self.column_stride)
    }
}

//! The product behind depthwise convolutions, in which each column has a left factor of its own.
//!
//! Those factors lie side by side, a channel apart, so a vector holds several columns of both factors.

use super::{Epilogue, Factor, parts};
use crate::Scratch;
use crate::simd::{MAX_LANES, Simd, memory};

/// With two vectors to a row, the sums and the right factor fill the registers of AVX2.
const TILE_ROWS: usize = 5;
/// The columns that are worked on at once. The epilogue keeps its broadcast operands for no more.
const GROUP: usize = 256;
/// The sums that go through the epilogue at once; they fit the first-level cache.
const STRIP_SUMS: usize = 4096;
/// The steps of the depth that every tile of a strip takes before the next ones, while they are in cache.
const STRETCH: usize = 64;

/// Enough for any product of at most these sizes, with the lists of offsets of both factors.
pub(crate) fn scratch_bytes(rows: usize, columns: usize, depth: usize) -> usize {
    let packed = STRETCH.min(depth) * GROUP.min(columns).next_multiple_of(MAX_LANES);
    let lists = [rows, columns, depth, depth, STRETCH].map(Scratch::bytes_of::<isize>);
    [STRIP_SUMS, packed].map(Scratch::bytes_of::<f32>).into_iter().chain(lists).sum()
}

/// As [`Gemm::multiply`](super::Gemm::multiply), but the left factor of each column lies `apart` from the last one's.
///
/// # Safety
/// All the factors are valid to read, and the epilogue's operands as it requires. `scratch` holds what is left of
/// [`scratch_bytes`] after the factors' lists.
pub(crate) unsafe fn multiply<S: Simd>(
    simd: S,
    (left, apart): (Factor, isize),
    right: Factor,
    epilogue: &mut Epilogue,
    mut scratch: Scratch,
) {
    let (columns, depth, right_apart) = (right.outer.len(), left.depth.len(), right.outer.step.unwrap_or(0));
    let sums = scratch.take::<f32>(STRIP_SUMS);
    let packed = scratch.take::<f32>(STRETCH.min(depth) * GROUP.min(columns).next_multiple_of(MAX_LANES));
    // SAFETY: the list was taken from the scratch just now.
    let packed_depth = unsafe { std::slice::from_raw_parts_mut(scratch.take::<isize>(STRETCH), STRETCH) };
    for group in parts(0..columns, GROUP) {
        let pitch = group.len().next_multiple_of(S::LANES);
        let first_right = right.start.wrapping_offset(right.outer.list[group.start]);
        (0..).zip(packed_depth.iter_mut()).for_each(|(step, offset)| *offset = step * pitch as isize);
        for strip in parts(0..left.outer.len(), STRIP_SUMS / pitch / TILE_ROWS * TILE_ROWS) {
            // A product with no depth still has one stretch, which stores its zeros.
            for steps in parts(0..depth.max(1), STRETCH).map(|steps| steps.start..steps.end.min(depth)) {
                let mut right = (first_right, &right.depth.list[steps.clone()]);
                if right_apart != 1 {
                    if strip.start == 0 || depth > STRETCH {
                        // SAFETY: these steps of the group lie in the factor, and `packed` has room for a stretch.
                        unsafe { pack(simd, right, right_apart, group.len(), packed) };
                    }
                    right = (packed.cast_const(), &packed_depth[..steps.len()]);
                }
                let stretch = Stretch {
                    left: left.start.wrapping_offset(group.start as isize * apart),
                    rows: &left.outer.list[strip.clone()],
                    depth: &left.depth.list[steps.clone()],
                    apart,
                    right,
                    columns: group.len(),
                    sums,
                    continues: steps.start > 0,
                };
                simd.compile(
                    #[inline(always)]
                    // SAFETY: the stretch lies in the factors, and a strip of whole tiles fits `sums`.
                    || unsafe { stretch.run(simd) },
                );
            }
            // SAFETY: `sums` holds the strip.
            unsafe { epilogue.finish(simd, strip, group.clone(), sums, pitch) };
        }
    }
}

unsafe fn pack<S: Simd>(simd: S, (start, depth): (*const f32, &[isize]), apart: isize, columns: usize, to: *mut f32) {
    simd.compile(
        #[inline(always)]
        || {
            for (step, &offset) in depth.iter().enumerate() {
                let row = to.wrapping_add(step * columns.next_multiple_of(S::LANES));
                // SAFETY: promised by the caller.
                unsafe { memory::gather(simd, start.wrapping_offset(offset), apart, columns, row) };
            }
        },
    );
}

/// Some steps of the depth, for a strip of rows and a group of columns.
struct Stretch<'a> {
    left: *const f32,
    rows: &'a [isize],
    depth: &'a [isize],
    apart: isize,
    /// Its first column, and the offset of each step. Columns are neighbours.
    right: (*const f32, &'a [isize]),
    columns: usize,
    sums: *mut f32,
    continues: bool,
}

impl Stretch<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let in_pairs = if self.apart == 1 { self.columns / (2 * S::LANES) * 2 * S::LANES } else { 0 };
        for first_row in (0..self.rows.len()).step_by(TILE_ROWS) {
            // SAFETY: promised to `multiply`.
            unsafe {
                for column in (0..in_pairs).step_by(2 * S::LANES) {
                    self.tile::<S, 2>(simd, first_row, column, 1, S::LANES);
                }
                for column in (in_pairs..self.columns).step_by(S::LANES) {
                    self.tile::<S, 1>(simd, first_row, column, self.apart, S::LANES.min(self.columns - column));
                }
            }
        }
    }

    /// Each vector has so many `lanes` in use.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn tile<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        first_row: usize,
        column: usize,
        apart: isize,
        lanes: usize,
    ) {
        // A short tile repeats its last row.
        let row = |number: usize| self.rows[(first_row + number).min(self.rows.len() - 1)] + column as isize * apart;
        let left: [_; TILE_ROWS] = std::array::from_fn(|number| self.left.wrapping_offset(row(number)));
        let (right, pitch) = (self.right.0.wrapping_add(column), self.columns.next_multiple_of(S::LANES));
        let place = |row: usize, vector: usize| (first_row + row) * pitch + column + vector * S::LANES;
        let mut tile = [[simd.splat(0.0); VECTORS]; TILE_ROWS];
        // SAFETY: promised to `multiply`.
        unsafe {
            if self.continues {
                for row in 0..TILE_ROWS {
                    for vector in 0..VECTORS {
                        tile[row][vector] = simd.load(self.sums.add(place(row, vector)));
                    }
                }
            }
            for (&step, &right_step) in self.depth.iter().zip(self.right.1) {
                for vector in 0..VECTORS {
                    let along = (vector * S::LANES) as isize;
                    let factor = memory::load(simd, right.wrapping_offset(right_step + along), 1, lanes);
                    for row in 0..TILE_ROWS {
                        let value = memory::load(simd, left[row].wrapping_offset(step + along * apart), apart, lanes);
                        tile[row][vector] = simd.mul_add(value, factor, tile[row][vector]);
                    }
                }
            }
            for row in 0..TILE_ROWS {
                for vector in 0..VECTORS {
                    simd.store(self.sums.add(place(row, vector)), tile[row][vector]);
                }
            }
        }
    }
}

//! A matrix for each point, and their products.

use super::transform::POINTS;
use crate::cpu::TILE_ROWS;
use crate::gemm::{Ahead, Tile};
use crate::simd::{MAX_LANES, Simd};

/// A matrix for each of the 36 points, in scratch. Rows are whole vectors, and there is an even number of them.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub(super) start: *mut f32,
    pub(super) pitch: usize,
    /// The distance from one matrix to the next.
    step: usize,
}

/// The left factors of a stack of products. Element `(i, k)` of each is at `i * row_step + depth[k]`.
pub(super) struct Left<'a> {
    pub(super) stack: Stack,
    pub(super) rows: usize,
    pub(super) row_step: usize,
    pub(super) depth: &'a [isize],
}

impl Stack {
    /// A stack that has no place yet.
    pub(super) fn shaped(rows: usize, pitch: usize) -> Self {
        // A transform touches every matrix at once. An odd number of lines apart, they fall in different cache sets.
        let step = (rows.next_multiple_of(2) * pitch).next_multiple_of(MAX_LANES) | MAX_LANES;
        Self { start: std::ptr::null_mut(), pitch, step }
    }

    pub(super) fn floats(self) -> usize {
        POINTS * POINTS * self.step
    }

    /// One of several stacks that follow this one.
    pub(super) fn nth(self, number: usize) -> Self {
        Self { start: self.start.wrapping_add(number * self.floats()), ..self }
    }

    /// The same matrices from a row and a column on.
    #[inline(always)]
    pub(super) fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.pitch + column), ..self }
    }

    /// The start of one point's matrix.
    #[inline(always)]
    pub(super) fn point(self, down: usize, across: usize) -> *mut f32 {
        self.start.wrapping_add((down * POINTS + across) * self.step)
    }

    /// Stores the products at every point, or adds to those of an earlier part of the depth if it `continues`.
    ///
    /// # Safety
    /// The three stacks hold these rows, this depth and `columns`, which fit a register tile.
    pub(super) unsafe fn multiply<S: Simd>(
        self,
        simd: S,
        left: &Left,
        (right, columns): (Self, usize),
        continues: bool,
        ahead: &mut Ahead,
    ) {
        let (bursts, tiles) = (ahead.drain(), POINTS * POINTS * left.rows.div_ceil(TILE_ROWS));
        let each = bursts.len().div_ceil(tiles.max(1)).max(1);
        let (mut bursts, interval) = (bursts.chunks(each), (left.depth.len() / 4 / each).max(1));
        for point in 0..POINTS * POINTS {
            let mut first = 0;
            while first < left.rows {
                // Two rows alone have too few sums to keep the multipliers busy.
                let rows = match left.rows - first {
                    7 | 8 => 4,
                    rest => rest.min(TILE_ROWS),
                };
                let start = left.stack.point(0, point).wrapping_add(first * left.row_step).cast_const();
                let tile = Tile {
                    left: std::array::from_fn(|row| start.wrapping_add(row.min(rows - 1) * left.row_step)),
                    depth: left.depth,
                    right: right.point(0, point),
                    right_step: right.pitch as isize,
                    sums: self.from(first, 0).point(0, point),
                    pitch: self.pitch,
                    continues,
                    ahead: bursts.next().unwrap_or_default(),
                    interval,
                };
                // SAFETY: promised by the caller; a short tile repeats its last row, and starts at an even one.
                unsafe { tile.multiply(simd, rows, columns.div_ceil(S::LANES)) };
                first += rows;
            }
        }
    }
}

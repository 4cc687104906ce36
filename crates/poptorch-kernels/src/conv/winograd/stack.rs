//! A matrix for each point, and their products.

use super::transform::POINTS;
use crate::cpu::TILE_ROWS;
use crate::gemm::{Ahead, Tiles, tile_rows};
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
        let mut ahead = ahead.drain(POINTS * POINTS * left.rows.div_ceil(TILE_ROWS), left.depth.len());
        // A few points at a time, whose right factors stay in the first-level cache from one row of tiles to the next.
        for down in 0..POINTS {
            for rows in tile_rows(0..left.rows) {
                let start = left.stack.point(down, 0).wrapping_add(rows.start * left.row_step).cast_const();
                let tiles = Tiles {
                    in_pairs: false,
                    stacked_rows: None,
                    left: std::array::from_fn(|row| start.wrapping_add(row.min(rows.len() - 1) * left.row_step)),
                    depth: left.depth,
                    right: right.point(down, 0),
                    right_step: right.pitch as isize,
                    sums: self.from(rows.start, 0).point(down, 0),
                    pitch: self.pitch,
                    continues,
                    count: POINTS,
                    moves: [left.stack.step, right.step, self.step],
                    finish: None,
                };
                // SAFETY: promised by the caller; a short tile repeats its last row, and starts at an even one.
                unsafe { tiles.multiply(simd, rows.len(), columns.div_ceil(S::LANES), &mut ahead) };
            }
        }
    }
}

//! Copies parts of the factors into the order in which tiles read them.

use super::{Factor, parts};
use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::nest::Offsets;
use crate::simd::{Simd, memory};

/// The rows of a left factor that are packed at once: whole tiles, and whole cache lines.
pub(super) const PACKED_ROWS: usize = 48;

/// The right factor as panels, each as wide as a tile and stored one step of the depth after another.
pub(super) struct Panels {
    pub(super) columns: usize,
    start: *const f32,
    panel_step: usize,
    /// The distance between steps of the depth, if the factor is read where it lies.
    unpacked_step: Option<isize>,
}

impl Panels {
    /// Packs `right`, unless that would gain nothing for a left factor of `rows`.
    ///
    /// # Safety
    /// The factor is valid to read, and `packed` has room for it, padded to whole tiles.
    pub(super) unsafe fn new<S: Simd>(simd: S, right: Factor, rows: usize, packed: *mut f32) -> Self {
        let (columns, depth, tile) = (right.outer.len(), right.depth.len(), tile_vectors(S::LANES) * S::LANES);
        let (stride, corner) = (right.outer.step.unwrap_or(0), right.start.wrapping_offset(right.outer.list[0]));
        if let (1, Some(step), Some(&first)) = (stride, right.depth.step, right.depth.list.first())
            && columns.is_multiple_of(S::LANES)
            && (rows <= TILE_ROWS || step.unsigned_abs() <= tile)
        {
            return Self { columns, start: corner.wrapping_offset(first), panel_step: tile, unpacked_step: Some(step) };
        }
        let panels =
            || parts(0..columns, tile).map(|panel| (panel.start, panel.len(), panel.len().next_multiple_of(S::LANES)));
        simd.compile(
            #[inline(always)]
            // SAFETY: promised by the caller.
            || unsafe {
                if stride.abs() > 1 && right.depth.step == Some(1) && depth > 0 {
                    for (first, width, pitch) in panels() {
                        let from = corner.wrapping_offset(first as isize * stride + right.depth.list[0]);
                        memory::transpose(simd, (from, stride), (depth, width), (packed.add(first * depth), pitch));
                    }
                    return;
                }
                for (step, &offset) in right.depth.list.iter().enumerate() {
                    for (first, width, pitch) in panels() {
                        let from = corner.wrapping_offset(first as isize * stride + offset);
                        memory::gather(simd, from, stride, width, packed.add(first * depth + step * pitch));
                    }
                }
            },
        );
        Self { columns, start: packed, panel_step: tile * depth, unpacked_step: None }
    }

    /// The start of a panel that is `width` wide, and the distance between its steps.
    #[inline(always)]
    pub(super) fn panel(&self, number: usize, width: usize) -> (*const f32, isize) {
        (self.start.wrapping_add(number * self.panel_step), self.unpacked_step.unwrap_or(width as isize))
    }
}

/// Stores each tile's rows side by side, one step of the depth after another.
///
/// # Safety
/// The factor is valid to read, and its rows, at most [`PACKED_ROWS`], are neighbours. `packed` has room for that many.
pub(super) unsafe fn left<'a>(left: Factor<'a>, packed_depth: Offsets<'a>, packed: *mut f32) -> Factor<'a> {
    let (rows, depth) = (left.outer.len(), left.depth.len());
    let whole = rows / TILE_ROWS * TILE_ROWS;
    for (step, &offset) in left.depth.list.iter().enumerate() {
        // SAFETY: promised by the caller.
        unsafe {
            let (from, to) = (left.start.wrapping_offset(left.outer.list[0] + offset), packed.add(step * TILE_ROWS));
            for row in (0..whole).step_by(TILE_ROWS) {
                to.add(row * depth).copy_from_nonoverlapping(from.add(row), TILE_ROWS);
            }
            (whole..rows).for_each(|row| *to.add(whole * depth + row - whole) = *from.add(row));
        }
    }
    Factor { start: packed, outer: left.outer, depth: packed_depth.slice(0..depth) }
}

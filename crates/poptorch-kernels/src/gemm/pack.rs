//! Copies parts of the factors into the order in which tiles read them.

use std::cell::OnceCell;
use std::ops::Range;

use super::ahead::{Ahead, Share};
use super::{Factor, parts};
use crate::Scratch;
use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::nest::Offsets;
use crate::simd::{Simd, math, memory};

/// The rows of a left factor that are packed at once: whole tiles, and whole cache lines.
pub(super) const PACKED_ROWS: usize = 48;

/// The steps that are left empty after each panel, so that panels start in different sets of the cache.
pub(super) const PANEL_GAP: usize = 1;
/// The steps that are copied to one panel before the next: few enough that each is a stream to the prefetcher.
const STEPS_AT_ONCE: usize = 8;

/// A whole right factor that was packed earlier, in panels that are each as wide as its whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    pub(crate) start: *const f32,
    pub(crate) panel_step: usize,
    /// The step of the depth at which the product begins.
    pub(crate) first_step: usize,
}

impl Packed {
    /// The `columns`, which start a panel, from a `step` of the depth on.
    pub(super) fn panels<S: Simd>(self, columns: &Range<usize>, step: usize) -> Panels {
        let tile = tile_vectors(S::LANES) * S::LANES;
        let start = self.start.wrapping_add(columns.start / tile * self.panel_step);
        Panels { first_step: self.first_step + step, ..Panels::packed(start, columns.len(), self.panel_step) }
    }

    /// Asks for a share of the steps of each panel.
    pub(super) fn look_ahead<S: Simd>(
        self,
        columns: &Range<usize>,
        depth: &Range<usize>,
        share: Share,
        ahead: &mut Ahead,
    ) {
        let (tile, steps) = (tile_vectors(S::LANES) * S::LANES, share.range(depth.len()));
        let panels = self.panels::<S>(columns, depth.start + steps.start);
        for (number, panel) in parts(0..columns.len(), tile).enumerate() {
            let width = panel.len().next_multiple_of(S::LANES);
            ahead.run(panels.panel(number, width).0, steps.len() * width * size_of::<f32>());
        }
    }
}

/// The right factor as panels, each as wide as a tile and stored one step of the depth after another.
pub(super) struct Panels {
    pub(super) columns: usize,
    start: *const f32,
    pub(super) panel_step: usize,
    /// The steps at the start of each panel that are passed over.
    first_step: usize,
    /// The distance between steps of the depth, if the factor is read where it lies.
    unpacked_step: Option<isize>,
    are_finite: OnceCell<bool>,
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
            return Self {
                columns,
                start: corner.wrapping_offset(first),
                panel_step: tile,
                first_step: 0,
                unpacked_step: Some(step),
                are_finite: OnceCell::new(),
            };
        }
        let panels = move || {
            parts(0..columns, tile).map(|panel| (panel.start, panel.len(), panel.len().next_multiple_of(S::LANES)))
        };
        let spaced = depth + PANEL_GAP;
        simd.compile(
            #[inline(always)]
            // SAFETY: promised by the caller.
            move || unsafe {
                if stride.abs() > 1 && right.depth.step == Some(1) && depth > 0 {
                    for (first, width, pitch) in panels() {
                        let from = corner.wrapping_offset(first as isize * stride + right.depth.list[0]);
                        memory::transpose(simd, (from, stride), (depth, width), (packed.add(first * spaced), pitch));
                    }
                    return;
                }
                for (number, offsets) in right.depth.list.chunks(STEPS_AT_ONCE).enumerate() {
                    for (first, width, pitch) in panels() {
                        let from = corner.wrapping_offset(first as isize * stride);
                        let to = packed.add(first * spaced + number * STEPS_AT_ONCE * pitch);
                        if stride == 1 && width == tile_vectors(S::LANES) * S::LANES {
                            copy_steps(simd, (from, offsets), tile_vectors(S::LANES), to);
                            continue;
                        }
                        for (step, &offset) in offsets.iter().enumerate() {
                            memory::gather(simd, from.wrapping_offset(offset), stride, width, to.add(step * pitch));
                        }
                    }
                }
            },
        );
        Self::packed(packed, columns, tile * spaced)
    }

    /// Panels that have been written, each as wide as its whole vectors.
    pub(super) fn packed(start: *const f32, columns: usize, panel_step: usize) -> Self {
        Self { columns, start, panel_step, first_step: 0, unpacked_step: None, are_finite: OnceCell::new() }
    }

    /// Whether every value is finite. It looks only once.
    ///
    /// # Safety
    /// The panels are still valid, and this `depth` is theirs.
    pub(super) unsafe fn are_finite<S: Simd>(&self, simd: S, depth: usize) -> bool {
        *self.are_finite.get_or_init(|| {
            simd.compile(
                #[inline(always)]
                || {
                    // Zero times anything else is NaN.
                    let (zero, mut totals) = (simd.splat(0.0), [simd.splat(0.0); 4]);
                    for (number, panel) in parts(0..self.columns, tile_vectors(S::LANES) * S::LANES).enumerate() {
                        let (start, step) = self.panel(number, panel.len().next_multiple_of(S::LANES));
                        for steps in parts(0..depth, totals.len()) {
                            for column in (0..panel.len()).step_by(S::LANES) {
                                for (at, total) in totals.iter_mut().enumerate() {
                                    let place =
                                        start.wrapping_offset((steps.start + at).min(steps.end - 1) as isize * step);
                                    // SAFETY: promised by the caller; panels are whole vectors.
                                    *total = simd.mul_add(unsafe { simd.load(place.add(column)) }, zero, *total);
                                }
                            }
                        }
                    }
                    let total = simd.add(simd.add(totals[0], totals[1]), simd.add(totals[2], totals[3]));
                    math::fold_lanes(simd, total, |a, b| a + b) == 0.0
                },
            )
        })
    }

    /// The start of a panel that is `width` wide, and the distance between its steps.
    #[inline(always)]
    pub(super) fn panel(&self, number: usize, width: usize) -> (*const f32, isize) {
        let start = self.start.wrapping_add(number * self.panel_step + self.first_step * width);
        (start, self.unpacked_step.unwrap_or(width as isize))
    }
}

/// Copies so many `vectors` from each offset, one step after another.
#[inline(always)]
unsafe fn copy_steps<S: Simd>(simd: S, (from, offsets): (*const f32, &[isize]), vectors: usize, to: *mut f32) {
    for (step, &offset) in offsets.iter().enumerate() {
        for vector in 0..vectors {
            // SAFETY: promised by the caller.
            unsafe {
                let value = simd.load(from.wrapping_offset(offset).add(vector * S::LANES));
                simd.store(to.add((step * vectors + vector) * S::LANES), value);
            }
        }
    }
}

/// Room for [`PACKED_ROWS`] of a left factor, with each tile's rows side by side, one step of the depth after another.
///
/// # Safety
/// As for [`Offsets::new`].
pub(super) unsafe fn room_for_left<'a>(start: *mut f32, steps: usize, scratch: &mut Scratch) -> Factor<'a> {
    let tiles = (PACKED_ROWS / TILE_ROWS, (TILE_ROWS * (steps + PANEL_GAP)) as isize);
    // SAFETY: promised by the caller.
    unsafe {
        let outer = Offsets::new([tiles, (TILE_ROWS, 1)], scratch);
        Factor { start, outer, depth: Offsets::new([(steps, TILE_ROWS as isize)], scratch) }
    }
}

/// Copies `left` into its `room`, and returns the part that it fills.
///
/// # Safety
/// The factor is valid to read, and its rows are neighbours. The room is large enough, and valid to write.
pub(super) unsafe fn left<'a, S: Simd>(simd: S, left: Factor, room: Factor<'a>) -> Factor<'a> {
    /// One load and one store, of which the next step or the gap after the last takes what is too much.
    const COPIED: usize = TILE_ROWS.next_power_of_two();
    let (rows, from, to) = (left.outer.len(), left.start.wrapping_offset(left.outer.list[0]), room.start.cast_mut());
    let apart = room.outer.list[TILE_ROWS] as usize;
    simd.compile(
        #[inline(always)]
        // SAFETY: promised by the caller.
        move || unsafe {
            for (step, &offset) in left.depth.list.iter().enumerate() {
                let (from, to) = (from.wrapping_offset(offset), to.add(step * TILE_ROWS));
                for tile in 0..PACKED_ROWS / TILE_ROWS {
                    let (from, to) = (from.wrapping_add(tile * TILE_ROWS), to.add(tile * apart));
                    match rows.saturating_sub(tile * TILE_ROWS) {
                        0 => break,
                        COPIED.. => to.copy_from_nonoverlapping(from, COPIED),
                        TILE_ROWS.. => to.copy_from_nonoverlapping(from, TILE_ROWS),
                        few => (0..TILE_ROWS).for_each(|row| *to.add(row) = *from.add(row.min(few - 1))),
                    }
                }
            }
        },
    );
    room.slice(0..rows, 0..left.depth.len())
}

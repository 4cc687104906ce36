//! The matrix product behind matmul and all three convolutions.
//!
//! Both factors are addressed through lists of offsets, so a convolution reads its input where it lies, with no im2col
//! buffer. A group of the right factor's columns is packed to fit the second-level cache; strips of the left factor's
//! rows pass over it, and each strip goes through the epilogue while it is still in the first.
//!
//! Every sum is one chain of multiply-adds in the order of the depth, however the work is cut.

mod epilogue;
mod pack;
mod tile;

use std::ops::Range;

pub(crate) use epilogue::Epilogue;
use pack::{PACKED_ROWS, Panels};
use tile::Tile;

use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::nest::Offsets;
use crate::simd::{MAX_LANES, Simd};
use crate::{Cpu, Scratch};

/// The rows whose unfinished sums are kept while a long depth is worked through in stretches.
const BAND_ROWS: usize = 22 * PACKED_ROWS;
/// The sums that go through the epilogue at once; they fit the first-level cache.
const STRIP_SUMS: usize = 4096;
const MAX_COLUMNS: usize = 1024;
const MAX_DEPTH: usize = 1024;
/// Shorter stretches leave room for more columns, so a left factor that needs packing is packed less often.
const MAX_PACKED_DEPTH: usize = 384;

/// A matrix whose element `(i, k)` is at `start + outer[i] + depth[k]`.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    pub(crate) start: *const f32,
    /// The rows of a left factor, or the columns of a right one.
    pub(crate) outer: Offsets<'a>,
    pub(crate) depth: Offsets<'a>,
}

impl Factor<'_> {
    fn slice(&self, outer: Range<usize>, depth: Range<usize>) -> Self {
        Self { start: self.start, outer: self.outer.slice(outer), depth: self.depth.slice(depth) }
    }
}

/// How products are cut to fit this processor's caches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    /// The most values of the right factor that are packed at once.
    packed_values: usize,
    tile_columns: usize,
}

/// How one product is cut.
struct Blocking {
    depth: usize,
    columns: usize,
    band: usize,
    strip: usize,
    pitch: usize,
    packs_left: bool,
}

impl Gemm {
    pub(crate) fn new(cpu: &Cpu) -> Self {
        Self { packed_values: (cpu.cache_bytes() / 2 / size_of::<f32>()).max(16 << 10), tile_columns: cpu.tile().1 }
    }

    /// Enough for any product of at most these sizes, with the lists of offsets of both factors.
    pub(crate) fn scratch_bytes(&self, rows: usize, columns: usize, depth: usize) -> usize {
        let (wide, deep) = (columns.min(MAX_COLUMNS).next_multiple_of(self.tile_columns), depth.min(MAX_DEPTH));
        let band = if depth > self.longest_stretch(true) { BAND_ROWS } else { PACKED_ROWS };
        let sums = (band.min(rows.saturating_add(TILE_ROWS)) * (wide + MAX_LANES)).max(2 * STRIP_SUMS);
        let floats = [self.packed_values.min(wide * deep), PACKED_ROWS * deep, sums].map(Scratch::bytes_of::<f32>);
        let lists = [rows, columns, depth, depth, deep].map(Scratch::bytes_of::<isize>);
        floats.into_iter().chain(lists).sum()
    }

    fn longest_stretch(&self, packs_left: bool) -> usize {
        let limit = if packs_left { MAX_PACKED_DEPTH } else { MAX_DEPTH };
        (self.packed_values / self.tile_columns / MAX_LANES * MAX_LANES).min(limit)
    }

    fn blocking(&self, left: &Factor, columns: usize, is_crosswise: bool) -> Blocking {
        let (total, tile) = (left.depth.len(), self.tile_columns);
        // A transposed left factor has a cache line, often in the same set, for each step of the depth.
        let packs_left = left.outer.step == Some(1) && left.depth.step != Some(1) && columns > tile;
        let depth = even_part(total, self.longest_stretch(packs_left), MAX_LANES).min(total).max(1);
        let columns =
            even_part(columns, (self.packed_values / depth).min(MAX_COLUMNS) / tile * tile, tile).min(columns);
        // Rows that are a multiple of the page size apart would share cache sets.
        let pitch = columns.next_multiple_of(MAX_LANES) + if columns >= 256 { MAX_LANES } else { 0 };
        let fitting = [48, 24, 12].into_iter().find(|rows| rows * pitch <= STRIP_SUMS).unwrap_or(TILE_ROWS);
        let strip = if is_crosswise { PACKED_ROWS } else { fitting };
        Blocking { depth, columns, band: if depth < total { BAND_ROWS } else { usize::MAX }, strip, pitch, packs_left }
    }

    /// Multiplies `left` by `right`, whose `outer` offsets are evenly spaced, and passes the sums through `epilogue`.
    ///
    /// # Safety
    /// Both factors are valid to read, and the epilogue's operands as it requires. `scratch` holds what is left of
    /// [`scratch_bytes`](Self::scratch_bytes) after the factors' lists.
    pub(crate) unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        left: Factor,
        right: Factor,
        epilogue: &mut Epilogue,
        mut scratch: Scratch,
    ) {
        let (rows, columns, depth) = (left.outer.len(), right.outer.len(), left.depth.len());
        if rows == 0 || columns == 0 {
            return;
        }
        let blocking = self.blocking(&left, columns, epilogue.is_crosswise());
        let (is_deep, pitch, longest) = (blocking.depth < depth, blocking.pitch, blocking.depth.min(depth));
        let packed_right = scratch.take::<f32>(blocking.columns.next_multiple_of(self.tile_columns) * longest);
        let packed_left = scratch.take::<f32>(PACKED_ROWS * longest);
        let sums = scratch.take::<f32>(if is_deep { BAND_ROWS } else { blocking.strip }.min(rows + TILE_ROWS) * pitch);
        // SAFETY: promised by the caller; every range below lies inside the factors, and every buffer was sized above.
        unsafe {
            let packed_depth =
                Offsets::new([(if blocking.packs_left { longest } else { 0 }, TILE_ROWS as isize)], &mut scratch);
            for (band, columns) in parts(0..rows, blocking.band)
                .flat_map(|band| parts(0..columns, blocking.columns).map(move |columns| (band.clone(), columns)))
            {
                for stretch in
                    parts(0..depth.max(1), blocking.depth).map(|stretch| stretch.start..stretch.end.min(depth))
                {
                    let panels =
                        Panels::new(simd, right.slice(columns.clone(), stretch.clone()), band.len(), packed_right);
                    for group in parts(band.clone(), PACKED_ROWS) {
                        let mut left = left.slice(group.clone(), stretch.clone());
                        if blocking.packs_left {
                            left = pack::left(left, packed_depth, packed_left);
                        }
                        for strip in parts(group.clone(), blocking.strip) {
                            let sums = sums.add(if is_deep { (strip.start - band.start) * pitch } else { 0 });
                            let within = strip.start - group.start..strip.end - group.start;
                            let is_packed = blocking.packs_left;
                            multiply_strip(simd, (&left, is_packed), within, &panels, (sums, pitch), stretch.start > 0);
                            if stretch.end == depth {
                                epilogue.finish(simd, strip, columns.clone(), sums, pitch);
                            }
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// As for [`Tile::multiply`], for each tile of these rows.
unsafe fn multiply_strip<S: Simd>(
    simd: S,
    (left, is_packed): (&Factor, bool),
    rows: Range<usize>,
    panels: &Panels,
    (sums, pitch): (*mut f32, usize),
    continues: bool,
) {
    let tile_columns = tile_vectors(S::LANES) * S::LANES;
    for tile_rows in parts(rows.clone(), TILE_ROWS) {
        // A short tile repeats its last row.
        let row = |number: usize| match (tile_rows.start + number).min(tile_rows.end - 1) {
            row if is_packed => left.start.wrapping_add(tile_rows.start * left.depth.len() + row - tile_rows.start),
            row => left.start.wrapping_offset(left.outer.list[row]),
        };
        let left_rows = std::array::from_fn(row);
        for (number, columns) in parts(0..panels.columns, tile_columns).enumerate() {
            let (right, right_step) = panels.panel(number, columns.len().next_multiple_of(S::LANES));
            let sums = sums.wrapping_add((tile_rows.start - rows.start) * pitch + columns.start);
            let tile = Tile { left: left_rows, depth: left.depth.list, right, right_step, sums, pitch, continues };
            // SAFETY: promised by the caller.
            unsafe { tile.multiply(simd, tile_rows.len(), columns.len().div_ceil(S::LANES)) };
        }
    }
}

/// `range` in consecutive parts of at most `length`.
#[inline]
fn parts(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let part = rest.start..rest.start + length.min(rest.len());
        rest.start = part.end;
        (!part.is_empty()).then_some(part)
    })
}

/// The multiple of `grain`, at most `limit`, that cuts `total` into the fewest and most even parts.
fn even_part(total: usize, limit: usize, grain: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).next_multiple_of(grain)
}

//! How a product is cut to fit the caches.

use std::ops::Range;

use poptorch_primitive::Contraction;
use poptorch_tensor::DType;

use super::ahead::Ahead;
use super::pack::{PACKED_ROWS, PANEL_GAP};
use super::{Factor, pairs, parts};
use crate::cpu::TILE_ROWS;
use crate::simd::MAX_LANES;
use crate::{Cpu, Scratch};

/// The rows whose unfinished sums are kept while a long depth is worked through in stretches.
const BAND_ROWS: usize = 22 * PACKED_ROWS;
/// The sums that go through the epilogue at once; they fit the first-level cache.
const STRIP_SUMS: usize = 4096;
const MAX_COLUMNS: usize = 1024;
const MAX_STRETCH: usize = 1024;
/// When a factor is packed from runs that lie across the depth, short stretches of many columns keep those runs long
/// and the packing rare.
const SHORT_STRETCH: usize = 128;
/// With no more rows than this, packing the right factor takes a noticeable share of the time.
const FEW_ROWS: usize = 256;
/// The fewest rows that a tile computes.
const LOWEST_TILE: usize = 2;
/// The tiles of a shallower product are over before they have prefetched what its epilogue reads.
const LEAST_DEPTH_TO_FETCH: usize = 64;
/// A product with a shorter side uses each value too few times to pay for rounding it.
const LEAST_SIDE_TO_ROUND: usize = 48;

/// Matrix products for one processor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    /// The most values of the right factor that are packed at once.
    packed_values: usize,
    tile_columns: usize,
    /// The 16-bit type to which sums are rounded after each stretch.
    partials: Option<DType>,
    skips_zeros: bool,
    in_pairs: bool,
    may_pack_left: bool,
}

/// The cuts of one product.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    /// The rows, the columns and the depth.
    sizes: [usize; 3],
    pub(super) stretch: usize,
    /// The columns that are packed at once, in whole tiles.
    group: usize,
    pub(super) strip: usize,
    /// The distance between rows of sums.
    pub(super) pitch: usize,
    pub(super) packs_left: bool,
    pub(super) fetches_right: bool,
    /// Whether the left factor stays in the cache from one group of columns to the next.
    keeps_left: bool,
    pub(super) fetches_sums: bool,
    /// Whether the epilogue prefetches its operands, in place of the tiles.
    pub(super) epilogue_fetches: bool,
    pub(super) skips_zeros: bool,
    pub(super) in_pairs: bool,
    pub(super) partials: Option<DType>,
}

/// How finished sums reach the outputs.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    InRegisters,
    InStrips,
    /// In strips that are stored down their rows.
    Crosswise,
}

/// The part of a product that is computed with one packing of the right factor.
pub(super) struct Pass {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) depth: Range<usize>,
}

impl Gemm {
    pub(crate) fn new(cpu: &Cpu, partials: Option<DType>) -> Option<Self> {
        // Never less than lets a short stretch fill a tile, even when the room is halved.
        let (tile_columns, half_cache) = (cpu.tile().1, cpu.cache_bytes() / 2 / size_of::<f32>());
        let gemm = Self {
            packed_values: half_cache.max(2 * SHORT_STRETCH * tile_columns),
            tile_columns,
            partials,
            skips_zeros: false,
            in_pairs: false,
            may_pack_left: true,
        };
        matches!(partials, None | Some(DType::F16 | DType::BF16)).then_some(gemm)
    }

    /// Looks for [runs of zeros](super::zeros) in the left factor.
    pub(crate) fn skipping_zeros(self) -> Self {
        Self { skips_zeros: true, ..self }
    }

    /// For left factors that are not transposed. Those are never packed, so fewer sums wait in the scratch.
    pub(crate) fn for_upright_left(self) -> Self {
        Self { may_pack_left: false, ..self }
    }

    /// Rounds the factors to [`bf16`](super::pairs) if `cpu` does so, and that gains time for a whole product of so many
    /// rows, columns and steps.
    pub(crate) fn rounding_for(self, cpu: &Cpu, [rows, columns, depth]: [usize; 3]) -> Self {
        let gains = rows.min(columns) >= LEAST_SIDE_TO_ROUND && depth >= LEAST_SIDE_TO_ROUND;
        Self { in_pairs: cpu.has_bf16_products() && self.partials.is_none() && gains, ..self }
    }

    pub(crate) fn is_in_pairs(&self) -> bool {
        self.in_pairs
    }

    pub(crate) fn rounds_partial_sums(&self) -> bool {
        self.partials.is_some()
    }

    /// Enough for any product of at most these sizes, with the lists of offsets of both factors.
    pub(crate) fn scratch_bytes(&self, rows: usize, columns: usize, depth: usize) -> usize {
        let (wide, deep) = (columns.min(MAX_COLUMNS).next_multiple_of(self.tile_columns), depth.clamp(1, MAX_STRETCH));
        let longest = MAX_STRETCH.min(self.packed_values / self.tile_columns / MAX_LANES * MAX_LANES);
        let band = match depth {
            _ if self.partials.is_some() => BAND_ROWS,
            ..=SHORT_STRETCH => PACKED_ROWS,
            _ if self.may_pack_left || depth > longest => BAND_ROWS,
            // Only a product of few rows then takes such a depth in several stretches.
            _ => FEW_ROWS + TILE_ROWS,
        };
        let sums = band.min(rows.saturating_add(TILE_ROWS)) * pitch(wide);
        let floats = [PACKED_ROWS * (deep + PANEL_GAP), self.packed_values.min(wide * deep) + wide * PANEL_GAP, sums]
            .map(Scratch::bytes_of::<f32>);
        let lists = [rows, columns, depth, depth, deep, PACKED_ROWS].map(Scratch::bytes_of::<isize>);
        let pairs = if self.in_pairs { pairs::Room::scratch_bytes(deep.div_ceil(2)) } else { 0 };
        floats.into_iter().chain(lists).sum::<usize>() + pairs + Ahead::scratch_bytes()
    }

    pub(super) fn blocking(&self, left: &Factor, right: &Factor, ending: Ending, is_packed: bool) -> Blocking {
        let ([rows, columns, depth], tile) =
            ([left.outer.len(), right.outer.len(), left.depth.len()], self.tile_columns);
        // A transposed left factor has a cache line, often in the same set, for each step of the depth.
        let packs_left =
            self.may_pack_left && left.outer.step == Some(1) && left.depth.step != Some(1) && columns > tile;
        // Packing waits on memory unless the next group is fetched early, which needs room.
        // One row of tiles reads a packed factor only once, so a small one needs no room and no second fetch.
        // Nor does any beside the lowest tiles, which have no arithmetic to hide that fetch behind.
        let is_small = columns * depth <= 2 * self.packed_values;
        let is_streamed = is_packed && rows <= if is_small { TILE_ROWS } else { LOWEST_TILE };
        let fetches_right =
            rows <= FEW_ROWS && !is_streamed && columns * depth > self.packed_values / if is_packed { 2 } else { 1 };
        let room = if fetches_right { self.packed_values / 2 } else { self.packed_values };
        let is_short = packs_left || (fetches_right && !is_packed && right.outer.step == Some(1));
        let longest = if is_short { SHORT_STRETCH } else { MAX_STRETCH };
        let longest = if is_short && self.in_pairs { 2 * longest } else { longest };
        let longest = if self.partials.is_some() { Contraction::PARTIAL_TERMS } else { longest };
        let stretch = even_part(depth, longest.min(room / tile / MAX_LANES * MAX_LANES), MAX_LANES).min(depth).max(1);
        let group = even_part(columns, (room / stretch).min(MAX_COLUMNS) / tile * tile, tile);
        let pitch = pitch(group.min(columns));
        let fitting =
            |width: usize| [48, 24, 12].into_iter().find(|rows| rows * width <= STRIP_SUMS).unwrap_or(TILE_ROWS);
        let strip = match ending {
            // The next strip's rows are prefetched, and should not crowd the right factor out.
            Ending::InRegisters => fitting(stretch / 4),
            Ending::InStrips => fitting(pitch),
            Ending::Crosswise => PACKED_ROWS,
        };
        Blocking {
            sizes: [rows, columns, depth],
            stretch,
            group,
            strip,
            pitch,
            packs_left,
            fetches_right,
            keeps_left: rows * depth <= self.packed_values,
            fetches_sums: stretch < depth && rows * pitch > self.packed_values / 2,
            epilogue_fetches: matches!(ending, Ending::InStrips)
                && depth < LEAST_DEPTH_TO_FETCH
                && rows * columns > self.packed_values,
            skips_zeros: self.skips_zeros && !self.in_pairs,
            in_pairs: self.in_pairs,
            partials: self.partials,
        }
    }
}

impl Blocking {
    /// Whether the depth takes several stretches.
    pub(super) fn is_deep(&self) -> bool {
        self.stretch < self.sizes[2]
    }

    /// Where some steps of the depth lie in a packed factor.
    pub(super) fn packed_steps(&self, depth: &Range<usize>) -> Range<usize> {
        if self.in_pairs { depth.start / 2..depth.end.div_ceil(2) } else { depth.clone() }
    }

    pub(super) fn fetches_left(&self, pass: &Pass) -> bool {
        !self.keeps_left || pass.columns.start == 0
    }

    /// The values in the packed left factor, the packed right factor and the sums.
    pub(super) fn buffers(&self) -> [usize; 3] {
        let sum_rows = if self.is_deep() { BAND_ROWS } else { self.strip }.min(self.sizes[0] + TILE_ROWS);
        [PACKED_ROWS * (self.stretch + PANEL_GAP), self.group * (self.stretch + PANEL_GAP), sum_rows * self.pitch]
    }

    /// A product with no depth still has one pass, which stores its zeros.
    pub(super) fn passes(self) -> impl Iterator<Item = Pass> {
        let [rows, columns, depth] = self.sizes;
        parts(0..rows, if self.is_deep() { BAND_ROWS } else { rows }).flat_map(move |rows| {
            parts(0..columns, self.group).flat_map(move |columns| {
                let rows = rows.clone();
                let pass = move |part: Range<usize>| Pass {
                    rows: rows.clone(),
                    columns: columns.clone(),
                    depth: part.start..part.end.min(depth),
                };
                parts(0..depth.max(1), self.stretch).map(pass)
            })
        })
    }
}

/// The distance between rows of sums. Rows that are a multiple of the page size apart would share cache sets.
fn pitch(columns: usize) -> usize {
    columns.next_multiple_of(MAX_LANES) + if columns >= 256 { MAX_LANES } else { 0 }
}

/// The multiple of `grain`, at most `limit`, that cuts `total` into the fewest and most even parts.
pub(crate) fn even_part(total: usize, limit: usize, grain: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).next_multiple_of(grain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nest::Offsets;

    #[test]
    fn no_product_takes_more_scratch_than_is_announced() {
        let (list, sizes) = (vec![0; 5000], [1, 7, 48, 128, 129, 250, 257, 264, 1023, 1025, 1100, 5000]);
        let factor = |outer: usize, depth: usize, steps: [isize; 2]| Factor {
            start: std::ptr::null(),
            outer: Offsets { list: &list[..outer], step: Some(steps[0]) },
            depth: Offsets { list: &list[..depth], step: Some(steps[1]) },
        };
        for (tile_columns, packed_values) in
            [(8, 16 << 10), (16, 32 << 10), (16, 64 << 10), (64, 16 << 10), (64, 512 << 10)]
        {
            let gemm = Gemm {
                packed_values,
                tile_columns,
                partials: None,
                skips_zeros: false,
                in_pairs: false,
                may_pack_left: true,
            };
            for (rows, columns, depth) in
                sizes.into_iter().flat_map(|m| sizes.into_iter().flat_map(move |n| sizes.map(|k| (m, n, k))))
            {
                for case in 0..96 {
                    let gemm =
                        Gemm { partials: (case & 4 != 0).then_some(DType::F16), may_pack_left: case < 48, ..gemm };
                    let steps = |bit: usize| if case >> bit & 1 == 0 { [1, 9] } else { [9, 1] };
                    let ending = [Ending::InRegisters, Ending::InStrips, Ending::Crosswise][case / 16 % 3];
                    let (left, right) = (factor(rows, depth, steps(0)), factor(columns, depth, steps(1)));
                    let blocking = gemm.blocking(&left, &right, ending, case & 8 != 0);
                    let lists = [rows, columns, depth, depth, blocking.stretch].map(Scratch::bytes_of::<isize>);
                    let taken: usize = blocking.buffers().map(Scratch::bytes_of::<f32>).into_iter().chain(lists).sum();
                    let announced = gemm.scratch_bytes(rows, columns, depth) - Ahead::scratch_bytes();
                    assert!(taken <= announced, "{gemm:?} {rows}x{depth}x{columns}, case {case}");
                }
            }
        }
    }
}

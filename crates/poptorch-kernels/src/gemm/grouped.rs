//! The products behind convolutions whose groups are no wider than a vector.
//!
//! A vector holds the columns of several groups, a *bundle*. One load takes all their channels of the left factor, and
//! a permutation hands each column a channel of its own group. So groups never mix, not even their NaNs.

use std::array::from_fn;
use std::ops::Range;

use super::{Epilogue, Factor, Finish, Spot, parts};
use crate::Scratch;
use crate::cpu::TILE_ROWS;
use crate::simd::{MAX_LANES, Simd, memory};

/// The rows whose sums go through the epilogue at once; they fit the first-level cache.
const STRIP: usize = 42 * TILE_ROWS;
/// The positions that every tile of a filter's gradient takes before the next ones, while they are in cache.
const STRETCH: usize = 128;

/// How a product's columns fall into groups. The left factor's channels are neighbours, group after group.
#[derive(Clone, Copy)]
pub(crate) struct Groups {
    /// The channels and the columns of a whole group. Neither is more than a vector's.
    pub(crate) channels: usize,
    pub(crate) columns: usize,
    /// The columns of the first group that come before the product's.
    pub(crate) skipped: usize,
}

/// The columns of one vector.
struct Bundle {
    columns: Range<usize>,
    /// The left factor's channels that they read.
    channels: Range<usize>,
    /// For each channel of a group, where among those each column finds it.
    picks: [[u32; MAX_LANES]; MAX_LANES],
}

/// Enough for any product of at most so many `positions`, `columns` and `terms` (a group's channels times the taps),
/// with the lists of offsets of both factors.
pub(crate) fn scratch_bytes(positions: usize, columns: usize, terms: usize) -> usize {
    // A list of columns may cover the first group and the last one whole.
    let lists = [positions, positions, columns.saturating_add(2 * MAX_LANES), terms, terms];
    let vectors = [STRIP, terms.max(STRETCH)].map(Scratch::bytes_of::<[f32; MAX_LANES]>);
    vectors.into_iter().chain(lists.map(Scratch::bytes_of::<isize>)).sum()
}

impl Groups {
    /// A product whose rows are positions. The depth of `left` lists the taps, and that of `right` all the taps of each
    /// channel in turn. Sums go through the channels of each tap in turn, which then share a load.
    ///
    /// # Safety
    /// Both factors are valid to read, `left` at every channel of the groups, and the epilogue's operands as it
    /// requires. `scratch` holds what is left of [`scratch_bytes`] after the factors' lists.
    pub(crate) unsafe fn over_taps<S: Simd>(
        self,
        simd: S,
        [left, right]: [Factor; 2],
        epilogue: &mut Epilogue,
        mut scratch: Scratch,
    ) {
        let [sums, packed] = [STRIP, right.depth.len()].map(|vectors| scratch.take::<f32>(vectors * S::LANES));
        let (in_registers, storing) = (epilogue.in_registers(), Finish::storing(sums, S::LANES));
        for bundle in self.bundles::<S>(right.outer.len(), self.channels) {
            let (columns, lanes) = (bundle.columns.clone(), bundle.columns.len());
            // SAFETY: promised by the caller; the buffers hold the depth and a strip.
            unsafe {
                pack(simd, right.slice(columns.clone(), 0..right.depth.len()), packed);
                for strip in parts(0..left.outer.len(), STRIP) {
                    let (finish, [row, column]) = match &in_registers {
                        Some(finish) => (finish, [strip.start, columns.start]),
                        None => (&storing, [0, 0]),
                    };
                    let left = left.slice(strip.clone(), 0..left.depth.len());
                    simd.compile(
                        #[inline(always)]
                        || {
                            for rows in parts(0..left.outer.len(), TILE_ROWS) {
                                let spot = Spot { row: row + rows.start, column, rows: rows.len(), lanes };
                                let tile = bundle.sum_taps(simd, (&left, rows), packed, self.channels);
                                finish.apply::<S, TILE_ROWS, 1, TILE_ROWS>(simd, tile, spot);
                            }
                        },
                    );
                    if in_registers.is_none() {
                        epilogue.finish(simd, strip, columns.clone(), sums, S::LANES);
                    }
                }
            }
        }
    }

    /// A product whose depth is positions. The rows of `left` list the taps, and those of the result are all the taps of
    /// each channel in turn, for the first so many `channels` of a group.
    ///
    /// # Safety
    /// As for [`over_taps`](Self::over_taps), but `left` may end with those channels of the last group.
    pub(crate) unsafe fn over_positions<S: Simd>(
        self,
        simd: S,
        [left, right]: [Factor; 2],
        channels: usize,
        epilogue: &mut Epilogue,
        mut scratch: Scratch,
    ) {
        let [sums, packed] = [STRIP, STRETCH].map(|vectors| scratch.take::<f32>(vectors * S::LANES));
        for bundle in self.bundles::<S>(right.outer.len(), channels) {
            for strip in parts(0..channels * left.outer.len(), STRIP) {
                // SAFETY: promised by the caller; the buffers hold a stretch and a strip of whole tiles.
                unsafe {
                    sums.write_bytes(0, strip.len().next_multiple_of(TILE_ROWS) * S::LANES);
                    for steps in parts(0..left.depth.len(), STRETCH) {
                        pack(simd, right.slice(bundle.columns.clone(), steps.clone()), packed);
                        let left = left.slice(0..left.outer.len(), steps);
                        simd.compile(
                            #[inline(always)]
                            || {
                                for rows in parts(strip.clone(), TILE_ROWS) {
                                    let sums = sums.add((rows.start - strip.start) * S::LANES);
                                    bundle.add_positions(simd, (&left, rows), packed, sums);
                                }
                            },
                        );
                    }
                    epilogue.finish(simd, strip, bundle.columns.clone(), sums, S::LANES);
                }
            }
        }
    }

    /// Cuts so many `columns`, which read the first `used` channels of their groups, between groups.
    fn bundles<S: Simd>(self, columns: usize, used: usize) -> impl Iterator<Item = Bundle> {
        let (together, end) = (S::LANES / self.channels.max(self.columns), self.skipped + columns);
        parts(0..end.div_ceil(self.columns), together).map(move |groups| {
            let own = self.skipped.max(groups.start * self.columns)..end.min(groups.end * self.columns);
            let firsts: [_; MAX_LANES] =
                from_fn(|lane| ((own.start + lane).min(own.end - 1) / self.columns - groups.start) * self.channels);
            Bundle {
                columns: own.start - self.skipped..own.end - self.skipped,
                channels: groups.start * self.channels..(groups.end - 1) * self.channels + used,
                picks: from_fn(|channel| firsts.map(|first| (first + channel) as u32)),
            }
        })
    }
}

#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
impl Bundle {
    /// The sums of one tile of `rows`, over every tap and so many `channels`.
    #[inline(always)]
    unsafe fn sum_taps<S: Simd>(
        &self,
        simd: S,
        (left, rows): (&Factor, Range<usize>),
        packed: *const f32,
        channels: usize,
    ) -> [[S::Vector; 1]; TILE_ROWS] {
        let (start, taps) = (left.start.wrapping_add(self.channels.start), left.depth.list);
        // A short tile repeats its last row.
        let starts: [_; TILE_ROWS] =
            from_fn(|row| start.wrapping_offset(left.outer.list[(rows.start + row).min(rows.end - 1)]));
        let mut tile = [[simd.splat(0.0)]; TILE_ROWS];
        for (tap, &offset) in taps.iter().enumerate() {
            let mut values = [simd.splat(0.0); TILE_ROWS];
            // SAFETY: promised to `over_taps`.
            unsafe {
                for row in 0..TILE_ROWS {
                    values[row] = memory::load(simd, starts[row].wrapping_offset(offset), 1, self.channels.len());
                }
                for (channel, picks) in self.picks[..channels].iter().enumerate() {
                    let factor = simd.load(packed.add((channel * taps.len() + tap) * S::LANES));
                    for row in 0..TILE_ROWS {
                        tile[row][0] = simd.mul_add(simd.permute(values[row], picks), factor, tile[row][0]);
                    }
                }
            }
        }
        tile
    }

    /// Adds every position of `left` to the `sums` of one tile of `rows`.
    #[inline(always)]
    unsafe fn add_positions<S: Simd>(
        &self,
        simd: S,
        (left, rows): (&Factor, Range<usize>),
        packed: *const f32,
        sums: *mut f32,
    ) {
        let (start, taps) = (left.start.wrapping_add(self.channels.start), left.outer.list);
        let rows: [_; TILE_ROWS] = from_fn(|row| {
            let row = (rows.start + row).min(rows.end - 1);
            (start.wrapping_offset(taps[row % taps.len()]), &self.picks[row / taps.len()])
        });
        let mut tile = [simd.splat(0.0); TILE_ROWS];
        // SAFETY: promised to `over_positions`.
        unsafe {
            for row in 0..TILE_ROWS {
                tile[row] = simd.load(sums.add(row * S::LANES));
            }
            for (step, &offset) in left.depth.list.iter().enumerate() {
                let factor = simd.load(packed.add(step * S::LANES));
                for row in 0..TILE_ROWS {
                    let value = memory::load(simd, rows[row].0.wrapping_offset(offset), 1, self.channels.len());
                    tile[row] = simd.mul_add(simd.permute(value, rows[row].1), factor, tile[row]);
                }
            }
            for row in 0..TILE_ROWS {
                simd.store(sums.add(row * S::LANES), tile[row]);
            }
        }
    }
}

/// Copies the columns of `right`, at most a vector's, into one vector for each step of the depth.
unsafe fn pack<S: Simd>(simd: S, right: Factor, to: *mut f32) {
    let (columns, depth) = (right.outer.list, right.depth.list);
    let corner = right.start.wrapping_offset(columns[0]);
    simd.compile(
        #[inline(always)]
        // SAFETY: promised by the caller.
        move || unsafe {
            if let (Some(apart @ 2..), Some(1), Some(&first)) = (right.outer.step, right.depth.step, depth.first()) {
                let from = (corner.wrapping_offset(first), apart);
                return memory::transpose(simd, from, (depth.len(), columns.len()), (to, S::LANES));
            }
            for (step, &offset) in depth.iter().enumerate() {
                let to = to.add(step * S::LANES);
                if let Some(apart) = right.outer.step {
                    memory::gather(simd, corner.wrapping_offset(offset), apart, columns.len(), to);
                    continue;
                }
                simd.store(to, simd.splat(0.0));
                for (lane, &column) in columns.iter().enumerate() {
                    *to.add(lane) = *right.start.wrapping_offset(offset + column);
                }
            }
        },
    );
}

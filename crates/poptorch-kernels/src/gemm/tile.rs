//! The innermost loop: one tile of sums, kept in registers.

use super::ahead::fetch;
use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::simd::Simd;

pub(crate) struct Tile<'a> {
    /// The start of each row of the left factor.
    pub(crate) left: [*const f32; TILE_ROWS],
    /// The offset in those rows of each step of the depth.
    pub(crate) depth: &'a [isize],
    pub(crate) right: *const f32,
    pub(crate) right_step: isize,
    pub(crate) sums: *mut f32,
    pub(crate) pitch: usize,
    /// Whether `sums` already holds those of an earlier stretch of the depth.
    pub(crate) continues: bool,
    /// Bursts to prefetch on the way.
    pub(crate) ahead: &'a [usize],
    /// The number of times four steps from one burst to the next; at least 1.
    pub(crate) interval: usize,
}

impl Tile<'_> {
    /// # Safety
    /// Every row of the left factor is valid to read, the right factor is for `vectors` at each step, and the sums are
    /// writable for `rows`, rounded up to an even number.
    #[inline(always)]
    pub(crate) unsafe fn multiply<S: Simd>(&self, simd: S, rows: usize, vectors: usize) {
        // SAFETY: promised by the caller.
        unsafe {
            match vectors {
                4 if const { tile_vectors(S::LANES) == 4 } => self.with_width::<S, 4>(simd, rows),
                3 if const { tile_vectors(S::LANES) == 4 } => self.with_width::<S, 3>(simd, rows),
                2 => self.with_width::<S, 2>(simd, rows),
                _ => self.with_width::<S, 1>(simd, rows),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_width<S: Simd, const VECTORS: usize>(&self, simd: S, rows: usize) {
        // SAFETY: promised to `multiply`.
        unsafe {
            match rows {
                ..=2 => simd.compile(
                    #[inline(always)]
                    || self.run::<S, 2, VECTORS>(simd),
                ),
                3..=4 => simd.compile(
                    #[inline(always)]
                    || self.run::<S, 4, VECTORS>(simd),
                ),
                _ => simd.compile(
                    #[inline(always)]
                    || self.run::<S, TILE_ROWS, VECTORS>(simd),
                ),
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let Self { left, depth, mut right, right_step, sums, pitch, continues, ahead, interval } = *self;
        let mut tile = [[simd.splat(0.0); VECTORS]; ROWS];
        // SAFETY: promised to `multiply`.
        unsafe {
            macro_rules! each_sum {
                (|$sum:ident, $place:ident| $work:expr) => {
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            let ($sum, $place) = (&mut tile[row][vector], sums.add(row * pitch + vector * S::LANES));
                            $work;
                        }
                    }
                };
            }
            macro_rules! step {
                ($offset:expr) => {
                    let mut columns = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        columns[vector] = simd.load(right.add(vector * S::LANES));
                    }
                    for row in 0..ROWS {
                        let value = simd.splat(*left[row].wrapping_offset($offset));
                        for vector in 0..VECTORS {
                            tile[row][vector] = simd.settle(simd.mul_add(value, columns[vector], tile[row][vector]));
                        }
                    }
                    right = right.wrapping_offset(right_step);
                };
            }
            if continues {
                each_sum!(|sum, place| *sum = simd.load(place));
            }
            let (quads, last) = depth.as_chunks::<4>();
            // Prefetches are spread out, as many at once would take the buffers that the tile's own loads need.
            let (mut bursts, mut wait) = (ahead.iter(), 1);
            for &[first, second, third, fourth] in quads {
                wait -= 1;
                if wait == 0 {
                    wait = bursts.next().map_or(usize::MAX, |&burst| {
                        fetch(simd, burst);
                        interval
                    });
                }
                step!(first);
                step!(second);
                step!(third);
                step!(fourth);
            }
            for &offset in last {
                step!(offset);
            }
            each_sum!(|sum, place| simd.store(place, *sum));
        }
    }
}

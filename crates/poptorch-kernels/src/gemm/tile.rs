//! The innermost loop: tiles of sums, each kept in registers.

use super::ahead::Bursts;
use super::finish::{Finish, Spot};
use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::simd::Simd;

/// With fewer steps than this, a tile is over before what it prefetches for itself has come.
const LEAST_STEPS_TO_FETCH: usize = 32;

/// Tiles of one size that lie at even distances.
pub(crate) struct Tiles<'a> {
    /// The start of each row of the first tile's left factor.
    pub(crate) left: [*const f32; TILE_ROWS],
    /// The offset in those rows of each step of the depth.
    pub(crate) depth: &'a [isize],
    pub(crate) right: *const f32,
    pub(crate) right_step: isize,
    pub(crate) sums: *mut f32,
    pub(crate) pitch: usize,
    /// Whether `sums` already holds those of an earlier stretch of the depth.
    pub(crate) continues: bool,
    pub(crate) count: usize,
    /// Whether the factors are [words of two `bf16`](super::pairs), which the processor must then multiply.
    pub(crate) in_pairs: bool,
    /// How far the left factor, the right one and the sums move from one tile to the next.
    pub(crate) moves: [usize; 3],
    /// If the tiles lie under one another, how far each of their rows is from where `left` says.
    pub(crate) stacked_rows: Option<&'a [[isize; TILE_ROWS]]>,
    /// What takes the sums in place of `sums`, with the first tile's spot. The others lie beside it, or under it.
    pub(crate) finish: Option<(&'a Finish, Spot)>,
}

impl Tiles<'_> {
    /// # Safety
    /// Every row of the left factor is valid to read, the right factor is for `vectors` at each step, and the sums are
    /// writable for `rows`, rounded up to an even number. The operands of a finish are valid at the tiles' spots.
    #[inline(always)]
    pub(crate) unsafe fn multiply<S: Simd>(&self, simd: S, rows: usize, vectors: usize, ahead: &mut Bursts) {
        // SAFETY: promised by the caller.
        unsafe {
            match self.in_pairs {
                true if const { S::LANES == 16 } => self.with_type::<S, true>(simd, rows, vectors, ahead),
                _ => self.with_type::<S, false>(simd, rows, vectors, ahead),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_type<S: Simd, const PAIRS: bool>(&self, simd: S, rows: usize, vectors: usize, ahead: &mut Bursts) {
        // SAFETY: promised to `multiply`.
        unsafe {
            match vectors {
                4 if const { tile_vectors(S::LANES) >= 4 } => self.with_width::<S, 4, PAIRS>(simd, rows, ahead),
                3 if const { tile_vectors(S::LANES) >= 3 } => self.with_width::<S, 3, PAIRS>(simd, rows, ahead),
                2 => self.with_width::<S, 2, PAIRS>(simd, rows, ahead),
                _ => self.with_width::<S, 1, PAIRS>(simd, rows, ahead),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_width<S: Simd, const VECTORS: usize, const PAIRS: bool>(
        &self,
        simd: S,
        rows: usize,
        ahead: &mut Bursts,
    ) {
        // SAFETY: promised to `multiply`.
        unsafe {
            match rows {
                ..=2 => self.run::<S, 2, VECTORS, PAIRS>(simd, ahead),
                3..=4 => self.run::<S, 4, VECTORS, PAIRS>(simd, ahead),
                _ => self.run::<S, TILE_ROWS, VECTORS, PAIRS>(simd, ahead),
            }
        }
    }

    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
        &self,
        simd: S,
        ahead: &mut Bursts,
    ) {
        simd.compile(
            #[inline(always)]
            move || {
                for number in 0..self.count {
                    // SAFETY: promised to `multiply`.
                    unsafe { self.one::<S, ROWS, VECTORS, PAIRS>(simd, number, ahead) };
                }
            },
        );
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn one<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
        &self,
        simd: S,
        number: usize,
        ahead: &mut Bursts,
    ) {
        let Self { depth, right_step, pitch, moves, .. } = *self;
        let (offsets, [down, across]) = match self.stacked_rows {
            Some(rows) => (rows[number], [number * TILE_ROWS, 0]),
            None => ([(number * moves[0]) as isize; TILE_ROWS], [0, number * VECTORS * S::LANES]),
        };
        let left: [_; ROWS] = std::array::from_fn(|row| simd.pinned(self.left[row].wrapping_offset(offsets[row])));
        let (mut right, sums) = (self.right.wrapping_add(number * moves[1]), self.sums.wrapping_add(number * moves[2]));
        let beside = |first: Spot| Spot { row: first.row + down, column: first.column + across, ..first };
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
                            tile[row][vector] = simd.settle(match PAIRS {
                                true => simd.mul_add_pairs(value, columns[vector], tile[row][vector]),
                                false => simd.mul_add(value, columns[vector], tile[row][vector]),
                            });
                        }
                    }
                    right = right.wrapping_offset(right_step);
                };
            }
            if self.continues {
                each_sum!(|sum, place| *sum = simd.load(place));
            }
            if let Some((finish, first)) = self.finish.filter(|_| depth.len() >= LEAST_STEPS_TO_FETCH) {
                finish.look_ahead::<S, ROWS, VECTORS>(simd, beside(first));
            }
            let ((quads, last), mut wait) = (depth.as_chunks::<4>(), ahead.wait);
            for &[first, second, third, fourth] in quads {
                wait -= 1;
                if wait == 0 {
                    wait = ahead.start_next(simd);
                }
                step!(first);
                step!(second);
                step!(third);
                step!(fourth);
            }
            ahead.wait = wait;
            for &offset in last {
                step!(offset);
            }
            match self.finish {
                Some((finish, first)) => finish.apply::<S, ROWS, VECTORS, 1>(simd, tile, beside(first)),
                None => each_sum!(|sum, place| simd.store(place, *sum)),
            }
        }
    }
}

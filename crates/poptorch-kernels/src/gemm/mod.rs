//! The matrix product behind matmul and all three convolutions.
//!
//! Both factors are addressed through lists of offsets, so a convolution reads its input where it lies, with no im2col
//! buffer. A group of the right factor's columns is packed to fit the second-level cache; strips of the left factor's
//! rows pass over it, and each strip goes through the epilogue while it is still in the first.
//!
//! Every sum is one chain of multiply-adds in the order of the depth, however the work is cut.

mod ahead;
mod blocking;
pub(crate) mod channelwise;
mod epilogue;
mod pack;
mod tile;

use std::ops::Range;

use poptorch_tensor::DType;

pub(crate) use ahead::Ahead;
use ahead::Share;
use blocking::{Blocking, Pass};
pub(crate) use blocking::{Gemm, even_part};
pub(crate) use epilogue::Epilogue;
use pack::{PACKED_ROWS, Panels};
pub(crate) use tile::Tile;

use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::nest::Offsets;
use crate::simd::Simd;
use crate::{Scratch, half};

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

impl Gemm {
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
        if left.outer.len() == 0 || right.outer.len() == 0 {
            return;
        }
        let blocking = self.blocking(&left, &right, epilogue.is_crosswise());
        let [packed_left, packed_right, sums] = blocking.buffers().map(|floats| scratch.take::<f32>(floats));
        let packed_steps = if blocking.packs_left { blocking.stretch } else { 0 };
        // SAFETY: promised by the caller.
        unsafe {
            let packed_depth = Offsets::new([(packed_steps, TILE_ROWS as isize)], &mut scratch);
            let ahead = Ahead::new(&mut scratch);
            let mut product = Product { left, right, blocking, packed_left, packed_depth, packed_right, sums, ahead };
            let mut passes = blocking.passes().peekable();
            while let Some(pass) = passes.next() {
                product.run(simd, &pass, passes.peek(), epilogue);
            }
        }
    }
}

/// One product, with its working memory.
struct Product<'a> {
    left: Factor<'a>,
    right: Factor<'a>,
    blocking: Blocking,
    packed_left: *mut f32,
    packed_depth: Offsets<'a>,
    packed_right: *mut f32,
    sums: *mut f32,
    ahead: Ahead<'a>,
}

impl Product<'_> {
    unsafe fn run<S: Simd>(&mut self, simd: S, pass: &Pass, next: Option<&Pass>, epilogue: &mut Epilogue) {
        let (Pass { rows, columns, depth }, blocking) = (pass, self.blocking);
        // SAFETY: a pass lies inside the factors, and the buffers were sized by the same blocking.
        unsafe {
            let panels =
                Panels::new(simd, self.right.slice(columns.clone(), depth.clone()), rows.len(), self.packed_right);
            for group in parts(rows.clone(), PACKED_ROWS) {
                let mut left = self.left.slice(group.clone(), depth.clone());
                if blocking.packs_left {
                    left = pack::left(left, self.packed_depth, self.packed_left);
                }
                for strip in parts(group.clone(), blocking.strip) {
                    let sums =
                        self.sums.add(if blocking.is_deep() { (strip.start - rows.start) * blocking.pitch } else { 0 });
                    let finishes = depth.end == self.left.depth.len();
                    if finishes {
                        epilogue.look_ahead(strip.clone(), columns.clone(), &mut self.ahead);
                    }
                    self.look_ahead(pass, next, &group, &strip, sums);
                    let within = strip.start - group.start..strip.end - group.start;
                    self.multiply_strip(simd, &left, within, &panels, sums, depth.start > 0);
                    if let Some(partials) = blocking.partials {
                        let rows = (0..strip.len())
                            .map(|row| std::slice::from_raw_parts_mut(sums.add(row * blocking.pitch), columns.len()));
                        rows.for_each(|row| round(simd, partials, row));
                    }
                    if finishes {
                        epilogue.finish(simd, strip, columns.clone(), sums, blocking.pitch);
                    }
                }
            }
        }
    }

    /// Asks for this strip's share of the rows and the columns that come next.
    fn look_ahead(
        &mut self,
        pass: &Pass,
        next: Option<&Pass>,
        group: &Range<usize>,
        strip: &Range<usize>,
        sums: *const f32,
    ) {
        let blocking = self.blocking;
        let share_of = |rows: &Range<usize>| Share {
            number: (strip.start - rows.start) / blocking.strip,
            of: rows.len().div_ceil(blocking.strip),
        };
        let (end, count, share) = match blocking.packs_left {
            true => (group.end, PACKED_ROWS, share_of(group)),
            false => (strip.end, blocking.strip, Share::ALL),
        };
        let coming = if end < pass.rows.end { Some((end, pass)) } else { next.map(|next| (next.rows.start, next)) };
        if let Some((first, pass)) = coming.filter(|_| self.left.outer.step.is_some()) {
            self.ahead.factor(self.left.slice(first..pass.rows.end.min(first + count), pass.depth.clone()), share);
        }
        if blocking.fetches_sums && strip.end < pass.rows.end {
            let floats = strip.len() * blocking.pitch;
            self.ahead.run(sums.wrapping_add(floats), floats * size_of::<f32>());
        }
        if let Some(next) = next.filter(|_| blocking.fetches_right) {
            self.ahead.factor(self.right.slice(next.columns.clone(), next.depth.clone()), share_of(&pass.rows));
        }
    }

    unsafe fn multiply_strip<S: Simd>(
        &mut self,
        simd: S,
        left: &Factor,
        rows: Range<usize>,
        panels: &Panels,
        sums: *mut f32,
        continues: bool,
    ) {
        let (tile_columns, pitch) = (tile_vectors(S::LANES) * S::LANES, self.blocking.pitch);
        let (lines, tiles) =
            (self.ahead.drain(), rows.len().div_ceil(TILE_ROWS) * panels.columns.div_ceil(tile_columns));
        let each = lines.len().div_ceil(tiles).max(1);
        let (mut lines, interval) = (lines.chunks(each), (left.depth.len() / 4 / each).max(1));
        for tile_rows in parts(rows.clone(), TILE_ROWS) {
            // A short tile repeats its last row.
            let row = |number: usize| match (tile_rows.start + number).min(tile_rows.end - 1) {
                row if self.blocking.packs_left => {
                    left.start.wrapping_add(tile_rows.start * left.depth.len() + row - tile_rows.start)
                }
                row => left.start.wrapping_offset(left.outer.list[row]),
            };
            let left_rows = std::array::from_fn(row);
            for (number, columns) in parts(0..panels.columns, tile_columns).enumerate() {
                let (right, right_step) = panels.panel(number, columns.len().next_multiple_of(S::LANES));
                let sums = sums.wrapping_add((tile_rows.start - rows.start) * pitch + columns.start);
                let ahead = lines.next().unwrap_or_default();
                let tile = Tile {
                    left: left_rows,
                    depth: left.depth.list,
                    right,
                    right_step,
                    sums,
                    pitch,
                    continues,
                    ahead,
                    interval,
                };
                // SAFETY: the tile lies in the strip, whose sums are padded to whole vectors and an even number of rows.
                unsafe { tile.multiply(simd, tile_rows.len(), columns.len().div_ceil(S::LANES)) };
            }
        }
    }
}

fn round<S: Simd>(simd: S, partials: DType, sums: &mut [f32]) {
    simd.compile(
        #[inline(always)]
        || match partials {
            DType::F16 => sums.iter_mut().for_each(|sum| *sum = half::round_to_f16(*sum)),
            _ => sums.iter_mut().for_each(|sum| *sum = half::round_to_bf16(*sum)),
        },
    );
}

/// `range` in consecutive parts of at most `length`.
#[inline]
pub(crate) fn parts(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let part = rest.start..rest.start + length.min(rest.len());
        rest.start = part.end;
        (!part.is_empty()).then_some(part)
    })
}

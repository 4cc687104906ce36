//! The matrix product behind matmul and all three convolutions.
//!
//! Both factors are addressed through lists of offsets, so a convolution reads its input where it lies, with no im2col
//! buffer. A group of the right factor's columns is packed to fit the second-level cache; strips of the left factor's
//! rows pass over it. A simple epilogue runs on each tile in its registers, and any other on a strip that is still in
//! the first.
//!
//! Every sum is one chain of multiply-adds in the order of the depth, however the work is cut.

mod ahead;
mod blocking;
pub(crate) mod channelwise;
mod epilogue;
mod finish;
pub(crate) mod grouped;
mod pack;
mod pairs;
mod tile;
mod zeros;

use std::ops::Range;

use poptorch_tensor::DType;

pub(crate) use ahead::Ahead;
use ahead::Share;
use blocking::{Blocking, Ending, Pass};
pub(crate) use blocking::{Gemm, even_part};
pub(crate) use epilogue::Epilogue;
pub(crate) use finish::{Finish, Spot};
pub(crate) use pack::Packed;
use pack::{PACKED_ROWS, Panels};
pub(crate) use tile::Tiles;

use crate::cpu::{TILE_ROWS, tile_vectors};
use crate::nest::Offsets;
use crate::simd::Simd;
use crate::{Scratch, half};

/// The steps of the depth up to which a panel and a strip fit the first-level cache together.
const SHALLOW: usize = 64;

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
    /// Both factors are valid to read, as is the right one if it is `packed` already, and the epilogue's operands as it
    /// requires. `scratch` holds what is left of [`scratch_bytes`](Self::scratch_bytes) after the factors' lists.
    pub(crate) unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        left: Factor,
        (right, packed): (Factor, Option<Packed>),
        epilogue: &mut Epilogue,
        mut scratch: Scratch,
    ) {
        if left.outer.len() == 0 || right.outer.len() == 0 {
            return;
        }
        let finish = epilogue.in_registers().filter(|_| !self.rounds_partial_sums());
        let ending = match finish {
            Some(_) => Ending::InRegisters,
            None if epilogue.is_crosswise() => Ending::Crosswise,
            None => Ending::InStrips,
        };
        let (blocking, finish) = (self.blocking(&left, &right, ending, packed.is_some()), finish.as_ref());
        let [packed_left, packed_right, sums] = blocking.buffers().map(|floats| scratch.take::<f32>(floats));
        if blocking.epilogue_fetches {
            epilogue.fetch_for_itself();
        }
        let packed_steps = if blocking.packs_left { blocking.stretch } else { 0 };
        // SAFETY: promised by the caller.
        unsafe {
            let packed_left = pack::room_for_left(packed_left, packed_steps, &mut scratch);
            let ahead = Ahead::new(&mut scratch);
            let pairs = blocking.in_pairs.then(|| pairs::Room::new(blocking.stretch.div_ceil(2), &mut scratch));
            let mut product =
                Product { left, right, packed, blocking, packed_left, pairs, finish, packed_right, sums, ahead };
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
    packed: Option<Packed>,
    blocking: Blocking,
    packed_left: Factor<'a>,
    pairs: Option<pairs::Room<'a>>,
    finish: Option<&'a Finish>,
    packed_right: *mut f32,
    sums: *mut f32,
    ahead: Ahead<'a>,
}

impl Product<'_> {
    unsafe fn run<S: Simd>(&mut self, simd: S, pass: &Pass, next: Option<&Pass>, epilogue: &mut Epilogue) {
        let (Pass { rows, columns, depth }, blocking) = (pass, self.blocking);
        // SAFETY: a pass lies inside the factors, and the buffers were sized by the same blocking.
        unsafe {
            let right = self.right.slice(columns.clone(), depth.clone());
            let pairs = if const { S::LANES == 16 } { self.pairs } else { None };
            let panels = match (self.packed, pairs) {
                (Some(packed), _) => packed.panels::<S>(columns, blocking.packed_steps(depth).start),
                (None, Some(room)) => room.right(simd, right, self.packed_right),
                (None, None) => Panels::new(simd, right, rows.len(), self.packed_right),
            };
            for group in parts(rows.clone(), PACKED_ROWS) {
                let mut left = self.left.slice(group.clone(), depth.clone());
                if let Some(room) = pairs {
                    left = room.left(simd, left);
                } else if blocking.packs_left {
                    left = pack::left(simd, left, self.packed_left);
                }
                for strip in parts(group.clone(), blocking.strip) {
                    let sums =
                        self.sums.add(if blocking.is_deep() { (strip.start - rows.start) * blocking.pitch } else { 0 });
                    let finishes = depth.end == self.left.depth.len();
                    let finish = self.finish.filter(|_| finishes);
                    if finishes && finish.is_none() && !blocking.epilogue_fetches {
                        epilogue.look_ahead(strip.clone(), columns.clone(), &mut self.ahead);
                    }
                    self.look_ahead::<S>(pass, next, &group, &strip, sums);
                    let within = strip.start - group.start..strip.end - group.start;
                    let spotted = finish.map(|finish| (finish, [strip.start, columns.start]));
                    self.multiply_strip(simd, (&left, within), &panels, (sums, depth.start > 0), spotted);
                    if let Some(partials) = blocking.partials {
                        let rows = (0..strip.len())
                            .map(|row| std::slice::from_raw_parts_mut(sums.add(row * blocking.pitch), columns.len()));
                        rows.for_each(|row| round(simd, partials, row));
                    }
                    if finishes && finish.is_none() {
                        epilogue.finish(simd, strip, columns.clone(), sums, blocking.pitch);
                    }
                }
            }
        }
    }

    /// Asks for this strip's share of the rows and the columns that come next.
    fn look_ahead<S: Simd>(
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
        let (end, count, share) = match blocking.packs_left || blocking.in_pairs {
            true => (group.end, PACKED_ROWS, share_of(group)),
            false => (strip.end, blocking.strip, Share::ALL),
        };
        let coming = if end < pass.rows.end { Some((end, pass)) } else { next.map(|next| (next.rows.start, next)) };
        if let Some((first, pass)) =
            coming.filter(|(_, pass)| self.left.outer.step.is_some() && blocking.fetches_left(pass))
        {
            self.ahead.factor(self.left.slice(first..pass.rows.end.min(first + count), pass.depth.clone()), share);
        }
        if blocking.fetches_sums && strip.end < pass.rows.end {
            let floats = strip.len() * blocking.pitch;
            self.ahead.run(sums.wrapping_add(floats), floats * size_of::<f32>());
        }
        if let Some(next) = next.filter(|_| blocking.fetches_right) {
            let share = share_of(&pass.rows);
            match self.packed {
                Some(packed) => {
                    packed.look_ahead::<S>(&next.columns, &blocking.packed_steps(&next.depth), share, &mut self.ahead)
                }
                None => self.ahead.factor(self.right.slice(next.columns.clone(), next.depth.clone()), share),
            }
        }
    }

    /// Multiplies the `rows` of `left`. With a `finish`, that takes the sums.
    unsafe fn multiply_strip<S: Simd>(
        &mut self,
        simd: S,
        (left, rows): (&Factor, Range<usize>),
        panels: &Panels,
        (sums, continues): (*mut f32, bool),
        finish: Option<(&Finish, [usize; 2])>,
    ) {
        let (width, pitch) = (tile_vectors(S::LANES) * S::LANES, self.blocking.pitch);
        let (whole, rest) = (panels.columns / width, panels.columns % width);
        let tiles = rows.len().div_ceil(TILE_ROWS) * panels.columns.div_ceil(width);
        let mut ahead = self.ahead.drain(tiles, left.depth.len());
        // A shallow product's time goes on starting its tiles, so each start runs a column of them.
        let is_shallow = !self.blocking.skips_zeros && (left.depth.len() <= SHALLOW || panels.columns <= width);
        let stacked = tile_rows(rows.clone()).take_while(|tile| is_shallow && tile.len() == TILE_ROWS).count();
        let stacked_rows = left.outer.list[rows.start..][..stacked * TILE_ROWS].as_chunks().0;
        for (number, panel) in parts(0..panels.columns, width).enumerate().take_while(|_| stacked > 0) {
            let (right, right_step) = panels.panel(number, panel.len().next_multiple_of(S::LANES));
            let lanes = (panel.len() - 1) % S::LANES + 1;
            let spot = |[row, column]: [usize; 2]| Spot { row, column: column + panel.start, rows: TILE_ROWS, lanes };
            let tiles = Tiles {
                left: [left.start; TILE_ROWS],
                depth: left.depth.list,
                right,
                right_step,
                sums: sums.wrapping_add(panel.start),
                pitch,
                continues,
                count: stacked,
                in_pairs: self.blocking.in_pairs,
                moves: [0, 0, TILE_ROWS * pitch],
                stacked_rows: Some(stacked_rows),
                finish: finish.map(|(finish, at)| (finish, spot(at))),
            };
            // SAFETY: the tiles lie in the strip, whose sums are padded to whole vectors.
            unsafe { tiles.multiply(simd, TILE_ROWS, panel.len().div_ceil(S::LANES), &mut ahead) };
        }
        for tile in tile_rows(rows.start + stacked * TILE_ROWS..rows.end) {
            // A short tile repeats its last row.
            let row =
                |number: usize| left.start.wrapping_offset(left.outer.list[(tile.start + number).min(tile.end - 1)]);
            let (starts, down) = (std::array::from_fn(row), tile.start - rows.start);
            // SAFETY: the rows lie in the left factor, and the panels are as deep.
            let useful =
                self.blocking.skips_zeros.then(|| unsafe { zeros::useful_steps(simd, &starts, left.depth, panels) });
            let steps = useful.unwrap_or(0..left.depth.len());
            for (first, count, columns) in [(0, whole, width), (whole, 1, rest)] {
                if count * columns == 0 {
                    continue;
                }
                let (right, right_step) = panels.panel(first, columns.next_multiple_of(S::LANES));
                let spot = |[row, column]: [usize; 2]| Spot {
                    row: row + down,
                    column: column + first * width,
                    rows: tile.len(),
                    lanes: (columns - 1) % S::LANES + 1,
                };
                let tiles = Tiles {
                    left: starts,
                    depth: &left.depth.list[steps.clone()],
                    right: right.wrapping_offset(steps.start as isize * right_step),
                    right_step,
                    sums: sums.wrapping_add(down * pitch + first * width),
                    pitch,
                    continues,
                    count,
                    in_pairs: self.blocking.in_pairs,
                    moves: [0, panels.panel_step, width],
                    stacked_rows: None,
                    finish: finish.map(|(finish, at)| (finish, spot(at))),
                };
                // SAFETY: the tiles lie in the strip, whose sums are padded to whole vectors and an even number of rows.
                unsafe { tiles.multiply(simd, tile.len(), columns.div_ceil(S::LANES), &mut ahead) };
            }
        }
    }
}

/// Cuts `rows` into tiles, each of which starts an even number of rows in.
#[inline(always)]
pub(crate) fn tile_rows(mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        // Two rows alone have too few sums to keep the multipliers busy.
        let tile = rows.start..rows.start + if matches!(rows.len(), 7 | 8) { 4 } else { rows.len().min(TILE_ROWS) };
        rows.start = tile.end;
        (!tile.is_empty()).then_some(tile)
    })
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

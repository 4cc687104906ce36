//! Factors rounded to `bf16`. Two steps of the depth share a *word*, which takes the place of one `f32` in a tile.

use super::pack::{PACKED_ROWS, PANEL_GAP, Panels};
use super::{Factor, parts};
use crate::Scratch;
use crate::cpu::tile_vectors;
use crate::nest::Offsets;
use crate::simd::{MAX_LANES, Simd, memory};

/// Room for [`PACKED_ROWS`] of a factor, as words, seen in both of the orders in which they may be written.
#[derive(Clone, Copy)]
pub(super) struct Room<'a> {
    by_rows: Factor<'a>,
    by_steps: Factor<'a>,
}

/// The distance between rows of so many words: an odd number of cache lines, with room for a vector's overhang.
fn pitch(words: usize) -> usize {
    ((words.div_ceil(MAX_LANES) + 1) | 1) * MAX_LANES
}

impl<'a> Room<'a> {
    pub(super) fn scratch_bytes(words: usize) -> usize {
        let lists = Scratch::bytes_of::<isize>(PACKED_ROWS) + Scratch::bytes_of::<isize>(words);
        Scratch::bytes_of::<f32>(PACKED_ROWS * pitch(words)) + 2 * lists
    }

    /// # Safety
    /// As for [`Offsets::new`].
    pub(super) unsafe fn new(words: usize, scratch: &mut Scratch) -> Self {
        let start = scratch.take::<f32>(PACKED_ROWS * pitch(words)).cast_const();
        // SAFETY: promised by the caller.
        let [by_rows, by_steps] = [[pitch(words), 1], [1, PACKED_ROWS]].map(|[down, along]| unsafe {
            let outer = Offsets::new([(PACKED_ROWS, down as isize)], scratch);
            Factor { start, outer, depth: Offsets::new([(words, along as isize)], scratch) }
        });
        Self { by_rows, by_steps }
    }

    /// Rounds `left` into the room, and returns the part that it fills.
    ///
    /// # Safety
    /// The processor has the instructions, and the factor is valid to read and fits.
    pub(super) unsafe fn left<S: Simd>(self, simd: S, left: Factor) -> Factor<'a> {
        let is_transposed = left.outer.step == Some(1) && left.depth.step != Some(1);
        let room = if is_transposed { self.by_steps } else { self.by_rows };
        // SAFETY: promised by the caller.
        unsafe {
            match is_transposed {
                true => by_steps(simd, left, room.start.cast_mut(), PACKED_ROWS),
                false => by_rows(simd, left, room.start.cast_mut(), room.outer.list[1] as usize),
            }
        }
        room.slice(0..left.outer.len(), 0..left.depth.len().div_ceil(2))
    }

    /// Rounds `right` into panels, by way of the room.
    ///
    /// # Safety
    /// As for [`left`](Self::left), and `packed` holds the panels.
    pub(super) unsafe fn right<S: Simd>(self, simd: S, right: Factor, packed: *mut f32) -> Panels {
        let (steps, tile) = (0..right.depth.len(), tile_vectors(S::LANES) * S::LANES);
        let (words, apart) = (steps.len().div_ceil(2), self.by_rows.outer.list[1]);
        for panel in parts(0..right.outer.len(), tile) {
            let (to, width) =
                (packed.wrapping_add(panel.start * (words + PANEL_GAP)), panel.len().next_multiple_of(S::LANES));
            // SAFETY: promised by the caller.
            unsafe {
                if right.outer.step == Some(1) {
                    by_steps(simd, right.slice(panel, steps.clone()), to, width);
                    continue;
                }
                for columns in parts(panel.clone(), S::LANES) {
                    let (room, to) = (self.by_rows.start, to.add(columns.start - panel.start));
                    by_rows(simd, right.slice(columns.clone(), steps.clone()), room.cast_mut(), apart as usize);
                    simd.compile(
                        #[inline(always)]
                        || memory::transpose(simd, (room, apart), (words, columns.len()), (to, width)),
                    );
                }
            }
        }
        Panels::packed(packed, right.outer.len(), tile * (words + PANEL_GAP))
    }
}

/// Writes each row's words side by side, with rows `pitch` apart. An odd last step is paired with zero.
unsafe fn by_rows<S: Simd>(simd: S, factor: Factor, to: *mut f32, pitch: usize) {
    let (list, rows) = (factor.depth.list, factor.outer.list);
    simd.compile(
        #[inline(always)]
        // SAFETY: promised to the room. What a run writes past its end, the next overwrites.
        move || unsafe {
            let mut first = 0;
            while first < list.len() {
                let stride = list.get(first + 1).map_or(1, |next| next - list[first]);
                let length = match factor.depth.step {
                    Some(_) => list.len(),
                    None => 1 + list[first..].windows(2).take_while(|pair| pair[1] - pair[0] == stride).count(),
                };
                for (number, row) in rows.iter().enumerate() {
                    let from = factor.start.wrapping_offset(row + list[first]);
                    let to = to.add(number * pitch).cast::<u16>().add(first);
                    memory::for_each_vector::<S, 1>(
                        length,
                        [stride],
                        #[inline(always)]
                        |at, lanes, [stride]| {
                            simd.store_bf16(to.offset(at), memory::load(simd, from.offset(at * stride), stride, lanes));
                        },
                    );
                }
                first += length;
            }
            (0..rows.len()).for_each(|number| *to.add(number * pitch).cast::<u16>().add(list.len()) = 0);
        },
    );
}

/// Writes the words of neighbouring rows side by side, in whole vectors, with pairs of steps `pitch` apart.
unsafe fn by_steps<S: Simd>(simd: S, factor: Factor, to: *mut f32, pitch: usize) {
    let corner = factor.start.wrapping_offset(factor.outer.list[0]);
    simd.compile(
        #[inline(always)]
        // SAFETY: promised to the room.
        move || unsafe {
            for (number, pair) in factor.depth.list.chunks(2).enumerate() {
                memory::for_each_vector::<S, 1>(
                    factor.outer.len(),
                    [1],
                    #[inline(always)]
                    |at, lanes, _| {
                        let even = memory::load(simd, corner.wrapping_offset(pair[0] + at), 1, lanes);
                        let odd = match pair.get(1) {
                            Some(step) => memory::load(simd, corner.wrapping_offset(step + at), 1, lanes),
                            None => simd.splat(0.0),
                        };
                        simd.store(to.add(number * pitch).offset(at), simd.paired(even, odd));
                    },
                );
            }
        },
    );
}

//! Runs a routine on rows of `f32` where they lie, with no copy and no work but the instructions for each run.
//!
//! A run is pairs of vectors. They lie along one row while it lasts, and at the end of the rows one under another.

use std::mem::MaybeUninit;

use poptorch_tensor::DType;

use super::{CHUNK, Machine, Part, Plane, RUN, Values, arithmetic};
use crate::nest::MAX_OPERANDS;
use crate::simd::{MAX_LANES, Simd};

/// The pairs of vectors in a run.
pub(crate) const PAIRS: usize = RUN / 2;

/// How a sweep goes through one operand. Distances are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Walk {
    pub(crate) start: *mut f32,
    /// From one vector of a row to the next.
    pub(crate) step: usize,
    /// From one pair of a run to the next.
    pub(crate) hop: isize,
    /// From one turn to the next.
    pub(crate) turn: isize,
    /// Whether one element stands for a whole pair.
    pub(crate) is_repeated: bool,
}

impl Walk {
    /// From a row and a column of an operand, with runs that are so many `rows` tall: 1 or [`PAIRS`].
    #[inline(always)]
    pub(crate) fn of<S: Simd>(plane: Plane, operand: usize, [row, column]: [usize; 2], rows: usize) -> Self {
        let (down, across) = (plane.rows.strides[operand], plane.columns.strides[operand]);
        Self {
            start: plane.corners[operand].cast::<f32>().wrapping_offset(row as isize * down + column as isize * across),
            step: across as usize * S::LANES,
            hop: if rows == 1 { across * 2 * S::LANES as isize } else { down },
            turn: rows as isize * down,
            is_repeated: across == 0,
        }
    }
}

/// So many turns, in each of which a run starts at every `advance` of so many `vectors`.
pub(super) struct Sweep<'a> {
    pub(super) moving: &'a [Moving],
    pub(super) turns: usize,
    pub(super) vectors: usize,
    pub(super) advance: usize,
    /// Whether each run prefetches the one under it.
    pub(super) fetches: bool,
}

/// A value that changes its place, or what its slot holds, from turn to turn.
#[derive(Clone, Copy)]
pub(super) struct Moving {
    node: usize,
    walk: Walk,
}

impl Moving {
    /// Starts to fetch the run that begins at a `vector` of a `turn`, which may lie past the operand.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&self, simd: S, turn: usize, vector: usize) {
        let Walk { start, step, hop, .. } = self.walk;
        let run = Values { start: start.wrapping_offset(turn as isize * self.walk.turn), step, hop }.from(vector);
        for number in (0..RUN).step_by(MAX_LANES / S::LANES) {
            simd.prefetch(run.vector::<S>(number).addr());
        }
    }

    /// # Safety
    /// The turn lies in the operand. If that is repeated, its value is in a slot.
    #[inline(always)]
    pub(super) unsafe fn begin<S: Simd>(&self, simd: S, turn: usize, values: &mut [Values]) {
        let (start, values) = (self.walk.start.wrapping_offset(turn as isize * self.walk.turn), &mut values[self.node]);
        if !self.walk.is_repeated {
            values.start = start;
            return;
        }
        for pair in 0..if self.walk.hop == 0 { 1 } else { PAIRS } {
            // SAFETY: promised by the caller.
            unsafe {
                let value = simd.splat(*start.offset(pair as isize * self.walk.hop));
                simd.store(values.vector::<S>(2 * pair), value);
                simd.store(values.vector::<S>(2 * pair + 1), value);
            }
        }
    }
}

impl Machine<'_> {
    /// Whether the first so many `operands` are `f32` whose neighbours lie along the rows, or are all the same there.
    pub(crate) fn lies_in_rows(&self, plane: Plane, operands: usize) -> bool {
        (0..operands).all(|at| self.routine.dtypes[at] == DType::F32 && matches!(plane.columns.strides[at], 0 | 1))
    }

    /// Computes and stores what it can of the plane, and returns the rest.
    ///
    /// # Safety
    /// As for [`map_plane`](Self::map_plane).
    pub(super) unsafe fn map_in_place<S: Simd>(&mut self, simd: S, plane: Plane) -> [Part; 2] {
        let (rows, columns) = (plane.rows.size, plane.columns.size);
        let is_written_at_once = |output: &super::compile::Output| {
            let mut read_later =
                self.routine.arguments.iter().filter(|it| output.arguments_read_later.contains(&it.node));
            output.own_slot.is_some() && read_later.all(|it| plane.corners[it.operand] != plane.corners[output.operand])
        };
        let fits =
            self.lies_in_rows(plane, self.routine.dtypes.len()) && self.routine.outputs.iter().all(is_written_at_once);
        let (run, pair) = (RUN * S::LANES, 2 * S::LANES);
        let (along, paired, tall) = match fits {
            true => (columns / run * run, columns / pair * pair, rows / PAIRS * PAIRS),
            false => (0, 0, 0),
        };
        for (height, rows, columns) in [(1, rows, 0..along), (PAIRS, tall, along..paired)] {
            if rows > 0 && !columns.is_empty() {
                let walk = |operand| Walk::of::<S>(plane, operand, [0, columns.start], height);
                // SAFETY: the runs lie in the plane.
                unsafe { self.sweep(simd, walk, [rows / height, columns.len()], height) };
            }
        }
        [Part { rows: 0..tall, columns: paired..columns }, Part { rows: tall..rows, columns: along..columns }]
    }

    /// Runs the routine for so many turns, each over so many columns with runs that are `height` rows tall.
    ///
    /// # Safety
    /// Every operand is `f32` and valid on its walk, and the columns are whole runs. Each output has an instruction of
    /// its own, and overlaps no argument that is read after it.
    #[inline(always)]
    pub(crate) unsafe fn sweep<S: Simd>(
        &mut self,
        simd: S,
        walk: impl Fn(usize) -> Walk,
        [turns, columns]: [usize; 2],
        height: usize,
    ) {
        let (routine, pair) = (self.routine, 2 * S::LANES as isize);
        let (mut moving, mut count) = ([MaybeUninit::<Moving>::uninit(); MAX_OPERANDS], 0);
        let arguments = routine.arguments.iter().map(|argument| (argument.operand, argument.node, argument.slot));
        let outputs = routine.outputs.iter().map(|output| (output.operand, output.node, 0));
        // One run of each slot is used again and again.
        routine.instructions.iter().for_each(|instruction| self.values[instruction.result].step = 0);
        for (operand, node, slot) in arguments.chain(outputs) {
            let walk @ Walk { start, step, hop, .. } = walk(operand);
            self.values[node] = match walk.is_repeated {
                true => {
                    Values { start: self.slots.wrapping_add(slot * CHUNK), step: 0, hop: hop.signum().abs() * pair }
                }
                false => Values { start, step, hop },
            };
            if walk.turn != 0 {
                moving[count].write(Moving { node, walk });
                count += 1;
            } else if walk.is_repeated {
                // SAFETY: promised by the caller.
                simd.compile(
                    #[inline(always)]
                    || unsafe { Moving { node, walk }.begin(simd, 0, self.values) },
                );
            }
        }
        // SAFETY: so many entries were written; the rest is promised by the caller.
        unsafe {
            let moving = std::slice::from_raw_parts(moving.as_ptr().cast(), count);
            let sweep =
                Sweep { moving, turns, vectors: columns / S::LANES, advance: RUN / height, fetches: self.fetches };
            arithmetic::sweep(simd, &routine.instructions, self.values, &sweep);
        }
        self.held[..routine.arguments.len()].fill(None);
        for instruction in &routine.instructions {
            self.values[instruction.result] = routine.sources[instruction.result].values::<S>(self.slots);
        }
    }
}

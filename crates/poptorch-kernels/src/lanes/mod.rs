//! Runs a fused expression over strided operands.
//!
//! Each instruction works on a run of several vectors, which spreads the cost of interpreting it. Rows of `f32` are
//! used where they lie. Anything else is copied in chunks, which are small enough that all of an expression's values
//! stay in the first-level cache. Every value is an `f32`; a boolean is 0 or 1.

mod activation;
mod arithmetic;
mod chain;
mod compile;
mod sheet;
mod shortcuts;
mod slots;
mod transfer;

use std::ops::Range;

pub(crate) use activation::Activation;
pub(crate) use arithmetic::Operation;
pub(crate) use chain::{Input, Link};
pub(crate) use compile::Routine;
pub(crate) use sheet::{PAIRS, Walk};
pub(crate) use slots::Slots;

use crate::Scratch;
use crate::nest::{Level, MAX_OPERANDS, Nest};
use crate::simd::{MAX_LANES, Simd};

/// The values in one chunk.
pub(crate) const CHUNK: usize = 512;
/// The vectors that an instruction works on at once.
const RUN: usize = 8;

/// A loop over the operands of a [`Routine`]: its arguments, then its outputs.
pub(crate) type Loop = Level<MAX_OPERANDS>;

/// A rectangle of each operand.
#[derive(Clone, Copy)]
pub(crate) struct Plane<'a> {
    pub(crate) corners: &'a [*mut u8; MAX_OPERANDS],
    pub(crate) rows: &'a Loop,
    pub(crate) columns: &'a Loop,
}

/// Some rows and columns of a plane.
#[derive(Clone)]
pub(crate) struct Part {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

impl Part {
    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty() || self.columns.is_empty()
    }
}

/// The part of a plane that is worked on at once. Its values are stored in rows of whole vectors.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Chunk {
    pub(crate) row: usize,
    pub(crate) column: usize,
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) pitch: usize,
}

/// Where values are. The run that begins at vector `i` starts at `start + i * step`, and is pairs of vectors.
#[derive(Clone, Copy)]
pub(crate) struct Values {
    pub(crate) start: *mut f32,
    pub(crate) step: usize,
    /// The distance from one pair to the next.
    hop: isize,
}

impl Values {
    /// Vectors one after another.
    #[inline(always)]
    fn dense<S: Simd>(start: *mut f32) -> Self {
        Self { start, step: S::LANES, hop: 2 * S::LANES as isize }
    }

    /// One pair of equal vectors, which stands for all.
    #[inline(always)]
    fn uniform(start: *mut f32) -> Self {
        Self { start, step: 0, hop: 0 }
    }

    #[inline(always)]
    fn from(self, vector: usize) -> Self {
        Self { start: self.start.wrapping_add(vector * self.step), ..self }
    }

    /// One vector of the first run.
    #[inline(always)]
    fn vector<S: Simd>(self, number: usize) -> *mut f32 {
        self.start.wrapping_offset((number / 2) as isize * self.hop).wrapping_add(number % 2 * S::LANES)
    }
}

/// A routine with the working memory to run it.
pub(crate) struct Machine<'a> {
    routine: &'a Routine,
    slots: *mut f32,
    /// Where each node of the expression is.
    values: &'a mut [Values],
    /// For each argument, what its slot holds of a broadcast operand. The next chunk often needs the same.
    held: [Option<transfer::Repetition>; MAX_OPERANDS],
    /// Whether operands are likely to come from memory, so that each row should prefetch the next.
    pub(crate) fetches: bool,
}

impl<'a> Machine<'a> {
    pub(crate) fn scratch_bytes(routine: &Routine) -> usize {
        Scratch::bytes_of::<f32>(routine.slots * CHUNK) + Scratch::bytes_of::<Values>(routine.sources.len())
    }

    #[inline(always)]
    pub(crate) fn new<S: Simd>(routine: &'a Routine, scratch: &mut Scratch) -> Self {
        let slots = scratch.take::<f32>(routine.slots * CHUNK);
        let table = scratch.take::<Values>(routine.sources.len());
        // SAFETY: the table was taken from the scratch just now, and every entry is written before it is borrowed.
        let values = unsafe {
            routine.sources.iter().enumerate().for_each(|(at, source)| table.add(at).write(source.values::<S>(slots)));
            std::slice::from_raw_parts_mut(table, routine.sources.len())
        };
        Self { routine, slots, values, held: [None; MAX_OPERANDS], fetches: false }
    }

    pub(crate) fn routine(&self) -> &'a Routine {
        self.routine
    }

    /// Runs the routine at every turn of `nest`.
    ///
    /// # Safety
    /// As for [`map_plane`](Self::map_plane), at every place that the nest visits.
    pub(crate) unsafe fn map<S: Simd>(
        &mut self,
        simd: S,
        corners: &[*mut u8; MAX_OPERANDS],
        mut nest: Nest<MAX_OPERANDS>,
    ) {
        let (columns, operands) = (nest.pop(), self.routine.dtypes.len());
        // An operand that is strided along the columns is best read in squares, across an axis where it is not.
        let crosswise = (0..operands).filter(|&operand| columns.strides[operand].abs() > 1);
        let mut partners = crosswise.filter_map(|at| nest.levels().iter().position(|level| level.strides[at] == 1));
        let rows = match partners.next() {
            Some(level) => nest.remove(level),
            None => nest.pop(),
        };
        for turn in 0..nest.count() {
            let corners = self.routine.moved(corners, &nest.offsets(turn));
            // SAFETY: promised by the caller.
            unsafe { self.map_plane(simd, Plane { corners: &corners, rows: &rows, columns: &columns }) };
        }
    }

    /// Computes and stores the outputs.
    ///
    /// # Safety
    /// The plane of each argument is valid to read, and of each output to write. An output overlaps no other operand,
    /// except an argument in the very same places.
    pub(crate) unsafe fn map_plane<S: Simd>(&mut self, simd: S, plane: Plane) {
        let (routine, mut plane) = (self.routine, plane);
        let last = routine.dtypes.len() - 1;
        if plane.rows.strides[last] == 1
            && plane.rows.size > 1
            && (plane.columns.strides[last] != 1 || plane.columns.size == 1)
        {
            std::mem::swap(&mut plane.rows, &mut plane.columns);
        }
        // SAFETY: promised by the caller; what is left lies in the plane.
        unsafe {
            for part in self.map_in_place(simd, plane).into_iter().filter(|part| !part.is_empty()) {
                self.map_in_chunks(simd, plane, part);
            }
        }
    }

    unsafe fn map_in_chunks<S: Simd>(&mut self, simd: S, plane: Plane, part: Part) {
        simd.compile(
            #[inline(always)]
            || {
                // SAFETY: promised by the caller.
                unsafe {
                    self.for_each_chunk(
                        simd,
                        (plane, part),
                        #[inline(always)]
                        |machine, chunk| machine.compute_and_store(simd, plane, chunk),
                    );
                }
            },
        );
    }

    /// Hands each chunk of a `part` of the one result to `take`.
    ///
    /// # Safety
    /// The plane of each argument is valid to read.
    #[inline(always)]
    pub(crate) unsafe fn scan_plane<S: Simd>(
        &mut self,
        simd: S,
        plane: Plane,
        part: Part,
        mut take: impl FnMut(Values, Chunk),
    ) {
        // SAFETY: promised by the caller.
        unsafe {
            self.for_each_chunk(
                simd,
                (plane, part),
                #[inline(always)]
                |machine, chunk| {
                    arithmetic::run(simd, &machine.routine.instructions, machine.values, chunk.height * chunk.pitch);
                    take(machine.values[machine.routine.outputs[0].node], chunk);
                },
            );
        }
    }

    /// Calls `work` with the arguments of each chunk in place.
    #[inline(always)]
    unsafe fn for_each_chunk<S: Simd>(
        &mut self,
        simd: S,
        (plane, part): (Plane, Part),
        mut work: impl FnMut(&mut Self, Chunk),
    ) {
        let (routine, Part { rows, columns }) = (self.routine, part);
        let is_crosswise = |arg: &compile::Argument| transfer::is_crosswise(plane, arg.operand);
        let widest = if routine.arguments.iter().any(is_crosswise) { CHUNK / MAX_LANES } else { CHUNK };
        let pitch = columns.len().clamp(1, widest).next_multiple_of(S::LANES);
        // Vectors that are left over from whole runs are interpreted one at a time.
        let grain = (RUN * S::LANES) >> pitch.trailing_zeros().min((RUN * S::LANES).ilog2());
        let tallest = if CHUNK / pitch >= grain { CHUNK / pitch / grain * grain } else { CHUNK / pitch };
        for row in rows.clone().step_by(tallest) {
            for column in columns.clone().step_by(widest) {
                let (height, width) = (tallest.min(rows.end - row), widest.min(columns.end - column));
                let chunk = Chunk { row, column, height, width, pitch: width.next_multiple_of(S::LANES) };
                for (argument, held) in routine.arguments.iter().zip(&mut self.held) {
                    let place = transfer::Place::new(plane, argument.operand, routine.dtypes[argument.operand], chunk);
                    if place.is_dense(chunk) {
                        self.values[argument.node] = Values::dense::<S>(place.start.cast());
                        continue;
                    }
                    let (slot, is_uniform) = (self.slots.wrapping_add(argument.slot * CHUNK), place.is_uniform());
                    let extent = if is_uniform { Chunk { height: 1, width: 2 * S::LANES, ..chunk } } else { chunk };
                    let wanted = place.repeated(extent);
                    if !held.zip(wanted).is_some_and(|(held, wanted)| held.covers(&wanted)) {
                        *held = wanted;
                        // SAFETY: the chunk lies in the plane and fits a slot.
                        unsafe { place.load(simd, extent, slot) };
                    }
                    self.values[argument.node] =
                        if is_uniform { Values::uniform(slot) } else { Values::dense::<S>(slot) };
                }
                work(self, chunk);
            }
        }
    }

    #[inline(always)]
    unsafe fn compute_and_store<S: Simd>(&mut self, simd: S, plane: Plane, chunk: Chunk) {
        let routine = self.routine;
        let place = |output: &compile::Output| {
            transfer::Place::new(plane, output.operand, routine.dtypes[output.operand], chunk)
        };
        for output in &routine.outputs {
            let Some(slot) = output.own_slot else { continue };
            let (place, mut still_needed) = (place(output), output.arguments_read_later.iter());
            let is_direct =
                place.is_dense(chunk) && still_needed.all(|&node| self.values[node].start != place.start.cast());
            self.values[output.node].start =
                if is_direct { place.start.cast() } else { self.slots.wrapping_add(slot * CHUNK) };
        }
        // SAFETY: every value is in a slot, or is a dense chunk of an operand.
        unsafe {
            arithmetic::run(simd, &routine.instructions, self.values, chunk.height * chunk.pitch);
            for output in &routine.outputs {
                let (place, values) = (place(output), self.values[output.node]);
                if values.start != place.start.cast() {
                    place.store(simd, chunk, values);
                }
            }
        }
    }
}

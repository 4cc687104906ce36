use std::mem::MaybeUninit;

use super::compile::Source;
use super::{CHUNK, MAX_VALUES, RUN, Routine, Values, arithmetic};
use crate::Scratch;
use crate::simd::Simd;

/// A routine whose every value is in a slot, for a caller that fills the arguments and takes the results itself.
pub(crate) struct Slots<'a> {
    routine: &'a Routine,
    values: &'a [Values],
}

impl<'a> Slots<'a> {
    /// Takes [`Machine::scratch_bytes`](super::Machine::scratch_bytes).
    #[inline(always)]
    pub(crate) fn new<S: Simd>(
        routine: &'a Routine,
        scratch: &mut Scratch,
        table: &'a mut MaybeUninit<[Values; MAX_VALUES]>,
    ) -> Self {
        let (slots, table) = (scratch.take::<f32>(routine.slots * CHUNK), table.as_mut_ptr().cast::<Values>());
        // SAFETY: a routine has at most `MAX_VALUES` sources, and exactly that many entries are written.
        let values = unsafe {
            routine.sources.iter().enumerate().for_each(|(at, source)| table.add(at).write(source.values::<S>(slots)));
            std::slice::from_raw_parts(table, routine.sources.len())
        };
        Self { routine, values }
    }

    /// The number and the slot of each argument that is read.
    #[inline(always)]
    pub(crate) fn arguments(&self) -> impl Iterator<Item = (usize, *mut f32)> {
        self.routine.arguments.iter().map(|argument| (argument.operand, self.values[argument.node].start))
    }

    /// # Safety
    /// The scratch is valid, and `vectors` fit a slot.
    #[inline(always)]
    pub(crate) unsafe fn compute<S: Simd>(&self, simd: S, vectors: usize) {
        // A whole run costs less than a few single vectors, and a slot holds whole runs.
        let vectors = if vectors % RUN > 2 { vectors.next_multiple_of(RUN) } else { vectors };
        // SAFETY: promised by the caller.
        unsafe { arithmetic::run(simd, &self.routine.instructions, self.values, vectors * S::LANES) };
    }

    #[inline(always)]
    pub(crate) fn results(&self) -> impl ExactSizeIterator<Item = Values> {
        self.routine.outputs.iter().map(|output| self.values[output.node])
    }
}

impl Source {
    #[inline(always)]
    pub(super) fn values<S: Simd>(&self, slots: *mut f32) -> Values {
        match self {
            Self::Slot(slot) => Values { start: slots.wrapping_add(slot * CHUNK), step: S::LANES },
            Self::Constant(lanes) => Values { start: lanes.0.as_ptr().cast_mut(), step: 0 },
        }
    }
}

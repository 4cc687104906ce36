use super::compile::Source;
use super::{CHUNK, Machine, RUN, Routine, Values, arithmetic};
use crate::Scratch;
use crate::simd::Simd;

/// A routine whose every value is in a slot, for a caller that fills the arguments and takes the results itself.
pub(crate) struct Slots<'a> {
    routine: &'a Routine,
    values: &'a mut [Values],
}

impl<'a> Slots<'a> {
    /// Takes [`Machine::scratch_bytes`].
    #[inline(always)]
    pub(crate) fn new<S: Simd>(routine: &'a Routine, scratch: &mut Scratch) -> Self {
        Self { routine, values: Machine::new::<S>(routine, scratch).values }
    }

    /// The number and the slot of each argument that is read.
    #[inline(always)]
    pub(crate) fn arguments(&self) -> impl Iterator<Item = (usize, *mut f32)> {
        self.routine.arguments.iter().map(|argument| (argument.operand, self.values[argument.node].start))
    }

    /// # Safety
    /// The scratch is valid, and `vectors` fit a slot.
    #[inline(always)]
    pub(crate) unsafe fn compute<S: Simd>(&mut self, simd: S, vectors: usize) {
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
            Self::Slot(slot) => Values::dense::<S>(slots.wrapping_add(slot * CHUNK)),
            Self::Constant(lanes) => Values::uniform(lanes.0.as_ptr().cast_mut()),
        }
    }
}

//! Fetches what a product needs next while its tiles keep the multipliers busy.

use std::ops::Range;

use super::Factor;
use crate::Scratch;
use crate::simd::Simd;

const LINE_BYTES: usize = 64;
/// The consecutive cache lines that are prefetched together.
const BURST_LINES: usize = 4;
const CAPACITY: usize = 1024;

/// Starts the burst at `address`.
#[inline(always)]
pub(super) fn fetch<S: Simd>(simd: S, address: usize) {
    for line in 0..BURST_LINES {
        simd.prefetch(address.wrapping_add(line * LINE_BYTES));
    }
}

/// The addresses of bursts to prefetch. Wishes beyond its capacity are dropped, as are those that no tile gets to.
pub(crate) struct Ahead<'a> {
    bursts: &'a mut [usize; CAPACITY],
    count: usize,
}

/// One of several equal shares.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub(super) number: usize,
    pub(super) of: usize,
}

impl Share {
    pub(super) const ALL: Self = Self { number: 0, of: 1 };

    fn range(self, length: usize) -> Range<usize> {
        length * self.number / self.of..length * (self.number + 1) / self.of
    }
}

impl Ahead<'_> {
    pub(crate) fn scratch_bytes() -> usize {
        Scratch::bytes_of::<usize>(CAPACITY)
    }

    /// # Safety
    /// `scratch` is valid, and the part that is taken is used for nothing else.
    pub(crate) unsafe fn new(scratch: &mut Scratch) -> Self {
        // SAFETY: promised by the caller.
        Self { bursts: unsafe { &mut *scratch.take::<usize>(CAPACITY).cast() }, count: 0 }
    }

    /// Asks for the lines that hold `bytes` from `start`.
    #[inline(always)]
    pub(crate) fn run<T>(&mut self, start: *const T, bytes: usize) {
        let (mut address, end) = (start.addr() / LINE_BYTES * LINE_BYTES, start.addr().wrapping_add(bytes));
        while address < end && self.count < CAPACITY {
            self.bursts[self.count] = address;
            (self.count, address) = (self.count + 1, address.wrapping_add(BURST_LINES * LINE_BYTES));
        }
    }

    /// Asks for a share of a factor, if it is stored in runs.
    pub(super) fn factor(&mut self, factor: Factor, share: Share) {
        let (along, across) =
            if factor.depth.step == Some(1) { (factor.depth, factor.outer) } else { (factor.outer, factor.depth) };
        let (Some(1), Some(&first)) = (along.step, along.list.first()) else { return };
        for offset in &across.list[share.range(across.len())] {
            self.run(factor.start.wrapping_offset(first + offset), along.len() * size_of::<f32>());
        }
    }

    /// Empties the list, and returns the addresses that it held.
    pub(crate) fn drain(&mut self) -> &[usize] {
        &self.bursts[..std::mem::take(&mut self.count)]
    }
}

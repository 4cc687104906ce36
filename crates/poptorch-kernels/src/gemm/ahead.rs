//! Fetches what a product needs next while its tiles keep the multipliers busy.

use std::ops::Range;

use super::Factor;
use crate::Scratch;
use crate::simd::Simd;

const LINE_BYTES: usize = 64;
/// The consecutive cache lines that are prefetched together.
const BURST_LINES: usize = 4;
const BURST_BYTES: usize = BURST_LINES * LINE_BYTES;
const CAPACITY: usize = 512;

/// Bursts that tiles start at even intervals. Many at once would take the buffers that the tiles' own loads need.
pub(crate) struct Bursts<'a> {
    runs: std::slice::Iter<'a, [usize; 2]>,
    /// What is left of the run that is under way.
    left: [usize; 2],
    /// The times four steps of the depth from one burst to the next; at least 1.
    interval: usize,
    /// What is left of that.
    pub(super) wait: usize,
}

impl Bursts<'_> {
    /// Returns how long to wait for the one after.
    #[inline(always)]
    pub(super) fn start_next<S: Simd>(&mut self, simd: S) -> usize {
        if self.left[0] >= self.left[1] {
            let Some(&run) = self.runs.next() else { return usize::MAX };
            self.left = run;
        }
        for line in 0..BURST_LINES {
            simd.prefetch(self.left[0].wrapping_add(line * LINE_BYTES));
        }
        self.left[0] = self.left[0].saturating_add(BURST_BYTES);
        self.interval
    }
}

/// The runs of addresses to prefetch. Wishes beyond its capacity are dropped, as are those that no tile gets to.
pub(crate) struct Ahead<'a> {
    runs: &'a mut [[usize; 2]; CAPACITY],
    count: usize,
    bursts: usize,
}

/// One of several equal shares.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub(super) number: usize,
    pub(super) of: usize,
}

impl Share {
    pub(super) const ALL: Self = Self { number: 0, of: 1 };

    pub(super) fn range(self, length: usize) -> Range<usize> {
        length * self.number / self.of..length * (self.number + 1) / self.of
    }
}

impl Ahead<'_> {
    pub(crate) fn scratch_bytes() -> usize {
        Scratch::bytes_of::<[usize; 2]>(CAPACITY)
    }

    /// # Safety
    /// `scratch` is valid, and the part that is taken is used for nothing else.
    pub(crate) unsafe fn new(scratch: &mut Scratch) -> Self {
        // SAFETY: promised by the caller.
        Self { runs: unsafe { &mut *scratch.take::<[usize; 2]>(CAPACITY).cast() }, count: 0, bursts: 0 }
    }

    /// Asks for the lines that hold `bytes` from `start`.
    #[inline(always)]
    pub(crate) fn run<T>(&mut self, start: *const T, bytes: usize) {
        if bytes > 0 && self.count < CAPACITY {
            let (first, end) = (start.addr() / LINE_BYTES * LINE_BYTES, start.addr().wrapping_add(bytes));
            self.runs[self.count] = [first, end];
            (self.count, self.bursts) = (self.count + 1, self.bursts + end.wrapping_sub(first).div_ceil(BURST_BYTES));
        }
    }

    /// Asks for a share of a factor, if it is stored in runs.
    pub(super) fn factor(&mut self, factor: Factor, share: Share) {
        let (along, across) =
            if factor.depth.step == Some(1) { (factor.depth, factor.outer) } else { (factor.outer, factor.depth) };
        let (Some(1), Some(&first)) = (along.step, along.list.first()) else { return };
        let lines = &across.list[share.range(across.len())];
        if let (Some(start), true) = (lines.first(), across.step == Some(along.len() as isize)) {
            return self.run(factor.start.wrapping_offset(first + start), lines.len() * along.len() * size_of::<f32>());
        }
        for offset in lines {
            self.run(factor.start.wrapping_offset(first + offset), along.len() * size_of::<f32>());
        }
    }

    /// Empties the list, and spreads what it held over so many `tiles` of this `depth`.
    pub(crate) fn drain(&mut self, tiles: usize, depth: usize) -> Bursts<'_> {
        let interval = (tiles * (depth / 4) / std::mem::take(&mut self.bursts).max(1)).max(1);
        Bursts { runs: self.runs[..std::mem::take(&mut self.count)].iter(), left: [0, 0], interval, wait: 1 }
    }
}

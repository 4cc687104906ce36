//! Random numbers, many groups at a time.

use poptorch_primitive::{Distribution, Layout, Random, Runs};

use crate::call::Call;
use crate::nest::{Level, Nest};
use crate::simd::Simd;

/// The groups of four that are drawn at once: enough to fill the widest vectors and hide a multiplication's latency.
const GROUPS: usize = 32;

#[derive(Debug)]
pub(crate) struct RandomKernel {
    random: Random,
    /// Gives each element's place among the draws.
    positions: Layout,
}

impl RandomKernel {
    pub(crate) fn new(random: &Random) -> Option<Self> {
        matches!(random.distribution, Distribution::Uniform | Distribution::Normal)
            .then(|| Self { random: random.clone(), positions: Layout::row_major(&random.shape) })
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) {
        // SAFETY: every block's region of the input is all of it.
        let [seed, step] = [0, 1].map(|at| unsafe { *call.address::<u64>(0, [at]) });
        let draws = self.random.draws(seed, step);
        simd.compile(
            #[inline(always)]
            || match self.random.distribution {
                Distribution::Uniform => self.fill(
                    &call,
                    #[inline(always)]
                    |group| draws.uniform(group),
                ),
                _ => self.fill(&call, |group| draws.normal(group)),
            },
        );
    }

    #[inline(always)]
    fn fill(&self, call: &Call, draw: impl Fn(u64) -> [f32; 4]) {
        let axes = || call.block.iter().zip(self.positions.strides());
        let corner: isize = axes().map(|(range, stride)| range.start as isize * stride).sum();
        let levels =
            axes().zip(call.strides(1)).map(|((range, &drawn), &stored)| Level::new(range.len(), [drawn, stored]));
        let mut nest: Nest<2> = levels.collect();
        let is_run = nest.levels().last().is_some_and(|level| level.strides[0] == 1);
        let run = if is_run { nest.pop() } else { Level::new(1, [1, 1]) };
        // SAFETY: every block's region of the input is all of it.
        let word = |at: usize| unsafe { *call.address::<u64>(0, [at]) };
        let cuts =
            || (2..call.types[0].shape[0]).step_by(3).rev().map(|at| Runs::new(word(at), word(at + 1), word(at + 2)));
        let mut groups = [[0.0; 4]; GROUPS];
        for [drawn, stored] in (0..nest.count()).map(|turn| nest.offsets(turn)) {
            let (first, to) = ((corner + drawn) as usize, call.corner::<f32>(1, call.block).wrapping_offset(stored));
            let mut done = 0;
            while done < run.size {
                let (position, neighbours) = Runs::locate(cuts(), (first + done) as u64);
                let (group, skipped) = (position / 4, position as usize % 4);
                let count = ((run.size - done).min(4 * GROUPS - skipped) as u64).min(neighbours) as usize;
                for (number, values) in groups[..(skipped + count).div_ceil(4)].iter_mut().enumerate() {
                    *values = draw(group + number as u64);
                }
                let values = &groups.as_flattened()[skipped..][..count];
                // SAFETY: the nest and the run visit the block, which is the output's region.
                unsafe {
                    if run.strides[1] == 1 {
                        to.add(done).copy_from_nonoverlapping(values.as_ptr(), count);
                    } else {
                        (done as isize..).zip(values).for_each(|(at, &value)| *to.offset(at * run.strides[1]) = value);
                    }
                }
                done += count;
            }
        }
    }
}

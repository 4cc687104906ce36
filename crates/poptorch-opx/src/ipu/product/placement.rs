//! The tiles on which a plan puts its blocks, its factors and its sums.

use std::ops::Range;

use poptorch_program::Cut;
use poptorch_program::ipu::{Grid, Split};

use super::estimate::{pieces, stages};
use super::problem::{Follow, Problem, RESULT, Role};
use super::search::Plan;
use super::share::useful_cuts;

/// Positions along an axis, each run with its tile offset.
type Parts = Vec<(Range<usize>, usize)>;

/// A plan, laid on a range of tiles.
///
/// The parts of each role are numbered in row-major order and lie evenly apart, so the tiles that share a block do too.
#[derive(Debug)]
pub(super) struct Placement {
    pub(super) problem: Problem,
    pub(super) plan: Plan,
    /// The tiles between neighbouring parts of each dimension.
    strides: Vec<usize>,
    origin: Grid,
    /// For each tensor, the ways in which its blocks are cut further: a factor's once, the result's at each stage.
    spreads: [Vec<Spread>; 3],
    /// Where the two factors and the finished sums are kept.
    pub(super) homes: [Grid; 3],
}

/// For each axis, the number of pieces and the tiles between them.
type Spread = Vec<(usize, usize)>;

impl Placement {
    pub(super) fn new(problem: Problem, plan: Plan, tiles: Range<usize>) -> Self {
        let next = if plan.estimate.innermost == Role::Row { Role::Column } else { Role::Row };
        let (mut strides, mut used) = (vec![0; plan.parts.len()], 1);
        for role in [plan.estimate.innermost, next, Role::Depth, Role::Group] {
            for at in problem.with_role(role).rev() {
                (strides[at], used) = (used, used * plan.parts[at]);
            }
        }
        // Products of different shapes start on different pairs of tiles, so that small ones do not pile up.
        let mix = |hash: usize, size: usize| (hash * 31 + size % 65_521) % 65_521;
        let start =
            2 * (problem.dimensions.iter().map(|dimension| dimension.size).fold(0, mix) % tiles.len().div_ceil(2));
        let origin = Grid::new([], tiles).rotated(start);
        let (spreads, homes) = (Default::default(), [0; 3].map(|_| origin.clone()));
        let mut placement = Self { problem, plan, strides, origin, spreads, homes };
        placement.spreads = [0, 1, RESULT].map(|tensor| placement.choose_spreads(tensor));
        placement.homes = [0, 1, RESULT].map(|tensor| placement.home(tensor));
        placement
    }

    /// The number of parts of `role`, and the tiles between them.
    pub(super) fn sharers(&self, role: Role) -> (usize, usize) {
        let dimensions = self.problem.with_role(role);
        let count = dimensions.clone().map(|at| self.plan.parts[at]).product();
        (count, dimensions.last().map_or(0, |at| self.strides[at]))
    }

    /// The positions of the serial dimension in each trip. A plan without one makes one trip.
    pub(super) fn slices(&self) -> Vec<Range<usize>> {
        let cut = self.plan.serial.map_or(Cut::whole(1), |(_, cut)| cut);
        (0..cut.parts()).map(|trip| cut.part(trip)).collect()
    }

    /// How one dimension is cut in a trip over a slice of `length`.
    pub(super) fn split(&self, dimension: usize, length: usize) -> Split {
        let is_sliced = self.plan.serial.is_some_and(|(sliced, _)| sliced == dimension);
        let size = if is_sliced { length } else { self.problem.dimensions[dimension].size };
        Split::even(Cut::new(size, self.plan.parts[dimension], self.plan.grains[dimension]), self.strides[dimension])
    }

    /// How the result of such a trip is cut once it has been through this many `stages` of summing.
    pub(super) fn result_splits(&self, length: usize, stages: usize) -> Vec<Split> {
        let axes = 0..self.problem.axes[RESULT].len();
        axes.map(|axis| listed(self.spread_parts(RESULT, axis, length, stages))).collect()
    }

    /// A grid on the plan's tiles.
    pub(super) fn grid(&self, splits: impl IntoIterator<Item = Split>) -> Grid {
        self.origin.with_splits(splits)
    }

    /// All of a tensor, with each slice where its trip wants it.
    fn home(&self, tensor: usize) -> Grid {
        let (slices, sliced) = (self.slices(), self.plan.serial.map(|(sliced, _)| sliced));
        self.grid(self.problem.axes[tensor].iter().enumerate().map(|(axis, follow)| {
            let of_slice = |slice: &Range<usize>| self.spread_parts(tensor, axis, slice.len(), usize::MAX);
            if sliced.is_none() || follow.dimension() != sliced {
                return listed(of_slice(&slices[0]));
            }
            listed(slices.iter().flat_map(|slice| shifted(of_slice(slice), slice.start, 0)).collect())
        }))
    }

    fn spread_parts(&self, tensor: usize, axis: usize, length: usize, spreads: usize) -> Parts {
        self.spreads[tensor].iter().take(spreads).fold(self.parts(tensor, axis, length), |parts, spread| {
            let (count, stride) = spread[axis];
            let cut = |(positions, offset): (Range<usize>, usize)| {
                shifted(
                    Split::even(Cut::new(positions.len(), count, 1), stride).parts().collect(),
                    positions.start,
                    offset,
                )
            };
            parts.into_iter().flat_map(cut).collect()
        })
    }

    /// The blocks' parts of one axis of a tensor. Where they overlap in a halo, the axis is shared out in proportion.
    fn parts(&self, tensor: usize, axis: usize, length: usize) -> Parts {
        let size = self.problem.shapes[tensor][axis];
        let scaled = |split: Split| {
            let scale = |position: usize| (position as u128 * size as u128 / split.size() as u128) as usize;
            split.parts().map(|(part, offset)| (scale(part.start)..scale(part.end), offset)).collect()
        };
        match self.problem.axes[tensor][axis] {
            Follow::Nothing => vec![(0..size, 0)],
            Follow::Under(at, _) | Follow::Over(at, _) => scaled(self.split(at, length)),
            Follow::Channels(at) if self.problem.is_within_groups(at) => {
                let (groups, within) = (self.split(Problem::GROUPS, length), self.split(at, length));
                if within.count() == 1 {
                    return scaled(groups);
                }
                let of_group = |(group, offset): (Range<usize>, usize)| {
                    shifted(within.parts().collect(), group.start * within.size(), offset)
                };
                groups.parts().flat_map(of_group).collect()
            }
            Follow::Plain(at) | Follow::Channels(at) => self.split(at, length).parts().collect(),
        }
    }

    /// Shares each block of `tensor` among the tiles that use it.
    fn choose_spreads(&self, tensor: usize) -> Vec<Spread> {
        let (sharers, mut stride) = self.sharers(Role::sharing(tensor));
        let length = self.plan.serial.map_or(1, |(_, cut)| cut.longest());
        let longest = |axis| self.parts(tensor, axis, length).iter().map(|(part, _)| part.len()).max().unwrap_or(1);
        let axes = self.problem.axes[tensor].iter().enumerate();
        let mut block: Vec<_> =
            axes.map(|(axis, &follow)| if follow == Follow::Nothing { 1 } else { longest(axis) }).collect();
        let types = self.problem.types;
        let mut size = types.factors.get(tensor).unwrap_or(&types.partials).size();
        // A filter's gradient is summed by taps too, if it has too few channels to go round.
        if tensor == RESULT && block.iter().product::<usize>() < sharers {
            block = (0..block.len()).map(longest).collect();
        } else {
            size *= self.problem.taps(tensor);
        }
        let rounds = if tensor == RESULT { stages(sharers).map(|stage| stage.ways()).collect() } else { vec![sharers] };
        let spread = |ways: usize| {
            let counts = evenest(&block, pieces(tensor, block.iter().fold(size, |n, &x| n.saturating_mul(x)), ways)).1;
            let mut apart = stride * (ways / counts.iter().product::<usize>());
            let mut spread = vec![(1, 0); block.len()];
            for axis in (0..block.len()).rev() {
                (spread[axis], apart) = ((counts[axis], apart), apart * counts[axis]);
                block[axis] = block[axis].div_ceil(counts[axis]);
            }
            stride *= ways;
            spread
        };
        rounds.into_iter().map(spread).collect()
    }
}

/// The cuts of `block` into at most `ways` pieces whose largest is smallest, and that size. Outer axes are cut first.
fn evenest(block: &[usize], ways: usize) -> (usize, Vec<usize>) {
    let Some((&size, inner)) = block.split_first() else { return (1, Vec::new()) };
    let mut cuts = useful_cuts(size, 1, ways);
    cuts.dedup_by_key(|(_, length)| *length);
    let choices = cuts.into_iter().rev().take(if inner.iter().all(|&size| size == 1) { 1 } else { usize::MAX });
    let choices = choices.map(|(count, length)| {
        let (largest, counts) = evenest(inner, ways / count);
        (largest.saturating_mul(length), [vec![count], counts].concat())
    });
    choices.min_by_key(|(largest, _)| *largest).expect("one piece is always a choice")
}

fn shifted(mut parts: Parts, start: usize, offset: usize) -> Parts {
    parts.iter_mut().for_each(|part| *part = (start + part.0.start..start + part.0.end, offset + part.1));
    parts
}

fn listed(parts: Parts) -> Split {
    let size = parts.last().map_or(0, |(positions, _)| positions.end);
    Split::listed(size, parts).expect("a plan's parts lie apart and in order")
}

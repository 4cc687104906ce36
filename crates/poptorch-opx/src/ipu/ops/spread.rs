//! Grids for work that has no layout worth following.

use std::ops::Deref;

use poptorch_program::Cut;
use poptorch_program::ipu::{Grid, Mapping, Split};
use poptorch_tensor::{DType, TensorType};

use crate::ipu::{CreateCx, GrowCx, Site};

/// The fewest elements that are worth a tile, as under a linear mapping of `f32`.
pub(super) const LEAST_SHARE: usize = 32;

/// A context that hands out tiles in turn, so that small tensors do not pile up on the first few.
pub(in crate::ipu) trait Turns {
    fn linear(&self, ty: &TensorType) -> Mapping;

    /// Blocks of `parts` on the next tiles in turn.
    fn grid(&self, shape: &[usize], parts: &[usize]) -> Grid {
        let stand_in = TensorType::new(DType::F32, [LEAST_SHARE * parts.iter().product::<usize>()]);
        grid_of(shape, parts, 1, &self.linear(&stand_in).pieces()[0])
    }
}

impl Turns for GrowCx<'_> {
    fn linear(&self, ty: &TensorType) -> Mapping {
        self.next_linear(ty)
    }
}

impl Turns for CreateCx<'_> {
    fn linear(&self, ty: &TensorType) -> Mapping {
        self.next_linear(ty)
    }
}

/// Nearly equal boxes of `shape`, which leave the axes in `whole` uncut.
pub(in crate::ipu) fn boxes<'a>(
    cx: &(impl Turns + Deref<Target = Site<'a>>),
    shape: &[usize],
    whole: &[usize],
) -> Grid {
    let mut cuttable = shape.to_vec();
    whole.iter().for_each(|&axis| cuttable[axis] = 1);
    cx.grid(shape, &even_parts(&cuttable, tiles_for(cx, shape.iter().product()), 1))
}

/// The number of tiles that work on this many elements can keep busy.
pub(super) fn tiles_for(op: &Site, elements: usize) -> usize {
    (elements / LEAST_SHARE).clamp(1, op.tiles().len())
}

/// One position for each part of `split`, on that part's tiles.
pub(super) fn one_for_each(split: &Split) -> Split {
    let stride = if split.count() > 1 { split.part(1).1 } else { 0 };
    if split.parts().enumerate().all(|(number, (_, offset))| offset == number * stride) {
        return Split::even(Cut::new(split.count(), split.count(), 1), stride);
    }
    let parts = split.parts().enumerate().map(|(number, (_, offset))| (number..number + 1, offset));
    Split::listed(split.count(), parts).expect("each part has a position of its own")
}

/// `grid` with another split of one axis.
pub(super) fn with_split(grid: &Grid, axis: usize, split: Split) -> Grid {
    let mut splits = grid.splits().to_vec();
    splits[axis] = split;
    grid.with_splits(splits)
}

/// `grid` with a new first axis.
pub(super) fn stacked(first: Split, grid: &Grid) -> Grid {
    grid.with_splits([first].into_iter().chain(grid.splits().iter().cloned()))
}

/// The number of parts of each axis that makes the largest block small, with at most `tiles` blocks.
///
/// Outer axes are cut in preference, as a linear mapping would cut them. The last axis is cut at multiples of `grain`.
pub(super) fn even_parts(shape: &[usize], tiles: usize, grain: usize) -> Vec<usize> {
    let mut sizes: Vec<_> = shape.iter().map(|&size| size.max(1)).collect();
    sizes.last_mut().into_iter().for_each(|last| *last = last.div_ceil(grain));
    let ideal = sizes.iter().product::<usize>().div_ceil(tiles.max(1));
    let mut search = Search { good_enough: ideal + ideal / 16, parts: Vec::new(), best: (usize::MAX, Vec::new()) };
    search.cut(&sizes, tiles.max(1), 1);
    search.best.1
}

/// Blocks of `parts` on consecutive tiles, from where `start` begins.
pub(super) fn grid_of(shape: &[usize], parts: &[usize], grain: usize, start: &Grid) -> Grid {
    let grain = |axis: usize| if axis + 1 == shape.len() { grain } else { 1 };
    let cuts: Vec<_> = (0..shape.len()).map(|axis| Cut::new(shape[axis], parts[axis], grain(axis))).collect();
    let stride = |axis: usize| cuts[axis + 1..].iter().map(Cut::parts).product();
    start.with_splits(cuts.iter().enumerate().map(|(axis, &cut)| Split::even(cut, stride(axis))))
}

/// The counts of parts worth trying for `size` positions on `tiles` tiles, from the most down to 1.
///
/// Each gives shorter parts than the next, and leaves fewer tiles for each of them.
pub(super) fn part_counts(size: usize, tiles: usize) -> impl Iterator<Item = usize> {
    let size = size.max(1);
    let fewest_as_short = move |parts: usize| size.div_ceil(size.div_ceil(parts));
    let next = move |&parts: &usize| (parts > 1).then(|| fewest_as_short((tiles / (tiles / parts + 1)).max(1)));
    std::iter::successors(Some(fewest_as_short(size.min(tiles).max(1))), next)
}

struct Search {
    /// A block of this size ends the search.
    good_enough: usize,
    parts: Vec<usize>,
    /// The smallest largest block so far, with its parts.
    best: (usize, Vec<usize>),
}

impl Search {
    /// `block` is the size of a block along the axes before `sizes`.
    fn cut(&mut self, sizes: &[usize], tiles: usize, block: usize) {
        let Some((&size, inner)) = sizes.split_first() else {
            self.best = (block, self.parts.clone());
            return;
        };
        let inner_elements: usize = inner.iter().product();
        for parts in part_counts(size, tiles) {
            let (block, tiles) = (block * size.div_ceil(parts), tiles / parts);
            if block * inner_elements.div_ceil(tiles) < self.best.0 {
                self.parts.push(parts);
                self.cut(inner, tiles, block);
                self.parts.pop();
            }
            if self.best.0 <= self.good_enough || inner_elements == 1 {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_nearly_even_and_fit_the_tiles() {
        for (case, shape, tiles, slack) in [
            ("rows", &[2944, 100][..], 1472, 1.0),
            ("fewer rows than tiles", &[1024, 768], 1472, 1.07),
            ("images", &[32, 64, 56, 56], 1472, 1.1),
            ("primes", &[7, 11, 13], 7, 1.0),
            ("a scalar", &[], 7, 7.0),
        ] {
            let grid = grid_of(shape, &even_parts(shape, tiles, 1), 1, &Grid::new([], 0..tiles));
            let fair = shape.iter().product::<usize>() as f64 / tiles as f64;
            assert!(grid.count() <= tiles && grid.covered() == shape.iter().product::<usize>(), "{case}");
            assert!(grid.largest_block().elements() as f64 <= slack * fair, "{case}: {grid:?}");
        }
    }
}

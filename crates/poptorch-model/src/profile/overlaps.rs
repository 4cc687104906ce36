//! The boxes of one operand that vertices use, and the tiles that keep them.

use std::ops::Range;

use poptorch_primitive::{Layout, Region};
use poptorch_program::ipu::{Blocks, Grid, Mapping};
use rustc_hash::FxHashMap;

use super::owners::Owners;

/// For each distinct box of an operand, who uses it and who keeps it.
#[derive(Default)]
pub(super) struct Overlaps {
    /// Each box's elements, and where its entries in `users` and `keepers` end.
    boxes: Vec<(usize, usize, usize)>,
    users: Vec<usize>,
    keepers: Vec<(usize, usize)>,
    is_local: bool,
}

/// One box of an operand.
pub(super) struct Overlap<'a> {
    pub(super) elements: usize,
    /// The tile of each vertex that uses it.
    pub(super) users: &'a [usize],
    /// Tiles, each with a number of elements that it keeps. A tile may come more than once.
    pub(super) keepers: &'a [(usize, usize)],
}

impl Overlaps {
    /// Of operand `at` of `work`, if that had these `blocks` and its variable this `mapping`.
    pub(super) fn of_blocks(work: &Blocks, at: usize, blocks: &[(Region, usize)], mapping: &Mapping) -> Self {
        let (layout, is_read) = (&work.operands[at].layout, at < work.inputs().len());
        // The choice of a partial result is one more axis.
        let partial_stride = (!is_read && work.partials() > 1).then(|| work.computation.outputs()[0].shape.elements());
        let strides = layout.strides().iter().copied().chain(partial_stride.map(|stride| stride as isize));
        let is_broadcast = layout.strides().iter().zip(layout.shape().iter()).any(|(&by, &size)| by == 0 && size > 1);
        let is_own = work.computation.is_elementwise_in(at) && !is_broadcast && work.partials() == 1;

        let (mut ranges, mut users, mut known, mut boxes) = (Vec::new(), Vec::new(), FxHashMap::default(), 0);
        for (number, (block, tile)) in blocks.iter().enumerate() {
            let region = work.distinct_region(at, block);
            if region.iter().any(Range::is_empty) {
                continue;
            }
            let found = if is_read && !is_own { *known.entry(region.clone()).or_insert(boxes) } else { boxes };
            if found == boxes {
                let partial = partial_stride.map(|stride| work.output_shift(number) / stride);
                ranges.extend_from_slice(&region);
                ranges.extend(partial.map(|partial| partial..partial + 1));
                boxes += 1;
            }
            users.push((found, *tile));
        }
        users.sort_by_key(|&(found, _)| found);
        Self::new(mapping, layout.offset(), &strides.collect::<Vec<_>>(), &ranges, &users)
    }

    /// Of all of `layout`, for one vertex on `tile`.
    pub(super) fn of_whole(layout: &Layout, tile: usize, mapping: &Mapping) -> Self {
        let distinct = |(&size, &stride): (&usize, &isize)| 0..if stride == 0 { size.min(1) } else { size };
        let ranges: Vec<_> = layout.shape().iter().zip(layout.strides()).map(distinct).collect();
        let user = (layout.shape().elements() > 0).then_some((0, tile));
        Self::new(mapping, layout.offset(), layout.strides(), &ranges, user.as_slice())
    }

    /// `ranges` has the boxes one after another, and `users` the number of a box and a tile, in order of box.
    fn new(
        mapping: &Mapping,
        offset: isize,
        strides: &[isize],
        ranges: &[Range<usize>],
        users: &[(usize, usize)],
    ) -> Self {
        let (mut all, rank) = (Self { is_local: true, ..Self::default() }, strides.len());
        if users.is_empty() {
            return all;
        }
        let mut hull = ranges[..rank].to_vec();
        for region in ranges.chunks_exact(rank.max(1)) {
            hull.iter_mut().zip(region).for_each(|(all, one)| *all = all.start.min(one.start)..all.end.max(one.end));
        }
        let mut owners = Owners::new(mapping, offset, strides, &hull);
        for users in users.chunk_by(|a, b| a.0 == b.0) {
            let (region, first) = (&ranges[users[0].0 * rank..][..rank], users[0].1);
            owners.visit(region, |tile, elements| {
                all.is_local &= tile == first;
                all.keepers.push((tile, elements));
            });
            all.is_local &= users.iter().all(|&(_, tile)| tile == first);
            all.users.extend(users.iter().map(|&(_, tile)| tile));
            all.boxes.push((region.iter().map(Range::len).product(), all.users.len(), all.keepers.len()));
        }
        all
    }

    /// Whether every vertex has all that it uses on its own tile.
    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Overlap<'_>> {
        let mut starts = (0, 0);
        self.boxes.iter().map(move |&(elements, users_end, keepers_end)| {
            let (users, keepers) = std::mem::replace(&mut starts, (users_end, keepers_end));
            Overlap { elements, users: &self.users[users..users_end], keepers: &self.keepers[keepers..keepers_end] }
        })
    }

    /// The memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        size_of_val(&self.boxes[..]) + size_of_val(&self.users[..]) + size_of_val(&self.keepers[..])
    }
}

/// What [`Grid::blocks`] gives, with each part worked out only once.
pub(super) fn blocks_of(grid: &Grid) -> Vec<(Region, usize)> {
    let parts: Vec<Vec<_>> = grid.splits().iter().map(|split| split.parts().collect()).collect();
    let mut choice = vec![0; parts.len()];
    let block = |_| {
        let chosen = || parts.iter().zip(&choice).map(|(parts, &number)| &parts[number]);
        let block = (chosen().map(|part| part.0.clone()).collect(), grid.tile(chosen().map(|part| part.1).sum()));
        if let Some(axis) = (0..parts.len()).rfind(|&axis| choice[axis] + 1 < parts[axis].len()) {
            choice[axis] += 1;
            choice[axis + 1..].fill(0);
        }
        block
    };
    (0..grid.count()).map(block).collect()
}

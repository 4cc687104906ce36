use std::ops::Range;

use poptorch_primitive::Region;

/// How one axis of an iteration space is cut into nearly equal parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    size: usize,
    parts: usize,
    grain: usize,
}

impl Cut {
    /// `size` positions in at most `parts` parts, each of which starts at a multiple of `grain`.
    pub fn new(size: usize, parts: usize, grain: usize) -> Self {
        let grain = grain.max(1);
        Self { size, parts: parts.min(size.div_ceil(grain)).max(1), grain }
    }

    /// `size` positions in one part.
    pub fn whole(size: usize) -> Self {
        Self::new(size, 1, 1)
    }

    /// The number of positions.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of parts.
    pub fn parts(&self) -> usize {
        self.parts
    }

    pub(crate) fn grain(&self) -> usize {
        self.grain
    }

    /// The positions of one part.
    pub fn part(&self, number: usize) -> Range<usize> {
        let grains = self.size.div_ceil(self.grain) as u128;
        let boundary = |number: usize| (grains * number as u128 / self.parts as u128) as usize * self.grain;
        boundary(number).min(self.size)..boundary(number + 1).min(self.size)
    }

    /// The number of the part that holds `position`, which must be below the size.
    pub(crate) fn part_at(&self, position: usize) -> usize {
        let (grain, grains) = ((position / self.grain) as u128, self.size.div_ceil(self.grain) as u128);
        (((grain + 1) * self.parts as u128 - 1) / grains) as usize
    }

    /// A length that no part exceeds.
    pub fn longest(&self) -> usize {
        (self.size.div_ceil(self.grain).div_ceil(self.parts) * self.grain).min(self.size)
    }
}

/// A [`Cut`] for each axis of an iteration space, and the order in which the blocks are numbered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    cuts: Vec<Cut>,
    order: Vec<usize>,
}

impl Partition {
    /// Blocks numbered in row-major order.
    pub fn new(cuts: impl IntoIterator<Item = Cut>) -> Self {
        let cuts: Vec<_> = cuts.into_iter().collect();
        Self { order: (0..cuts.len()).collect(), cuts }
    }

    /// Numbers the blocks with `axes` changing most slowly, the first of them slowest.
    ///
    /// Threads take runs of blocks, so this decides which data stays in one core's cache.
    pub fn outermost(mut self, axes: &[usize]) -> Self {
        self.order.sort_by_key(|axis| axes.iter().position(|outer| outer == axis).unwrap_or(axes.len()));
        self
    }

    /// The cut of each axis.
    pub fn cuts(&self) -> &[Cut] {
        &self.cuts
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.cuts.iter().map(Cut::parts).product()
    }

    /// Block `number`. `visit` learns which part of each axis it is, from the innermost axis out.
    pub(crate) fn block(&self, mut number: usize, mut visit: impl FnMut(usize, usize)) -> Region {
        let mut region: Region = self.cuts.iter().map(|cut| 0..cut.size).collect();
        for &axis in self.order.iter().rev().filter(|&&axis| self.cuts[axis].parts > 1) {
            let cut = &self.cuts[axis];
            region[axis] = cut.part(number % cut.parts);
            visit(axis, number % cut.parts);
            number /= cut.parts;
        }
        region
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_tile_the_axis_and_start_on_the_grain() {
        for (size, parts, grain) in (0..40).flat_map(|size| (1..9).flat_map(move |n| [1, 3, 16].map(|g| (size, n, g))))
        {
            let (cut, mut next) = (Cut::new(size, parts, grain), 0);
            for part in (0..cut.parts()).map(|number| cut.part(number)) {
                assert!(part.start == next && part.start % grain == 0 && part.len() <= cut.longest(), "{cut:?}");
                assert!(size == 0 || !part.is_empty(), "{cut:?}");
                next = part.end;
            }
            assert_eq!(next, size, "{cut:?}");
        }
    }

    #[test]
    fn the_outermost_axis_changes_last() {
        let partition = Partition::new([Cut::new(4, 2, 1), Cut::new(6, 2, 1)]).outermost(&[1]);
        assert_eq!(*partition.block(1, |_, _| {}), [2..4, 0..3]);
    }
}

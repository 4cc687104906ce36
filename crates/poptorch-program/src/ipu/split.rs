//! One axis of a grid.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::Cut;

/// Parts of one axis, in ascending order, each with the distance by which it moves a block along the tiles.
///
/// Parts are never empty and never overlap, but they may leave gaps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Split(Form);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Form {
    Even { cut: Cut, tile_stride: usize },
    Listed { size: usize, parts: Arc<[(Range<usize>, usize)]> },
}

impl Split {
    /// The parts of `cut`, `tile_stride` tiles apart. It takes no more room for many parts than for one.
    pub fn even(cut: Cut, tile_stride: usize) -> Self {
        Self(Form::Even { cut, tile_stride: if cut.parts() > 1 { tile_stride } else { 0 } })
    }

    /// `size` positions in one part.
    pub fn whole(size: usize) -> Self {
        Self::even(Cut::whole(size), 0)
    }

    /// These positions and tile offsets, in any order; empty parts are dropped. `None` if two overlap, or one reaches
    /// past `size`.
    pub fn listed(size: usize, parts: impl IntoIterator<Item = (Range<usize>, usize)>) -> Option<Self> {
        let mut parts: Vec<_> = parts.into_iter().filter(|(positions, _)| !positions.is_empty()).collect();
        parts.sort_by_key(|(positions, _)| positions.start);
        let are_apart = parts.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start);
        let are_inside = parts.last().is_none_or(|(positions, _)| positions.end <= size);
        (are_apart && are_inside).then(|| Self(Form::Listed { size, parts: parts.into() }))
    }

    /// The length of the axis, gaps included.
    pub fn size(&self) -> usize {
        match &self.0 {
            Form::Even { cut, .. } => cut.size(),
            Form::Listed { size, .. } => *size,
        }
    }

    /// The number of parts. An axis of size 0 has none.
    pub fn count(&self) -> usize {
        match &self.0 {
            Form::Even { cut, .. } => cut.parts().min(cut.size()),
            Form::Listed { parts, .. } => parts.len(),
        }
    }

    /// The positions and the tile offset of one part.
    ///
    /// # Panics
    /// May panic unless `number` is below [`count`](Self::count).
    pub fn part(&self, number: usize) -> (Range<usize>, usize) {
        match &self.0 {
            Form::Even { cut, tile_stride } => (cut.part(number), number * tile_stride),
            Form::Listed { parts, .. } => parts[number].clone(),
        }
    }

    /// Every [`part`](Self::part).
    pub fn parts(&self) -> impl ExactSizeIterator<Item = (Range<usize>, usize)> + Clone {
        (0..self.count()).map(|number| self.part(number))
    }

    /// The numbers of the parts that share a position with `positions`.
    pub fn overlapping(&self, positions: Range<usize>) -> Range<usize> {
        let positions = positions.start..positions.end.min(self.size());
        match &self.0 {
            _ if positions.is_empty() => 0..0,
            Form::Even { cut, .. } => cut.part_at(positions.start)..cut.part_at(positions.end - 1) + 1,
            Form::Listed { parts, .. } => {
                let first = parts.partition_point(|(part, _)| part.end <= positions.start);
                first..parts.partition_point(|(part, _)| part.start < positions.end)
            }
        }
    }

    /// The number of positions that lie in a part.
    pub fn covered(&self) -> usize {
        match &self.0 {
            Form::Even { cut, .. } => cut.size(),
            Form::Listed { parts, .. } => parts.iter().map(|(positions, _)| positions.len()).sum(),
        }
    }

    /// A length that no part exceeds.
    pub fn longest(&self) -> usize {
        match &self.0 {
            Form::Even { cut, .. } => cut.longest(),
            Form::Listed { parts, .. } => parts.iter().map(|(positions, _)| positions.len()).max().unwrap_or(0),
        }
    }

    /// The greatest tile offset of any part, unless it overflows.
    pub(super) fn furthest(&self) -> Option<usize> {
        match &self.0 {
            Form::Even { cut, tile_stride } => (cut.parts() - 1).checked_mul(*tile_stride),
            Form::Listed { parts, .. } => Some(parts.iter().map(|(_, offset)| *offset).max().unwrap_or(0)),
        }
    }
}

/// `12` is whole. `12/3*2` is three parts, two tiles apart, and `12/3*2^4` starts each on a multiple of 4. `12{0..5+1}`
/// lists each part with its tile offset.
impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.size())?;
        match &self.0 {
            Form::Even { cut, .. } if cut.parts() == 1 => Ok(()),
            Form::Even { cut, tile_stride } if cut.grain() == 1 => write!(f, "/{}*{tile_stride}", cut.parts()),
            Form::Even { cut, tile_stride } => write!(f, "/{}*{tile_stride}^{}", cut.parts(), cut.grain()),
            Form::Listed { parts, .. } => {
                let parts: Vec<_> = parts.iter().map(|(positions, offset)| format!("{positions:?}+{offset}")).collect();
                write!(f, "{{{}}}", parts.join(" "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_parts_are_those_that_a_scan_finds() {
        let even = (0..14).flat_map(|size| (1..6).flat_map(move |n| [1, 3].map(|grain| Cut::new(size, n, grain))));
        let gapped = Split::listed(13, [(9..12, 0), (1..3, 5), (3..4, 1), (6..6, 2)]).unwrap();
        for split in even.map(|cut| Split::even(cut, 1)).chain([gapped]) {
            for wanted in (0..15).flat_map(|start| (start..15).map(move |end| start..end)) {
                let touches = |number: &usize| split.part(*number).0.any(|at| wanted.contains(&at));
                let scanned: Vec<_> = (0..split.count()).filter(touches).collect();
                assert_eq!(split.overlapping(wanted.clone()).collect::<Vec<_>>(), scanned, "{split:?} {wanted:?}");
            }
        }
    }

    #[test]
    fn listed_parts_lie_apart_and_inside() {
        assert_eq!(Split::listed(5, [(0..3, 0), (2..4, 1)]), None);
        assert_eq!(Split::listed(5, [(3..6, 0)]), None);
    }
}

use std::ops::{Deref, DerefMut, Range};

use poptorch_tensor::Shape;
use smallvec::SmallVec;

/// A position in a tensor or an iteration space.
pub(crate) type Index = SmallVec<[usize; 8]>;

/// A box: one range per axis of a tensor, or of an iteration space, where it is called a block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region(SmallVec<[Range<usize>; 8]>);

impl Region {
    /// All of a tensor of `shape`.
    pub fn whole(shape: &[usize]) -> Self {
        shape.iter().map(|&size| 0..size).collect()
    }

    /// The size along each axis.
    pub fn shape(&self) -> Shape {
        self.iter().map(ExactSizeIterator::len).collect()
    }

    /// The number of positions inside.
    pub fn elements(&self) -> usize {
        self.iter().map(ExactSizeIterator::len).product()
    }

    /// Visits every position in row-major order.
    pub fn for_each(&self, mut visit: impl FnMut(&[usize])) {
        let Ok(()) = self.try_for_each(|index| {
            visit(index);
            Ok::<(), std::convert::Infallible>(())
        });
    }

    pub(crate) fn try_for_each<E>(&self, mut visit: impl FnMut(&[usize]) -> Result<(), E>) -> Result<(), E> {
        if self.iter().any(Range::is_empty) {
            return Ok(());
        }
        let mut index: Index = self.iter().map(|range| range.start).collect();
        loop {
            visit(&index)?;
            let Some(axis) = (0..self.len()).rfind(|&axis| index[axis] + 1 < self[axis].end) else { return Ok(()) };
            index[axis] += 1;
            for inner in axis + 1..self.len() {
                index[inner] = self[inner].start;
            }
        }
    }

    pub(crate) fn with(&self, axis: usize, range: Range<usize>) -> Self {
        let mut region = self.clone();
        region[axis] = range;
        region
    }
}

impl Deref for Region {
    type Target = [Range<usize>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl FromIterator<Range<usize>> for Region {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        Self(ranges.into_iter().collect())
    }
}

impl From<&[Range<usize>]> for Region {
    fn from(ranges: &[Range<usize>]) -> Self {
        ranges.iter().cloned().collect()
    }
}

/// `index` with another position along `axis`.
pub(crate) fn moved(index: &[usize], axis: usize, position: usize) -> Index {
    let mut index = Index::from_slice(index);
    index[axis] = position;
    index
}

/// `head` followed by `tail`.
pub(crate) fn joined(head: &[usize], tail: &[usize]) -> Index {
    head.iter().chain(tail).copied().collect()
}

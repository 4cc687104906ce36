//! Nested loops over several strided operands at once.

use std::ops::Range;

use poptorch_primitive::Expr;

use crate::Scratch;

/// The most axes that tuned kernels take.
pub(crate) const MAX_RANK: usize = 8;
/// The most operands of one loop nest.
pub(crate) const MAX_OPERANDS: usize = Expr::MAX_OPERANDS;

/// One loop: its length, and how far each of `N` operands moves with each turn, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Level<const N: usize> {
    pub(crate) size: usize,
    pub(crate) strides: [isize; N],
}

impl<const N: usize> Level<N> {
    const ONCE: Self = Self { size: 1, strides: [0; N] };

    pub(crate) fn new(size: usize, strides: impl IntoIterator<Item = isize>) -> Self {
        let mut level = Self { size, ..Self::ONCE };
        level.strides.iter_mut().zip(strides).for_each(|(slot, stride)| *slot = stride);
        level
    }
}

/// Loops from the outermost in, merged wherever one longer loop visits the same places.
#[derive(Clone)]
pub(crate) struct Nest<const N: usize> {
    levels: [Level<N>; MAX_RANK],
    depth: usize,
}

impl<const N: usize> FromIterator<Level<N>> for Nest<N> {
    fn from_iter<I: IntoIterator<Item = Level<N>>>(levels: I) -> Self {
        let mut nest = Self { levels: [Level::ONCE; MAX_RANK], depth: 0 };
        for level in levels.into_iter().filter(|level| level.size != 1) {
            match nest.levels[..nest.depth].last_mut() {
                Some(outer) if (0..N).all(|at| outer.strides[at] == level.strides[at] * level.size as isize) => {
                    *outer = Level { size: outer.size * level.size, ..level };
                }
                _ => {
                    nest.levels[nest.depth] = level;
                    nest.depth += 1;
                }
            }
        }
        nest
    }
}

impl<const N: usize> Nest<N> {
    pub(crate) fn levels(&self) -> &[Level<N>] {
        &self.levels[..self.depth]
    }

    pub(crate) fn count(&self) -> usize {
        self.levels().iter().map(|level| level.size).product()
    }

    /// Takes out the innermost loop; with none left, a loop that turns once.
    pub(crate) fn pop(&mut self) -> Level<N> {
        self.depth.checked_sub(1).map_or(Level::ONCE, |innermost| self.remove(innermost))
    }

    pub(crate) fn remove(&mut self, at: usize) -> Level<N> {
        let level = self.levels[at];
        self.levels.copy_within(at + 1..self.depth, at);
        self.depth -= 1;
        level
    }

    /// Each operand's offset at turn `number` of the whole nest.
    #[inline]
    pub(crate) fn offsets(&self, mut number: usize) -> [isize; N] {
        let mut offsets = [0; N];
        for level in self.levels().iter().rev() {
            let turn = (number % level.size) as isize;
            offsets.iter_mut().zip(&level.strides).for_each(|(offset, stride)| *offset += turn * stride);
            number /= level.size;
        }
        offsets
    }
}

/// The offsets that a nest visits in one operand, listed.
#[derive(Clone, Copy)]
pub(crate) struct Offsets<'a> {
    pub(crate) list: &'a [isize],
    /// The distance between neighbours, if it is always the same.
    pub(crate) step: Option<isize>,
}

impl Offsets<'_> {
    /// Lists the offsets of loops, each a size and a stride, from the outermost in.
    ///
    /// # Safety
    /// `scratch` is valid, and the part that is taken stays untouched while the list is in use.
    pub(crate) unsafe fn new(loops: impl IntoIterator<Item = (usize, isize)>, scratch: &mut Scratch) -> Self {
        let mut nest: Nest<1> = loops.into_iter().map(|(size, stride)| Level::new(size, [stride])).collect();
        let (count, inner) = (nest.count(), nest.pop());
        // SAFETY: promised by the caller.
        let list = unsafe { std::slice::from_raw_parts_mut(scratch.take::<isize>(count), count) };
        for (number, run) in list.chunks_mut(inner.size.max(1)).enumerate() {
            let [start] = nest.offsets(number);
            (0..).zip(run).for_each(|(turn, offset)| *offset = start + turn * inner.strides[0]);
        }
        Self { list, step: nest.levels().is_empty().then_some(inner.strides[0]) }
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self { list: &self.list[range], step: self.step }
    }
}

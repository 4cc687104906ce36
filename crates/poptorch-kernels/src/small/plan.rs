//! Deals a small computation's elements into vectors.

use poptorch_primitive::{Layout, Region};
use poptorch_tensor::Shape;

use crate::lanes::CHUNK;
use crate::simd::{MAX_LANES, Simd};

/// One operand's share of one vector: consecutive positions that hold all of it.
#[derive(Debug)]
pub(super) struct Window {
    pub(super) start: isize,
    pub(super) length: usize,
    /// Where in the window each lane's element is.
    pub(super) lanes: [u32; MAX_LANES],
}

impl Window {
    /// # Safety
    /// The window, measured from `operand`, is valid to read.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(&self, simd: S, operand: *const f32) -> S::Vector {
        // SAFETY: promised by the caller.
        simd.permute(unsafe { simd.load_first(operand.wrapping_offset(self.start), self.length) }, &self.lanes)
    }
}

#[derive(Debug)]
pub(super) struct Plan {
    /// The elements in each vector.
    pub(super) counts: Vec<usize>,
    /// For each operand in turn, one for each vector.
    windows: Vec<Window>,
}

impl Plan {
    /// Takes each operand's position of each element. An output's windows hold its elements in order, with no gaps.
    /// `None` if the vectors would not fit a slot.
    pub(super) fn new(positions: &[Vec<isize>], inputs: usize, lanes: usize) -> Option<Self> {
        let (elements, mut first, mut groups) = (positions.first()?.len(), 0, Vec::new());
        while first < elements {
            let fitting = positions.iter().enumerate().map(|(operand, all)| {
                let candidates = &all[first..elements.min(first + lanes)];
                if operand < inputs { within_window(candidates, lanes) } else { consecutive(candidates) }
            });
            groups.push(first..first + fitting.min()?);
            first = groups.last()?.end;
            if groups.len() * lanes > CHUNK {
                return None;
            }
        }
        let windows = positions.iter().flat_map(|all| groups.iter().map(|group| window(&all[group.clone()])));
        Some(Self { counts: groups.iter().map(ExactSizeIterator::len).collect(), windows: windows.collect() })
    }

    #[inline(always)]
    pub(super) fn vectors(&self) -> usize {
        self.counts.len()
    }

    #[inline(always)]
    pub(super) fn windows(&self, operand: usize) -> &[Window] {
        &self.windows[operand * self.vectors()..][..self.vectors()]
    }
}

fn within_window(positions: &[isize], lanes: usize) -> usize {
    let (mut lowest, mut highest) = (positions[0], positions[0]);
    let fits = |&&position: &&isize| {
        (lowest, highest) = (lowest.min(position), highest.max(position));
        highest - lowest < lanes as isize
    };
    positions.iter().take_while(fits).count()
}

fn consecutive(positions: &[isize]) -> usize {
    positions.iter().zip(positions[0]..).take_while(|(position, expected)| *position == expected).count()
}

fn window(positions: &[isize]) -> Window {
    let (start, last) = positions.iter().fold((isize::MAX, isize::MIN), |(low, high), &at| (low.min(at), high.max(at)));
    let lanes = std::array::from_fn(|lane| positions.get(lane).map_or(0, |position| (position - start) as u32));
    Window { start, length: (last - start + 1) as usize, lanes }
}

/// Every index of `shape`, with the axes changing in `order`, outermost first.
pub(super) fn indices(shape: &[usize], order: &[usize]) -> Vec<Shape> {
    let mut indices = Vec::new();
    order.iter().map(|&axis| 0..shape[axis]).collect::<Region>().for_each(|turns| {
        let mut index = Shape::from(shape);
        order.iter().zip(turns).for_each(|(&axis, &turn)| index[axis] = turn);
        indices.push(index);
    });
    indices
}

pub(super) fn positions(indices: &[Shape], layouts: &[Layout]) -> Vec<Vec<isize>> {
    layouts.iter().map(|layout| indices.iter().map(|index| layout.position(index)).collect()).collect()
}

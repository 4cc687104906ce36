//! Where on its tiles each element of a variable lies.

use poptorch_primitive::Layout;
use poptorch_program::ipu::Mapping;

/// A mapping, spelled out. Each tile keeps its share of the elements in ascending order.
#[derive(Debug)]
pub(super) struct Directory {
    /// The tile and the length of each share.
    pub(super) shares: Vec<(usize, usize)>,
    /// The first element of each run, and then the number of elements.
    starts: Vec<usize>,
    /// The share of each run, and its offset there.
    places: Vec<(usize, usize)>,
    /// The run that holds each multiple of `1 << shift`, and then the last run. It narrows the search.
    signposts: Vec<usize>,
    shift: u32,
}

/// Neighbouring elements of one share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub(super) share: usize,
    pub(super) offset: usize,
    pub(super) length: usize,
}

impl Directory {
    pub(super) fn new(mapping: &Mapping, tiles: usize) -> Self {
        let (mut shares, mut share_on) = (Vec::new(), vec![None; tiles]);
        let (mut starts, mut places) = (vec![0], Vec::new());
        for (run, tile) in mapping.runs() {
            let share = *share_on[tile].get_or_insert_with(|| {
                shares.push((tile, 0));
                shares.len() - 1
            });
            places.push((share, shares[share].1));
            shares[share].1 += run.len();
            starts.push(run.end);
        }
        let elements = starts[places.len()];
        let shift = (elements / places.len().max(1)).max(1).ilog2();
        let holding = |element: usize| starts.partition_point(|&start| start <= element) - 1;
        let signposts = (0..elements).step_by(1 << shift).map(holding).chain(places.len().checked_sub(1)).collect();
        Self { shares, starts, places, signposts, shift }
    }

    /// The elements that `layout` picks, moved on by `shift`, with its axes visited in `order`.
    pub(super) fn locate(&self, layout: &Layout, shift: usize, order: &[usize]) -> Vec<Stretch> {
        let mut levels: Vec<(usize, isize)> = Vec::new();
        for (size, stride) in order.iter().map(|&axis| (layout.shape()[axis], layout.strides()[axis])) {
            match levels.last_mut() {
                _ if size == 0 => return Vec::new(),
                _ if size == 1 => {}
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => levels.push((size, stride)),
            }
        }
        let line = levels.pop_if(|(_, stride)| *stride == 1).map_or(1, |(size, _)| size);
        let mut stretches = Vec::new();
        self.walk(&levels, layout.offset() + shift as isize, line, &mut stretches);
        stretches
    }

    fn walk(&self, levels: &[(usize, isize)], first: isize, line: usize, stretches: &mut Vec<Stretch>) {
        match levels {
            [] => self.add_line(first as usize, line, stretches),
            [(size, stride), inner @ ..] => {
                (0..*size as isize).for_each(|at| self.walk(inner, first + at * stride, line, stretches));
            }
        }
    }

    #[inline]
    fn add_line(&self, mut element: usize, count: usize, stretches: &mut Vec<Stretch>) {
        let (end, post) = (element + count, element >> self.shift);
        let (earliest, latest) = (self.signposts[post], self.signposts[post + 1]);
        let mut run = earliest + self.starts[earliest + 1..latest + 1].partition_point(|&start| start <= element);
        while element < end {
            let (share, offset) = (self.places[run].0, self.places[run].1 + element - self.starts[run]);
            let length = self.starts[run + 1].min(end) - element;
            match stretches.last_mut() {
                Some(last) if last.share == share && last.offset + last.length == offset => last.length += length,
                _ => stretches.push(Stretch { share, offset, length }),
            }
            (element, run) = (element + length, run + 1);
        }
    }
}

//! Convolution and its two gradients, each as one matrix product per group.
//!
//! The left factor is the image itself: a window's start plus a tap's offset addresses it, so no im2col buffer exists.
//! If each group has one channel and one filter, all the groups are one channelwise product. Other narrow groups
//! are one [grouped] product.

mod depthwise;
mod image;
mod input_grad;
pub(crate) mod winograd;

use std::ops::Range;

use poptorch_primitive::{Conv, Layout, Product};
use poptorch_tensor::TensorType;
use smallvec::SmallVec;

use crate::call::Call;
use crate::gemm::grouped::{self, Groups};
use crate::gemm::{Epilogue, Factor, Gemm, Packed, channelwise, parts};
use crate::lanes::{Machine, Routine};
use crate::nest::{MAX_RANK, Offsets};
use crate::simd::{MAX_LANES, Simd};
use crate::{Cpu, Scratch};
pub(crate) use depthwise::DepthwiseKernel;
use image::{Image, Padder};

/// One entry for each axis.
type PerAxis<T> = SmallVec<[T; MAX_RANK]>;

#[derive(Clone, Copy, Debug)]
enum Direction {
    Forward,
    InputGrad,
    FilterGrad,
}

/// Which product takes the groups.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Grouping {
    OneByOne,
    Depthwise,
    Narrow,
}

#[derive(Debug)]
pub(crate) struct ConvKernel {
    direction: Direction,
    conv: Conv,
    pub(crate) gemm: Gemm,
    epilogue: Routine,
    padder: Padder,
    grouping: Grouping,
}

impl ConvKernel {
    pub(crate) fn new(
        product: &Product,
        types: &[TensorType],
        layouts: &[Layout],
        gemm: Gemm,
        epilogue: Routine,
        cpu: &Cpu,
    ) -> Option<Self> {
        let (direction, conv) = match product {
            Product::Conv(conv) => (Direction::Forward, conv),
            Product::ConvInputGrad(conv, _) => (Direction::InputGrad, conv),
            Product::ConvFilterGrad(conv) => (Direction::FilterGrad, conv),
            _ => return None,
        };
        let other_image = &types[if matches!(direction, Direction::FilterGrad) { 1 } else { types.len() - 1 }];
        let widths = [&types[0], other_image].map(|ty| ty.shape[1] / conv.groups);
        let fits_vector = widths.iter().all(|width| (1..=cpu.instruction_set().lanes()).contains(width));
        let grouping = match widths {
            _ if conv.groups == 1 || gemm.rounds_partial_sums() => Grouping::OneByOne,
            [1, 1] => Grouping::Depthwise,
            _ if fits_vector && layouts[0].strides()[1] == 1 => Grouping::Narrow,
            _ => Grouping::OneByOne,
        };
        let padder = Padder::new(matches!(direction, Direction::FilterGrad) && grouping == Grouping::OneByOne)?;
        let (sites, channels) = (other_image.shape.with(1, 1).elements(), widths[0]);
        let taps = self::product(conv.windows.iter().map(|window| window.size));
        // Rounding goes by runs of channels, which a first layer has too few of.
        let depth = if channels < MAX_LANES { channels } else { channels.saturating_mul(taps) };
        let gemm = gemm.rounding_for(cpu, [sites, widths[1], depth]);
        Some(Self { direction, conv: conv.clone(), gemm, epilogue, padder, grouping })
    }

    pub(crate) fn scratch_bytes(&self, types: &[TensorType], block: &[usize]) -> usize {
        let (windows, rank) = (&self.conv.windows, types[0].shape.rank());
        let taps = product(windows.iter().map(|window| window.size));
        let (images, positions) = match self.direction {
            Direction::FilterGrad => (block[rank], &block[rank + 1..]),
            _ => (block[0], &block[2..]),
        };
        let reaches = windows.iter().zip(positions).map(|(window, &count)| match self.direction {
            Direction::InputGrad => (count + window.span()) / window.stride + 1,
            _ => count.saturating_sub(1) * window.stride + window.span(),
        });
        let (channels, sites) =
            (types[0].shape[1] / self.conv.groups, product(positions.iter().copied().chain([images])));
        let (axis, terms) = (self.column_axis(), product([channels, taps]));
        let (channels, gemm) = match (self.grouping, self.direction) {
            (Grouping::Narrow, _) => {
                let groups = block[axis].div_ceil(types[types.len() - 1].shape[axis] / self.conv.groups) + 1;
                (groups.min(self.conv.groups) * channels, grouped::scratch_bytes(sites, block[axis], terms))
            }
            (Grouping::Depthwise, Direction::FilterGrad) => {
                (block[0], channelwise::scratch_bytes(taps, block[0], sites))
            }
            (Grouping::Depthwise, _) => (block[1], channelwise::scratch_bytes(sites, block[1], taps)),
            (_, Direction::FilterGrad) => {
                (block[1], self.gemm.scratch_bytes(product([block[1], taps]), block[0], sites))
            }
            _ => (channels, self.gemm.scratch_bytes(sites, block[1], terms)),
        };
        gemm + self.padder.scratch_bytes(product(reaches.chain([images])), channels)
            + Machine::scratch_bytes(&self.epilogue)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) {
        let output = &call.types[call.types.len() - 1].shape;
        if call.block[..output.rank()].iter().any(Range::is_empty) {
            return;
        }
        let (wanted, each) = (&call.block[self.column_axis()], output[self.column_axis()] / self.conv.groups);
        let together = if self.grouping == Grouping::OneByOne { 1 } else { self.conv.groups };
        for groups in parts(wanted.start / each..wanted.end.div_ceil(each), together) {
            let columns = wanted.start.max(groups.start * each)..wanted.end.min(groups.end * each);
            // SAFETY: the columns lie in the block and in these groups.
            unsafe {
                match self.direction {
                    Direction::Forward => self.forward(simd, call, groups, columns),
                    Direction::InputGrad => self.input_grad(simd, call, groups, columns),
                    Direction::FilterGrad => self.filter_grad(simd, call, groups, columns),
                }
            }
        }
    }

    /// The axis of the result that gives the products their columns.
    fn column_axis(&self) -> usize {
        usize::from(!matches!(self.direction, Direction::FilterGrad))
    }

    /// How many of an image's `channels` a left factor lists. A product of several groups steps through them itself.
    fn listed(&self, channels: usize) -> usize {
        if self.grouping == Grouping::OneByOne { channels } else { 1 }
    }

    /// The loops of a depth. Pairs are rounded from runs of channels, so for them the `channels` go innermost.
    fn depth(
        &self,
        channels: (usize, isize),
        taps: impl Iterator<Item = (usize, isize)>,
    ) -> impl Iterator<Item = (usize, isize)> {
        let (outer, inner) = if self.gemm.is_in_pairs() { (None, Some(channels)) } else { (Some(channels), None) };
        outer.into_iter().chain(taps).chain(inner)
    }

    /// `left` comes with the distance between the image's channels.
    unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        call: &Call,
        left: (Factor, isize),
        right: (Factor, Option<Packed>),
        epilogue: &mut Epilogue,
        scratch: Scratch,
    ) {
        let groups = || {
            let (axis, output) = (self.column_axis(), &call.types[call.types.len() - 1]);
            let [channels, columns] = [call.types[0].shape[1], output.shape[axis]].map(|all| all / self.conv.groups);
            Groups { channels, columns, skipped: call.block[axis].start % columns }
        };
        // SAFETY: promised by the caller.
        unsafe {
            match (self.grouping, self.direction) {
                (Grouping::OneByOne, _) => self.gemm.multiply(simd, left.0, right, epilogue, scratch),
                (Grouping::Depthwise, _) => channelwise::multiply(simd, left, right.0, epilogue, scratch),
                (Grouping::Narrow, Direction::FilterGrad) => {
                    groups().over_positions(simd, [left.0, right.0], call.block[1].len(), epilogue, scratch);
                }
                (Grouping::Narrow, _) => groups().over_taps(simd, [left.0, right.0], epilogue, scratch),
            }
        }
    }

    /// Rows are output positions, columns are filters, and the depth is the channels and taps.
    unsafe fn forward<S: Simd>(&self, simd: S, mut call: Call, groups: Range<usize>, filters: Range<usize>) {
        let (block, channels, strides) = (call.block, call.types[1].shape[1], call.strides(1));
        let corner: PerAxis<_> =
            [block[0].start, filters.start].into_iter().chain(block[2..].iter().map(|range| range.start)).collect();
        let rows = (0..block.len()).filter(|&axis| axis != 1).map(|axis| (axis, block[axis].len(), 1));
        // SAFETY: all of these lie in the block's regions.
        unsafe {
            let read = groups.start * channels..groups.end * channels;
            let (windows, apart) = self.windows(simd, &mut call, &block[0], read, &block[2..]);
            let right = Factor {
                start: call.address(1, [filters.start]),
                outer: Offsets::new([(filters.len(), strides[0])], &mut call.scratch),
                depth: Offsets::new(
                    self.depth(
                        (channels, strides[1]),
                        (2..block.len()).map(|axis| (call.types[1].shape[axis], strides[axis])),
                    ),
                    &mut call.scratch,
                ),
            };
            let mut scratch = call.scratch;
            let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, &corner, rows, 1, &mut scratch);
            let right = (right, call.packed_from(&filters, 0));
            self.multiply(simd, &call, (windows, apart), right, &mut epilogue, scratch);
        }
    }

    /// Rows are the channels and taps, columns are filters, and the depth is the output positions.
    unsafe fn filter_grad<S: Simd>(&self, simd: S, mut call: Call, groups: Range<usize>, filters: Range<usize>) {
        let (rank, each) = (call.types[0].shape.rank(), call.types[0].shape[1] / self.conv.groups);
        let ((block, summed), strides) = (call.block.split_at(rank), call.strides(1));
        let channels = groups.start * each + block[1].start..(groups.end - 1) * each + block[1].end;
        let first_site =
            [summed[0].start, filters.start].into_iter().chain(summed[1..].iter().map(|range| range.start));
        let site_strides = strides[..1].iter().chain(&strides[2..]).copied();
        let rows = (1..rank).map(|axis| (axis, block[axis].len(), 1));
        // SAFETY: all of these lie in the block's regions.
        unsafe {
            let (Factor { start, outer: sites, depth: taps }, apart) =
                self.windows(simd, &mut call, &summed[0], channels, &summed[1..]);
            let right = Factor {
                start: call.address(1, first_site),
                outer: Offsets::new([(filters.len(), strides[1])], &mut call.scratch),
                depth: Offsets::new(summed.iter().map(Range::len).zip(site_strides), &mut call.scratch),
            };
            let mut scratch = call.scratch;
            let mut epilogue =
                Epilogue::new::<S>(&self.epilogue, &call, &[filters.start, block[1].start], rows, 0, &mut scratch);
            self.multiply(
                simd,
                &call,
                (Factor { start, outer: taps, depth: sites }, apart),
                (right, None),
                &mut epilogue,
                scratch,
            );
        }
    }

    /// The input with a row for each window, over a group's channels and taps; and the distance between channels.
    unsafe fn windows<'a, S: Simd>(
        &self,
        simd: S,
        call: &mut Call,
        images: &Range<usize>,
        channels: Range<usize>,
        outputs: &[Range<usize>],
    ) -> (Factor<'a>, isize) {
        let windows = &self.conv.windows;
        let reaches = windows.iter().zip(outputs).map(|(window, outputs)| match outputs.is_empty() {
            true => 0..0,
            false => window.position(outputs.start, 0)..window.position(outputs.end - 1, window.size - 1) + 1,
        });
        // SAFETY: promised by the caller.
        unsafe {
            let Image { start, strides } = self.padder.pad(simd, call, [images, &channels], reaches);
            let spatial = || windows.iter().zip(outputs).zip(&strides[2..]);
            let sites = spatial().map(|((window, outputs), stride)| (outputs.len(), stride * window.stride as isize));
            let taps = spatial().map(|((window, _), stride)| (window.size, stride * window.dilation as isize));
            let scratch: &mut Scratch = &mut call.scratch;
            let sites = Offsets::new([(images.len(), strides[0])].into_iter().chain(sites), scratch);
            let in_group = self.listed(channels.len());
            let depth = match self.direction {
                Direction::FilterGrad => Offsets::new([(in_group, strides[1])].into_iter().chain(taps), scratch),
                _ => Offsets::new(self.depth((in_group, strides[1]), taps), scratch),
            };
            (Factor { start, outer: sites, depth }, strides[1])
        }
    }
}

fn product(factors: impl IntoIterator<Item = usize>) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}

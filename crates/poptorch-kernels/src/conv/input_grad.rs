//! The gradient of a convolution's input.
//!
//! Input positions that are a stride apart are read by the same taps, of consecutive windows. Each such phase is a
//! dense product of its own, so no zeros are multiplied between strides.

use std::ops::Range;

use poptorch_primitive::{Region, Window};

use super::image::Image;
use super::{ConvKernel, Grouping, PerAxis};
use crate::call::Call;
use crate::gemm::{Epilogue, Factor};
use crate::nest::Offsets;
use crate::simd::Simd;

/// The input positions along one axis that are a whole number of strides after a first one.
struct Phase {
    positions: usize,
    first_tap: usize,
    taps: usize,
    tap_step: usize,
    /// The window whose first tap of the phase falls on the first position.
    first_window: isize,
    /// How many windows earlier each next tap does.
    window_step: isize,
}

impl Phase {
    fn new(window: &Window, first: usize, end: usize) -> Self {
        let (stride, dilation, padded) = (window.stride, window.dilation, first + window.padding.0);
        let first_tap = (0..window.size).find(|tap| tap * dilation % stride == padded % stride).unwrap_or(window.size);
        let tap_step = (1..window.size).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(window.size);
        Self {
            positions: (end - first).div_ceil(stride),
            first_tap,
            taps: (window.size - first_tap).div_ceil(tap_step),
            tap_step,
            first_window: (padded as isize - (first_tap * dilation) as isize) / stride as isize,
            window_step: (tap_step * dilation / stride) as isize,
        }
    }
}

/// The windows that cover any of `inputs`, counting those beyond the ends of the output.
fn covering(window: &Window, inputs: &Range<usize>) -> Range<isize> {
    let last_starting_by = |position: isize| (position + window.padding.0 as isize).div_euclid(window.stride as isize);
    last_starting_by(inputs.start as isize - window.span() as isize) + 1..last_starting_by(inputs.end as isize - 1) + 1
}

impl ConvKernel {
    /// Rows are input positions, columns are channels, and the depth is the filters and taps.
    pub(super) unsafe fn input_grad<S: Simd>(
        &self,
        simd: S,
        mut call: Call,
        groups: Range<usize>,
        channels: Range<usize>,
    ) {
        let (block, windows, weights) = (call.block, &self.conv.windows, call.strides(1));
        let (each, group_channels) = (call.types[1].shape[0] / self.conv.groups, call.types[1].shape[1]);
        let filters = groups.start * each..groups.end * each;
        // Several groups' columns are evenly spaced only within each, so they are listed for whole groups.
        let (first_column, listed) = match self.grouping {
            Grouping::OneByOne => (channels.start % group_channels, channels.len()),
            _ => (0, group_channels),
        };
        let columns = [(groups.len(), each as isize * weights[0]), (listed, weights[1])];
        let skipped = channels.start % group_channels - first_column;
        let reaches: PerAxis<_> =
            windows.iter().zip(&block[2..]).map(|(window, inputs)| covering(window, inputs)).collect();
        // SAFETY: the windows that cover the block, and fall on the output, are its region.
        let Image { start, strides } =
            unsafe { self.padder.pad(simd, &mut call, [&block[0], &filters], reaches.iter().cloned()) };

        let firsts = windows
            .iter()
            .zip(&block[2..])
            .map(|(window, inputs)| inputs.start..inputs.end.min(inputs.start + window.stride));
        firsts.collect::<Region>().for_each(|first| {
            let phases: PerAxis<_> =
                (0..first.len()).map(|at| Phase::new(&windows[at], first[at], block[2 + at].end)).collect();
            let axes = || (2..).zip(&phases);
            let inset: isize =
                axes().map(|(axis, phase)| (phase.first_window - reaches[axis - 2].start) * strides[axis]).sum();
            let sites = axes().map(|(axis, phase)| (phase.positions, strides[axis]));
            let taps = axes().map(|(axis, phase)| (phase.taps, -phase.window_step * strides[axis]));
            let weight_taps = axes().map(|(axis, phase)| (phase.taps, phase.tap_step as isize * weights[axis]));
            let first_weight =
                [filters.start, first_column].into_iter().chain(phases.iter().map(|phase| phase.first_tap));
            let corner: PerAxis<_> = [block[0].start, channels.start].iter().chain(first).copied().collect();
            let rows = axes().map(|(axis, phase)| (axis, phase.positions, windows[axis - 2].stride));
            let mut scratch = call.scratch;
            // SAFETY: a phase lies in the block, and each of its taps belongs to a covering window.
            unsafe {
                let left = Factor {
                    start: start.wrapping_offset(inset),
                    outer: Offsets::new([(block[0].len(), strides[0])].into_iter().chain(sites), &mut scratch),
                    depth: Offsets::new(self.depth((self.listed(each), strides[1]), taps), &mut scratch),
                };
                let right = Factor {
                    start: call.address(1, first_weight),
                    outer: Offsets::new(columns, &mut scratch).slice(skipped..skipped + channels.len()),
                    depth: Offsets::new(self.depth((each, weights[0]), weight_taps), &mut scratch),
                };
                let rows = [(0, block[0].len(), 1)].into_iter().chain(rows);
                let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, &corner, rows, 1, &mut scratch);
                self.multiply(simd, &call, (left, strides[1]), (right, None), &mut epilogue, scratch);
            }
        });
    }
}

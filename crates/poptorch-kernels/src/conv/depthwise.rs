//! A depthwise convolution of images that are stored with their channels last.
//!
//! A tile is a few neighbouring positions by a few vectors of channels. Taps that fall on padding are left out, so the
//! image is read where it lies.

use std::ops::Range;

use poptorch_primitive::{Computation, Contraction, Layout, Product, Window};

use crate::Scratch;
use crate::call::Call;
use crate::gemm::{Epilogue, Finish, Spot, even_part, parts};
use crate::lanes::{Machine, Routine};
use crate::simd::{MAX_LANES, Simd, memory};

/// With two vectors to a position, the sums and a tap's weights fill the registers of AVX2.
const POSITIONS: usize = 6;
/// The channels whose weights are rearranged at once. A line of them stays in the first-level cache.
const GROUP: usize = 256;
/// Beyond this, the weights of a group would not.
const MAX_TAPS: usize = 64;
/// The height up to which much of what a block reads was written by its neighbours.
const SMALL_IMAGE: usize = 20;

#[derive(Debug)]
pub(crate) struct DepthwiseKernel {
    windows: [Window; 2],
    epilogue: Routine,
}

/// The work on one line of the output, for a group of channels.
struct Line<'a> {
    /// The input at the group's first channel, on the line of the first tap that falls on it, at position 0.
    input: *const f32,
    /// The distances in the input between lines of taps, and between positions.
    strides: [isize; 2],
    width: usize,
    window: Window,
    /// The lines of taps that fall on the input, each as a row of the group's channels for each tap.
    weights: *const f32,
    tap_lines: usize,
    channels: usize,
    pitch: usize,
    finish: &'a Finish,
}

impl DepthwiseKernel {
    /// `None` unless each group has one channel and one filter, and the channels are neighbours.
    pub(crate) fn new(computation: &Computation, of: &Contraction, layouts: &[Layout]) -> Option<Self> {
        let Product::Conv(conv) = &of.product else { return None };
        let windows: [Window; 2] = conv.windows[..].try_into().ok()?;
        let is_one_to_one =
            [&computation.inputs()[0], &computation.outputs()[0]].iter().all(|ty| ty.shape[1] == conv.groups);
        let fits = is_one_to_one
            && of.partials.is_none()
            && conv.groups > 1
            && layouts[0].strides()[1] == 1
            && layouts[1].strides()[2..] == [windows[1].size as isize, 1]
            && windows[0].size.saturating_mul(windows[1].size) <= MAX_TAPS;
        fits.then(|| Some(Self { windows, epilogue: Routine::new(&of.epilogue)? }))?
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        let floats = [self.windows[0].size * self.windows[1].size * GROUP, POSITIONS * GROUP];
        floats.map(Scratch::bytes_of::<f32>).iter().sum::<usize>() + Machine::scratch_bytes(&self.epilogue)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) {
        if call.block.iter().any(Range::is_empty) {
            return;
        }
        let (block, [down, across], mut scratch) = (call.block, self.windows, call.scratch);
        let (taps, strides, shape) = (down.size * across.size, call.strides(0), &call.types[0].shape);
        let (weights, sums) = (scratch.take::<f32>(taps * GROUP), scratch.take::<f32>(POSITIONS * GROUP));
        let corner = [0, 1, 2, 3].map(|axis| block[axis].start);
        let axes = [0, 2, 3].map(|axis| (axis, block[axis].len(), 1));
        let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, &corner, axes, 1, &mut scratch);
        let in_registers = epilogue.in_registers();
        fetch_input(simd, &call, down);
        for group in parts(block[1].clone(), even_part(block[1].len(), GROUP, 2 * S::LANES)) {
            let (filters, pitch) = (
                (call.address::<f32>(1, [group.start]).cast_const(), call.strides(1)[0]),
                group.len().next_multiple_of(S::LANES),
            );
            let channels = group.len();
            let (columns, storing) = (group.start - corner[1]..group.end - corner[1], Finish::storing(sums, pitch));
            // SAFETY: the group's filters lie in the block's region, and fit the buffer.
            simd.compile(
                #[inline(always)]
                move || unsafe { memory::transpose(simd, filters, (taps, channels), (weights, pitch)) },
            );
            let lines = block[0].clone().flat_map(|image| block[2].clone().map(move |y| (image, y)));
            for (number, (image, y)) in lines.enumerate() {
                let is_inside = |tap: &usize| (0..shape[2] as isize).contains(&down.position(y, *tap));
                let first_tap = (0..down.size).find(is_inside).unwrap_or(0);
                let line = Line {
                    input: call
                        .address::<f32>(0, [image, group.start])
                        .wrapping_offset(down.position(y, first_tap) * strides[2]),
                    strides: [down.dilation as isize * strides[2], strides[3]],
                    width: shape[3],
                    window: across,
                    weights: weights.wrapping_add(first_tap * across.size * pitch),
                    tap_lines: (0..down.size).filter(is_inside).count(),
                    channels,
                    pitch,
                    finish: in_registers.as_ref().unwrap_or(&storing),
                };
                for positions in parts(block[3].clone(), POSITIONS) {
                    let (row, rows) = (number * block[3].len() + positions.start - corner[3], positions.len());
                    // SAFETY: the positions and the group lie in the block, and a tile's rows fit `sums`.
                    unsafe {
                        if in_registers.is_some() {
                            line.run(simd, positions.start, Spot { row, column: columns.start, rows, lanes: S::LANES });
                        } else {
                            line.run(simd, positions.start, Spot { row: 0, column: 0, rows, lanes: S::LANES });
                            epilogue.finish(simd, row..row + rows, columns.clone(), sums, pitch);
                        }
                    }
                }
            }
        }
    }
}

/// Asks at once for a small image's lines that another core may hold. Tiles would wait for each in turn.
fn fetch_input<S: Simd>(simd: S, call: &Call, down: Window) {
    let (block, shape) = (call.block, &call.types[0].shape);
    if block[0].len() > 1 || block[2].len() == call.types[call.types.len() - 1].shape[2] || shape[2] > SMALL_IMAGE {
        return;
    }
    let lines = down.position(block[2].start, 0)..down.position(block[2].end - 1, down.size - 1) + 1;
    for y in lines.filter_map(|y| usize::try_from(y).ok()).filter(|&y| y < shape[2]) {
        for x in 0..shape[3] {
            let start = call.address::<f32>(0, [block[0].start, block[1].start, y, x]);
            (0..block[1].len())
                .step_by(MAX_LANES)
                .for_each(|channel| simd.prefetch(start.wrapping_add(channel).addr()));
        }
    }
}

impl Line<'_> {
    /// Computes all the channels of the positions from `first` on, which the `spot` counts.
    unsafe fn run<S: Simd>(&self, simd: S, first: usize, spot: Spot) {
        let (start, end) =
            (self.window.position(first, 0), self.window.position(first + POSITIONS - 1, self.window.size - 1));
        // SAFETY: promised by the caller.
        unsafe {
            match start >= 0 && end < self.width as isize && spot.rows == POSITIONS {
                true => self.tiles::<S, false>(simd, start, spot),
                false => self.tiles::<S, true>(simd, start, spot),
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<S: Simd, const AT_EDGE: bool>(&self, simd: S, start: isize, spot: Spot) {
        simd.compile(
            #[inline(always)]
            // SAFETY: promised to `run`.
            move || unsafe {
                let mut channel = 0;
                while channel + 2 * S::LANES <= self.channels {
                    self.tile::<S, 2, AT_EDGE>(simd, start, channel, Spot { lanes: S::LANES, ..spot });
                    channel += 2 * S::LANES;
                }
                while channel < self.channels {
                    let lanes = S::LANES.min(self.channels - channel);
                    self.tile::<S, 1, AT_EDGE>(simd, start, channel, Spot { lanes, ..spot });
                    channel += S::LANES;
                }
            },
        );
    }

    /// The first window starts at the input's position `start`. Only `AT_EDGE` may a tap or a position be missing.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn tile<S: Simd, const VECTORS: usize, const AT_EDGE: bool>(
        &self,
        simd: S,
        start: isize,
        channel: usize,
        spot: Spot,
    ) {
        let (Window { size, stride, dilation, .. }, mut weights) = (self.window, self.weights.wrapping_add(channel));
        let (mut tile, apart) = ([[simd.splat(0.0); VECTORS]; POSITIONS], stride as isize * self.strides[1]);
        let width =
            self.width.min((start + ((spot.rows - 1) * stride + (size - 1) * dilation) as isize + 1).max(0) as usize);
        for tap_line in 0..self.tap_lines as isize {
            let line = self.input.wrapping_offset(tap_line * self.strides[0]).wrapping_add(channel);
            for tap in 0..size {
                let x = start + (tap * dilation) as isize;
                let (first, mut factors) = (line.wrapping_offset(x * self.strides[1]), [simd.splat(0.0); VECTORS]);
                // SAFETY: a place is read only if it is on the input, and no further on than the last window's end.
                unsafe {
                    for vector in 0..VECTORS {
                        factors[vector] = simd.load(weights.add(vector * S::LANES));
                    }
                    for row in 0..POSITIONS {
                        if AT_EDGE && (x + (row * stride) as isize) as usize >= width {
                            continue;
                        }
                        for vector in 0..VECTORS {
                            let place = first.wrapping_offset(row as isize * apart).add(vector * S::LANES);
                            let value =
                                if VECTORS == 1 { simd.load_first(place, spot.lanes) } else { simd.load(place) };
                            tile[row][vector] = simd.settle(simd.mul_add(value, factors[vector], tile[row][vector]));
                        }
                    }
                }
                weights = weights.wrapping_add(self.pitch);
            }
        }
        let spot = Spot { column: spot.column + channel, ..spot };
        // SAFETY: promised to `run`.
        unsafe {
            match AT_EDGE {
                true => self.finish.apply::<S, POSITIONS, VECTORS, POSITIONS>(simd, tile, spot),
                false => self.finish.apply::<S, POSITIONS, VECTORS, 0>(simd, tile, spot),
            }
        }
    }
}

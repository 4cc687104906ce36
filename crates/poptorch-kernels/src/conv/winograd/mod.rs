//! Winograd's F(4x4, 3x3): a tile of 4 by 4 outputs takes 36 multiplications for each channel and filter, not 144.
//!
//! Both factors are transformed to 36 points, there is a matrix product at each point, and the sums are transformed
//! back. Tiles start at the block's corner. So a result's bits are the same in all blocks whose rows and columns of
//! positions are cut at multiples of four, as lowering cuts them for a CPU; in other blocks they differ by rounding.

mod blocking;
mod filter_grad;
mod forward;
mod patches;
mod stack;
mod transform;
mod weights;

use std::ops::Range;

use poptorch_primitive::{Computation, Contraction, Product, Window};

use crate::Cpu;
use crate::call::Call;
use crate::gemm::parts;
use crate::lanes::{Machine, Routine};
use crate::simd::Simd;
use blocking::Blocking;

/// The outputs along each side of a tile.
const SIDE: usize = 4;
const TAPS: usize = 9;
/// With fewer channels or filters the transforms would not fill a vector. Lowering aligns its cuts from here on.
const LEAST_CHANNELS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Forward,
    InputGrad,
    FilterGrad,
}

#[derive(Debug)]
pub(crate) struct WinogradKernel {
    direction: Direction,
    /// How far down and across from a tile's corner the first operand's patch starts.
    shifts: [isize; 2],
    blocking: Blocking,
    epilogue: Routine,
}

impl WinogradKernel {
    /// `None` unless it applies and beats the direct kernel. The block has no say in that, as threads change it.
    pub(crate) fn new(computation: &Computation, of: &Contraction, block: &[usize], cpu: &Cpu) -> Option<Self> {
        let (a, b) = (&computation.inputs()[0].shape, &computation.inputs()[1].shape);
        let result = &computation.outputs().first()?.shape;
        let (direction, conv, tiled) = match &of.product {
            Product::Conv(conv) => (Direction::Forward, conv, result),
            Product::ConvInputGrad(conv, _) => (Direction::InputGrad, conv, result),
            Product::ConvFilterGrad(conv) => (Direction::FilterGrad, conv, b),
            _ => return None,
        };
        let [down, across] = conv.windows[..] else { return None };
        let is_plain = |window: Window| (window.size, window.stride, window.dilation) == (3, 1, 1);
        let applies = is_plain(down) && is_plain(across) && conv.groups == 1 && of.partials.is_none();
        if !applies || a[1].min(tiled[1]) < LEAST_CHANNELS || !wins([tiled[0], tiled[2], tiled[3]], a[1], tiled[1]) {
            return None;
        }
        let paddings = [down, across].map(|window| window.padding.0 as isize);
        let shifts = paddings.map(|padding| if direction == Direction::InputGrad { padding - 2 } else { -padding });
        let blocking = match direction {
            Direction::FilterGrad => Blocking::new(direction, [block[4], block[5], block[6]], block[1], block[0], cpu),
            _ => Blocking::new(direction, [block[0], block[2], block[3]], a[1], block[1], cpu),
        };
        Some(Self { direction, shifts, blocking, epilogue: Routine::new(&of.epilogue)? })
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.blocking.scratch_bytes() + Machine::scratch_bytes(&self.epilogue)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) {
        if call.block[..4].iter().any(Range::is_empty) {
            return;
        }
        let columns = &call.block[usize::from(self.direction != Direction::FilterGrad)];
        for group in parts(columns.clone(), self.blocking.group) {
            // SAFETY: the group is a part of the block's columns.
            unsafe {
                match self.direction {
                    Direction::FilterGrad => self.filter_grad(simd, call, group),
                    _ => self.forward(simd, call, group),
                }
            }
        }
    }
}

/// Compares estimates of both kernels' times, in multiply-adds of the direct one.
fn wins([images, height, width]: [usize; 3], channels: usize, columns: usize) -> bool {
    // The 36 products are shallower than the direct one, and so a little slower.
    const PRODUCTS: f64 = 36.0 * 1.2;
    // Transforming one channel of a tile, or one square of taps; and packing that square for the direct kernel.
    const TILE: f64 = 300.0;
    const FILTER: f64 = 250.0;
    const PACKING: f64 = 80.0;
    let [tiles_down, tiles_across] = [height, width].map(|size| size.div_ceil(SIDE) as f64);
    let (positions, tiles) = (images as f64 * height as f64 * width as f64, images as f64 * tiles_down * tiles_across);
    let (channels, columns) = (channels as f64, columns as f64);
    // Fewer than four rows leave the multipliers idle.
    let winograd = channels * columns * (tiles.max(4.0) * PRODUCTS + FILTER) + tiles * (channels + columns) * TILE;
    winograd < channels * columns * (positions * TAPS as f64 + PACKING)
}

//! A convolution, or the gradient of its input, which is a convolution with the filters flipped and transposed.

use std::ops::Range;

use super::blocking::{Band, Buffers};
use super::patches::Patches;
use super::stack::{Left, Stack};
use super::transform::{Combine, POINTS, Spread, Transform};
use super::weights::Weights;
use super::{SIDE, WinogradKernel};
use crate::call::Call;
use crate::gemm::{Epilogue, parts};
use crate::nest::Offsets;
use crate::simd::Simd;

impl WinogradKernel {
    /// At each point, rows are tiles, columns are the result's channels, and the depth is the first operand's.
    ///
    /// # Safety
    /// `group` is a part of the block's channels, and no longer than the blocking's.
    pub(super) unsafe fn forward<S: Simd>(&self, simd: S, mut call: Call, group: Range<usize>) {
        let (block, blocking, channels) = (call.block, &self.blocking, 0..call.types[0].shape[1]);
        let extent = [0, 2, 3].map(|axis| block[axis].len());
        let image = Patches::<POINTS>::new(&call, 0, block[0].start, &block[2..], self.shifts);
        let weights = Weights::new(&call, self.direction);
        let stretches = || parts(channels.clone(), blocking.stretch).enumerate();
        // SAFETY: every band, stretch and panel lies in the block, and the buffers were sized by the same blocking.
        unsafe {
            let Buffers { inputs, outputs, filters, finished, spare, mut ahead } = blocking.buffers(&mut call.scratch);
            let steps = Offsets::new([(blocking.stretch, 1)], &mut call.scratch).list;
            let (mut bands, mut is_first) = (blocking.bands(extent).peekable(), true);
            while let Some(band) = bands.next() {
                for (number, stretch) in stretches() {
                    image.transform::<S, Spread>(simd, &band, stretch, inputs.nth(number), spare);
                }
                let (lines, width, mut scratch) = (band.lines(extent[1]), band.across.len(), call.scratch);
                let corner = [block[0].start, block[1].start, block[2].start, block[3].start + band.across.start];
                let axes = [(0, extent[0], 1), (2, extent[1], 1), (3, width, 1)];
                let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, &corner, axes, 1, &mut scratch);
                let positions = lines.start * width..lines.end * width;
                for section in parts(group.clone(), blocking.section) {
                    let in_block = section.start - block[1].start..section.end - block[1].start;
                    for panel in parts(section.clone(), blocking.panel) {
                        for (number, stretch) in stretches() {
                            let filters = filters.nth(blocking.slot(panel.start - group.start, number));
                            if is_first {
                                weights.transform(simd, stretch.clone(), panel.clone(), filters, spare);
                                let (row, column) = if stretch.end < channels.end {
                                    (stretch.end, panel.start)
                                } else {
                                    (0, panel.end)
                                };
                                let rows = row..channels.end.min(row + blocking.stretch);
                                weights.look_ahead(rows, column..group.end.min(column + blocking.panel), &mut ahead);
                            }
                            if stretch.end == channels.end && panel.start == section.start {
                                epilogue.look_ahead(positions.clone(), in_block.clone(), &mut ahead);
                            }
                            if let Some(next) = bands.peek().filter(|_| number == 0 && panel.end == group.end) {
                                image.look_ahead(next, &channels, &mut ahead);
                            }
                            let (stack, depth) = (inputs.nth(number), &steps[..stretch.len()]);
                            let left = Left { stack, rows: band.tiles(), row_step: stack.pitch, depth };
                            outputs.multiply(simd, &left, (filters, panel.len()), number > 0, &mut ahead);
                        }
                        let to = (finished.add(panel.start - section.start), blocking.section);
                        combine(simd, (outputs, panel.len()), &band, extent[1], to);
                    }
                    epilogue.finish(simd, positions.clone(), in_block, finished, blocking.section);
                }
                is_first = false;
            }
        }
    }
}

/// Turns the sums of each tile into outputs, and stores a row for each of the band's positions in images of `height`.
///
/// # Safety
/// `sums` holds the band's tiles and these columns, and `to` has room for them in whole vectors.
unsafe fn combine<S: Simd>(
    simd: S,
    (mut sums, columns): (Stack, usize),
    band: &Band,
    height: usize,
    (mut to, pitch): (*mut f32, usize),
) {
    let width = band.across.len();
    simd.compile(
        #[inline(always)]
        move || {
            for (_, top) in band.rows() {
                let tall = SIDE.min(height - top);
                for left in (0..width).step_by(SIDE) {
                    for vector in 0..columns.div_ceil(S::LANES) {
                        let (from, to) =
                            (sums.from(0, vector * S::LANES), to.wrapping_add(left * pitch + vector * S::LANES));
                        <Combine as Transform<_, SIDE>>::square(
                            simd,
                            #[inline(always)]
                            // SAFETY: promised by the caller.
                            |row, column| unsafe { simd.load(from.point(row, column)) },
                            #[inline(always)]
                            |row, column, value| {
                                if row < tall && left + column < width {
                                    // SAFETY: the position is one of the band's.
                                    unsafe { simd.store(to.add((row * width + column) * pitch), value) };
                                }
                            },
                        );
                    }
                    sums = sums.from(1, 0);
                }
                to = to.wrapping_add(tall * width * pitch);
            }
        },
    );
}

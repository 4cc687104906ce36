//! The gradient of the filters: the forward pass with the roles of taps and outputs exchanged.

use std::ops::Range;

use super::blocking::Buffers;
use super::patches::Patches;
use super::stack::{Left, Stack};
use super::transform::{Combine, Evaluate, POINTS, Spread, Transform};
use super::{SIDE, TAPS, WinogradKernel};
use crate::call::Call;
use crate::gemm::{Epilogue, parts};
use crate::nest::Offsets;
use crate::simd::{Simd, memory};

impl WinogradKernel {
    /// At each point, rows are channels, columns are filters, and the depth is the tiles.
    ///
    /// # Safety
    /// `group` is a part of the block's filters, and no longer than the blocking's.
    pub(super) unsafe fn filter_grad<S: Simd>(&self, simd: S, mut call: Call, group: Range<usize>) {
        let ((block, summed), blocking) = (call.block.split_at(4), &self.blocking);
        let image = Patches::<POINTS>::new(&call, 0, summed[0].start, &summed[1..], self.shifts);
        let gradient = Patches::<SIDE>::new(&call, 1, summed[0].start, &summed[1..], [0, 0]);
        let stretches = || parts(block[1].clone(), blocking.stretch).enumerate();
        // A weight's update is several times faster along each filter's run of taps than across the filters.
        let is_one_run = |strides: &[isize]| strides[1..3] == [TAPS as isize * strides[3], 3 * strides[3]];
        let is_by_filter = call.strides(call.layouts.len() - 1)[3] == 1
            && (2..call.layouts.len()).all(|operand| is_one_run(call.strides(operand)));
        let (row_axes, column_axis) = if is_by_filter { (0..1, 3) } else { (1..4, 0) };
        let (axes, mut scratch) = (row_axes.map(|axis| (axis, block[axis].len(), 1)), call.scratch);
        let corner = [group.start, block[1].start];
        let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, &corner, axes, column_axis, &mut scratch);
        call.scratch = scratch;
        // SAFETY: every band, stretch and panel lies in the block, and the buffers were sized by the same blocking.
        unsafe {
            let Buffers { inputs, outputs, filters, finished, spare, mut ahead } = blocking.buffers(&mut call.scratch);
            let steps = Offsets::new([(blocking.tiles(), inputs.pitch as isize)], &mut call.scratch).list;
            let (mut bands, mut continues) =
                (blocking.bands([0, 1, 2].map(|axis| summed[axis].len())).peekable(), false);
            while let Some(band) = bands.next() {
                for (number, stretch) in stretches() {
                    image.transform::<S, Spread>(simd, &band, stretch, inputs.nth(number), spare);
                }
                for panel in parts(group.clone(), blocking.panel) {
                    gradient.transform::<S, Evaluate>(simd, &band, panel.clone(), outputs, spare);
                    let columns = panel.start - group.start..panel.end - group.start;
                    for (number, stretch) in stretches() {
                        let taps = (stretch.start - block[1].start) * TAPS..(stretch.end - block[1].start) * TAPS;
                        let (down, across) =
                            if is_by_filter { (columns.clone(), taps) } else { (taps, columns.clone()) };
                        match bands.peek() {
                            None => epilogue.look_ahead(down.clone(), across.clone(), &mut ahead),
                            Some(next) if number == 0 && panel.end == group.end => {
                                image.look_ahead(next, &block[1], &mut ahead);
                            }
                            Some(_) => {}
                        }
                        let (sums, depth) = (filters.nth(blocking.slot(columns.start, number)), &steps[..band.tiles()]);
                        let left = Left { stack: inputs.nth(number), rows: stretch.len(), row_step: 1, depth };
                        sums.multiply(simd, &left, (outputs, panel.len()), continues, &mut ahead);
                        if bands.peek().is_some() {
                            continue;
                        }
                        let (sizes, pitch) = (
                            [stretch.len(), panel.len()],
                            if is_by_filter { blocking.stretch * TAPS } else { sums.pitch },
                        );
                        match is_by_filter {
                            true => combine_by_filter(simd, sums, sizes, (finished, pitch), spare),
                            false => combine(simd, sums, sizes, finished),
                        }
                        epilogue.finish(simd, down, across, finished, pitch);
                    }
                }
                continues = true;
            }
        }
    }
}

/// Turns each channel's sums into a row for each of its taps, at the same pitch.
///
/// # Safety
/// `sums` holds these channels and filters, and `to` has room for their taps.
unsafe fn combine<S: Simd>(simd: S, sums: Stack, [channels, filters]: [usize; 2], to: *mut f32) {
    simd.compile(
        #[inline(always)]
        move || {
            for channel in 0..channels {
                for vector in 0..filters.div_ceil(S::LANES) {
                    let from = sums.from(channel, vector * S::LANES);
                    let to = to.wrapping_add(channel * TAPS * sums.pitch + vector * S::LANES);
                    <Combine as Transform<_, 3>>::square(
                        simd,
                        #[inline(always)]
                        // SAFETY: promised by the caller.
                        |row, column| unsafe { simd.load(from.point(row, column)) },
                        #[inline(always)]
                        // SAFETY: promised by the caller.
                        |row, column, value| unsafe { simd.store(to.add((row * 3 + column) * sums.pitch), value) },
                    );
                }
            }
        },
    );
}

/// The same, but with a row for each filter.
///
/// # Safety
/// As for [`combine`], and `spare` has room for the taps of as many channels as a vector has lanes.
unsafe fn combine_by_filter<S: Simd>(
    simd: S,
    sums: Stack,
    [channels, filters]: [usize; 2],
    (to, pitch): (*mut f32, usize),
    spare: *mut f32,
) {
    for part in parts(0..channels, S::LANES) {
        let (from, taps) = ((spare.cast_const(), sums.pitch as isize), part.len() * TAPS);
        // SAFETY: promised by the caller.
        unsafe {
            combine(simd, sums.from(part.start, 0), [part.len(), filters], spare);
            simd.compile(
                #[inline(always)]
                move || memory::transpose(simd, from, (filters, taps), (to.add(part.start * TAPS), pitch)),
            );
        }
    }
}

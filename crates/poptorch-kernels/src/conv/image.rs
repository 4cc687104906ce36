//! Gives a block's part of an image the zeros around it.

use std::ops::Range;

use poptorch_primitive::Expr;
use poptorch_tensor::DType;

use super::PerAxis;
use crate::Scratch;
use crate::call::Call;
use crate::lanes::{Loop, Machine, Routine};
use crate::nest::{Level, MAX_OPERANDS, Nest};
use crate::simd::{Simd, memory};

/// A cache line between positions, whose channels would otherwise fall in the same few sets of the cache.
const GAP: usize = 16;

/// A box of a convolution's first operand, padding included.
pub(super) struct Image {
    pub(super) start: *const f32,
    pub(super) strides: PerAxis<isize>,
}

#[derive(Debug)]
pub(super) struct Padder {
    copy: Routine,
    is_channels_first: bool,
}

impl Padder {
    /// A product that sums over positions reads its copies best with the channels first.
    pub(super) fn new(is_channels_first: bool) -> Option<Self> {
        Some(Self { copy: Routine::new(&Expr::identity(DType::F32))?, is_channels_first })
    }

    pub(super) fn scratch_bytes(&self, positions: usize, channels: usize) -> usize {
        Scratch::bytes_of::<f32>(positions.saturating_mul(channels.saturating_add(GAP)))
            + Machine::scratch_bytes(&self.copy)
    }

    /// These images and channels at `positions`, which may overhang the operand. Only then is anything copied.
    ///
    /// # Safety
    /// The part of the box that falls on the operand lies in the block's region.
    pub(super) unsafe fn pad<S: Simd>(
        &self,
        simd: S,
        call: &mut Call,
        leading: [&Range<usize>; 2],
        positions: impl Iterator<Item = Range<isize>>,
    ) -> Image {
        let leading = leading.map(|range| range.start as isize..range.end as isize);
        let wanted: PerAxis<_> = leading.into_iter().chain(positions).collect();
        let clamp = |(range, &size): (&Range<isize>, &usize)| {
            range.start.clamp(0, size as isize) as usize..range.end.clamp(0, size as isize) as usize
        };
        let present: PerAxis<_> = wanted.iter().zip(call.types[0].shape.iter()).map(clamp).collect();
        let (source, source_strides) = (call.corner::<f32>(0, &present), call.strides(0));
        if wanted.iter().zip(&present).all(|(wanted, present)| wanted.len() == present.len()) {
            return Image { start: source, strides: source_strides.into() };
        }

        let mut order: PerAxis<_> = (0..wanted.len()).collect();
        // A few channels are left where they are, as that copies in longer runs.
        if !self.is_channels_first && (source_strides[1] == 1 || wanted[1].len() >= S::LANES) {
            order[1..].rotate_left(1);
        }
        let (mut strides, mut elements) = (PerAxis::from_elem(0, wanted.len()), 1);
        for &axis in order.iter().rev() {
            strides[axis] = elements as isize;
            elements *= wanted[axis].len();
            if axis == 1 && strides[axis] == 1 && elements.is_multiple_of(128) && elements > 0 {
                elements += GAP;
            }
        }
        let start = call.scratch.take::<f32>(elements);
        let inset = (0..wanted.len()).map(|axis| (present[axis].start as isize - wanted[axis].start) * strides[axis]);
        let target = start.wrapping_offset(inset.sum());
        let level = |&axis: &usize| Loop::new(present[axis].len(), [source_strides[axis], strides[axis]]);
        let (mut machine, mut corners) =
            (Machine::new::<S>(&self.copy, &mut call.scratch), [std::ptr::null_mut::<u8>(); MAX_OPERANDS]);
        let mut runs: Nest<2> = order[1..]
            .iter()
            .map(|&axis| Level::new(present[axis].len(), [source_strides[axis], strides[axis]]))
            .collect();
        let (run, rows) = (runs.pop(), runs.pop());
        // An image at a time, so that its zeros are still in cache when most of them are overwritten.
        for image in 0..wanted[0].len() as isize {
            corners[0] = source.wrapping_offset(image * source_strides[0]).cast();
            corners[1] = target.wrapping_offset(image * strides[0]).cast();
            // SAFETY: the copy goes from the region to the inside of the box, which was taken above.
            unsafe {
                start.offset(image * strides[0]).write_bytes(0, strides[0] as usize);
                if run.strides == [1, 1] {
                    copy_runs(simd, [corners[0].cast(), corners[1].cast()], (&runs, rows), run.size);
                } else {
                    machine.map(simd, &corners, order[1..].iter().map(level).collect());
                }
            }
        }
        Image { start, strides }
    }
}

/// Copies a run of `length` values from the first corner to the second, at each of the `rows` of each turn of `outer`.
unsafe fn copy_runs<S: Simd>(simd: S, corners: [*mut f32; 2], (outer, rows): (&Nest<2>, Level<2>), length: usize) {
    simd.compile(
        #[inline(always)]
        || {
            for turn in 0..outer.count() {
                let offsets = outer.offsets(turn);
                for row in 0..rows.size as isize {
                    let [from, to] = [0, 1].map(|at| corners[at].wrapping_offset(offsets[at] + row * rows.strides[at]));
                    memory::for_each_vector::<S, 0>(
                        length,
                        [],
                        #[inline(always)]
                        // SAFETY: promised by the caller.
                        |at, lanes, []| unsafe {
                            memory::store(simd, to.offset(at), 1, lanes, memory::load(simd, from.offset(at), 1, lanes));
                        },
                    );
                }
            }
        },
    );
}

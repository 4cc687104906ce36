//! Takes the part of an image under each tile to the points.

use std::ops::Range;

use super::SIDE;
use super::blocking::{Band, MAX_RUN};
use super::stack::Stack;
use super::transform::{POINTS, Transform};
use crate::call::Call;
use crate::gemm::Ahead;
use crate::simd::{Simd, memory};

/// Stands in for padding, so that no padded copy of an image is needed.
static ZEROS: [f32; MAX_RUN] = [0.0; MAX_RUN];

/// An operand as squares of `SIZE` positions a side, one for each tile of a block.
pub(super) struct Patches<const SIZE: usize> {
    /// Channel 0 at the first tile's corner, which may lie outside the operand.
    start: *const f32,
    strides: [isize; 4],
    /// The positions down and across from that corner that lie in the block's region. All others count as zero.
    present: [Range<usize>; 2],
}

impl<const SIZE: usize> Patches<SIZE> {
    /// For tiles that cover `positions` of the images from `image` on. A patch starts `shifts` after its tile.
    pub(super) fn new(
        call: &Call,
        operand: usize,
        image: usize,
        positions: &[Range<usize>],
        shifts: [isize; 2],
    ) -> Self {
        let strides: [isize; 4] = std::array::from_fn(|axis| call.strides(operand)[axis]);
        let corner = [0, 1].map(|axis| positions[axis].start as isize + shifts[axis]);
        let present = [0, 1].map(|axis| {
            let reach = (positions[axis].len() + SIZE - SIDE) as isize;
            let within = |position: usize| (position as isize - corner[axis]).clamp(0, reach) as usize;
            within(0)..within(call.types[operand].shape[2 + axis])
        });
        let start = call.address::<f32>(operand, [image]);
        Self { start: start.wrapping_offset(corner[0] * strides[2] + corner[1] * strides[3]), strides, present }
    }

    /// Fills a row of `to` for each tile.
    ///
    /// # Safety
    /// The band and `channels`, at most [`MAX_RUN`], lie in the block. `to` has room for them, and `spare` for one
    /// patch.
    pub(super) unsafe fn transform<S: Simd, T: Transform<SIZE, POINTS>>(
        &self,
        simd: S,
        band: &Band,
        channels: Range<usize>,
        mut to: Stack,
        spare: *mut f32,
    ) {
        let (count, stride) = (channels.len(), self.strides[1]);
        let is_in_vectors = stride == 1 && count.is_multiple_of(S::LANES);
        let offsets: [[isize; SIZE]; SIZE] = std::array::from_fn(|row| {
            std::array::from_fn(|column| row as isize * self.strides[2] + column as isize * self.strides[3])
        });
        simd.compile(
            #[inline(always)]
            move || {
                for (image, top) in band.rows() {
                    let rows = self.inside(0, top);
                    for left in band.across.clone().step_by(SIDE) {
                        let (corner, columns) =
                            (self.address([image, channels.start, top, left]), self.inside(1, left));
                        let mut places = [[corner; SIZE]; SIZE];
                        for (place, &offset) in places.as_flattened_mut().iter_mut().zip(offsets.as_flattened()) {
                            *place = corner.wrapping_offset(offset);
                        }
                        for outside in 0..SIZE {
                            if !rows.contains(&outside) {
                                places[outside] = [ZEROS.as_ptr(); SIZE];
                            }
                            if !columns.contains(&outside) {
                                places.iter_mut().for_each(|row| row[outside] = ZEROS.as_ptr());
                            }
                        }
                        if !is_in_vectors {
                            // SAFETY: the places that are left are present, and the caller promises the rest.
                            unsafe { gather(simd, places.as_flattened_mut(), stride, count, spare) };
                        }
                        for vector in 0..count.div_ceil(S::LANES) {
                            let (at, to) = (vector * S::LANES, to.from(0, vector * S::LANES));
                            T::square(
                                simd,
                                #[inline(always)]
                                // SAFETY: every place holds the channels in whole vectors.
                                |row, column| unsafe { simd.load(places[row][column].add(at)) },
                                #[inline(always)]
                                // SAFETY: promised by the caller.
                                |row, column, value| unsafe { simd.store(to.point(row, column), value) },
                            );
                        }
                        to = to.from(1, 0);
                    }
                }
            },
        );
    }

    /// Asks for the band's part of the operand, if its lines are runs.
    pub(super) fn look_ahead(&self, band: &Band, channels: &Range<usize>, ahead: &mut Ahead) {
        if self.strides[1] != 1 || self.strides[3] != channels.len() as isize {
            return;
        }
        let bytes = band.across.len() * channels.len() * size_of::<f32>();
        for (image, top) in band.rows() {
            // The lines that a row of tiles shares with the one above were asked for with that.
            for row in self.inside(0, top).filter(|&row| top == 0 || row >= SIZE - SIDE) {
                ahead.run(
                    self.address([image, channels.start, top + row, band.across.start + (SIZE - SIDE) / 2]),
                    bytes,
                );
            }
        }
    }

    /// The present part of a patch that starts at `first` along `axis`.
    #[inline(always)]
    fn inside(&self, axis: usize, first: usize) -> Range<usize> {
        self.present[axis].start.saturating_sub(first)..self.present[axis].end.saturating_sub(first).min(SIZE)
    }

    #[inline(always)]
    fn address(&self, index: [usize; 4]) -> *const f32 {
        self.start.wrapping_offset((0..4).map(|axis| index[axis] as isize * self.strides[axis]).sum())
    }
}

/// Copies the `count` channels at each place into whole vectors, and points the place at the copy.
///
/// # Safety
/// Each place is [`ZEROS`] or holds the channels, `stride` apart. `spare` has room for [`MAX_RUN`] values for each.
unsafe fn gather<S: Simd>(simd: S, places: &mut [*const f32], stride: isize, count: usize, spare: *mut f32) {
    simd.compile(
        #[inline(always)]
        move || {
            for (number, place) in places.iter_mut().enumerate() {
                if *place != ZEROS.as_ptr() {
                    let copy = spare.wrapping_add(number * MAX_RUN);
                    // SAFETY: promised by the caller.
                    unsafe { memory::gather(simd, *place, stride, count, copy) };
                    *place = copy;
                }
            }
        },
    );
}

//! Pooling and its gradient, vectorised across channels.

use std::ops::Range;

use poptorch_primitive::{Pool, Pooling, Window};

use crate::Scratch;
use crate::call::Call;
use crate::simd::{Simd, math, memory};

/// Pools over fewer spatial axes get leading ones of size 1.
const AXES: usize = 3;

#[derive(Debug)]
pub(crate) struct PoolKernel {
    pooling: Pooling,
    windows: [Window; AXES],
    rank: usize,
}

/// One tap of a window, measured from the window's first tap.
#[derive(Clone, Copy)]
struct Tap {
    input: isize,
    /// Its place in the input's gradient, if the block writes that.
    gradient: Option<isize>,
}

/// One window of one image, at the block's first channel.
struct Site<'a> {
    input: *const f32,
    /// The output, or its gradient.
    output: *mut f32,
    gradient: *mut f32,
    taps: &'a [Tap],
    divisor: f32,
}

impl PoolKernel {
    pub(crate) fn new(pool: &Pool) -> Option<Self> {
        let mut windows = [Window::new(1, 1, 1, (0, 0)); AXES];
        windows[AXES.checked_sub(pool.windows.len())?..].copy_from_slice(&pool.windows);
        let kernel = Self { pooling: pool.pooling, windows, rank: pool.windows.len() };
        let is_known = matches!(pool.pooling, Pooling::Max | Pooling::Average | Pooling::AverageWithPadding);
        // A lane holds the winning tap's number as a float.
        (is_known && kernel.taps() <= 1 << f32::MANTISSA_DIGITS).then_some(kernel)
    }

    fn taps(&self) -> usize {
        self.windows.iter().map(|window| window.size).fold(1, usize::saturating_mul)
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Scratch::bytes_of::<Tap>(self.taps())
    }

    pub(crate) fn forward<S: Simd>(&self, simd: S, call: Call) {
        let (channels, from, to) = (call.block[1].len(), call.strides(0)[1], call.strides(1)[1]);
        let is_max = self.pooling == Pooling::Max;
        self.for_each_site(
            simd,
            call,
            self.spatial(call.block, 0..1),
            |_| {},
            #[inline(always)]
            |site| {
                memory::for_each_vector::<S, 2>(
                    channels,
                    [from, to],
                    #[inline(always)]
                    |channel, lanes, [from, to]| {
                        let input = site.input.wrapping_offset(channel * from);
                        let mut result = simd.splat(if is_max { f32::NEG_INFINITY } else { 0.0 });
                        // SAFETY: the taps that are listed fall on the input, under a window of the block.
                        unsafe {
                            for tap in site.taps {
                                let value = memory::load(simd, input.wrapping_offset(tap.input), from, lanes);
                                result = if is_max { math::max(simd, result, value) } else { simd.add(result, value) };
                            }
                            let result = if is_max { result } else { simd.div(result, simd.splat(site.divisor)) };
                            memory::store(simd, site.output.offset(channel * to), to, lanes, result);
                        }
                    },
                );
            },
        );
    }

    pub(crate) fn backward<S: Simd>(&self, simd: S, call: Call) {
        let (channels, strides) = (call.block[1].len(), [0, 1, 2].map(|at| call.strides(at)[1]));
        let (block, counts) = (self.spatial(call.block, 0..1), self.spatial(&call.types[1].shape, 1));
        let windows = std::array::from_fn(|axis| self.windows[axis].outputs_of(&block[axis], counts[axis]));
        let is_max = self.pooling == Pooling::Max;
        self.for_each_site(
            simd,
            call,
            windows,
            |image| self.clear(simd, &call, image),
            #[inline(always)]
            |site| {
                memory::for_each_vector::<S, 3>(
                    channels,
                    strides,
                    #[inline(always)]
                    |channel, lanes, [from, above, to]| {
                        let zero = simd.splat(0.0);
                        // SAFETY: the window covers part of the block, so it and its listed taps lie in the regions.
                        unsafe {
                            let share = memory::load(simd, site.output.offset(channel * above), above, lanes);
                            let share = if is_max { share } else { simd.div(share, simd.splat(site.divisor)) };
                            let (mut best, mut winner, mut number) = (simd.splat(f32::NEG_INFINITY), zero, zero);
                            for tap in site.taps.iter().filter(|_| is_max) {
                                let value = memory::load(
                                    simd,
                                    site.input.wrapping_offset(channel * from + tap.input),
                                    from,
                                    lanes,
                                );
                                let (loses, is_open) = (simd.less_equal(value, best), simd.equal(best, best));
                                winner = simd.select(is_open, simd.select(loses, winner, number), winner);
                                best = simd.select(is_open, simd.select(loses, best, value), best);
                                number = simd.add(number, simd.splat(1.0));
                            }
                            for tap in site.taps {
                                if let Some(offset) = tap.gradient {
                                    let place = site.gradient.wrapping_offset(channel * to + offset);
                                    let credit = if is_max {
                                        simd.select(simd.equal(winner, simd.splat(0.0)), share, zero)
                                    } else {
                                        share
                                    };
                                    memory::store(
                                        simd,
                                        place,
                                        to,
                                        lanes,
                                        simd.add(memory::load(simd, place, to, lanes), credit),
                                    );
                                }
                                winner = simd.sub(winner, simd.splat(1.0));
                            }
                        }
                    },
                );
            },
        );
    }

    /// Zeroes one image of the block in the input's gradient.
    fn clear<S: Simd>(&self, simd: S, call: &Call, image: usize) {
        let (block, strides) = (self.spatial(call.block, 0..1), self.spatial(call.strides(2), 0));
        let (corner, channels, to) =
            (call.address::<f32>(2, [image, call.block[1].start]), call.block[1].len(), call.strides(2)[1]);
        simd.compile(
            #[inline(always)]
            || {
                for_each_index(
                    &block,
                    #[inline(always)]
                    |index| {
                        let place = corner.wrapping_offset(offset(index.map(|at| at as isize), &strides));
                        memory::for_each_vector::<S, 1>(
                            channels,
                            [to],
                            #[inline(always)]
                            |channel, lanes, [to]| {
                                // SAFETY: the place lies in the block.
                                unsafe { memory::store(simd, place.offset(channel * to), to, lanes, simd.splat(0.0)) };
                            },
                        );
                    },
                );
            },
        );
    }

    /// The spatial entries of a list with one for each axis, after as many `filler`s as make three.
    fn spatial<T: Clone>(&self, all: &[T], filler: T) -> [T; AXES] {
        std::array::from_fn(|axis| {
            (axis + self.rank).checked_sub(AXES).map_or(filler.clone(), |at| all[2 + at].clone())
        })
    }

    /// Visits `windows` in each of the block's images.
    fn for_each_site<S: Simd>(
        &self,
        simd: S,
        mut call: Call,
        windows: [Range<usize>; AXES],
        begin_image: impl Fn(usize),
        visit: impl Fn(Site),
    ) {
        // Without a gradient, the output stands in for it and is never used as one.
        let operands = [0, 1, call.layouts.len() - 1];
        let (strides, sizes) =
            (operands.map(|at| self.spatial(call.strides(at), 0)), self.spatial(&call.types[0].shape, 1));
        let written = if call.layouts.len() > 2 { self.spatial(call.block, 0..1) } else { sizes.map(|size| 0..size) };
        let list = call.scratch.take::<Tap>(self.taps());
        // Windows that lie wholly inside share one list of taps, so it is seldom rebuilt.
        let inside: [Range<isize>; AXES] = std::array::from_fn(|axis| {
            written[axis].start as isize..written[axis].end as isize + 1 - self.windows[axis].span() as isize
        });
        let (mut count, mut divisor, mut holds_inner_list) = (0, 0.0, false);
        for image in call.block[0].clone() {
            begin_image(image);
            let corners = operands.map(|at| call.address::<f32>(at, [image, call.block[1].start]));
            simd.compile(
                #[inline(always)]
                || {
                    for_each_index(
                        &windows,
                        #[inline(always)]
                        |index| {
                            let first = [0, 1, 2].map(|axis| self.windows[axis].position(index[axis], 0));
                            let is_inside = (0..AXES).all(|axis| inside[axis].contains(&first[axis]));
                            if !(is_inside && holds_inner_list) {
                                // SAFETY: the list has room for every tap.
                                count = unsafe {
                                    self.list_taps(first, &sizes, &written, [&strides[0], &strides[2]], list)
                                };
                                divisor = if self.pooling == Pooling::Average {
                                    count as f32
                                } else {
                                    self.padded_taps(first, &sizes)
                                };
                                holds_inner_list = is_inside;
                            }
                            visit(Site {
                                input: corners[0].wrapping_offset(offset(first, &strides[0])),
                                output: corners[1].wrapping_offset(offset(index.map(|at| at as isize), &strides[1])),
                                gradient: corners[2].wrapping_offset(offset(first, &strides[2])),
                                // SAFETY: `list_taps` wrote this many.
                                taps: unsafe { std::slice::from_raw_parts(list, count) },
                                divisor,
                            });
                        },
                    );
                },
            );
        }
    }

    /// Lists the taps that fall on the input, for the window that starts at `first`. Returns their number.
    #[inline(never)]
    unsafe fn list_taps(
        &self,
        first: [isize; AXES],
        sizes: &[usize; AXES],
        written: &[Range<usize>; AXES],
        [input, gradient]: [&[isize; AXES]; 2],
        list: *mut Tap,
    ) -> usize {
        let mut count = 0;
        for_each_index(&self.windows.map(|window| 0..window.size), |tap| {
            let steps = [0, 1, 2].map(|axis| (tap[axis] * self.windows[axis].dilation) as isize);
            // A negative position wraps to one that no range holds.
            let position = [0, 1, 2].map(|axis| (first[axis] + steps[axis]) as usize);
            if (0..AXES).all(|axis| position[axis] < sizes[axis]) {
                let is_written = (0..AXES).all(|axis| written[axis].contains(&position[axis]));
                let tap = Tap { input: offset(steps, input), gradient: is_written.then(|| offset(steps, gradient)) };
                // SAFETY: promised by the caller.
                unsafe { list.add(count).write(tap) };
                count += 1;
            }
        });
        count
    }

    /// The number of taps that fall on the input or its padding.
    fn padded_taps(&self, first: [isize; AXES], sizes: &[usize; AXES]) -> f32 {
        let along = |axis: usize| {
            let window = &self.windows[axis];
            let room = ((sizes[axis] + window.padding.1) as isize - first[axis]).max(0) as usize;
            room.div_ceil(window.dilation).min(window.size)
        };
        (0..AXES).map(along).product::<usize>() as f32
    }
}

#[inline(always)]
fn offset(index: [isize; AXES], strides: &[isize; AXES]) -> isize {
    index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]
}

#[inline(always)]
fn for_each_index(ranges: &[Range<usize>; AXES], mut visit: impl FnMut([usize; AXES])) {
    for outer in ranges[0].clone() {
        for middle in ranges[1].clone() {
            for inner in ranges[2].clone() {
                visit([outer, middle, inner]);
            }
        }
    }
}

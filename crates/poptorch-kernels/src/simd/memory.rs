//! Moving values that are not side by side.

use super::{MAX_LANES, Simd, math};

/// Calls `work` with the position, the lanes in use and the `strides` for each vector of `count` values.
///
/// `work` must be marked `#[inline(always)]`. Its copy for whole vectors of neighbours then has no branches.
#[inline(always)]
pub(crate) fn for_each_vector<S: Simd, const N: usize>(
    count: usize,
    strides: [isize; N],
    mut work: impl FnMut(isize, usize, [isize; N]),
) {
    let whole = if strides.iter().all(|&stride| stride == 1) { count / S::LANES } else { 0 };
    for vector in 0..whole {
        work((vector * S::LANES) as isize, S::LANES, [1; N]);
    }
    for vector in whole..count.div_ceil(S::LANES) {
        work((vector * S::LANES) as isize, S::LANES.min(count - vector * S::LANES), strides);
    }
}

/// `count` values, `stride` apart. The other lanes hold no particular value.
///
/// # Safety
/// The values, at most a vector's, are valid to read.
#[inline(always)]
pub(crate) unsafe fn load<S: Simd>(simd: S, from: *const f32, stride: isize, count: usize) -> S::Vector {
    // SAFETY: promised by the caller; no vector is wider than the array.
    unsafe {
        match stride {
            1 if count == S::LANES => simd.load(from),
            1 => simd.load_first(from, count),
            0 => simd.splat(*from),
            _ => {
                let mut lanes = [0.0; MAX_LANES];
                (0..count).for_each(|lane| *lanes.as_mut_ptr().add(lane) = *from.offset(lane as isize * stride));
                simd.load(lanes.as_ptr())
            }
        }
    }
}

/// # Safety
/// `count` values, `stride` apart and at most a vector's, are valid to write.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(simd: S, to: *mut f32, stride: isize, count: usize, value: S::Vector) {
    // SAFETY: promised by the caller.
    unsafe {
        match stride {
            1 if count == S::LANES => simd.store(to, value),
            1 => simd.store_first(to, count, value),
            _ => {
                let lanes = math::lanes(simd, value);
                (0..count).for_each(|lane| *to.offset(lane as isize * stride) = *lanes.as_ptr().add(lane));
            }
        }
    }
}

/// Copies `count` values, `stride` apart, into whole vectors.
///
/// # Safety
/// The values are valid to read, and the vectors to write.
#[inline(always)]
pub(crate) unsafe fn gather<S: Simd>(simd: S, from: *const f32, stride: isize, count: usize, to: *mut f32) {
    // SAFETY: promised by the caller.
    unsafe {
        if stride == 0 || stride == 1 {
            for_each_vector::<S, 1>(
                count,
                [stride],
                #[inline(always)]
                |at, lanes, [stride]| {
                    simd.store(to.offset(at), load(simd, from.offset(at * stride), stride, lanes));
                },
            );
        } else {
            simd.store(to.add((count - 1) / S::LANES * S::LANES), simd.splat(0.0));
            (0..count).for_each(|at| *to.add(at) = *from.offset(at as isize * stride));
        }
    }
}

/// Copies `columns` runs of `rows` values, `stride` apart, into `rows` rows of whole vectors, `pitch` apart.
///
/// # Safety
/// The runs are valid to read, and the rows to write.
#[inline(always)]
pub(crate) unsafe fn transpose<S: Simd>(
    simd: S,
    (from, stride): (*const f32, isize),
    (rows, columns): (usize, usize),
    (to, pitch): (*mut f32, usize),
) {
    for column in (0..columns).step_by(S::LANES) {
        for row in (0..rows).step_by(S::LANES) {
            let (height, width) = (S::LANES.min(rows - row), S::LANES.min(columns - column));
            let mut square = [simd.splat(0.0); MAX_LANES];
            // SAFETY: promised by the caller.
            unsafe {
                let (from, to) = (from.offset(column as isize * stride).add(row), to.add(row * pitch + column));
                // The first branch is the second with constant bounds, which keep the square in registers.
                if height == S::LANES && width == S::LANES {
                    for (run, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = simd.load(from.offset(run as isize * stride));
                    }
                    simd.transpose(&mut square);
                    for (at, &vector) in square[..S::LANES].iter().enumerate() {
                        simd.store(to.add(at * pitch), vector);
                    }
                } else {
                    let mut square = square;
                    for (run, vector) in square[..width].iter_mut().enumerate() {
                        *vector = simd.load_first(from.offset(run as isize * stride), height);
                    }
                    simd.transpose(&mut square);
                    for (at, &vector) in square[..height].iter().enumerate() {
                        simd.store(to.add(at * pitch), vector);
                    }
                }
            }
        }
    }
}

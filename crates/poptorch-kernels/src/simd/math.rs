//! Functions of vectors, each within a few units in the last place.

use super::{MAX_LANES, Simd};

/// The greater, or NaN if either is.
#[inline(always)]
pub(crate) fn max<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(b, b), simd.select(simd.less(a, b), b, a), b)
}

/// The lesser, or NaN if either is.
#[inline(always)]
pub(crate) fn min<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(b, b), simd.select(simd.less(b, a), b, a), b)
}

#[inline(always)]
pub(crate) fn neg<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.sub(simd.splat(-0.0), x)
}

/// The natural logarithm. Having no branches, it is vectorised.
#[inline(always)]
pub(crate) fn log(x: f32) -> f32 {
    const ROOT_OF_HALF: i32 = std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32;
    let is_tiny = x < f32::MIN_POSITIVE;
    let normal = x * if is_tiny { (1 << 23) as f32 } else { 1.0 };
    // `x` is a power of two times `1 + rest`, which lies between the roots of a half and of two.
    let above = (normal.to_bits() as i32).wrapping_sub(ROOT_OF_HALF);
    let twos = (above >> 23) as f32 - if is_tiny { 23.0 } else { 0.0 };
    let rest = f32::from_bits(((above & 0x7f_ffff) + ROOT_OF_HALF) as u32) - 1.0;
    // The series of 2 atanh(ratio), whose first term is `rest - ratio * rest`.
    let ratio = rest / (2.0 + rest);
    let series = [9.0, 7.0, 5.0, 3.0].iter().fold(0.0, |sum, power| (sum + 2.0 / power) * (ratio * ratio));
    // ln 2 in two parts, of which the first multiplies exactly.
    let value = rest - (ratio * (rest - series) + twos * 2.121_944_4e-4) + twos * (355.0 / 512.0);
    let value = if x < f32::INFINITY { value } else { x };
    let value = if x == 0.0 { f32::NEG_INFINITY } else { value };
    if x < 0.0 { f32::NAN } else { value }
}

/// The logarithm of `1 + x`, corrected by what rounding that sum lost.
#[inline(always)]
pub(crate) fn log1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let lost = (x - (sum - 1.0)) / sum;
    let value = log(sum) + if lost.is_nan() { 0.0 } else { lost };
    if sum == 1.0 { x } else { value }
}

/// The sine of `x` plus so many quarter `turns`: 1 gives the cosine.
#[inline(always)]
pub(crate) fn sine<S: Simd>(simd: S, x: S::Vector, turns: u32) -> S::Vector {
    // Below this, a whole number of quarter turns times the first part of π/2 is exact.
    const LIMIT: f32 = 1e6;
    let near = lane_by_lane(simd, x, x, |x, _| sine_near_zero(x, turns));
    if lanes(simd, x).iter().fold(true, |all, x| all & (x.abs() < LIMIT)) {
        return near;
    }
    let far = lane_by_lane(simd, x, x, |x, _| if turns == 0 { x.sin() } else { x.cos() });
    simd.select(simd.less(simd.abs(x), simd.splat(LIMIT)), near, far)
}

/// Takes off whole quarter turns in `f64`, and sums Taylor's series for the rest. Having no branches, it is vectorised.
#[inline(always)]
fn sine_near_zero(x: f32, turns: u32) -> f32 {
    // Adding this rounds to a whole number, and leaves that in the lowest bits.
    const ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;
    let shifted = f64::from(x) * std::f64::consts::FRAC_2_PI + ROUNDER;
    let (whole, quadrant) = (shifted - ROUNDER, (shifted.to_bits() as u32).wrapping_add(turns));
    let rest = (f64::from(x) - whole * 1.570_796_326_734_125_6 - whole * 6.077_100_506_506_192e-11) as f32;
    let series = |terms: [f32; 5]| terms.iter().fold(0.0, |sum, term| (sum + 1.0 / term) * (rest * rest)) + 1.0;
    let sine = rest * series([-39_916_800.0, 362_880.0, -5040.0, 120.0, -6.0]);
    let cosine = series([-3_628_800.0, 40_320.0, -720.0, 24.0, -2.0]);
    f32::from_bits(if quadrant & 1 == 0 { sine } else { cosine }.to_bits() ^ (quadrant & 2) << 30)
}

/// The lanes, followed by zeros.
#[inline(always)]
pub(crate) fn lanes<S: Simd>(simd: S, x: S::Vector) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: no vector is wider than the array.
    unsafe { simd.store(lanes.as_mut_ptr(), x) };
    lanes
}

/// A scalar function on each lane.
#[inline(always)]
pub(crate) fn lane_by_lane<S: Simd>(simd: S, a: S::Vector, b: S::Vector, f: impl Fn(f32, f32) -> f32) -> S::Vector {
    let (mut a, b) = (lanes(simd, a), lanes(simd, b));
    (0..S::LANES).for_each(|lane| a[lane] = f(a[lane], b[lane]));
    // SAFETY: no vector is wider than the array.
    unsafe { simd.load(a.as_ptr()) }
}

/// `x` in the first `count` lanes, and `filler` in the others.
#[inline(always)]
pub(crate) fn keep_first<S: Simd>(simd: S, x: S::Vector, count: usize, filler: S::Vector) -> S::Vector {
    const NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    if count == S::LANES {
        return x;
    }
    // SAFETY: no vector is wider than the array.
    simd.select(simd.less(unsafe { simd.load(NUMBERS.as_ptr()) }, simd.splat(count as f32)), x, filler)
}

/// Combines the lanes in pairs until one is left.
#[inline(always)]
pub(crate) fn fold_lanes<S: Simd>(simd: S, x: S::Vector, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, mut width) = (lanes(simd, x), S::LANES);
    while width > 1 {
        width /= 2;
        (0..width).for_each(|lane| lanes[lane] = combine(lanes[lane], lanes[lane + width]));
    }
    lanes[0]
}

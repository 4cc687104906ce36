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

/// NaN stays NaN.
#[inline(always)]
fn at_most<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    simd.select(simd.less(simd.splat(limit), x), simd.splat(limit), x)
}

#[inline(always)]
pub(crate) fn neg<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.sub(simd.splat(-0.0), x)
}

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut value = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = simd.mul_add(value, x, simd.splat(coefficient));
    }
    value
}

#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Beyond these the result is zero or infinite anyway.
    let (lowest, highest) = (simd.splat(-105.0), simd.splat(89.0));
    let x = simd.select(simd.less(x, lowest), lowest, x);
    let (value, twos) = exp_in_parts(simd, simd.select(simd.less(highest, x), highest, x));
    // Two factors, as one would overflow or be subnormal at the ends of the range.
    let half = simd.floor(simd.mul(twos, simd.splat(0.5)));
    simd.mul(simd.mul(value, simd.power_of_two(half)), simd.power_of_two(simd.sub(twos, half)))
}

/// `exp(x)` for `x` from -87 to 88, in fewer instructions.
#[inline(always)]
fn exp_of_moderate<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (value, twos) = exp_in_parts(simd, x);
    simd.mul(value, simd.power_of_two(twos))
}

/// A factor near 1, by the coefficients of the Cephes library, and a power of two.
#[inline(always)]
fn exp_in_parts<S: Simd>(simd: S, x: S::Vector) -> (S::Vector, S::Vector) {
    let twos = simd.floor(simd.mul_add(x, simd.splat(std::f32::consts::LOG2_E), simd.splat(0.5)));
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = simd.mul_add(twos, simd.splat(2.121_944_4e-4), simd.mul_add(twos, simd.splat(-355.0 / 512.0), x));
    let series = polynomial(simd, rest, [1.987_569_1e-4, 1.398_2e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5]);
    (simd.add(simd.mul_add(series, simd.mul(rest, rest), rest), simd.splat(1.0)), twos)
}

/// A polynomial from the Cephes library near zero, where the formula in `exp` would cancel.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (size, square, one) = (simd.abs(x), simd.mul(x, x), simd.splat(1.0));
    let series = [-5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8, 1.0];
    let near = simd.mul(polynomial(simd, square, series), x);
    let growth = exp_of_moderate(simd, at_most(simd, simd.add(size, size), 40.0));
    let far = simd.sub(one, simd.div(simd.splat(2.0), simd.add(growth, one)));
    simd.select(simd.less(size, simd.splat(0.625)), near, with_sign_of(simd, far, x))
}

/// Two minimax polynomials, with Norbert Juffa's coefficients.
#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let series = [-5.967_617e-4, 4.991_194e-3, -2.676_813_5e-2, 0.112_819_925, -0.376_125_34, 0.128_379_17];
    let near = simd.mul_add(polynomial(simd, simd.mul(x, x), series), x, x);
    let size = at_most(simd, simd.abs(x), 5.0);
    let series =
        [-1.728_534_7e-5, 3.831_971_3e-4, -3.883_964_4e-3, 2.425_462_2e-2, -0.106_777_88, -0.634_846_7, -0.128_717_51];
    let exponent = simd.mul_add(polynomial(simd, size, series), size, neg(simd, size));
    let far = simd.sub(simd.splat(1.0), exp_of_moderate(simd, exponent));
    simd.select(simd.less(size, simd.splat(0.927_734_4)), near, with_sign_of(simd, far, x))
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

#[inline(always)]
fn with_sign_of<S: Simd>(simd: S, size: S::Vector, sign: S::Vector) -> S::Vector {
    simd.select(simd.less(sign, simd.splat(0.0)), neg(simd, size), size)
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

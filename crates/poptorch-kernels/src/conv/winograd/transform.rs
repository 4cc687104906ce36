//! The transforms to and from the points 0, ±5/8, ±3/2 and infinity.
//!
//! These points lose a few times less accuracy than the usual 0, ±1 and ±2, and every constant before the last
//! transform is exact.

use crate::simd::Simd;

/// The points along one axis, which is also the side of the input under a tile.
pub(super) const POINTS: usize = 6;

const NEAR: f64 = 0.625;
const FAR: f64 = 1.5;
const PRODUCT: f64 = NEAR * NEAR * FAR * FAR;
/// The reciprocals of Lagrange's denominators.
const NEAR_SCALE: f64 = 0.5 / (NEAR * NEAR * (NEAR * NEAR - FAR * FAR));
const FAR_SCALE: f64 = 0.5 / (FAR * FAR * (FAR * FAR - NEAR * NEAR));

/// A linear map from `FROM` values to `TO`.
pub(super) trait Transform<const FROM: usize, const TO: usize> {
    fn line<S: Simd>(simd: S, values: [S::Vector; FROM]) -> [S::Vector; TO];

    /// Applies the map along both axes. `load` and `store` take a row and a column.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    fn square<S: Simd>(
        simd: S,
        load: impl Fn(usize, usize) -> S::Vector,
        mut store: impl FnMut(usize, usize, S::Vector),
    ) {
        let mut line = [simd.splat(0.0); FROM];
        let mut halfway = [[simd.splat(0.0); TO]; FROM];
        for column in 0..FROM {
            for row in 0..FROM {
                line[row] = load(row, column);
            }
            halfway[column] = Self::line(simd, line);
        }
        for row in 0..TO {
            for column in 0..FROM {
                line[column] = halfway[column][row];
            }
            let values = Self::line(simd, line);
            for column in 0..TO {
                store(row, column, values[column]);
            }
        }
    }
}

/// Takes the input under a tile to the points.
pub(super) struct Spread;

/// Takes three taps, or the four gradients of a tile, to the points: they are a polynomial's coefficients.
pub(super) struct Evaluate;

/// Takes sums at the points to the four outputs of a tile, or the gradients of three taps.
pub(super) struct Combine;

impl Transform<POINTS, POINTS> for Spread {
    #[inline(always)]
    fn line<S: Simd>(simd: S, [x0, x1, x2, x3, x4, x5]: [S::Vector; POINTS]) -> [S::Vector; POINTS] {
        let (near, far) = (NEAR * NEAR, FAR * FAR);
        let [a, b] = pair(simd, NEAR, plus(simd, x4, -far, x2), plus(simd, x3, -far, x1));
        let [c, d] = pair(simd, FAR, plus(simd, x4, -near, x2), plus(simd, x3, -near, x1));
        let first = plus(simd, plus(simd, x4, -near - far, x2), PRODUCT, x0);
        [first, a, b, c, d, plus(simd, plus(simd, x5, -near - far, x3), PRODUCT, x1)]
    }
}

impl<const FROM: usize> Transform<FROM, POINTS> for Evaluate {
    #[inline(always)]
    fn line<S: Simd>(simd: S, x: [S::Vector; FROM]) -> [S::Vector; POINTS] {
        let (near, far, last) = (NEAR * NEAR, FAR * FAR, x[FROM - 1]);
        let odd = if FROM == 3 { [x[1]; 2] } else { [plus(simd, x[1], near, last), plus(simd, x[1], far, last)] };
        let [a, b] = pair(simd, NEAR, plus(simd, x[0], near, x[2]), odd[0]);
        let [c, d] = pair(simd, FAR, plus(simd, x[0], far, x[2]), odd[1]);
        [x[0], a, b, c, d, last]
    }
}

impl<const TO: usize> Transform<POINTS, TO> for Combine {
    #[inline(always)]
    fn line<S: Simd>(simd: S, [first, a, b, c, d, last]: [S::Vector; POINTS]) -> [S::Vector; TO] {
        let by_parity = [[simd.add(a, b), simd.add(c, d)], [simd.sub(a, b), simd.sub(c, d)]];
        let (mut results, mut near_scale, mut far_scale) = ([last; TO], NEAR_SCALE, FAR_SCALE);
        for (power, result) in results.iter_mut().enumerate() {
            let [near, far] = by_parity[power % 2];
            let start = match power {
                0 => plus(simd, simd.mul(simd.splat(far_scale as f32), far), 1.0 / PRODUCT, first),
                _ if power == TO - 1 => plus(simd, last, far_scale, far),
                _ => simd.mul(simd.splat(far_scale as f32), far),
            };
            *result = plus(simd, start, near_scale, near);
            (near_scale, far_scale) = (near_scale * NEAR, far_scale * FAR);
        }
        results
    }
}

/// `a + factor * b`.
#[inline(always)]
fn plus<S: Simd>(simd: S, a: S::Vector, factor: f64, b: S::Vector) -> S::Vector {
    simd.mul_add(simd.splat(factor as f32), b, a)
}

/// `even ± point * odd`.
#[inline(always)]
fn pair<S: Simd>(simd: S, point: f64, even: S::Vector, odd: S::Vector) -> [S::Vector; 2] {
    let point = simd.splat(point as f32);
    [simd.mul_add(point, odd, even), simd.neg_mul_add(point, odd, even)]
}

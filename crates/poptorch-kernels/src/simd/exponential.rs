//! The exponential and the functions made from it, each within a few units in the last place.
//!
//! Each is one long chain of dependent instructions. Taking several vectors through it side by side fills the waits.

use super::Simd;

/// Adding this rounds to a whole number, and leaves that in the lowest bits with the bias of a float's exponent.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// Works on `N` vectors, an instruction for each in turn.
#[derive(Clone, Copy)]
pub(crate) struct Several<S, const N: usize>(pub(crate) S);

macro_rules! for_each {
    ($($name:ident($first:ident: $First:ident $(, $arg:ident)*) -> $Output:ident;)*) => {$(
        #[inline(always)]
        pub(crate) fn $name(self, $first: [S::$First; N] $(, $arg: [S::Vector; N])*) -> [S::$Output; N] {
            let mut results = [self.0.$name($first[0] $(, $arg[0])*); N];
            for at in 1..N {
                results[at] = self.0.$name($first[at] $(, $arg[at])*);
            }
            results
        }
    )*};
}

impl<S: Simd, const N: usize> Several<S, N> {
    #[inline(always)]
    pub(crate) fn exp(self, x: [S::Vector; N]) -> [S::Vector; N] {
        // Beyond these the result is zero or infinite anyway.
        let (value, rounded) = self.exp_in_parts(self.at_most(self.at_least(x, self.splat(-105.0)), self.splat(89.0)));
        let twos = self.sub(rounded, self.splat(ROUNDER));
        // Two factors, as one would overflow or be subnormal at the ends of the range.
        let half = self.mul_add(twos, self.splat(0.5), self.splat(ROUNDER));
        let rest = self.sub(rounded, self.sub(half, self.splat(ROUNDER)));
        self.mul(self.mul(value, self.low_bits_as_exponent(half)), self.low_bits_as_exponent(rest))
    }

    /// Taylor's series near zero, where subtracting 1 would cancel.
    #[inline(always)]
    pub(crate) fn expm1(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let series = [
            2.755_732e-7,
            2.755_732e-6,
            2.480_158_8e-5,
            1.0 / 5040.0,
            1.0 / 720.0,
            1.0 / 120.0,
            1.0 / 24.0,
            1.0 / 6.0,
            0.5,
            1.0,
        ];
        let near = self.mul(self.polynomial(x, series), x);
        self.select(self.less(self.abs(x), self.splat(0.75)), near, self.sub(self.exp(x), self.splat(1.0)))
    }

    /// `exp(x)` for `x` up to 88, in fewer instructions. Below about -87.7 it is zero.
    #[inline(always)]
    pub(crate) fn exp_of_moderate(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let (value, rounded) = self.exp_in_parts(self.at_least(x, self.splat(-88.0)));
        self.mul(value, self.low_bits_as_exponent(rounded))
    }

    /// `1 + exp(x)`, as a divisor: it is infinite from 88.4 on, where its reciprocal would be subnormal.
    #[inline(always)]
    pub(crate) fn one_plus_exp(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let (value, rounded) = self.exp_in_parts(self.at_most(self.at_least(x, self.splat(-87.0)), self.splat(89.0)));
        self.mul_add(value, self.low_bits_as_exponent(rounded), self.splat(1.0))
    }

    /// A factor near 1, by the coefficients of the Cephes library, and a power of two plus [`ROUNDER`].
    #[inline(always)]
    fn exp_in_parts(self, x: [S::Vector; N]) -> ([S::Vector; N], [S::Vector; N]) {
        let rounded = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let twos = self.sub(rounded, self.splat(ROUNDER));
        // ln 2 in two parts, of which the first multiplies exactly.
        let rest = self.mul_add(twos, self.splat(2.121_944_4e-4), self.mul_add(twos, self.splat(-355.0 / 512.0), x));
        let series =
            self.polynomial(rest, [1.987_569_1e-4, 1.398_2e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5]);
        (self.add(self.mul_add(series, self.mul(rest, rest), rest), self.splat(1.0)), rounded)
    }

    /// A polynomial from the Cephes library near zero, where the formula in `exp` would cancel.
    #[inline(always)]
    pub(crate) fn tanh(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let (size, square, one) = (self.abs(x), self.mul(x, x), self.splat(1.0));
        let series = [-5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8, 1.0];
        let near = self.mul(self.polynomial(square, series), x);
        let growth = self.exp_of_moderate(self.at_most(self.add(size, size), self.splat(40.0)));
        let far = self.sub(one, self.div(self.splat(2.0), self.add(growth, one)));
        self.select(self.less(size, self.splat(0.625)), near, self.with_sign_of(far, x))
    }

    /// Two minimax polynomials, with Norbert Juffa's coefficients.
    #[inline(always)]
    pub(crate) fn erf(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let series = [-5.967_617e-4, 4.991_194e-3, -2.676_813_5e-2, 0.112_819_925, -0.376_125_34, 0.128_379_17];
        let near = self.mul_add(self.polynomial(self.mul(x, x), series), x, x);
        let size = self.at_most(self.abs(x), self.splat(5.0));
        let series = [
            -1.728_534_7e-5,
            3.831_971_3e-4,
            -3.883_964_4e-3,
            2.425_462_2e-2,
            -0.106_777_88,
            -0.634_846_7,
            -0.128_717_51,
        ];
        let exponent = self.mul_add(self.polynomial(size, series), size, self.neg(size));
        let far = self.sub(self.splat(1.0), self.exp_of_moderate(exponent));
        self.select(self.less(size, self.splat(0.927_734_4)), near, self.with_sign_of(far, x))
    }

    /// `1 + erf(x)`, as in GELU, to within 2e-7. That needs no series near zero, so it takes half the instructions.
    #[inline(always)]
    pub(crate) fn one_plus_erf(self, x: [S::Vector; N]) -> [S::Vector; N] {
        // Minimax fits: of log2(erfc(x)) / x, weighted by erfc and falling for every x; and of 2 to a fraction.
        let (size, one) = (self.abs(x), self.splat(1.0));
        let series = [
            -2.861_500_3e-5,
            3.211_689_2e-4,
            -1.128_459_6e-3,
            -1.297_678_9e-3,
            2.865_372_2e-2,
            -0.148_638_31,
            -0.918_388_6,
            -1.627_910_1,
        ];
        let power = self.at_least(self.mul(self.polynomial(size, series), size), self.splat(-127.0));
        let rounded = self.add(power, self.splat(ROUNDER));
        let fraction = self.sub(power, self.sub(rounded, self.splat(ROUNDER)));
        #[allow(clippy::approx_constant, reason = "the fit moves it away from ln 2")]
        let series = [1.326_473_7e-3, 9.671_517e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147];
        let value = self.mul_add(self.polynomial(fraction, series), fraction, one);
        let tail = self.mul(value, self.low_bits_as_exponent(rounded));
        self.select(self.less(x, self.splat(0.0)), tail, self.sub(self.splat(2.0), tail))
    }

    /// The polynomial with these coefficients, highest power first.
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, x: [S::Vector; N], coefficients: [f32; TERMS]) -> [S::Vector; N] {
        let mut value = self.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = self.mul_add(value, x, self.splat(coefficient));
        }
        value
    }

    #[inline(always)]
    fn with_sign_of(self, size: [S::Vector; N], sign: [S::Vector; N]) -> [S::Vector; N] {
        self.select(self.less(sign, self.splat(0.0)), self.neg(size), size)
    }

    #[inline(always)]
    pub(crate) fn neg(self, x: [S::Vector; N]) -> [S::Vector; N] {
        self.sub(self.splat(-0.0), x)
    }

    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> [S::Vector; N] {
        [self.0.splat(value); N]
    }

    for_each! {
        add(a: Vector, b) -> Vector;
        sub(a: Vector, b) -> Vector;
        mul(a: Vector, b) -> Vector;
        div(a: Vector, b) -> Vector;
        mul_add(a: Vector, b, c) -> Vector;
        abs(x: Vector) -> Vector;
        at_least(x: Vector, limit) -> Vector;
        at_most(x: Vector, limit) -> Vector;
        low_bits_as_exponent(x: Vector) -> Vector;
        less(a: Vector, b) -> Mask;
        select(mask: Mask, a, b) -> Vector;
    }
}

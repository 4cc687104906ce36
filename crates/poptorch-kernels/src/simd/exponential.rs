//! The exponential and the functions made from it, each within a few units in the last place.
//!
//! Each is one long chain of dependent instructions. Taking several vectors through it side by side fills the waits.

use super::Simd;

/// Works on `N` vectors, an instruction for each in turn.
#[derive(Clone, Copy)]
pub(crate) struct Several<S, const N: usize>(pub(crate) S);

macro_rules! for_each {
    ($($name:ident($first:ident: $First:ident $(, $arg:ident)*) -> $Output:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $first: [S::$First; N] $(, $arg: [S::Vector; N])*) -> [S::$Output; N] {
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
        let (lowest, highest) = (self.splat(-105.0), self.splat(89.0));
        let x = self.select(self.less(x, lowest), lowest, x);
        let (value, twos) = self.exp_in_parts(self.select(self.less(highest, x), highest, x));
        // Two factors, as one would overflow or be subnormal at the ends of the range.
        let half = self.floor(self.mul(twos, self.splat(0.5)));
        self.mul(self.mul(value, self.power_of_two(half)), self.power_of_two(self.sub(twos, half)))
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

    /// `exp(x)` for `x` from -87 to 88, in fewer instructions.
    #[inline(always)]
    fn exp_of_moderate(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let (value, twos) = self.exp_in_parts(x);
        self.mul(value, self.power_of_two(twos))
    }

    /// A factor near 1, by the coefficients of the Cephes library, and a power of two.
    #[inline(always)]
    fn exp_in_parts(self, x: [S::Vector; N]) -> ([S::Vector; N], [S::Vector; N]) {
        let twos = self.floor(self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(0.5)));
        // ln 2 in two parts, of which the first multiplies exactly.
        let rest = self.mul_add(twos, self.splat(2.121_944_4e-4), self.mul_add(twos, self.splat(-355.0 / 512.0), x));
        let series =
            self.polynomial(rest, [1.987_569_1e-4, 1.398_2e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5]);
        (self.add(self.mul_add(series, self.mul(rest, rest), rest), self.splat(1.0)), twos)
    }

    /// A polynomial from the Cephes library near zero, where the formula in `exp` would cancel.
    #[inline(always)]
    pub(crate) fn tanh(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let (size, square, one) = (self.abs(x), self.mul(x, x), self.splat(1.0));
        let series = [-5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8, 1.0];
        let near = self.mul(self.polynomial(square, series), x);
        let growth = self.exp_of_moderate(self.at_most(self.add(size, size), 40.0));
        let far = self.sub(one, self.div(self.splat(2.0), self.add(growth, one)));
        self.select(self.less(size, self.splat(0.625)), near, self.with_sign_of(far, x))
    }

    /// Two minimax polynomials, with Norbert Juffa's coefficients.
    #[inline(always)]
    pub(crate) fn erf(self, x: [S::Vector; N]) -> [S::Vector; N] {
        let series = [-5.967_617e-4, 4.991_194e-3, -2.676_813_5e-2, 0.112_819_925, -0.376_125_34, 0.128_379_17];
        let near = self.mul_add(self.polynomial(self.mul(x, x), series), x, x);
        let size = self.at_most(self.abs(x), 5.0);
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

    /// The polynomial with these coefficients, highest power first.
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, x: [S::Vector; N], coefficients: [f32; TERMS]) -> [S::Vector; N] {
        let mut value = self.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = self.mul_add(value, x, self.splat(coefficient));
        }
        value
    }

    /// NaN stays NaN.
    #[inline(always)]
    fn at_most(self, x: [S::Vector; N], limit: f32) -> [S::Vector; N] {
        self.select(self.less(self.splat(limit), x), self.splat(limit), x)
    }

    #[inline(always)]
    fn with_sign_of(self, size: [S::Vector; N], sign: [S::Vector; N]) -> [S::Vector; N] {
        self.select(self.less(sign, self.splat(0.0)), self.neg(size), size)
    }

    #[inline(always)]
    fn neg(self, x: [S::Vector; N]) -> [S::Vector; N] {
        self.sub(self.splat(-0.0), x)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [S::Vector; N] {
        [self.0.splat(value); N]
    }

    for_each! {
        add(a: Vector, b) -> Vector;
        sub(a: Vector, b) -> Vector;
        mul(a: Vector, b) -> Vector;
        div(a: Vector, b) -> Vector;
        mul_add(a: Vector, b, c) -> Vector;
        abs(x: Vector) -> Vector;
        floor(x: Vector) -> Vector;
        power_of_two(x: Vector) -> Vector;
        less(a: Vector, b) -> Mask;
        select(mask: Mask, a, b) -> Vector;
    }
}

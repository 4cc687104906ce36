//! GELU, exact or by `tanh`, however its factors are grouped.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Layer;
use super::reader::{DEPTH, Number, Reader};
use crate::TensorId;

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The coefficients of a polynomial, from the constant up to the cubic one.
type Cubic = [f64; 4];

const INSIDE_ERF: Cubic = [0.0, FRAC_1_SQRT_2, 0.0, 0.0];
const INSIDE_TANH: Cubic = [0.0, SQRT_2_OVER_PI, 0.0, SQRT_2_OVER_PI * 0.044_715];

/// `x * (1 + curve(polynomial(x))) / 2`.
pub(super) fn find(r: &Reader, y: TensorId) -> Option<Layer> {
    let (product, outer) = r.scaled(y);
    r.either("mul", product, |value, gate| {
        let (gate, gates_factor) = r.scaled(gate);
        let (curve, _) = r.shifted(gate).filter(|&(_, shift)| shift == 1.0)?;
        let (exact, approximate) = (r.operand("erf", curve), r.operand("tanh", curve));
        let (inside, expected) = exact.zip(Some(INSIDE_ERF)).or(approximate.zip(Some(INSIDE_TANH)))?;
        // The half may be on `x`, but so may a factor that belongs to the layer before.
        let halved = r.either("mul", value, |x, half| Some((x, r.number(half, x)?)));
        let (x, _) = [Some((value, Number::ONE)), halved, Some(r.scaled(value))].into_iter().flatten().find(
            |&(x, factor)| {
                let is_formula = |(found, slack): (Cubic, f64)| {
                    found.into_iter().zip(expected).all(|(value, expected)| Number { value, slack }.is_near(expected))
                };
                outer.times(gates_factor).times(factor).value == 0.5
                    && polynomial(r, inside, x, DEPTH).is_some_and(is_formula)
            },
        )?;
        Some(Layer::new([x], [inside], move |g, x| if exact.is_some() { g.gelu(x[0]) } else { g.gelu_tanh(x[0]) }))
    })
}

/// `y` as a polynomial in `x`, and the relative error that the rounding of its constants explains.
fn polynomial(r: &Reader, y: TensorId, x: TensorId, depth: usize) -> Option<(Cubic, f64)> {
    if y == x {
        return Some(([0.0, 1.0, 0.0, 0.0], 0.0));
    }
    if let Some(number) = r.number(y, x) {
        return Some(([number.value, 0.0, 0.0, 0.0], if number.value == 1.0 { 0.0 } else { number.slack }));
    }
    let part = |y| polynomial(r, y, x, depth.checked_sub(1)?);
    if let Some([a, b]) = r.operands("add", y) {
        let ((a, slack), (b, other)) = (part(a)?, part(b)?);
        return Some((std::array::from_fn(|power| a[power] + b[power]), slack.max(other)));
    }
    if let Some([a, b]) = r.operands("div", y) {
        let by = r.number(b, x)?;
        return product(part(a)?, ([1.0 / by.value, 0.0, 0.0, 0.0], by.slack));
    }
    match (r.power(y, 2.0), r.power(y, 3.0)) {
        (Some(base), _) => part(base).and_then(|base| product(base, base)),
        (_, Some(base)) => part(base).and_then(|base| product(product(base, base)?, base)),
        _ => r.operands("mul", y).and_then(|[a, b]| product(part(a)?, part(b)?)),
    }
}

/// `None` if it is of a higher degree.
fn product((a, slack): (Cubic, f64), (b, other): (Cubic, f64)) -> Option<(Cubic, f64)> {
    let mut sum = [0.0; 4];
    for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))).filter(|&(i, j)| a[i] != 0.0 && b[j] != 0.0) {
        *sum.get_mut(i + j)? += a[i] * b[j];
    }
    Some((sum, slack + other))
}

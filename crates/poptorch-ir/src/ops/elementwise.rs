//! Elementwise ops, which broadcast their operands under NumPy's rules. Where a function has a kink, its gradient
//! there is PyTorch's.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use poptorch_primitive::{BinaryOp, PrimitiveError, Span, Term, UnaryOp};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Kind, Rules, broadcast_parts};
use crate::emit::{Emitter, exactly};
use crate::{Builder, GraphError, TensorId};

/// A row gives an op's builder method, operands and attributes; its value; and, from the output `y` and its gradient
/// `dy`, a gradient for each operand in turn. Operands beyond the list, and those given `None`, have none.
macro_rules! elementwise {
    ($y:ident, $dy:ident; $(
        $(#[$doc:meta])* $Op:ident $method:ident ($($x:ident),* $(; $($attribute:ident),*)?)
            => $value:expr, [$($slope:expr),*];
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case", deny_unknown_fields)]
        pub(crate) enum Elementwise {
            $($Op { $($($attribute: f64),*)? },)*
        }

        pub(super) const NAMES: &[&str] = &[$(stringify!($method)),*];

        impl Builder {$(
            $(#[$doc])*
            pub fn $method(&mut self, $($x: TensorId),* $($(, $attribute: f64)*)?) -> Result<TensorId, GraphError> {
                self.apply(Kind::Elementwise(Elementwise::$Op { $($($attribute),*)? }), &[$($x),*])
            }
        )*}

        impl Elementwise {
            pub(super) fn name(&self) -> &'static str {
                match self {
                    $(Self::$Op { .. } => stringify!($method),)*
                }
            }
        }

        impl Rules for Elementwise {
            fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
                let value = match *self {$(
                    Self::$Op { $($($attribute),*)? } => {
                        let [$($x),*] = exactly(inputs).map(arguments)?;
                        $value
                    }
                )*};
                self.check_fractions(cx.dtype(inputs[0]))?;
                cx.map_terms(inputs, &[value])
            }

            fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
                broadcast_parts(operands, wanted)
            }

            #[allow(unused_variables, reason = "few gradients read every operand")]
            fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
                let ($y, $dy) = (&Term::arg(at.inputs.len()), &Term::arg(at.inputs.len() + 1));
                let slopes: Vec<Option<Term>> = match *self {$(
                    Self::$Op { $($($attribute),*)? } => {
                        let [$($x),*] = exactly(at.inputs).map(arguments)?;
                        vec![$($slope.into()),*]
                    }
                )*};
                let Some(Some(slope)) = slopes.into_iter().nth(at.input) else { return Ok(None) };
                let operands = [at.inputs, &[at.y, at.dy]].concat();
                let wide = match slope.as_arg() {
                    Some(arg) => operands[arg],
                    None => cx.map_terms(&operands, &[slope])?[0],
                };
                cx.sum_to(wide, &cx.shape(at.x())).map(Some)
            }
        }
    };
}

elementwise! { y, dy;
    /// `a + b`.
    Add add(a, b) => a + b, [dy.clone(), dy.clone()];
    /// `a - b`.
    Sub sub(a, b) => a - b, [dy.clone(), dy.neg()];
    /// `a * b`.
    Mul mul(a, b) => a * b, [dy * &b, dy * &a];
    /// `a / b`. Integers round towards zero.
    Div div(a, b) => a / b, [dy / &b, dy.neg() * y / &b];
    /// What is left of `a` after a division that rounds towards zero. It has the sign of `a`, like C's `fmod`.
    Remainder remainder(a, b) => a.binary(BinaryOp::Rem, b), [dy.clone(), dy * turns(y, &a, &b)];
    /// What is left of `a` after a division that rounds down. It has the sign of `b`, like Python's `%`.
    Modulo modulo(a, b) => modulo(&a, &b), [dy.clone(), dy * turns(y, &a, &b)];
    /// The bits that both integers have.
    BitwiseAnd bitwise_and(a, b) => a.binary(BinaryOp::BitAnd, b), [];
    /// The bits that either integer has.
    BitwiseOr bitwise_or(a, b) => a.binary(BinaryOp::BitOr, b), [];
    /// The bits that just one of the integers has.
    BitwiseXor bitwise_xor(a, b) => a.binary(BinaryOp::BitXor, b), [];
    /// An integer with every bit flipped.
    BitwiseNot bitwise_not(x) => x.unary(UnaryOp::BitNot), [];
    /// The integer `x` moved up by so many `bits`. A negative number moves all of them out.
    ShiftLeft shift_left(x, bits) => x.binary(BinaryOp::ShiftLeft, bits), [];
    /// The integer `x` moved down by so many `bits`, keeping its sign. A negative number moves all of them out.
    ShiftRight shift_right(x, bits) => x.binary(BinaryOp::ShiftRight, bits), [];
    /// The greater of `a` and `b`. On a tie they share the gradient.
    Max max(a, b) => a.max(b), [share(dy, &a, &b), share(dy, &b, &a)];
    /// The lesser of `a` and `b`. On a tie they share the gradient.
    Min min(a, b) => a.min(b), [share(dy, &b, &a), share(dy, &a, &b)];
    /// `a < b`.
    Less less(a, b) => a.less(b), [];
    /// `a <= b`.
    LessEqual less_equal(a, b) => a.less_equal(b), [];
    /// `a == b`.
    Equal equal(a, b) => a.equal(b), [];
    /// Whether both booleans are true.
    And and(a, b) => a.and(b), [];
    /// Whether either boolean is true.
    Or or(a, b) => a.or(b), [];
    /// The opposite of a boolean.
    Not not(x) => x.unary(UnaryOp::Not), [];
    /// `a` where `condition` is true, else `b`.
    Select select(condition, a, b) => condition.select(a, b), [
        None,
        condition.select(dy, 0.0),
        condition.select(0.0, dy)
    ];
    /// `min(max(x, low), high)`. At a bound `x` has no gradient, as in PyTorch's `hardtanh` and `relu6`.
    Clip clip(x, low, high) => x.max(low).min(high), [
        low.less(y).and(y.less(&high)).select(dy, 0.0),
        x.less_equal(&low).and(low.less(&high)).select(dy, 0.0),
        high.less_equal(y).select(dy, 0.0)
    ];
    /// `-x`.
    Neg neg(x) => x.neg(), [dy.neg()];
    /// `|x|`.
    Abs abs(x) => x.abs(), [times_sign(dy, &x)];
    /// `1 / x`.
    Reciprocal reciprocal(x) => 1.0 / x, [dy.neg() * y * y];
    /// The square root.
    Sqrt sqrt(x) => x.sqrt(), [dy / (y * 2.0)];
    /// `e` to the power `x`.
    Exp exp(x) => x.exp(), [dy * y];
    /// The natural logarithm.
    Log log(x) => x.log(), [dy / x];
    /// The error function.
    Erf erf(x) => x.erf(), [dy * FRAC_2_SQRT_PI * (&x * &x).neg().exp()];
    /// The greatest whole number not above `x`.
    Floor floor(x) => x.unary(UnaryOp::Floor), [];
    /// The least whole number not below `x`.
    Ceil ceil(x) => x.neg().unary(UnaryOp::Floor).neg(), [];
    /// The nearest whole number, and of two the even one.
    Round round(x) => x.unary(UnaryOp::Round), [];
    /// -1 where `x` is negative, 1 where it is positive, and else `x`.
    Sign sign(x) => x.less(0.0).select(-1.0, positive(&x).select(1.0, &x)), [];
    /// `log(1 + x)`, exact for small `x`.
    Log1p log1p(x) => x.unary(UnaryOp::Log1p), [dy / (x + 1.0)];
    /// `exp(x) - 1`, exact for small `x`.
    Expm1 expm1(x) => x.unary(UnaryOp::Expm1), [dy * x.exp()];
    /// The sine.
    Sin sin(x) => x.sin(), [dy * x.cos()];
    /// The cosine.
    Cos cos(x) => x.cos(), [dy.neg() * x.sin()];
    /// The tangent.
    Tan tan(x) => x.unary(UnaryOp::Tan), [dy * (y * y + 1.0)];
    /// The inverse sine.
    Asin asin(x) => x.unary(UnaryOp::Asin), [dy / one_minus_square(&x).sqrt()];
    /// The inverse cosine.
    Acos acos(x) => x.unary(UnaryOp::Acos), [dy.neg() / one_minus_square(&x).sqrt()];
    /// The inverse tangent.
    Atan atan(x) => x.unary(UnaryOp::Atan), [dy / (&x * &x + 1.0)];
    /// The hyperbolic sine.
    Sinh sinh(x) => x.unary(UnaryOp::Sinh), [dy * x.unary(UnaryOp::Cosh)];
    /// The hyperbolic cosine.
    Cosh cosh(x) => x.unary(UnaryOp::Cosh), [dy * x.unary(UnaryOp::Sinh)];
    /// The inverse hyperbolic sine.
    Asinh asinh(x) => x.unary(UnaryOp::Asinh), [dy / (&x * &x + 1.0).sqrt()];
    /// The inverse hyperbolic cosine.
    Acosh acosh(x) => x.unary(UnaryOp::Acosh), [dy / ((&x - 1.0) * (&x + 1.0)).sqrt()];
    /// The inverse hyperbolic tangent.
    Atanh atanh(x) => x.unary(UnaryOp::Atanh), [dy / one_minus_square(&x)];
    /// The hyperbolic tangent.
    Tanh tanh(x) => x.tanh(), [dy * (1.0 - y * y)];
    /// `1 / (1 + exp(-x))`.
    Sigmoid sigmoid(x) => sigmoid(&x), [dy * y * (1.0 - y.clone())];
    /// `log(1 + exp(x))`.
    Softplus softplus(x) => softplus(&x), [dy * sigmoid(&x)];
    /// `max(x, 0)`.
    Relu relu(x) => x.max(0.0), [y.less_equal(0.0).select(0.0, dy)];
    /// `x` where it is positive, else `slope * x`.
    LeakyRelu leaky_relu(x; slope) => positive(&x).select(&x, &x * slope), [
        // The output has the input's sign, and reading it spares storing the input.
        positive(if slope >= 0.0 { y } else { &x }).select(dy, dy * slope)
    ];
    /// `x` where it is positive, else `slope * x`, with a slope that can be trained and that broadcasts as in ONNX.
    PreluBroadcast prelu_broadcast(x, slope) => positive(&x).select(&x, &x * slope), [
        positive(&x).select(dy, dy * &slope),
        positive(&x).select(0.0, dy * &x)
    ];
    /// `x` where it is positive, else `alpha * (exp(x) - 1)`.
    Elu elu(x; alpha) => positive(&x).select(&x, x.unary(UnaryOp::Expm1) * alpha), [
        positive(&x).select(dy, dy * alpha * x.exp())
    ];
    /// `alpha * x + beta`, held between 0 and 1.
    HardSigmoid hard_sigmoid(x; alpha, beta) => (x * alpha + beta).max(0.0).min(1.0), [
        positive(y).and(y.less(1.0)).select(dy * alpha, 0.0)
    ];
    /// `x * hard_sigmoid(x, 1/6, 1/2)`.
    HardSwish hard_swish(x) => &x * (&x + 3.0).max(0.0).min(6.0) / 6.0, [
        x.less_equal(-3.0).select(0.0, x.less(3.0).select(dy * (&x / 3.0 + 0.5), dy))
    ];
    /// `x` times the standard normal distribution function of `x`.
    Gelu gelu(x) => &x * normal_cdf(&x), [dy * (normal_cdf(&x) + &x * (&x * &x * -0.5).exp() * (SQRT_2_OVER_PI / 2.0))];
    /// GELU by its approximation with `tanh`.
    GeluTanh gelu_tanh(x) => &x * 0.5 * (gelu_curve(&x) + 1.0), [{
        let curve = gelu_curve(&x);
        let inner_slope = (&x * &x * (3.0 * GELU_CUBIC) + 1.0) * SQRT_2_OVER_PI;
        dy * 0.5 * (&curve + 1.0 + &x * (1.0 - &curve * &curve) * inner_slope)
    }];
}

impl Builder {
    /// `a + b`, leaving both as they are. That is [`add`](Self::add), as no op overwrites what is still to be read.
    pub fn add_not_in_place(&mut self, a: TensorId, b: TensorId) -> Result<TensorId, GraphError> {
        self.add(a, b)
    }
}

impl Elementwise {
    /// These use only arithmetic that integers have too, and on integers would round it to nonsense.
    fn check_fractions(&self, found: DType) -> Result<(), PrimitiveError> {
        use Elementwise::{HardSigmoid, HardSwish, LeakyRelu, Reciprocal};
        if matches!(self, HardSigmoid { .. } | HardSwish {} | LeakyRelu { .. } | Reciprocal {}) && !found.is_float() {
            return Err(PrimitiveError::ElementType { what: "the operand", expected: "a float", found });
        }
        Ok(())
    }
}

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044_715;

fn arguments<const N: usize>(_: [TensorId; N]) -> [Term; N] {
    std::array::from_fn(Term::arg)
}

fn positive(x: &Term) -> Term {
    Term::from(0.0).less(x)
}

/// The part of `dy` that goes to `a` if the greater of `a` and `b` was chosen.
fn share(dy: &Term, a: &Term, b: &Term) -> Term {
    a.less(b).select(0.0, a.equal(b).select(dy * 0.5, dy))
}

fn modulo(a: &Term, b: &Term) -> Term {
    let (rest, is_down) = (a.binary(BinaryOp::Rem, b), b.less(0.0));
    let moved = rest.less(0.0).equal(&is_down).select(&rest, &rest + b);
    rest.equal(0.0).select(is_down.select(-0.0, rest.abs()), moved)
}

/// How many times `b` was added to `a` to leave `rest`.
fn turns(rest: &Term, a: &Term, b: &Term) -> Term {
    ((rest - a) / b).unary(UnaryOp::Round)
}

/// As a product it keeps its precision near 1.
fn one_minus_square(x: &Term) -> Term {
    (1.0 - x.clone()) * (x + 1.0)
}

pub(super) fn times_sign(dy: &Term, x: &Term) -> Term {
    x.less(0.0).select(dy.neg(), positive(x).select(dy, 0.0))
}

pub(super) fn sigmoid(x: &Term) -> Term {
    1.0 / (x.neg().exp() + 1.0)
}

pub(super) fn softplus(x: &Term) -> Term {
    x.max(0.0) + x.abs().neg().exp().unary(UnaryOp::Log1p)
}

fn normal_cdf(x: &Term) -> Term {
    ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5
}

fn gelu_curve(x: &Term) -> Term {
    ((x + x * x * x * GELU_CUBIC) * SQRT_2_OVER_PI).tanh()
}

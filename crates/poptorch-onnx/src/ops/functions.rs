//! Trigonometry, rounding, remainders and bits.

use poptorch_ir::{Builder as B, Composer, TensorId};
use poptorch_tensor::DType;

use super::elementwise::{binary, unary, with_number};
use super::{Built, Outputs, Table, one};
use crate::node::Node;
use crate::tensor::element_type;

pub(super) const OPS: Table = &[
    ("Acos", 7, |n| unary(n, B::acos)),
    ("Acosh", 9, |n| unary(n, B::acosh)),
    ("Asin", 7, |n| unary(n, B::asin)),
    ("Asinh", 9, |n| unary(n, B::asinh)),
    ("Atan", 7, |n| unary(n, B::atan)),
    ("Atanh", 9, |n| unary(n, B::atanh)),
    ("BitCast", 26, bit_cast),
    ("BitShift", 11, bit_shift),
    ("BitwiseAnd", 18, |n| binary(n, B::bitwise_and)),
    ("BitwiseNot", 18, |n| unary(n, B::bitwise_not)),
    ("BitwiseOr", 18, |n| binary(n, B::bitwise_or)),
    ("BitwiseXor", 18, |n| binary(n, B::bitwise_xor)),
    ("Cos", 7, |n| unary(n, B::cos)),
    ("Cosh", 9, |n| unary(n, B::cosh)),
    ("Expm1", 29, |n| unary(n, B::expm1)),
    ("IsInf", 10, is_inf),
    ("Log1p", 29, |n| unary(n, B::log1p)),
    ("Mod", 10, modulo),
    ("Round", 11, |n| unary(n, B::round)),
    ("Shrink", 9, shrink),
    ("Sign", 9, |n| unary(n, B::sign)),
    ("Sin", 7, |n| unary(n, B::sin)),
    ("Sinh", 9, |n| unary(n, B::sinh)),
    ("Tan", 7, |n| unary(n, B::tan)),
    ("ThresholdedRelu", 10, thresholded_relu),
];

/// `x` as a float of at least 32 bits: as an `f64` if it holds integers.
pub(super) fn as_wide_float(g: &mut Composer, x: TensorId) -> Built {
    match g.dtype(x) {
        DType::F32 | DType::F64 => Ok(x),
        narrow if narrow.is_float() => g.cast(x, DType::F32),
        _ => g.cast(x, DType::F64),
    }
}

fn bit_cast(n: &mut Node) -> Outputs {
    let ([x], to) = (n.operands()?, n.int("to")?);
    let dtype = element_type(n.given("to", to)?, n.proto.title())?;
    one(n.bit_cast(x, dtype))
}

fn bit_shift(n: &mut Node) -> Outputs {
    let direction = n.choice("direction", &["", "LEFT", "RIGHT"])?;
    if n.proto.attribute.is_empty() {
        return Err(n.invalid("lacks `direction`"));
    }
    binary(n, if direction == "LEFT" { B::shift_left } else { B::shift_right })
}

fn modulo(n: &mut Node) -> Outputs {
    let fmod = n.flag("fmod")?;
    binary(n, if fmod { B::remainder } else { B::modulo })
}

fn is_inf(n: &mut Node) -> Outputs {
    let ([x], negative, positive) =
        (n.operands()?, n.flag_or_true("detect_negative")?, n.flag_or_true("detect_positive")?);
    let (x, wanted) = match (negative, positive) {
        (true, true) => (n.abs(x)?, f64::INFINITY),
        (false, true) => (x, f64::INFINITY),
        (true, false) => (x, f64::NEG_INFINITY),
        (false, false) => (x, f64::NAN),
    };
    one(with_number(n, B::equal, x, wanted))
}

fn shrink(n: &mut Node) -> Outputs {
    let ([x], bias, bound) = (n.operands()?, n.float("bias")?.unwrap_or(0.0), n.float("lambd")?.unwrap_or(0.5));
    n.later([x], [], 1, move |g, [given], []| {
        let x = as_wide_float(g, given)?;
        let [low, high, bias, zero] = [-bound, bound, bias, 0.0].map(|number| g.number(number, x));
        let (is_low, is_high, raised, lowered) = (g.less(x, low)?, g.less(high, x)?, g.add(x, bias)?, g.sub(x, bias)?);
        let unless_low = g.select(is_high, lowered, zero)?;
        let shrunk = g.select(is_low, raised, unless_low)?;
        Ok(vec![g.cast_like(shrunk, given)?])
    })
}

fn thresholded_relu(n: &mut Node) -> Outputs {
    let ([x], alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(1.0));
    let (threshold, zero) = (n.scalar(alpha, x)?, n.scalar(0.0, x)?);
    let passes = n.less(threshold, x)?;
    one(n.select(passes, x, zero))
}

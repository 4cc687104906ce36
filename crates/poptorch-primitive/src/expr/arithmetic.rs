//! The scalar functions and what they mean.

use std::cmp::Ordering;

use poptorch_tensor::{DType, Scalar};

use crate::error::{check_float, check_integer};
use crate::{Fault, PrimitiveError};

macro_rules! functions {
    ($(#[$doc:meta])* $Enum:ident { $($Variant:ident $name:literal $meaning:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $Enum {
            $(#[doc = $meaning] $Variant,)*
        }

        impl $Enum {
            /// Every function of this kind.
            pub const ALL: &[Self] = &[$(Self::$Variant),*];

            /// The name in the text form.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$Variant => $name,)*
                }
            }
        }
    };
}

functions! {
    /// A function of one scalar.
    UnaryOp {
        Neg "neg" "`-x`.",
        Abs "abs" "`|x|`.",
        Sqrt "sqrt" "The square root.",
        Exp "exp" "`e` to the power `x`.",
        Log "log" "The natural logarithm.",
        Log1p "log1p" "`log(1 + x)`, exact for small `x`.",
        Expm1 "expm1" "`exp(x) - 1`, exact for small `x`.",
        Tanh "tanh" "The hyperbolic tangent.",
        Erf "erf" "The error function.",
        Floor "floor" "The greatest whole number not above `x`.",
        Binade "binade" "The greatest power of two not above `|x|`; 0 for 0, and infinity if `x` is not finite.",
        Not "not" "The opposite of a boolean.",
        Sin "sin" "The sine.",
        Cos "cos" "The cosine.",
        Tan "tan" "The tangent.",
        Asin "asin" "The inverse sine.",
        Acos "acos" "The inverse cosine.",
        Atan "atan" "The inverse tangent.",
        Sinh "sinh" "The hyperbolic sine.",
        Cosh "cosh" "The hyperbolic cosine.",
        Asinh "asinh" "The inverse hyperbolic sine.",
        Acosh "acosh" "The inverse hyperbolic cosine.",
        Atanh "atanh" "The inverse hyperbolic tangent.",
        Round "round" "The nearest whole number, and of two the even one.",
        BitNot "bit_not" "An integer with every bit flipped.",
    }
}

functions! {
    /// A function of two scalars of one type. Integers wrap.
    BinaryOp {
        Add "add" "`a + b`.",
        Sub "sub" "`a - b`.",
        Mul "mul" "`a * b`.",
        Div "div" "`a / b`; integers round towards zero.",
        Pow "pow" "`a` to the power `b`.",
        Max "max" "The greater, or NaN if either is.",
        Min "min" "The lesser, or NaN if either is.",
        Less "lt" "`a < b`.",
        LessEqual "le" "`a <= b`.",
        Equal "eq" "`a == b`.",
        And "and" "Whether both booleans are true.",
        Or "or" "Whether either boolean is true.",
        Rem "rem" "What is left of `a` after dividing by `b` and rounding towards zero. It has the sign of `a`.",
        BitAnd "bit_and" "The bits that both integers have.",
        BitOr "bit_or" "The bits that either integer has.",
        BitXor "bit_xor" "The bits that just one of the integers has.",
        ShiftLeft "shl" "`a` moved up by `b` bits. A negative `b` moves all of them out.",
        ShiftRight "shr" "`a` moved down by `b` bits, keeping its sign. A negative `b` moves all of them out.",
    }
}

impl UnaryOp {
    pub(crate) fn result_type(self, operand: DType) -> Result<DType, PrimitiveError> {
        match self {
            Self::Not => check_boolean(operand)?,
            Self::BitNot => check_integer("the operand", operand)?,
            Self::Neg | Self::Abs => check_number(operand)?,
            _ => check_float("the operand", operand)?,
        }
        Ok(operand)
    }

    /// The function's value before it is rounded to the operand's type.
    pub fn apply(self, x: Scalar) -> Scalar {
        let float = x.to_f64();
        match (self, x) {
            (Self::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()),
            (Self::Abs, Scalar::Int(x)) => Scalar::Int(x.wrapping_abs()),
            (Self::Neg, _) => (-float).into(),
            (Self::Abs, _) => float.abs().into(),
            (Self::Sqrt, _) => float.sqrt().into(),
            (Self::Exp, _) => float.exp().into(),
            (Self::Log, _) => float.ln().into(),
            (Self::Log1p, _) => float.ln_1p().into(),
            (Self::Expm1, _) => float.exp_m1().into(),
            (Self::Tanh, _) => float.tanh().into(),
            (Self::Erf, _) => libm::erf(float).into(),
            (Self::Floor, _) => float.floor().into(),
            (Self::Binade, _) => f64::from_bits(float.to_bits() & f64::INFINITY.to_bits()).into(),
            (Self::Not, _) => (!x.is_true()).into(),
            (Self::Sin, _) => float.sin().into(),
            (Self::Cos, _) => float.cos().into(),
            (Self::Tan, _) => float.tan().into(),
            (Self::Asin, _) => float.asin().into(),
            (Self::Acos, _) => float.acos().into(),
            (Self::Atan, _) => float.atan().into(),
            (Self::Sinh, _) => float.sinh().into(),
            (Self::Cosh, _) => float.cosh().into(),
            (Self::Asinh, _) => libm::asinh(float).into(),
            // That function does not check its domain.
            (Self::Acosh, _) => if float < 1.0 { f64::NAN } else { libm::acosh(float) }.into(),
            (Self::Atanh, _) => libm::atanh(float).into(),
            (Self::Round, _) => float.round_ties_even().into(),
            (Self::BitNot, _) => Scalar::Int(!x.to_i128()),
        }
    }
}

impl BinaryOp {
    pub(crate) fn result_type(self, operands: DType) -> Result<DType, PrimitiveError> {
        match self {
            Self::Less | Self::LessEqual | Self::Equal => return Ok(DType::Bool),
            Self::And | Self::Or => check_boolean(operands)?,
            Self::Max | Self::Min => {}
            Self::BitAnd | Self::BitOr | Self::BitXor | Self::ShiftLeft | Self::ShiftRight => {
                check_integer("the operand", operands)?;
            }
            _ => check_number(operands)?,
        }
        Ok(operands)
    }

    /// The function's value before it is rounded to the result's type.
    pub fn apply(self, a: Scalar, b: Scalar) -> Result<Scalar, Fault> {
        Ok(match self {
            Self::Add => add(a, b),
            Self::Sub => either(a, b, i128::wrapping_sub, |a, b| a - b),
            Self::Mul => multiply(a, b),
            Self::Div | Self::Rem if b == Scalar::Int(0) => return Err(Fault::DivisionByZero),
            Self::Div => either(a, b, i128::wrapping_div, |a, b| a / b),
            Self::Pow if a == Scalar::Int(0) && b.to_i128() < 0 => return Err(Fault::DivisionByZero),
            Self::Pow => either(a, b, integer_power, f64::powf),
            Self::Max => a.compare(b).map_or(f64::NAN.into(), |order| if order.is_ge() { a } else { b }),
            Self::Min => a.compare(b).map_or(f64::NAN.into(), |order| if order.is_le() { a } else { b }),
            Self::Less => a.compare(b).is_some_and(Ordering::is_lt).into(),
            Self::LessEqual => a.compare(b).is_some_and(Ordering::is_le).into(),
            Self::Equal => a.compare(b).is_some_and(Ordering::is_eq).into(),
            Self::And => (a.is_true() && b.is_true()).into(),
            Self::Or => (a.is_true() || b.is_true()).into(),
            Self::Rem => either(a, b, i128::wrapping_rem, |a, b| a % b),
            Self::BitAnd => Scalar::Int(a.to_i128() & b.to_i128()),
            Self::BitOr => Scalar::Int(a.to_i128() | b.to_i128()),
            Self::BitXor => Scalar::Int(a.to_i128() ^ b.to_i128()),
            Self::ShiftLeft => Scalar::Int(a.to_i128() << distance(b)),
            Self::ShiftRight => Scalar::Int(a.to_i128() >> distance(b)),
        })
    }
}

pub(crate) fn add(a: Scalar, b: Scalar) -> Scalar {
    either(a, b, i128::wrapping_add, |a, b| a + b)
}

pub(crate) fn multiply(a: Scalar, b: Scalar) -> Scalar {
    either(a, b, i128::wrapping_mul, |a, b| a * b)
}

fn either(a: Scalar, b: Scalar, integers: fn(i128, i128) -> i128, floats: fn(f64, f64) -> f64) -> Scalar {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(integers(a, b)),
        _ => Scalar::Float(floats(a.to_f64(), b.to_f64())),
    }
}

/// A shift by 64 leaves nothing of any type.
fn distance(bits: Scalar) -> u32 {
    u32::try_from(bits.to_i128()).map_or(u64::BITS, |bits| bits.min(u64::BITS))
}

fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() > 1 {
        return 0;
    }
    (0..u64::BITS).rev().fold(1_i128, |power, bit| {
        power.wrapping_mul(power).wrapping_mul(if exponent.abs() >> bit & 1 == 1 { base } else { 1 })
    })
}

pub(super) fn check_boolean(found: DType) -> Result<(), PrimitiveError> {
    match found {
        DType::Bool => Ok(()),
        _ => Err(PrimitiveError::ElementType { what: "a condition", expected: "bool", found }),
    }
}

pub(crate) fn check_number(found: DType) -> Result<(), PrimitiveError> {
    match found {
        DType::Bool => Err(PrimitiveError::ElementType { what: "the operand", expected: "a number", found }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_divide_and_raise_exactly() {
        let apply = |op: BinaryOp, a: i64, b: i64| op.apply(a.into(), b.into()).map(Scalar::to_i128);
        assert_eq!(apply(BinaryOp::Div, -7, 2), Ok(-3));
        assert_eq!(apply(BinaryOp::Div, 1, 0), Err(Fault::DivisionByZero));
        assert_eq!(apply(BinaryOp::Pow, 3, 39), Ok(4_052_555_153_018_976_267));
        assert_eq!(apply(BinaryOp::Pow, -1, -3), Ok(-1));
        assert_eq!(apply(BinaryOp::Pow, 2, -1), Ok(0));
    }
}

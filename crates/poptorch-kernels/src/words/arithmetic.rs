//! Functions of chunks of words. The common ones have loops of their own, and the rest go by way of scalars.

use poptorch_primitive::{BinaryOp, Expr, ExprNode, Fault, UnaryOp};
use poptorch_tensor::{DType, Scalar};

use super::transfer::{Word, float, word};

pub(super) fn supports(expr: &Expr) -> bool {
    use ExprNode::{Arg, Binary, Cast, Constant, Select, Unary};
    expr.nodes()
        .iter()
        .all(|(node, _)| matches!(node, Arg(_) | Constant(_) | Unary(..) | Binary(..) | Select(..) | Cast(_)))
}

#[inline(always)]
pub(crate) fn to_scalar(dtype: DType, x: Word) -> Scalar {
    match dtype {
        DType::U64 => Scalar::Int((x as u64).into()),
        _ if dtype.is_float() => Scalar::Float(float(x)),
        _ => Scalar::Int(x.into()),
    }
}

#[inline(always)]
pub(crate) fn from_scalar(value: Scalar) -> Word {
    if let Scalar::Float(value) = value { word(value) } else { value.to_i128() as Word }
}

#[inline(always)]
fn each(to: &mut [Word], from: &[Word], f: impl Fn(Word) -> Word) {
    to.iter_mut().zip(from).for_each(|(to, &x)| *to = f(x));
}

#[inline(always)]
fn pairs(to: &mut [Word], a: &[Word], b: &[Word], f: impl Fn(Word, Word) -> Word) {
    to.iter_mut().zip(a.iter().zip(b)).for_each(|(to, (&a, &b))| *to = f(a, b));
}

/// Leaves in each word what `dtype` can hold of it.
#[inline(always)]
pub(super) fn round(dtype: DType, words: &mut [Word]) {
    let spare = Word::BITS - 8 * dtype.size() as u32;
    match dtype {
        _ if spare == 0 => {}
        DType::F32 => words.iter_mut().for_each(|x| *x = word((float(*x) as f32).into())),
        DType::I8 | DType::I16 | DType::I32 => words.iter_mut().for_each(|x| *x = (*x << spare) >> spare),
        DType::U8 | DType::U16 | DType::U32 => words.iter_mut().for_each(|x| *x &= (u64::MAX >> spare) as Word),
        _ => words.iter_mut().for_each(|x| *x = from_scalar(dtype.cast(to_scalar(dtype, *x)))),
    }
}

#[inline(always)]
pub(super) fn cast(from: DType, dtype: DType, to: &mut [Word], x: &[Word]) {
    match (from.is_float(), dtype.is_float()) {
        (true, _) if dtype == DType::Bool => each(to, x, |x| (float(x) != 0.0).into()),
        (false, _) if dtype == DType::Bool => each(to, x, |x| (x != 0).into()),
        (true, true) | (false, false) => to.copy_from_slice(x),
        (false, true) if from == DType::U64 => each(to, x, |x| word(x as u64 as f64)),
        (false, true) => each(to, x, |x| word(x as f64)),
        // Converting to 128 bits is a library call, and nearly every value fits in 64.
        (true, false) => {
            each(to, x, |x| if float(x).abs() < 9e18 { float(x) as Word } else { float(x) as i128 as Word });
        }
    }
}

#[inline(always)]
pub(super) fn select(to: &mut [Word], condition: &[Word], a: &[Word], b: &[Word]) {
    for ((to, &holds), (&a, &b)) in to.iter_mut().zip(condition).zip(a.iter().zip(b)) {
        *to = if holds != 0 { a } else { b };
    }
}

#[inline(always)]
pub(super) fn unary(op: UnaryOp, dtype: DType, to: &mut [Word], x: &[Word]) {
    match (op, dtype.is_float()) {
        (UnaryOp::Not, _) => each(to, x, |x| x ^ 1),
        (UnaryOp::Neg, false) => each(to, x, Word::wrapping_neg),
        (UnaryOp::Neg, true) => each(to, x, |x| word(-float(x))),
        (UnaryOp::Floor, true) => each(to, x, |x| word(float(x).floor())),
        _ => by_scalars(op, dtype, to, x),
    }
}

fn by_scalars(op: UnaryOp, dtype: DType, to: &mut [Word], x: &[Word]) {
    each(to, x, |x| from_scalar(op.apply(to_scalar(dtype, x))));
}

/// `dtype` is the operands' type.
#[inline(always)]
pub(super) fn binary(op: BinaryOp, dtype: DType, to: &mut [Word], a: &[Word], b: &[Word]) -> Result<(), Fault> {
    let all_positive = || b.iter().all(|&b| b > 0);
    match (op, dtype.is_float()) {
        (BinaryOp::Add, true) => pairs(to, a, b, |a, b| word(float(a) + float(b))),
        (BinaryOp::Sub, true) => pairs(to, a, b, |a, b| word(float(a) - float(b))),
        (BinaryOp::Mul, true) => pairs(to, a, b, |a, b| word(float(a) * float(b))),
        (BinaryOp::Div, true) => pairs(to, a, b, |a, b| word(float(a) / float(b))),
        (BinaryOp::Less, true) => pairs(to, a, b, |a, b| (float(a) < float(b)).into()),
        (BinaryOp::LessEqual, true) => pairs(to, a, b, |a, b| (float(a) <= float(b)).into()),
        (BinaryOp::Equal, true) => pairs(to, a, b, |a, b| (float(a) == float(b)).into()),
        (BinaryOp::Add, false) => pairs(to, a, b, Word::wrapping_add),
        (BinaryOp::Sub, false) => pairs(to, a, b, Word::wrapping_sub),
        (BinaryOp::Mul, false) => pairs(to, a, b, Word::wrapping_mul),
        (BinaryOp::Equal, false) => pairs(to, a, b, |a, b| (a == b).into()),
        (BinaryOp::And | BinaryOp::BitAnd, _) => pairs(to, a, b, |a, b| a & b),
        (BinaryOp::Or | BinaryOp::BitOr, _) => pairs(to, a, b, |a, b| a | b),
        (BinaryOp::BitXor, _) => pairs(to, a, b, |a, b| a ^ b),
        // What follows takes the highest bit for a sign.
        _ if dtype == DType::U64 => return pairs_by_scalars(op, dtype, to, a, b),
        (BinaryOp::Less, false) => pairs(to, a, b, |a, b| (a < b).into()),
        (BinaryOp::LessEqual, false) => pairs(to, a, b, |a, b| (a <= b).into()),
        (BinaryOp::Max, false) => pairs(to, a, b, Word::max),
        (BinaryOp::Min, false) => pairs(to, a, b, Word::min),
        (BinaryOp::Div, false) if all_positive() => pairs(to, a, b, |a, b| a / b),
        (BinaryOp::Rem, false) if all_positive() => pairs(to, a, b, |a, b| a % b),
        _ => return pairs_by_scalars(op, dtype, to, a, b),
    }
    Ok(())
}

fn pairs_by_scalars(op: BinaryOp, dtype: DType, to: &mut [Word], a: &[Word], b: &[Word]) -> Result<(), Fault> {
    for (to, (&a, &b)) in to.iter_mut().zip(a.iter().zip(b)) {
        *to = from_scalar(op.apply(to_scalar(dtype, a), to_scalar(dtype, b))?);
    }
    Ok(())
}

/// Takes `values`, which are rows as long as `totals`, into those. Nothing is rounded.
pub(super) fn accumulate(op: BinaryOp, dtype: DType, totals: &mut [Word], values: &[Word]) -> Result<(), Fault> {
    #[inline(always)]
    fn fold(totals: &mut [Word], values: &[Word], f: impl Fn(Word, Word) -> Word) {
        match totals {
            [total] => *total = values.iter().copied().fold(*total, f),
            _ => totals.iter_mut().zip(values).for_each(|(total, &value)| *total = f(*total, value)),
        }
    }
    match (op, dtype.is_float()) {
        (BinaryOp::Add, true) => fold(totals, values, |a, b| word(float(a) + float(b))),
        (BinaryOp::Add, false) => fold(totals, values, Word::wrapping_add),
        (BinaryOp::Max, false) if dtype != DType::U64 => fold(totals, values, Word::max),
        (BinaryOp::Min, false) if dtype != DType::U64 => fold(totals, values, Word::min),
        _ => {
            for (at, &value) in (0..totals.len()).cycle().zip(values) {
                totals[at] = from_scalar(op.apply(to_scalar(dtype, totals[at]), to_scalar(dtype, value))?);
            }
        }
    }
    Ok(())
}

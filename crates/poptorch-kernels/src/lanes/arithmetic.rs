//! What each instruction does to a chunk.

use poptorch_primitive::{BinaryOp, UnaryOp};

use super::Values;
use super::compile::{Instruction, Operation};
use crate::simd::{Simd, math};

pub(super) fn has_unary(op: UnaryOp) -> bool {
    use UnaryOp::*;
    matches!(op, Neg | Abs | Sqrt | Exp | Log | Log1p | Expm1 | Tanh | Erf | Floor | Not)
}

pub(super) fn has_binary(op: BinaryOp) -> bool {
    use BinaryOp::*;
    matches!(op, Add | Sub | Mul | Div | Pow | Max | Min | Less | LessEqual | Equal | And | Or)
}

/// Runs the instructions on `count` lanes, a whole number of vectors.
///
/// # Safety
/// Every value that they name is valid for that many lanes, and each result is writable.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(simd: S, instructions: &[Instruction], values: &[Values], count: usize) {
    if instructions.is_empty() {
        return;
    }
    simd.compile(
        #[inline(always)]
        || {
            for instruction in instructions {
                // SAFETY: promised by the caller.
                unsafe { run_one(simd, instruction, values, count) };
            }
        },
    );
}

#[inline(always)]
unsafe fn run_one<S: Simd>(simd: S, instruction: &Instruction, values: &[Values], count: usize) {
    let [first, second, third] = instruction.operands;
    let (sources, result) = ([values[first], values[second], values[third]], values[instruction.result].start);
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    macro_rules! each {
        (|$($name:ident),*| $value:expr) => {
            for vector in 0..count / S::LANES {
                let mut sources = sources.iter();
                // SAFETY: promised by the caller; no instruction has more than three operands.
                unsafe {
                    $(let source = sources.next().unwrap_unchecked();
                    let $name = simd.load(source.start.add(vector * source.step));)*
                    simd.store(result.add(vector * S::LANES), $value);
                }
            }
        };
    }
    match instruction.operation {
        Operation::Copy => each!(|x| x),
        Operation::IsNotZero => each!(|x| simd.select(simd.equal(x, zero), zero, one)),
        Operation::Select => each!(|condition, a, b| simd.select(simd.equal(condition, zero), b, a)),
        Operation::Unary(op) => match op {
            UnaryOp::Neg => each!(|x| math::neg(simd, x)),
            UnaryOp::Abs => each!(|x| simd.abs(x)),
            UnaryOp::Sqrt => each!(|x| simd.sqrt(x)),
            UnaryOp::Exp => each!(|x| math::exp(simd, x)),
            UnaryOp::Log => each!(|x| math::lane_by_lane(simd, x, x, |x, _| x.ln())),
            UnaryOp::Log1p => each!(|x| math::lane_by_lane(simd, x, x, |x, _| x.ln_1p())),
            UnaryOp::Expm1 => each!(|x| math::lane_by_lane(simd, x, x, |x, _| x.exp_m1())),
            UnaryOp::Tanh => each!(|x| math::tanh(simd, x)),
            UnaryOp::Erf => each!(|x| math::erf(simd, x)),
            UnaryOp::Floor => each!(|x| simd.floor(x)),
            UnaryOp::Not => each!(|x| simd.sub(one, x)),
            _ => unreachable!("`has_unary` lists the functions above"),
        },
        Operation::Binary(op) => match op {
            BinaryOp::Add => each!(|a, b| simd.add(a, b)),
            BinaryOp::Sub => each!(|a, b| simd.sub(a, b)),
            BinaryOp::Mul | BinaryOp::And => each!(|a, b| simd.mul(a, b)),
            BinaryOp::Div => each!(|a, b| simd.div(a, b)),
            BinaryOp::Pow => each!(|a, b| math::lane_by_lane(simd, a, b, f32::powf)),
            BinaryOp::Max | BinaryOp::Or => each!(|a, b| math::max(simd, a, b)),
            BinaryOp::Min => each!(|a, b| math::min(simd, a, b)),
            BinaryOp::Less => each!(|a, b| simd.select(simd.less(a, b), one, zero)),
            BinaryOp::LessEqual => each!(|a, b| simd.select(simd.less_equal(a, b), one, zero)),
            BinaryOp::Equal => each!(|a, b| simd.select(simd.equal(a, b), one, zero)),
            _ => unreachable!("`has_binary` lists the functions above"),
        },
    }
}

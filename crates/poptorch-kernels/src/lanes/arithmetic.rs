//! What each instruction does.
//!
//! A run of vectors stays in registers from one instruction to the next: each takes them as its first operand and
//! leaves its result there. Only a value that is needed later is stored.

use poptorch_primitive::{BinaryOp, UnaryOp};

use super::sheet::Sweep;
use super::{Activation, RUN, Values};
use crate::half;
use crate::simd::{Several, Simd, math};

/// A function of the registers `x` and of up to two values in memory, `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Copy,
    IsNotZero,
    Neg,
    Abs,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Expm1,
    Tanh,
    Erf,
    OnePlusErf,
    Activate(Activation),
    Floor,
    Binade,
    Sin,
    Cos,
    Round,
    /// Any other function of one value, by its plain definition on each lane.
    Plain(UnaryOp),
    Rem,
    RoundToF16,
    RoundToBf16,
    Not,
    Add,
    Sub,
    /// `a - x`.
    SubFrom,
    Mul,
    Div,
    /// `a / x`.
    DivInto,
    Pow,
    Max,
    Min,
    /// `Max` and `Min` with a constant that is not NaN.
    AtLeast,
    AtMost,
    /// Zero where `a <= b`, else `x`: the gradient of a ReLU.
    Masked,
    Less,
    LessEqual,
    Equal,
    /// `x * a + b`.
    MulAdd,
    /// `x + a * b`.
    AddProduct,
    /// `b - x * a`.
    MulSubFrom,
    /// `x - a * b`.
    SubProduct,
    /// `a` where `x` is true, else `b`.
    Select,
}

impl Operation {
    pub(super) fn of_unary(op: UnaryOp) -> Self {
        match op {
            UnaryOp::Neg => Self::Neg,
            UnaryOp::Abs => Self::Abs,
            UnaryOp::Sqrt => Self::Sqrt,
            UnaryOp::Exp => Self::Exp,
            UnaryOp::Log => Self::Log,
            UnaryOp::Log1p => Self::Log1p,
            UnaryOp::Expm1 => Self::Expm1,
            UnaryOp::Tanh => Self::Tanh,
            UnaryOp::Erf => Self::Erf,
            UnaryOp::Floor => Self::Floor,
            UnaryOp::Binade => Self::Binade,
            UnaryOp::Not => Self::Not,
            UnaryOp::Sin => Self::Sin,
            UnaryOp::Cos => Self::Cos,
            UnaryOp::Round => Self::Round,
            other => Self::Plain(other),
        }
    }

    pub(super) fn of_binary(op: BinaryOp) -> Option<Self> {
        Some(match op {
            BinaryOp::Add => Self::Add,
            BinaryOp::Sub => Self::Sub,
            BinaryOp::Mul | BinaryOp::And => Self::Mul,
            BinaryOp::Div => Self::Div,
            BinaryOp::Pow => Self::Pow,
            BinaryOp::Rem => Self::Rem,
            BinaryOp::Max | BinaryOp::Or => Self::Max,
            BinaryOp::Min => Self::Min,
            BinaryOp::Less => Self::Less,
            BinaryOp::LessEqual => Self::LessEqual,
            BinaryOp::Equal => Self::Equal,
            _ => return None,
        })
    }

    /// The operation that gives the same result when its first operand changes places with operand `other`.
    pub(super) fn swapped(self, other: usize) -> Option<Self> {
        match (self, other) {
            (Self::Add | Self::Mul | Self::Equal | Self::MulAdd | Self::MulSubFrom, 1) => Some(self),
            (Self::Sub, 1) => Some(Self::SubFrom),
            (Self::Div, 1) => Some(Self::DivInto),
            (Self::MulAdd, 2) => Some(Self::AddProduct),
            (Self::MulSubFrom, 2) => Some(Self::SubProduct),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub(super) operation: Operation,
    pub(super) result: usize,
    /// `x`, then `a` and `b` if it takes them.
    pub(super) operands: [usize; 3],
    pub(super) arity: usize,
    /// Whether `x` must be loaded, not being the result before.
    pub(super) loads: bool,
    pub(super) stores: bool,
}

impl Instruction {
    pub(super) fn new(operation: Operation, result: usize, given: &[usize]) -> Self {
        let mut operands = [result; 3];
        operands[..given.len()].copy_from_slice(given);
        Self { operation, result, operands, arity: given.len(), loads: true, stores: true }
    }

    pub(super) fn reads(&self) -> &[usize] {
        &self.operands[..self.arity]
    }
}

/// Runs the instructions on `count` lanes, a whole number of vectors.
///
/// # Safety
/// `values` has an entry for every value that they name, valid for that many lanes, and writable if it is a result.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(simd: S, instructions: &[Instruction], values: &mut [Values], count: usize) {
    if instructions.is_empty() {
        return;
    }
    let (vectors, in_runs) = (count / S::LANES, count / S::LANES / RUN * RUN);
    // SAFETY: promised by the caller.
    unsafe {
        if in_runs > 0 {
            sweep(
                simd,
                instructions,
                values,
                &Sweep { moving: &[], turns: 1, vectors: in_runs, advance: RUN, fetches: false },
            );
        }
        if in_runs < vectors {
            simd.compile(
                #[inline(always)]
                || {
                    (in_runs..vectors).for_each(
                        #[inline(always)]
                        |first| run_on::<S, 1>(simd, instructions, values, first),
                    )
                },
            );
        }
    }
}

/// Runs the instructions on whole runs.
///
/// # Safety
/// As for [`run`], at every run that the sweep visits.
#[inline(always)]
pub(super) unsafe fn sweep<S: Simd>(simd: S, instructions: &[Instruction], values: &mut [Values], sweep: &Sweep) {
    simd.compile(
        #[inline(always)]
        move || {
            for turn in 0..sweep.turns {
                // SAFETY: promised by the caller.
                unsafe {
                    for moving in sweep.moving {
                        moving.begin(simd, turn, values);
                    }
                    let mut first = 0;
                    while first < sweep.vectors {
                        if sweep.fetches {
                            sweep.moving.iter().for_each(|moving| moving.fetch(simd, turn + 1, first));
                        }
                        run_on::<S, RUN>(simd, instructions, values, first);
                        first += sweep.advance;
                    }
                }
            }
        },
    );
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
unsafe fn run_on<S: Simd, const N: usize>(simd: S, instructions: &[Instruction], values: &[Values], first: usize) {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let mut registers = [zero; N];
    for instruction in instructions {
        // SAFETY: promised to `run`.
        unsafe {
            let place = |value: usize| values.get_unchecked(value).from(first);
            macro_rules! each {
                    (|$x:pat_param $(, $name:ident = $operand:literal)*| $value:expr) => {{
                        $(let $name = place(instruction.operands[$operand]);)*
                        for at in 0..N {
                            let $x = registers[at];
                            $(let $name = simd.load($name.vector::<S>(at));)*
                            registers[at] = $value;
                        }
                    }};
                }
            if instruction.loads {
                each!(|_, x = 0| x);
            }
            match instruction.operation {
                Operation::Copy => {}
                Operation::IsNotZero => each!(|x| simd.select(simd.equal(x, zero), zero, one)),
                Operation::Neg => each!(|x| math::neg(simd, x)),
                Operation::Abs => each!(|x| simd.abs(x)),
                Operation::Sqrt => each!(|x| simd.sqrt(x)),
                Operation::Floor => each!(|x| simd.floor(x)),
                Operation::Not => each!(|x| simd.sub(one, x)),
                Operation::Add => each!(|x, a = 1| simd.add(x, a)),
                Operation::Sub => each!(|x, a = 1| simd.sub(x, a)),
                Operation::SubFrom => each!(|x, a = 1| simd.sub(a, x)),
                Operation::Mul => each!(|x, a = 1| simd.mul(x, a)),
                Operation::Div => each!(|x, a = 1| simd.div(x, a)),
                Operation::DivInto => each!(|x, a = 1| simd.div(a, x)),
                Operation::Max => each!(|x, a = 1| math::max(simd, x, a)),
                Operation::Min => each!(|x, a = 1| math::min(simd, x, a)),
                Operation::AtLeast => each!(|x, a = 1| simd.at_least(x, a)),
                Operation::AtMost => each!(|x, a = 1| simd.at_most(x, a)),
                Operation::Masked => each!(|x, a = 1, b = 2| simd.zero_where(simd.less_equal(a, b), x)),
                Operation::Less => each!(|x, a = 1| simd.select(simd.less(x, a), one, zero)),
                Operation::LessEqual => each!(|x, a = 1| simd.select(simd.less_equal(x, a), one, zero)),
                Operation::Equal => each!(|x, a = 1| simd.select(simd.equal(x, a), one, zero)),
                Operation::MulAdd => each!(|x, a = 1, b = 2| simd.mul_add(x, a, b)),
                Operation::AddProduct => each!(|x, a = 1, b = 2| simd.mul_add(a, b, x)),
                Operation::MulSubFrom => each!(|x, a = 1, b = 2| simd.neg_mul_add(x, a, b)),
                Operation::SubProduct => each!(|x, a = 1, b = 2| simd.neg_mul_add(a, b, x)),
                Operation::Select => each!(|x, a = 1, b = 2| simd.select(simd.equal(x, zero), b, a)),
                long => {
                    // A copy, so that the registers themselves never have an address.
                    let mut spilled = registers;
                    run_long(simd, long, &mut spilled, place(instruction.operands[1]));
                    registers = spilled;
                }
            }
            if instruction.stores {
                let result = place(instruction.result);
                for at in 0..N {
                    simd.store(result.vector::<S>(at), registers[at]);
                }
            }
        }
    }
}

/// The operations that take too many instructions to repeat for each register.
#[inline(always)]
unsafe fn run_long<S: Simd>(simd: S, operation: Operation, xs: &mut [S::Vector], a: Values) {
    simd.compile(
        #[inline(always)]
        || {
            macro_rules! each {
                (|$x:ident, $at:pat_param| $value:expr) => {
                    for ($at, slot) in xs.iter_mut().enumerate() {
                        let $x = *slot;
                        *slot = $value;
                    }
                };
            }
            macro_rules! side_by_side {
                ($function:ident) => {
                    side_by_side!(|x| Several(simd).$function(x))
                };
                (|$x:ident| $value:expr) => {{
                    let (fours, rest) = xs.as_chunks_mut::<4>();
                    for four in fours {
                        let $x = *four;
                        *four = $value;
                    }
                    for one in rest {
                        let $x = [*one];
                        [*one] = $value;
                    }
                }};
            }
            match operation {
                Operation::Exp => side_by_side!(exp),
                Operation::Tanh => side_by_side!(tanh),
                Operation::Erf => side_by_side!(erf),
                Operation::OnePlusErf => side_by_side!(one_plus_erf),
                Operation::Activate(activation) => side_by_side!(|x| activation.of(simd, x)),
                Operation::Log => each!(|x, _| math::lane_by_lane(
                    simd,
                    x,
                    x,
                    #[inline(always)]
                    |x, _| math::log(x)
                )),
                Operation::Log1p => each!(|x, _| math::lane_by_lane(
                    simd,
                    x,
                    x,
                    #[inline(always)]
                    |x, _| math::log1p(x)
                )),
                Operation::Expm1 => side_by_side!(expm1),
                Operation::Binade => each!(|x, _| math::lane_by_lane(simd, x, x, |x, _| half::binade(x))),
                Operation::RoundToF16 => each!(|x, _| math::lane_by_lane(simd, x, x, |x, _| half::round_to_f16(x))),
                Operation::RoundToBf16 => each!(|x, _| math::lane_by_lane(simd, x, x, |x, _| half::round_to_bf16(x))),
                Operation::Sin => each!(|x, _| math::sine(simd, x, 0)),
                Operation::Cos => each!(|x, _| math::sine(simd, x, 1)),
                Operation::Round => each!(|x, _| math::lane_by_lane(simd, x, x, |x, _| x.round_ties_even())),
                Operation::Plain(op) => {
                    each!(|x, _| math::lane_by_lane(simd, x, x, |x, _| op.apply(f64::from(x).into()).to_f64() as f32));
                }
                Operation::Rem => each!(|x, at| {
                    // SAFETY: promised to `run`.
                    let divisors = unsafe { simd.load(a.vector::<S>(at)) };
                    math::lane_by_lane(simd, x, divisors, |x, divisor| x % divisor)
                }),
                Operation::Pow => each!(|x, at| {
                    // SAFETY: promised to `run`.
                    let exponents = unsafe { simd.load(a.vector::<S>(at)) };
                    math::lane_by_lane(simd, x, exponents, f32::powf)
                }),
                short => unreachable!("{short:?} runs in registers"),
            }
        },
    );
}

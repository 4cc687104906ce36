//! Loops on the vector unit.

use poptorch_primitive::{BinaryOp, Expr, ExprNode, UnaryOp};
use poptorch_tensor::DType;

use crate::ipu::IpuTarget;

/// The slots that `f64` arithmetic takes for each one of `f32`: a tile has no such unit, and emulates it.
const EMULATION: f64 = 40.0;
/// The slots that converting one element between two types takes.
pub(super) const CAST_SLOTS: f64 = 0.5;

/// The arithmetic in which a loop runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lanes {
    Half,
    /// Also for `bf16`, which a tile can only widen.
    Single,
    Double,
    /// One at a time, in this many 32-bit words.
    Integer(u8),
}

impl Lanes {
    pub(super) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::Half,
            DType::F32 | DType::BF16 => Self::Single,
            DType::F64 => Self::Double,
            _ => Self::Integer(dtype.size().div_ceil(4) as u8),
        }
    }

    /// Half precision if all the floats that a loop streams are kept in it.
    pub(super) fn of_floats(stored: impl IntoIterator<Item = DType>) -> Self {
        let mut floats = stored.into_iter().filter(|dtype| dtype.is_float()).peekable();
        if floats.peek().is_some() && floats.all(|dtype| dtype == DType::F16) { Self::Half } else { Self::Single }
    }

    /// The slots for one element, given those for `f32` and `f16`.
    fn pick(self, single: f64, half: f64) -> f64 {
        match self {
            Self::Half => half,
            Self::Single => single,
            Self::Double => single * EMULATION,
            Self::Integer(words) => single * 2.0 * f64::from(words),
        }
    }

    pub(super) fn unary(self, op: UnaryOp) -> f64 {
        match op {
            UnaryOp::Sqrt => self.pick(10.0 / 2.0, 23.0 / 4.0),
            UnaryOp::Exp => self.pick(6.0 / 2.0, 1.0),
            UnaryOp::Log | UnaryOp::Tanh => self.pick(12.0 / 2.0, 1.0),
            UnaryOp::Log1p => self.unary(UnaryOp::Log) + self.binary(BinaryOp::Add),
            UnaryOp::Expm1 => self.unary(UnaryOp::Exp) + self.binary(BinaryOp::Add),
            UnaryOp::Erf => self.pick(41.0, 13.0),
            // A tile has no instruction for these. They are estimated as polynomials like the error function's.
            UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan | UnaryOp::Asin | UnaryOp::Acos | UnaryOp::Atan => {
                self.unary(UnaryOp::Erf)
            }
            UnaryOp::Sinh | UnaryOp::Cosh => 2.0 * (self.unary(UnaryOp::Exp) + self.binary(BinaryOp::Add)),
            UnaryOp::Asinh | UnaryOp::Acosh | UnaryOp::Atanh => self.unary(UnaryOp::Log1p) + self.unary(UnaryOp::Sqrt),
            _ => self.pick(1.0, 2.0 / 4.0),
        }
    }

    pub(super) fn binary(self, op: BinaryOp) -> f64 {
        match op {
            BinaryOp::Div => self.pick(10.0 / 2.0, 21.0 / 4.0),
            BinaryOp::Rem => self.binary(BinaryOp::Div) + 2.0 * self.binary(BinaryOp::Add),
            BinaryOp::Pow => self.pick(312.0, 325.0),
            BinaryOp::Max | BinaryOp::Min => self.pick(3.0 / 2.0, 1.0),
            _ => self.pick(3.0 / 2.0, 3.0 / 4.0),
        }
    }

    /// The slots in which one more element is added to a running sum, which stays in a register.
    pub(super) fn accumulate(self) -> f64 {
        self.pick(1.0 / 2.0, 1.0 / 4.0)
    }
}

/// The slots of an expression: for each element, and once for what is the same at all of them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slots {
    pub(super) each: f64,
    pub(super) once: f64,
}

impl Slots {
    /// Casts between `f32` and a 16-bit float say how values are rounded, and are no instructions: `floats` decides
    /// the arithmetic, and conversions are charged where operands are loaded and stored.
    pub(super) fn of(expr: &Expr, floats: Lanes, is_uniform_arg: impl Fn(usize) -> bool) -> Self {
        let is_native = |dtype: DType| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        let lanes = |node: usize| match expr.nodes()[node].1 {
            dtype if is_native(dtype) || dtype == DType::Bool => floats,
            dtype => Lanes::of(dtype),
        };
        let (mut slots, mut is_uniform) = (Self::default(), [false; Expr::MAX_NODES]);
        for (at, &(node, dtype)) in expr.nodes().iter().enumerate() {
            is_uniform[at] = match node {
                ExprNode::Arg(arg) => is_uniform_arg(arg),
                _ => node.operands().all(|operand| is_uniform[operand]),
            };
            let cost = match node {
                ExprNode::Arg(_) | ExprNode::Constant(_) => 0.0,
                ExprNode::Cast(x) if is_native(dtype) && is_native(expr.nodes()[x].1) => 0.0,
                ExprNode::Cast(_) => 2.0 * CAST_SLOTS,
                ExprNode::Unary(op, x) => lanes(x).unary(op),
                ExprNode::Binary(op, a, _) => lanes(a).binary(op),
                _ => lanes(at).binary(BinaryOp::Max),
            };
            *(if is_uniform[at] { &mut slots.once } else { &mut slots.each }) += cost;
        }
        slots
    }
}

/// A vertex whose workers share `elements`, in whole vectors, at `slots` each.
pub(super) fn loop_cycles(target: &IpuTarget, lanes: Lanes, elements: usize, slots: Slots) -> f64 {
    let (width, start) = if lanes == Lanes::Half { (4, 26.0) } else { (2, 29.0) };
    let share = elements.div_ceil(target.workers).next_multiple_of(width) as f64;
    11.0 + target.workers as f64 * (start + slots.once + slots.each * share)
}

/// A vertex that only converts `elements` to another type.
pub(super) fn cast_cycles(target: &IpuTarget, elements: usize) -> f64 {
    12.0 + target.workers as f64 * (39.0 + CAST_SLOTS * elements.div_ceil(target.workers) as f64)
}

/// A vertex that moves `bytes` in `pieces` within its tile, eight bytes a cycle.
pub(super) fn copy_cycles(target: &IpuTarget, bytes: usize, pieces: usize) -> f64 {
    const PIECE_SLOTS: usize = 8;
    (target.workers * (48 + PIECE_SLOTS * (pieces.max(1) - 1).div_ceil(target.workers)) + bytes.div_ceil(8)) as f64
}

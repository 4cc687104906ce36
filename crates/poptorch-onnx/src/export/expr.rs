//! Fused expressions and their scalar functions.

use std::f64::consts::LN_2;

use poptorch_primitive::{BinaryOp, Expr, ExprNode, UnaryOp};
use poptorch_tensor::{DType, Shape};

use super::walk::Value;
use super::writer::{Wire, Writer};

/// The results of `expr`, each of `shape`. Arguments are read as they were before any broadcast, as ONNX has its own.
pub(super) fn write(w: &Writer, expr: &Expr, args: &[Value], shape: &Shape) -> Option<Vec<Wire>> {
    let mut values: Vec<(Wire, Shape)> = Vec::new();
    for &(node, dtype) in expr.nodes() {
        let mut own_shape = node.operands().try_fold(Shape::default(), |shape, at| shape.broadcast(&values[at].1))?;
        let wire = match node {
            ExprNode::Arg(arg) => {
                let (wire, shape) = args[arg].before_broadcast();
                own_shape = shape.clone();
                wire
            }
            ExprNode::Constant(bytes) => w.scalar(dtype, dtype.read(&bytes[..dtype.size()])),
            ExprNode::Unary(op, x) => unary(w, op, values[x].0)?,
            ExprNode::Binary(op, a, b) => binary(w, op, values[a].0, values[b].0)?,
            ExprNode::Select(condition, a, b) => w.op("Where", &[values[condition].0, values[a].0, values[b].0]),
            ExprNode::Cast(x) => w.cast(values[x].0, dtype),
            _ => return None,
        };
        values.push((wire, own_shape));
    }
    let result = |&at: &usize| if values[at].1 == *shape { values[at].0 } else { w.expand(values[at].0, shape) };
    Some(expr.outputs().iter().map(result).collect())
}

fn is_unsigned(dtype: DType) -> bool {
    dtype.range().0.to_f64() == 0.0
}

fn unary(w: &Writer, op: UnaryOp, x: Wire) -> Option<Wire> {
    let counterpart = match op {
        UnaryOp::Neg if is_unsigned(x.dtype) => return Some(w.op("Sub", &[w.scalar(x.dtype, 0.0), x])),
        UnaryOp::Log1p => return Some(log1p(w, x)),
        UnaryOp::Expm1 => return Some(expm1(w, x)),
        UnaryOp::Binade => return Some(w.cast(binade(w, w.cast(x, DType::F64)), x.dtype)),
        UnaryOp::Abs => "Abs",
        UnaryOp::Acos => "Acos",
        UnaryOp::Acosh => "Acosh",
        UnaryOp::Asin => "Asin",
        UnaryOp::Asinh => "Asinh",
        UnaryOp::Atan => "Atan",
        UnaryOp::Atanh => "Atanh",
        UnaryOp::BitNot => "BitwiseNot",
        UnaryOp::Cos => "Cos",
        UnaryOp::Cosh => "Cosh",
        UnaryOp::Erf => "Erf",
        UnaryOp::Exp => "Exp",
        UnaryOp::Floor => "Floor",
        UnaryOp::Log => "Log",
        UnaryOp::Neg => "Neg",
        UnaryOp::Not => "Not",
        UnaryOp::Round => "Round",
        UnaryOp::Sin => "Sin",
        UnaryOp::Sinh => "Sinh",
        UnaryOp::Sqrt => "Sqrt",
        UnaryOp::Tan => "Tan",
        UnaryOp::Tanh => "Tanh",
        _ => return None,
    };
    Some(w.op(counterpart, &[x]))
}

pub(super) fn binary(w: &Writer, op: BinaryOp, a: Wire, b: Wire) -> Option<Wire> {
    let (plain, test) = (|name| w.op(name, &[a, b]), |name| w.test(name, &[a, b]));
    Some(match op {
        BinaryOp::Add => plain("Add"),
        BinaryOp::And => plain("And"),
        BinaryOp::BitAnd => plain("BitwiseAnd"),
        BinaryOp::BitOr => plain("BitwiseOr"),
        BinaryOp::BitXor => plain("BitwiseXor"),
        BinaryOp::Div => plain("Div"),
        BinaryOp::Equal => test("Equal"),
        BinaryOp::Less => test("Less"),
        BinaryOp::LessEqual => test("LessOrEqual"),
        BinaryOp::Max => plain("Max"),
        BinaryOp::Min => plain("Min"),
        BinaryOp::Mul => plain("Mul"),
        BinaryOp::Or => plain("Or"),
        BinaryOp::Pow if a.dtype.is_float() => plain("Pow"),
        BinaryOp::Pow => {
            // The top bit of an unsigned exponent must not become a sign.
            let b = if b.dtype == DType::U64 { w.op("BitwiseAnd", &[b, w.scalar(b.dtype, i64::MAX)]) } else { b };
            w.cast(w.op("Pow", &[a, b].map(|x| w.cast(x, DType::I64))), a.dtype)
        }
        BinaryOp::Rem if a.dtype.is_float() => w.node("Mod", &[a, b]).int("fmod", 1).one(),
        BinaryOp::Rem => w.op("Sub", &[a, w.op("Mul", &[plain("Div"), b])]),
        BinaryOp::ShiftLeft => w.cast(shift(w, "LEFT", w.cast(a, DType::I64), b), a.dtype),
        BinaryOp::ShiftRight if is_unsigned(a.dtype) => w.cast(shift(w, "RIGHT", w.cast(a, DType::I64), b), a.dtype),
        // Flipping the bits of a negative number before and after makes the zeros that come in ones.
        BinaryOp::ShiftRight => {
            let wide = w.cast(a, DType::I64);
            let sign = w.op("Neg", &[w.cast(w.test("Less", &[wide, w.scalar(DType::I64, 0.0)]), DType::I64)]);
            let flip = |x| w.op("BitwiseXor", &[x, sign]);
            w.cast(flip(shift(w, "RIGHT", flip(wide), b)), a.dtype)
        }
        BinaryOp::Sub => plain("Sub"),
        _ => return None,
    })
}

/// ONNX shifts only unsigned numbers, and by less than their width.
fn shift(w: &Writer, direction: &str, x: Wire, bits: Wire) -> Wire {
    let bits = w.cast(bits, DType::I64);
    let low_bits = w.op("BitwiseAnd", &[bits, w.scalar(DType::I64, 63.0)]);
    let moved = w.node("BitShift", &[x, low_bits].map(|each| w.cast(each, DType::U64))).text("direction", direction);
    let moved = w.cast(moved.one(), DType::I64);
    w.op("Where", &[w.test("Equal", &[bits, low_bits]), moved, w.scalar(DType::I64, 0.0)])
}

/// Scaling by `x / (u - 1)` undoes the rounding of `u = 1 + x`.
fn log1p(w: &Writer, x: Wire) -> Wire {
    let one = w.scalar(x.dtype, 1.0);
    let u = w.op("Add", &[x, one]);
    let (log, rounded) = (w.op("Log", &[u]), w.op("Sub", &[u, one]));
    let scaled = w.op("Mul", &[log, w.op("Div", &[x, rounded])]);
    let unless_exact = w.op("Where", &[w.test("Equal", &[rounded, x]), log, scaled]);
    w.op("Where", &[w.test("Equal", &[u, one]), x, unless_exact])
}

/// Near 0, scaling by `x / log(u)` undoes the rounding of `u = exp(x)`.
fn expm1(w: &Writer, x: Wire) -> Wire {
    let (one, u) = (w.scalar(x.dtype, 1.0), w.op("Exp", &[x]));
    let plain = w.op("Sub", &[u, one]);
    let scaled = w.op("Mul", &[plain, w.op("Div", &[x, w.op("Log", &[u])])]);
    let near_zero = w.op("Where", &[w.test("Equal", &[u, one]), x, scaled]);
    w.op("Where", &[w.test("Less", &[w.op("Abs", &[x]), one]), near_zero, plain])
}

/// The power of two that the logarithm suggests may be one step out.
fn binade(w: &Writer, x: Wire) -> Wire {
    let (number, size) = (|value: f64| w.scalar(x.dtype, value), w.op("Abs", &[x]));
    let exponent = w.op("Floor", &[w.op("Div", &[w.op("Log", &[size]), number(LN_2)])]);
    let guess = w.op("Pow", &[number(2.0), w.op("Min", &[exponent, number(f64::from(f64::MAX_EXP - 1))])]);
    let [half, twice] = [0.5, 2.0].map(|factor| w.op("Mul", &[guess, number(factor)]));
    let raised = w.op("Where", &[w.test("Less", &[size, twice]), guess, twice]);
    let power = w.op("Where", &[w.test("Less", &[size, guess]), half, raised]);
    w.op("Where", &[w.test("Less", &[size, number(f64::INFINITY)]), power, number(f64::INFINITY)])
}

/// `log(exp(a) + exp(b))`. The difference of two equal infinities is NaN, so equal operands are taken apart.
pub(super) fn log_add_exp(w: &Writer, a: Wire, b: Wire) -> Wire {
    let rest = log1p(w, w.op("Exp", &[w.op("Neg", &[w.op("Abs", &[w.op("Sub", &[a, b])])])]));
    let rest = w.op("Where", &[w.test("Equal", &[a, b]), w.scalar(a.dtype, LN_2), rest]);
    w.op("Add", &[w.op("Max", &[a, b]), rest])
}

//! Arithmetic, comparisons, casts and activations.

use poptorch_ir::{Builder, TensorId};

use super::{Built, Outputs, one};
use crate::error::Result;
use crate::node::Node;
use crate::tensor::element_type;

pub(super) type Unary = fn(&mut Builder, TensorId) -> Built;
type Binary = fn(&mut Builder, TensorId, TensorId) -> Built;

pub(super) fn unary(n: &mut Node, op: Unary) -> Outputs {
    let [x] = n.operands()?;
    one(op(n, x))
}

pub(super) fn binary(n: &mut Node, op: Binary) -> Outputs {
    let [a, b] = n.operands()?;
    one(op(n, a, b))
}

pub(super) fn swapped(n: &mut Node, op: Binary) -> Outputs {
    let [a, b] = n.operands()?;
    one(op(n, b, a))
}

/// `op` of any number of inputs.
pub(super) fn fold(n: &mut Node, op: Binary) -> Result<TensorId> {
    let operands = n.all_operands()?;
    Ok(operands[1..].iter().try_fold(operands[0], |result, &next| op(n, result, next))?)
}

pub(super) fn with_alpha(n: &mut Node, default: f64, op: fn(&mut Builder, TensorId, f64) -> Built) -> Outputs {
    let ([x], alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(default));
    one(op(n, x, alpha))
}

/// `op` of `x` and a number.
pub(super) fn with_number(n: &mut Node, op: Binary, x: TensorId, number: f64) -> Result<TensorId> {
    let number = n.scalar(number, x)?;
    Ok(op(n, x, number)?)
}

pub(super) fn differs(builder: &mut Builder, a: TensorId, b: TensorId) -> Built {
    let equal = builder.equal(a, b)?;
    builder.not(equal)
}

pub(super) fn mean(n: &mut Node) -> Outputs {
    let (sum, count) = (fold(n, Builder::add)?, n.proto.input.len());
    one(with_number(n, Builder::div, sum, count as f64))
}

pub(super) fn select(n: &mut Node) -> Outputs {
    let [condition, a, b] = n.operands()?;
    one(n.select(condition, a, b))
}

pub(super) fn clip(n: &mut Node) -> Outputs {
    let [x] = n.operands()?;
    let mut bound = |name, at, default: f32| match n.opset {
        ..11 => n.float(name).and_then(|value| n.scalar(value.unwrap_or(default.into()), x)).map(Some),
        _ => Ok(n.optional(at)),
    };
    // `max` and `min` would halve the gradient of a value that is on its bound.
    one(match (bound("min", 1, f32::MIN)?, bound("max", 2, f32::MAX)?) {
        (Some(low), Some(high)) => n.clip(x, low, high),
        (Some(low), None) => n.less(x, low).and_then(|is_beyond| n.select(is_beyond, low, x)),
        (None, Some(high)) => n.less(high, x).and_then(|is_beyond| n.select(is_beyond, high, x)),
        (None, None) => Ok(x),
    })
}

pub(super) fn cast(n: &mut Node) -> Outputs {
    let ([x], to) = (n.operands()?, n.int("to")?);
    let dtype = element_type(n.given("to", to)?, n.proto.title())?;
    accept_float8_settings(n)?;
    one(n.cast(x, dtype))
}

pub(super) fn cast_like(n: &mut Node) -> Outputs {
    accept_float8_settings(n)?;
    binary(n, Builder::cast_like)
}

/// These apply only to 8-bit floats, which are refused as types.
fn accept_float8_settings(n: &mut Node) -> Result<()> {
    n.flag("saturate")?;
    n.choice("round_mode", &["up", "down", "nearest"]).map(drop)
}

pub(super) fn celu(n: &mut Node) -> Outputs {
    let ([x], alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(1.0));
    if alpha <= 0.0 {
        n.refuse("an alpha that is not positive");
    }
    let scaled = with_number(n, Builder::div, x, alpha)?;
    let curve = n.elu(scaled, 1.0)?;
    one(with_number(n, Builder::mul, curve, alpha))
}

pub(super) fn hard_sigmoid(n: &mut Node) -> Outputs {
    let ([x], alpha, beta) = (n.operands()?, n.float("alpha")?.unwrap_or(0.2), n.float("beta")?.unwrap_or(0.5));
    one(n.hard_sigmoid(x, alpha, beta))
}

pub(super) fn mish(builder: &mut Builder, x: TensorId) -> Built {
    let soft = builder.softplus(x)?;
    let gate = builder.tanh(soft)?;
    builder.mul(x, gate)
}

pub(super) fn selu(n: &mut Node) -> Outputs {
    let ([x], alpha, gamma) = (n.operands()?, n.float("alpha")?, n.float("gamma")?);
    let curve = n.elu(x, alpha.unwrap_or(1.673_263_192_176_818_8))?;
    one(with_number(n, Builder::mul, curve, gamma.unwrap_or(1.050_701_022_148_132_3)))
}

pub(super) fn softsign(n: &mut Node) -> Outputs {
    let [x] = n.operands()?;
    let size = n.abs(x)?;
    let divisor = with_number(n, Builder::add, size, 1.0)?;
    one(n.div(x, divisor))
}

pub(super) fn swish(n: &mut Node) -> Outputs {
    let ([x], alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(1.0));
    let scaled = with_number(n, Builder::mul, x, alpha)?;
    let gate = n.sigmoid(scaled)?;
    one(n.mul(x, gate))
}

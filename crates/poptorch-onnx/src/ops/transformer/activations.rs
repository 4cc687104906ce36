//! Softmax, GELU and the gated activations.

use poptorch_ir::{Builder, Composer, TensorId};

use super::heads::check_dims;
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs, one};

type Activation = fn(&mut Builder, TensorId) -> Built;

pub(super) fn softmax(n: &mut Node, op: fn(&mut Builder, TensorId, i64) -> Built) -> Outputs {
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(if n.opset < 13 { 1 } else { -1 }));
    let is_last = axis == -1 || n.known_shape(x).is_some_and(|shape| shape.len() as i64 - 1 == axis);
    if n.opset >= 13 || is_last {
        return one(op(n, x, axis));
    }
    // Before opset 13 it spans `axis` and every later one.
    let (rows, shape) = (n.flatten(x, axis)?, n.shape(x)?);
    let result = op(n, rows, 1)?;
    one(n.reshape(result, shape))
}

pub(super) fn bias_softmax(n: &mut Node) -> Outputs {
    let (operands, axis, is_inner) = (n.operands()?, n.int("axis")?.unwrap_or(1), n.given_flag("is_inner_broadcast")?);
    let is_inner = n.given("is_inner_broadcast", is_inner)?;
    n.later(operands, [], 1, move |g, [x, bias], []| {
        let (dims, biases) = (g.dims(x), g.dims(bias).elements());
        if dims.elements() == 0 {
            return Ok(vec![x]);
        }
        let width: usize = dims[g.axis(x, axis)?..].iter().product();
        if biases == 0 || biases % width != 0 || dims.elements() % biases != 0 {
            return Err(g.refuse(format!("the bias must hold rows of {width} that repeat to fill the scores")));
        }
        let (rows, repeats) = (biases / width, dims.elements() / biases);
        let (whole, shared) = match is_inner {
            true => ([rows, repeats, width], [rows, 1, width]),
            false => ([repeats, rows, width], [1, rows, width]),
        };
        let (scores, bias) = (g.reshaped(x, &whole)?, g.reshaped(bias, &shared)?);
        let probabilities = g.add(scores, bias).and_then(|sum| g.softmax(sum, -1))?;
        Ok(vec![g.reshaped(probabilities, &dims)?])
    })
}

pub(super) fn gelu(n: &mut Node) -> Outputs {
    let ([x], gelu) = (n.operands()?, gelu_form(n)?);
    one(gelu(n, x))
}

pub(super) fn with_bias(n: &mut Node, activation: Activation) -> Outputs {
    let ([x], bias) = (n.operands()?, n.optional(1));
    let sum = bias.map_or(Ok(x), |bias| n.add(x, bias))?;
    one(activation(n, sum))
}

pub(super) fn quick_gelu(n: &mut Node) -> Outputs {
    let (operands, alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(1.702_f32.into()));
    n.later(operands, [], 1, move |g, [x], []| {
        let (y, dtype) = (g.widened(x).and_then(|x| swish(g, x, alpha))?, g.dtype(x));
        Ok(vec![g.in_type(y, dtype)?])
    })
}

pub(super) fn geglu(n: &mut Node) -> Outputs {
    let gelu = gelu_form(n)?;
    gated(n, move |g, gate| gelu(g, gate))
}

pub(super) fn swiglu(n: &mut Node) -> Outputs {
    let alpha = n.float("alpha")?.unwrap_or(1.0);
    gated(n, move |g, gate| swish(g, gate, alpha))
}

pub(super) fn swish(g: &mut Composer, x: TensorId, alpha: f64) -> Built {
    let gate = g.times(x, alpha).and_then(|scaled| g.sigmoid(scaled))?;
    g.mul(x, gate)
}

fn gelu_form(n: &mut Node) -> Result<Activation> {
    Ok(if n.choice("approximate", &["none", "tanh"])? == "tanh" { Builder::gelu_tanh } else { Builder::gelu })
}

fn gated(n: &mut Node, activation: impl Fn(&mut Composer, TensorId) -> Built + Send + Sync + 'static) -> Outputs {
    let operands = n.operands()?;
    n.later(operands, [], 1, move |g, [gate, value], []| {
        check_dims(g, "the second operand", value, &g.dims(gate))?;
        let (dtype, gate, value) = (g.dtype(gate), g.widened(gate)?, g.widened(value)?);
        let product = activation(g, gate).and_then(|gate| g.mul(gate, value))?;
        Ok(vec![g.in_type(product, dtype)?])
    })
}

//! ONNX Runtime's ops that stand for dequantising, an op on floats, and quantising again.

use poptorch_ir::{Builder, Composer, ReducedAxes, TensorId};

use super::{Built, Codes, Outputs, centred, scalar};
use crate::later::Late;
use crate::node::Node;
use crate::ops::vision::average_settings;

pub(super) fn unary(n: &mut Node, op: impl Fn(&mut Composer, TensorId) -> Built + Send + Sync + 'static) -> Outputs {
    let (operands, zeros) = ([n.required(0)?, n.required(1)?, n.required(3)?], [n.optional(2), n.optional(4)]);
    n.later(operands, zeros, 1, move |g, [x, x_scale, scale], [x_zero, zero]| {
        let values = values(g, x, x_scale, x_zero)?;
        let y = op(g, values)?;
        codes(g, y, x, scale, zero)
    })
}

pub(super) fn binary(n: &mut Node, op: fn(&mut Builder, TensorId, TensorId) -> Built) -> Outputs {
    let operands = [n.required(0)?, n.required(1)?, n.required(3)?, n.required(4)?, n.required(6)?];
    let zeros = [n.optional(2), n.optional(5), n.optional(7)];
    n.later(operands, zeros, 1, move |g, [a, a_scale, b, b_scale, scale], [a_zero, b_zero, zero]| {
        let (left, right) = (values(g, a, a_scale, a_zero)?, values(g, b, b_scale, b_zero)?);
        let y = op(g, left, right)?;
        codes(g, y, a, scale, zero)
    })
}

pub(super) fn leaky_relu(n: &mut Node) -> Outputs {
    let slope = n.float("alpha")?.unwrap_or(0.01);
    unary(n, move |g, x| g.leaky_relu(x, slope))
}

pub(super) fn softmax(n: &mut Node) -> Outputs {
    let (axis, opset) = (n.int("axis")?.unwrap_or(-1), n.int("opset")?);
    let spans_later_axes = n.given("opset", opset)? < 13;
    unary(n, move |g, x| {
        if !spans_later_axes {
            return g.softmax(x, axis);
        }
        let (dims, rows) = (g.dims(x), g.flatten(x, axis)?);
        let y = g.softmax(rows, 1)?;
        g.reshaped(y, &dims)
    })
}

pub(super) fn average_pool(n: &mut Node) -> Outputs {
    let (pool, has_channels_last) = (average_settings(n)?, n.flag("channels_last")?);
    unary(n, move |g, x| match g.dims(x).rank() as i64 {
        rank @ 3.. if has_channels_last => {
            let x = g.transpose(x, &[0, rank - 1].into_iter().chain(1..rank - 1).collect::<Vec<_>>())?;
            let y = g.pool(x, pool.clone())?;
            g.transpose(y, &[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())
        }
        _ => g.pool(x, pool.clone()),
    })
}

pub(super) fn global_average_pool(n: &mut Node) -> Outputs {
    let has_channels_last = n.flag("channels_last")?;
    unary(n, move |g, x| match g.dims(x).rank() as i64 {
        rank @ 3.. if has_channels_last => g.reduce_mean(x, &(1..rank - 1).collect::<Vec<_>>()[..], ReducedAxes::Keep),
        _ => g.global_average_pool(x),
    })
}

pub(super) fn concat(n: &mut Node) -> Outputs {
    let (inputs, axis) = (n.all_operands()?, n.int("axis")?);
    let axis = n.given("axis", axis)?;
    if inputs.len() < 5 || inputs.len() % 3 != 2 {
        return Err(n.invalid("needs a scale and a zero point for its result and for each part"));
    }
    n.later_on_all(&inputs, 1, move |g, inputs| {
        let parts = inputs[2..].chunks(3).map(|part| values(g, part[0], part[1], Some(part[2])));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let y = g.concat(&parts, axis)?;
        codes(g, y, inputs[1], inputs[0], Some(inputs[1]))
    })
}

fn values(g: &mut Composer, x: TensorId, scale: TensorId, zero: Option<TensorId>) -> Built {
    let (scale, zero) = (scalar(g, scale)?, zero.map(|zero| scalar(g, zero)).transpose()?);
    let steps = centred(g, x, zero)?;
    g.mul(steps, scale)
}

/// `y` as codes of the type of `like`.
fn codes(g: &mut Composer, y: TensorId, like: TensorId, scale: TensorId, zero: Option<TensorId>) -> Late {
    let scale = scalar(g, scale)?;
    let steps = g.div(y, scale)?;
    Ok(vec![Codes::of(g, g.dtype(like), None)?.encode(g, steps, zero)?])
}

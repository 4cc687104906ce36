//! Batch and layer normalisation.

use poptorch_ir::{BatchNorm, Builder, ReducedAxes, Role, RunningVariance, TensorId};

use super::elementwise::with_number;
use super::{Outputs, one};
use crate::node::Node;
use crate::tensor::element_type;

pub(super) fn batch_norm(n: &mut Node) -> Outputs {
    let [x, scale, bias, mean, variance] = n.operands()?;
    // ONNX states the share that the old statistics keep; the builder takes the batch's share.
    let momentum = 1.0 - n.float("momentum")?.unwrap_or(0.9);
    let mut norm = BatchNorm::default().epsilon(n.float("epsilon")?.unwrap_or(1e-5)).momentum(momentum);
    if n.opset < 9 && n.int("spatial")? == Some(0) {
        n.refuse("spatial=0");
    }
    let is_training = match n.opset {
        ..14 => n.proto.output.iter().skip(1).any(|name| !name.is_empty()),
        _ => n.flag("training_mode")?,
    };
    if !is_training {
        return one(n.batch_norm(x, [scale, bias, mean, variance], norm));
    }
    // Statistics that only training sees follow PyTorch. Those that the graph reads follow the specification.
    if n.is_read(1) || n.is_read(2) {
        norm = norm.running_variance(RunningVariance::Biased);
    }
    // A layer that is applied twice goes on from what its first use left.
    let latest = |buffer: TensorId| n.importer.updates.get(&buffer).copied().unwrap_or(buffer);
    let parameters = [scale, bias, latest(mean), latest(variance)];
    let outputs = n.batch_norm_training(x, parameters, norm)?;
    for (old, new) in [(mean, outputs[1]), (variance, outputs[2])] {
        if n.graph().state(old).is_some_and(|state| state.role == Role::Buffer) {
            n.importer.updates.insert(old, new);
        }
    }
    Ok(outputs.into())
}

pub(super) fn layer_norm(n: &mut Node) -> Outputs {
    let ([x, scale], bias) = (n.operands()?, n.optional(2));
    let (axis, epsilon) = (n.int("axis")?.unwrap_or(-1), n.float("epsilon")?.unwrap_or(1e-5));
    let working = element_type(n.int("stash_type")?.unwrap_or(1), n.proto.title())?;
    let wide = n.cast(x, working)?;
    let rows = if axis == -1 { wide } else { n.flatten(wide, axis)? };
    let mean = n.reduce_mean(rows, [-1], ReducedAxes::Keep)?;
    let centred = n.sub(rows, mean)?;
    let squares = n.mul(centred, centred)?;
    let variance = n.reduce_mean(squares, [-1], ReducedAxes::Keep)?;
    let floored = with_number(n, Builder::add, variance, epsilon)?;
    let deviation = n.sqrt(floored)?;
    let mut normal = n.div(centred, deviation)?;
    if axis != -1 {
        let shape = n.shape(x)?;
        normal = n.reshape(normal, shape)?;
    }
    let normal = n.cast_like(normal, x)?;
    let scaled = n.mul(normal, scale)?;
    let y = bias.map_or(Ok(scaled), |bias| n.add(scaled, bias))?;
    if !n.is_read(1) && !n.is_read(2) {
        return Ok(vec![y]);
    }
    // The statistics keep the normalised axes, with size 1.
    let shape = n.shape(x)?;
    let (outer, inner) = (n.slice(shape, [0], [axis], [], [])?, n.slice(shape, [axis], [i64::MAX], [], [])?);
    let ones = with_number(n, Builder::pow, inner, 0.0)?;
    let (kept, inverse) = (n.concat(&[outer, ones], 0)?, n.reciprocal(deviation)?);
    Ok(vec![y, n.reshape(mean, kept)?, n.reshape(inverse, kept)?])
}

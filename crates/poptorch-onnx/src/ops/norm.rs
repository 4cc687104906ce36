//! Batch normalisation.

use poptorch_ir::{BatchNorm, Role, RunningVariance, TensorId};

use super::{Outputs, one};
use crate::node::Node;

pub(super) fn batch_norm(n: &mut Node) -> Outputs {
    let [x, scale, bias, mean, variance] = n.operands()?;
    // ONNX states the share that the old statistics keep; the builder takes the batch's share.
    let momentum = 1.0 - n.float("momentum")?.unwrap_or(0.9);
    let epsilon = n.float("epsilon")?.unwrap_or(1e-5);
    let mut norm = BatchNorm::default().epsilon(epsilon).momentum(momentum);
    let is_training = match n.opset {
        ..14 => n.proto.output.iter().skip(1).any(|name| !name.is_empty()),
        _ => n.flag("training_mode")?,
    };
    // Some exporters wrote `spatial=0` on ordinary batch norms, whose statistics are vectors.
    if n.opset < 9 && !n.flag_or_true("spatial")? && n.known_shape(mean).is_none_or(|shape| shape.len() != 1) {
        if is_training {
            n.refuse("spatial=0 in training mode");
        }
        let epsilon = n.scalar(epsilon, variance)?;
        let (centred, floored) = (n.sub(x, mean)?, n.add(variance, epsilon)?);
        let deviation = n.sqrt(floored)?;
        let gain = n.div(scale, deviation)?;
        let scaled = n.mul(centred, gain)?;
        return one(n.add(scaled, bias));
    }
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

//! Batch normalisation.

use poptorch_primitive::Reduction;
use poptorch_tensor::DType;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitted, Emitter, exactly};
use crate::{Builder, GraphError, Op, OpError, TensorId};

impl Builder {
    /// Normalises each channel of `x`, `[batch, channels, …]`, given `[scale, bias, running_mean, running_variance]`.
    ///
    /// Inference uses the running statistics. A training step uses the batch's own, and updates the running ones
    /// where they are buffers.
    pub fn batch_norm(
        &mut self,
        x: TensorId,
        parameters: [TensorId; 4],
        norm: BatchNorm,
    ) -> Result<TensorId, GraphError> {
        self.apply(norm, &[&[x], &parameters[..]].concat())
    }

    /// A batch norm that uses the batch's own statistics in every mode. Returns the result, and what the running mean
    /// and variance become; it updates no state itself.
    pub fn batch_norm_training(
        &mut self,
        x: TensorId,
        parameters: [TensorId; 4],
        norm: BatchNorm,
    ) -> Result<[TensorId; 3], GraphError> {
        let outputs = self.apply_many(Op(BatchNormTraining(norm).into()), &[&[x], &parameters[..]].concat())?;
        Ok([outputs[0], outputs[1], outputs[2]])
    }
}

/// Which of a batch's variances goes into the running one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunningVariance {
    /// Divided by one less than the count, as in PyTorch.
    Unbiased,
    /// Divided by the count, as in the ONNX specification.
    Biased,
}

/// The settings of [`Builder::batch_norm`]. The defaults are PyTorch's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BatchNorm {
    epsilon: f64,
    momentum: f64,
    variance: RunningVariance,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self { epsilon: 1e-5, momentum: 0.1, variance: RunningVariance::Unbiased }
    }
}

impl BatchNorm {
    /// What is added to the variance before its root is taken.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The share of the batch's statistics in the new running ones, as in PyTorch. ONNX states one minus this.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Which variance goes into the running one.
    pub fn running_variance(self, variance: RunningVariance) -> Self {
        Self { variance, ..self }
    }

    fn normaliser(
        &self,
        cx: &mut Emitter,
        x: TensorId,
        mean: TensorId,
        variance: TensorId,
    ) -> Result<Normaliser, OpError> {
        let inverse_deviation = cx.map([variance], |[variance]| 1.0 / (variance + self.epsilon).sqrt())?;
        Ok(Normaliser { x, mean, inverse_deviation, axes: all_but_channels(cx.shape(x).rank()) })
    }
}

pub(super) fn all_but_channels(rank: usize) -> Vec<usize> {
    (0..rank).filter(|&axis| axis != 1).collect()
}

/// The input, and the four vectors shaped to broadcast against it. Floats of different types are widened to one.
fn operands(cx: &mut Emitter, inputs: &[TensorId]) -> Result<[TensorId; 5], OpError> {
    let mut operands: [TensorId; 5] = exactly(inputs)?;
    let types = operands.map(|operand| cx.dtype(operand));
    if types.iter().all(|dtype| dtype.is_float()) && types.iter().any(|&dtype| dtype != types[0]) {
        let widest = if types.contains(&DType::F64) { DType::F64 } else { DType::F32 };
        for operand in &mut operands {
            *operand = cx.cast(*operand, widest)?;
        }
    }
    for (at, what) in (1..).zip(["the scale", "the bias", "the running mean", "the running variance"]) {
        operands[at] = cx.per_channel(what, operands[at], operands[0])?;
    }
    Ok(operands)
}

/// An input with the statistics that normalise it.
struct Normaliser {
    x: TensorId,
    mean: TensorId,
    inverse_deviation: TensorId,
    axes: Vec<usize>,
}

impl Normaliser {
    fn gain(&self, cx: &mut Emitter, scale: TensorId) -> Emitted {
        cx.map([scale, self.inverse_deviation], |[scale, inverse]| scale * inverse)
    }

    fn output(&self, cx: &mut Emitter, scale: TensorId, bias: TensorId) -> Emitted {
        let gain = self.gain(cx, scale)?;
        cx.map([self.x, self.mean, gain, bias], |[x, mean, gain, bias]| (x - mean) * gain + bias)
    }

    fn scale_gradient(&self, cx: &mut Emitter, dy: TensorId) -> Emitted {
        let sum = cx.reduce(Reduction::Sum, &self.axes, [dy, self.x, self.mean], |[dy, x, mean]| dy * (x - mean))?;
        cx.map([sum, self.inverse_deviation], |[sum, inverse]| sum * inverse)
    }
}

impl Rules for BatchNorm {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, scale, bias, mean, variance] = operands(cx, inputs)?;
        // As in PyTorch, fixed statistics go into one factor and one term for each channel.
        let gain = self.normaliser(cx, x, mean, variance)?.gain(cx, scale)?;
        let y = match cx.dtype(x) {
            DType::F32 => {
                let shift = cx.map([bias, mean, gain], |[bias, mean, gain]| bias - mean * gain)?;
                cx.map([x, gain, shift], |[x, gain, shift]| x * gain + shift)?
            }
            _ => cx.map([x, mean, gain, bias], |[x, mean, gain, bias]| (x - mean) * gain + bias)?,
        };
        one(cx.cast(y, cx.dtype(inputs[0])))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [x, scale, _, mean, variance] = operands(cx, at.inputs)?;
        let at = &Backward { dy: cx.cast(at.dy, cx.dtype(x))?, ..*at };
        let norm = self.normaliser(cx, x, mean, variance)?;
        let (gain, of_scale, of_bias) =
            (norm.gain(cx, scale)?, norm.scale_gradient(cx, at.dy)?, cx.sum(at.dy, &norm.axes)?);
        let gradient = match at.input {
            0 => cx.map([at.dy, gain], |[dy, gain]| dy * gain)?,
            1 => of_scale,
            2 => of_bias,
            3 => cx.map([of_bias, gain], |[of_bias, gain]| of_bias.neg() * gain)?,
            _ => cx.map([of_scale, gain, norm.inverse_deviation], |[of_scale, gain, inverse]| {
                of_scale * gain * inverse * -0.5
            })?,
        };
        let gradient = cx.cast(gradient, cx.dtype(at.x()))?;
        cx.reshape(gradient, &cx.shape(at.x())).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct BatchNormTraining(BatchNorm);

/// The number of values in each channel, their mean, and their biased variance.
fn batch_statistics(cx: &mut Emitter, x: TensorId) -> Result<(f64, TensorId, TensorId), OpError> {
    let shape = cx.shape(x);
    let (axes, count) = (all_but_channels(shape.rank()), shape.with(1, 1).elements() as f64);
    let mean = cx.mean(&axes, [x], |[x]| x)?;
    Ok((count, mean, cx.variance(&axes, x, mean)?))
}

impl Rules for BatchNormTraining {
    fn output_count(&self) -> usize {
        3
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, scale, bias, ..] = operands(cx, inputs)?;
        let (count, mean, variance) = batch_statistics(cx, x)?;
        let y = self.0.normaliser(cx, x, mean, variance)?.output(cx, scale, bias)?;
        let y = cx.cast(y, cx.dtype(inputs[0]))?;
        // One value has no unbiased variance; a short last batch must not turn the running one into NaN.
        let is_unbiased = self.0.variance == RunningVariance::Unbiased && count > 1.0;
        let correction = if is_unbiased { count / (count - 1.0) } else { 1.0 };
        let mut blend = |running: TensorId, batch: TensorId, factor: f64| {
            let (batch, momentum) = (cx.reshape(batch, &cx.shape(running))?, self.0.momentum);
            let (dtype, running) = (cx.dtype(running), cx.cast(running, cx.dtype(batch))?);
            let new = cx.map([running, batch], |[old, batch]| old * (1.0 - momentum) + batch * (momentum * factor))?;
            cx.cast(new, dtype)
        };
        Ok([y, blend(inputs[3], mean, 1.0)?, blend(inputs[4], variance, correction)?][..].into())
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [x, scale, ..] = operands(cx, at.inputs)?;
        let at = &Backward { dy: cx.cast(at.dy, cx.dtype(x))?, ..*at };
        let (count, mean, variance) = batch_statistics(cx, x)?;
        let norm = self.0.normaliser(cx, x, mean, variance)?;
        let (of_scale, of_bias) = (norm.scale_gradient(cx, at.dy)?, cx.sum(at.dy, &norm.axes)?);
        let gradient = match at.input {
            0 => {
                let gain = norm.gain(cx, scale)?;
                let (shift, slope) = (cx.share(of_bias, count)?, cx.share(of_scale, count)?);
                let tilt = cx.map([slope, norm.inverse_deviation], |[slope, inverse]| slope * inverse)?;
                let operands = [at.dy, x, mean, shift, tilt, gain];
                cx.map(operands, |[dy, x, mean, shift, tilt, gain]| (dy - shift - (x - mean) * tilt) * gain)?
            }
            1 => of_scale,
            2 => of_bias,
            _ => return Ok(None),
        };
        let gradient = cx.cast(gradient, cx.dtype(at.x()))?;
        cx.reshape(gradient, &cx.shape(at.x())).map(Some)
    }
}

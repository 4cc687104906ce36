//! Layer and RMS normalisation. Both work in `f32` at least, and round once.

use poptorch_primitive::{PrimitiveError, Span};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, broadcast_parts, one};
use crate::emit::{Emitted, Emitter, axes_of, axis_of, counting_type, exactly};
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// `(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the statistics taken over the axes of `norm`.
    ///
    /// `scale` and `bias` broadcast. The result has the element type of `scale`, or of `x` if there is none.
    pub fn layer_norm(
        &mut self,
        x: TensorId,
        scale: Option<TensorId>,
        bias: Option<TensorId>,
        norm: LayerNorm,
    ) -> Result<TensorId, GraphError> {
        match (scale, bias) {
            (None, Some(bias)) => self.apply(norm, &[x]).and_then(|normal| self.add(normal, bias)),
            _ => self.apply(norm, &[&[x], scale.as_slice(), bias.as_slice()].concat()),
        }
    }

    /// `x / sqrt(mean(x * x) + epsilon) * scale`, which is [`layer_norm`](Self::layer_norm) with no centring.
    pub fn rms_norm(&mut self, x: TensorId, scale: Option<TensorId>, norm: LayerNorm) -> Result<TensorId, GraphError> {
        self.apply(RmsNorm(norm), &[&[x], scale.as_slice()].concat())
    }
}

/// The settings of [`Builder::layer_norm`] and [`Builder::rms_norm`]. By default: the last axis, epsilon 1e-5.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerNorm {
    axes: Axes,
    epsilon: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Axes {
    From(i64),
    Listed(Vec<i64>),
}

impl Default for LayerNorm {
    fn default() -> Self {
        Self { axes: Axes::From(-1), epsilon: 1e-5 }
    }
}

impl LayerNorm {
    /// Takes the statistics over `axis` and every later one.
    pub fn first_axis(self, axis: i64) -> Self {
        Self { axes: Axes::From(axis), ..self }
    }

    /// Takes the statistics over just these axes.
    pub fn axes(self, axes: &[i64]) -> Self {
        let first = -(axes.len() as i64);
        let are_last = first < 0 && axes.iter().copied().eq(first..0);
        Self { axes: if are_last { Axes::From(first) } else { Axes::Listed(axes.into()) }, ..self }
    }

    /// What is added to the variance before its root is taken.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    fn normalise(&self, cx: &mut Emitter, centre: Centre, inputs: &[TensorId]) -> Result<Normalised, OpError> {
        if !(1..=if centre == Centre::Mean { 3 } else { 2 }).contains(&inputs.len()) {
            exactly::<2>(inputs)?;
        }
        let dtypes = inputs.iter().map(|&input| cx.dtype(input));
        if let Some(found) = dtypes.clone().find(|dtype| !dtype.is_float()) {
            return Err(PrimitiveError::ElementType { what: "each operand", expected: "a float", found }.into());
        }
        let working = dtypes.map(counting_type).max_by_key(|dtype| dtype.size()).unwrap_or(DType::F32);
        let wide = inputs.iter().map(|&input| cx.cast(input, working)).collect::<Result<Vec<_>, _>>()?;
        let (x, rank) = (wide[0], cx.shape(wide[0]).rank());
        let mut axes = match &self.axes {
            Axes::From(first) => (axis_of(*first, rank)?..rank).collect(),
            Axes::Listed(axes) => axes_of(axes, rank)?,
        };
        axes.sort_unstable();
        let mean = (centre == Centre::Mean).then(|| cx.mean(&axes, [x], |[x]| x)).transpose()?;
        let variance = match mean {
            Some(mean) => cx.variance(&axes, x, mean)?,
            None => cx.mean(&axes, [x], |[x]| &x * &x)?,
        };
        let inverse_deviation = cx.map([variance], |[variance]| 1.0 / (variance + self.epsilon).sqrt())?;
        let normal = match mean {
            Some(mean) => cx.map([x, mean, inverse_deviation], |[x, mean, inverse]| (x - mean) * inverse)?,
            None => cx.map([x, inverse_deviation], |[x, inverse]| x * inverse)?,
        };
        Ok(Normalised { normal, inverse_deviation, axes, scale: wide.get(1).copied(), bias: wide.get(2).copied() })
    }

    fn output(&self, cx: &mut Emitter, centre: Centre, inputs: &[TensorId]) -> Emitted {
        let Normalised { normal, scale, bias, .. } = self.normalise(cx, centre, inputs)?;
        let y = match (scale, bias) {
            (Some(scale), Some(bias)) => cx.map([normal, scale, bias], |[x, scale, bias]| x * scale + bias)?,
            (Some(scale), None) => cx.map([normal, scale], |[x, scale]| x * scale)?,
            (None, _) => normal,
        };
        cx.cast(y, cx.dtype(inputs[usize::from(scale.is_some())]))
    }

    fn input_gradient(&self, cx: &mut Emitter, centre: Centre, at: &Backward) -> Emitted {
        let Normalised { normal, inverse_deviation, axes, scale, .. } = self.normalise(cx, centre, at.inputs)?;
        let (dy, shape) = (cx.cast(at.dy, cx.dtype(normal))?, cx.shape(at.x()));
        let gradient = match at.input {
            0 => {
                // Each reader multiplies by the scale for itself, which is cheaper than storing that product.
                let ty = cx.ty(normal).clone();
                let (dy, scale) = match scale {
                    Some(scale) if cx.shape(dy) == shape => (dy, scale),
                    Some(scale) => {
                        let wide = cx.map([dy, scale], |[dy, scale]| dy * scale)?;
                        (cx.sum_to(wide, &shape)?, cx.full(&ty, 1.0)?)
                    }
                    None => (dy, cx.full(&ty, 1.0)?),
                };
                let tilt = cx.mean(&axes, [dy, scale, normal], |[dy, scale, normal]| dy * scale * normal)?;
                let shift = match centre {
                    Centre::Mean => cx.mean(&axes, [dy, scale], |[dy, scale]| dy * scale)?,
                    Centre::Zero => cx.full(&ty, 0.0)?,
                };
                let operands = [dy, scale, shift, normal, tilt, inverse_deviation];
                cx.map(operands, |[dy, scale, shift, normal, tilt, inverse]| {
                    (dy * scale - shift - normal * tilt) * inverse
                })?
            }
            1 => cx.sum_of_to([dy, normal], |[dy, normal]| dy * normal, &shape)?,
            _ => cx.sum_to(dy, &shape)?,
        };
        cx.cast(gradient, cx.dtype(at.x()))
    }
}

/// What the deviation is measured from.
#[derive(Clone, Copy, PartialEq)]
enum Centre {
    Mean,
    Zero,
}

/// What a norm's result and its gradients share, in the type that they are computed in.
struct Normalised {
    normal: TensorId,
    inverse_deviation: TensorId,
    axes: Vec<usize>,
    scale: Option<TensorId>,
    bias: Option<TensorId>,
}

impl Rules for LayerNorm {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        let Axes::From(first) = self.axes else { return None };
        let (first, whole) = (axis_of(first, operands[0].rank()).ok()?, Span::whole(operands[0]));
        (wanted.len() == whole.len() && wanted[first..] == whole[first..]).then(|| broadcast_parts(operands, wanted))?
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        one(self.output(cx, Centre::Mean, inputs))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        self.input_gradient(cx, Centre::Mean, at).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RmsNorm(LayerNorm);

impl Rules for RmsNorm {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        self.0.needs(operands, wanted)
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        one(self.0.output(cx, Centre::Zero, inputs))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        self.0.input_gradient(cx, Centre::Zero, at).map(Some)
    }
}

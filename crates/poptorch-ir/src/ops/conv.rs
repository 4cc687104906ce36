use poptorch_primitive::{self as primitive, PrimitiveError, Product};
use serde::{Deserialize, Serialize};

use super::matmul::contract;
use super::sliding::{Sliding, sliding_setters};
use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, two_or_three};
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// Convolves `x`, `[batch, channels, positions…]`, with `filters`, `[filters, channels / groups, taps…]`, and adds
    /// `bias`, `[filters]`.
    pub fn conv(
        &mut self,
        x: TensorId,
        filters: TensorId,
        bias: Option<TensorId>,
        conv: Conv,
    ) -> Result<TensorId, GraphError> {
        self.apply(conv, &[&[x, filters], bias.as_slice()].concat())
    }
}

/// The settings of [`Builder::conv`]. By default: strides and dilations of 1, no padding, one group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conv {
    sliding: Sliding,
    pub(crate) groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        Self { sliding: Sliding::new(&[1]), groups: 1 }
    }
}

impl Conv {
    sliding_setters!();

    /// Cuts the channels and the filters into this many runs; a filter sees only the channels of its own.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    fn geometry(&self, cx: &Emitter, x: TensorId, filters: TensorId) -> Result<primitive::Conv, OpError> {
        let filters = cx.shape(filters);
        let too_few =
            PrimitiveError::Rank { what: "the filters", expected: cx.shape(x).rank().max(3), found: filters.rank() };
        let taps = filters.get(2..).filter(|taps| !taps.is_empty()).ok_or(too_few)?;
        Ok(primitive::Conv::new(self.sliding.windows(&cx.shape(x), taps)?, self.groups))
    }
}

impl Rules for Conv {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let (x, filters, bias) = two_or_three(inputs)?;
        let y = contract(cx, Product::Conv(self.geometry(cx, x, filters)?), x, filters)?;
        let Some(bias) = bias else { return one(Ok(y)) };
        let bias = cx.per_channel("the bias", bias, y)?;
        one(cx.map([y, bias], |[y, bias]| y + bias))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (x, filters, _) = two_or_three(at.inputs)?;
        let conv = self.geometry(cx, x, filters)?;
        Ok(Some(match at.input {
            0 => contract(cx, Product::ConvInputGrad(conv, cx.shape(x)), at.dy, filters)?,
            1 => contract(cx, Product::ConvFilterGrad(conv), x, at.dy)?,
            _ => {
                let summed = cx.sum(at.dy, &super::norm::all_but_channels(cx.shape(x).rank()))?;
                cx.reshape(summed, &cx.shape(at.x()))?
            }
        }))
    }
}

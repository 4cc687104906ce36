//! Transposed convolution, which is the gradient of a convolution's input.

use poptorch_primitive::{Assemble, Conv, PrimitiveError, Product, Span, View};
use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use crate::emit::{Emitter, two_or_three};
use crate::error::invalid;
use crate::ops::matmul::contract;
use crate::ops::norm::all_but_channels;
use crate::ops::sliding::{Sliding, along, sliding_setters};
use crate::ops::{Backward, Expansion, Gradient, Rules, one};
use crate::{Builder, GraphError, OpError, Padding, TensorId};

impl Builder {
    /// Spreads each position of `x`, `[batch, channels, positions…]`, over a window of the result by `filters`,
    /// `[channels, outputs / groups, taps…]`, and adds `bias`, `[outputs]`.
    pub fn conv_transpose(
        &mut self,
        x: TensorId,
        filters: TensorId,
        bias: Option<TensorId>,
        conv: ConvTranspose,
    ) -> Result<TensorId, GraphError> {
        self.apply(conv, &[&[x, filters], bias.as_slice()].concat())
    }
}

/// The settings of [`Builder::conv_transpose`], which are those of the convolution that it reverses. So padding is cut
/// from the result, and same padding makes its size the input's times the stride.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConvTranspose {
    sliding: Sliding,
    groups: usize,
    output_padding: Vec<usize>,
    output_size: Option<Vec<usize>>,
}

impl Default for ConvTranspose {
    fn default() -> Self {
        Self { sliding: Sliding::new(&[1]), groups: 1, output_padding: vec![0], output_size: None }
    }
}

/// The convolution that is reversed.
struct Geometry {
    conv: Conv,
    /// Its input.
    reached: Shape,
    /// The result, which may go on further than any convolution with these windows could have.
    output: Shape,
}

impl ConvTranspose {
    sliding_setters!();

    /// Cuts the channels and the outputs into this many runs; an output sees only the channels of its own.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Lengthens each spatial axis of the result at its end. A single value serves all axes.
    pub fn output_padding(self, positions: &[usize]) -> Self {
        Self { output_padding: positions.to_vec(), ..self }
    }

    /// The size of each spatial axis of the result, which then decides the padding. An odd position is cut from the
    /// start, unless the padding is [`Padding::SameUpper`].
    pub fn output_size(self, sizes: &[usize]) -> Self {
        Self { output_size: Some(sizes.to_vec()), ..self }
    }

    fn geometry(&self, cx: &Emitter, x: TensorId, filters: TensorId) -> Result<Geometry, OpError> {
        let (input, filters) = (cx.shape(x), cx.shape(filters));
        if filters.rank() < 3 {
            let (what, expected) = ("the filters", input.rank().max(3));
            return Err(PrimitiveError::Rank { what, expected, found: filters.rank() }.into());
        }
        let mut windows = self.sliding.windows(&input, &filters[2..])?;
        if input[1] != filters[0] {
            let problem = format!("the input has {} but the filters' first axis has {}", input[1], filters[0]);
            return Err(invalid("channels", problem));
        }
        let mut reached = input.with(1, filters[1].saturating_mul(self.groups));
        let (mut output, rank) = (reached.clone(), windows.len());
        for (at, window) in windows.iter_mut().enumerate() {
            let count = input[at + 2];
            let span = window.size.saturating_sub(1).saturating_mul(window.dilation).saturating_add(1);
            let covered = count.saturating_sub(1).saturating_mul(window.stride).saturating_add(span);
            let whole = covered.saturating_add(along("output_padding", &self.output_padding, at, rank)?);
            let asked = match (&self.output_size, &self.sliding.padding) {
                (Some(sizes), _) => Some(along("output_size", sizes, at, rank)?),
                (None, Padding::Explicit(_)) => None,
                (None, _) => Some(count.saturating_mul(window.stride)),
            };
            let (before, size) = match asked.map(|size| (whole.saturating_sub(size), size)) {
                Some((cut, size)) if self.sliding.padding == Padding::SameUpper => (cut / 2, size),
                Some((cut, size)) => (cut.div_ceil(2), size),
                None => (window.padding.0, whole.saturating_sub(window.padding.0).saturating_sub(window.padding.1)),
            };
            let limit = covered.saturating_add(window.stride.saturating_sub(1)).saturating_sub(before);
            if count == 0 || size.min(limit) == 0 {
                let problem = format!("nothing is left of axis {}; use a larger input or less padding", at + 2);
                return Err(invalid("padding", problem));
            }
            window.padding = (before, covered.saturating_sub(before).saturating_sub(size));
            (reached[at + 2], output[at + 2]) = (size.min(limit), size);
        }
        Ok(Geometry { conv: Conv::new(windows, self.groups), reached, output })
    }
}

impl Rules for ConvTranspose {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let (x, filters, bias) = two_or_three(inputs)?;
        let Geometry { conv, reached, output } = self.geometry(cx, x, filters)?;
        let mut y = contract(cx, Product::ConvInputGrad(conv, reached.clone()), x, filters)?;
        if reached != output {
            y = cx.single(Assemble::new(output, vec![Span::whole(&reached)]), &[y])?;
        }
        let Some(bias) = bias else { return one(Ok(y)) };
        let bias = cx.per_channel("the bias", bias, y)?;
        one(cx.map([y, bias], |[y, bias]| y + bias))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (x, filters, _) = two_or_three(at.inputs)?;
        let Geometry { conv, reached, output } = self.geometry(cx, x, filters)?;
        let dy = if reached == output { at.dy } else { cx.single(View::Slice(Span::whole(&reached)), &[at.dy])? };
        Ok(Some(match at.input {
            0 => contract(cx, Product::Conv(conv), dy, filters)?,
            1 => contract(cx, Product::ConvFilterGrad(conv), dy, x)?,
            _ => {
                let summed = cx.sum(at.dy, &all_but_channels(output.rank()))?;
                cx.reshape(summed, &cx.shape(at.x()))?
            }
        }))
    }
}

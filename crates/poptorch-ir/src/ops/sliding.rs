//! The settings that convolution and pooling share.

use poptorch_primitive::{PrimitiveError, Window};
use serde::{Deserialize, Serialize};

use crate::OpError;
use crate::error::invalid;

/// What is added around the input of a convolution or a pool. A number converts to that much on every side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Padding {
    /// So many positions before and after each spatial axis. A single pair serves all axes.
    Explicit(Vec<(usize, usize)>),
    /// Enough that the output's size is the input's over the stride, rounded up. An odd position goes at the end.
    SameUpper,
    /// The same, with an odd position at the start.
    SameLower,
}

impl From<usize> for Padding {
    fn from(all_round: usize) -> Self {
        Self::Explicit(vec![(all_round, all_round)])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sliding {
    pub(super) strides: Vec<usize>,
    pub(super) dilations: Vec<usize>,
    pub(super) padding: Padding,
}

impl Sliding {
    pub(super) fn new(strides: &[usize]) -> Self {
        Self { strides: strides.to_vec(), dilations: vec![1], padding: 0.into() }
    }

    /// The windows of `sizes` over an input `[batch, channels, positions…]`.
    pub(super) fn windows(&self, input: &[usize], sizes: &[usize]) -> Result<Vec<Window>, OpError> {
        let rank = sizes.len();
        if input.len() != rank + 2 {
            let what = "the input, as [batch, channels, positions…],";
            return Err(PrimitiveError::Rank { what, expected: rank + 2, found: input.len() }.into());
        }
        let window = |axis: usize| {
            let (stride, dilation) =
                (along("strides", &self.strides, axis, rank)?, along("dilations", &self.dilations, axis, rank)?);
            let span = sizes[axis].saturating_sub(1).saturating_mul(dilation).saturating_add(1);
            // The last window starts this far from the input's end.
            let tail = input[axis + 2].saturating_sub(1).checked_rem(stride).unwrap_or(0) + 1;
            let same = span.saturating_sub(tail);
            let padding = match &self.padding {
                Padding::Explicit(pairs) => along("padding", pairs, axis, rank)?,
                Padding::SameUpper => (same / 2, same - same / 2),
                Padding::SameLower => (same - same / 2, same / 2),
            };
            Ok(Window::new(sizes[axis], stride, dilation, padding))
        };
        (0..rank).map(window).collect()
    }
}

pub(super) fn along<T: Copy>(attribute: &'static str, values: &[T], axis: usize, rank: usize) -> Result<T, OpError> {
    match values {
        [only] => Ok(*only),
        _ if values.len() == rank => Ok(values[axis]),
        _ => Err(invalid(
            attribute,
            format!("{} values were given for {rank} spatial axes; give one, or one for each", values.len()),
        )),
    }
}

/// The setters for a struct's `sliding` field.
macro_rules! sliding_setters {
    () => {
        /// The distance between windows along each spatial axis. A single value serves all axes.
        pub fn strides(mut self, strides: &[usize]) -> Self {
            self.sliding.strides = strides.to_vec();
            self
        }

        /// The distance between taps along each spatial axis. A single value serves all axes.
        pub fn dilations(mut self, dilations: &[usize]) -> Self {
            self.sliding.dilations = dilations.to_vec();
            self
        }

        /// What is added around the input.
        pub fn padding(mut self, padding: impl Into<$crate::Padding>) -> Self {
            self.sliding.padding = padding.into();
            self
        }
    };
}

pub(super) use sliding_setters;

use poptorch_primitive::{self as primitive, PoolGrad, Pooling, Rounding};
use serde::{Deserialize, Serialize};

use super::sliding::{Sliding, sliding_setters};
use super::{Backward, Expansion, Gradient, Rules};
use crate::emit::{Emitter, exactly};
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// Pools `x`, `[batch, channels, positions…]`.
    pub fn pool(&mut self, x: TensorId, pool: Pool) -> Result<TensorId, GraphError> {
        self.apply(pool, &[x])
    }
}

/// The settings of [`Builder::pool`]. As in PyTorch, the strides default to the window's size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub(crate) pooling: Pooling,
    pub(super) size: Vec<usize>,
    pub(super) sliding: Sliding,
    pub(super) rounding: Rounding,
}

impl Pool {
    /// The maximum over windows of `size`, which has one entry for each spatial axis.
    pub fn max(size: &[usize]) -> Self {
        Self::new(Pooling::Max, size)
    }

    /// The mean over windows of `size`, with padding counted as zeros.
    pub fn average(size: &[usize]) -> Self {
        Self::new(Pooling::AverageWithPadding, size)
    }

    /// The mean over windows of `size`, with padding left out of the count.
    pub fn average_without_padding(size: &[usize]) -> Self {
        Self::new(Pooling::Average, size)
    }

    sliding_setters!();

    /// Keeps a last window that overhangs the input.
    pub fn ceil_mode(self) -> Self {
        Self { rounding: Rounding::Ceil, ..self }
    }

    fn new(pooling: Pooling, size: &[usize]) -> Self {
        Self { pooling, size: size.to_vec(), sliding: Sliding::new(size), rounding: Rounding::Floor }
    }

    fn primitive(&self, cx: &Emitter, x: TensorId) -> Result<primitive::Pool, OpError> {
        Ok(primitive::Pool::new(self.pooling, self.sliding.windows(&cx.shape(x), &self.size)?, self.rounding))
    }
}

impl Rules for Pool {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        cx.primitive(self.primitive(cx, x)?, &[x])
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        // An average needs only the input's shape, so the input itself need not outlive the forward pass.
        let x = if self.pooling == Pooling::Max { at.x() } else { cx.full(&cx.ty(at.x()).clone(), 0.0)? };
        cx.single(PoolGrad::new(self.primitive(cx, x)?), &[x, at.dy]).map(Some)
    }
}

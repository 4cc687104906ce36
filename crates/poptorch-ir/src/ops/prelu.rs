//! PReLU with PyTorch's rule for the slope's shape.

use serde::{Deserialize, Serialize};

use super::elementwise::Elementwise;
use super::{Backward, Expansion, Gradient, Rules};
use crate::emit::{Emitted, Emitter, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, TensorId};

impl Builder {
    /// `x` where it is positive, else `slope * x`. A vector of slopes has one for each channel, which is the second
    /// axis of `x`, or one for all.
    ///
    /// In general `slope` gains axes of size 1 at its end until it has one axis fewer than `x`.
    pub fn prelu(&mut self, x: TensorId, slope: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Prelu {}, &[x, slope])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Prelu {}

fn along_channels(cx: &mut Emitter, x: TensorId, slope: TensorId) -> Emitted {
    let (shape, mut sizes) = (cx.shape(x), cx.shape(slope).to_vec());
    sizes.resize(sizes.len().max(shape.rank().saturating_sub(1)), 1);
    if shape.broadcast(&sizes).as_ref() != Some(&shape) {
        let problem = format!("{} does not fit {shape}; give one slope, or one for each channel", cx.shape(slope));
        return Err(invalid("slope", problem));
    }
    cx.reshape(slope, &sizes)
}

impl Rules for Prelu {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, slope] = exactly(inputs)?;
        let slope = along_channels(cx, x, slope)?;
        Elementwise::PreluBroadcast {}.expand(cx, &[x, slope])
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [x, slope] = exactly(at.inputs)?;
        let inputs = [x, along_channels(cx, x, slope)?];
        let gradient = Elementwise::PreluBroadcast {}.gradient(cx, &Backward { inputs: &inputs, ..*at })?;
        let shape = cx.shape(at.x());
        gradient.map(|gradient| cx.reshape(gradient, &shape)).transpose()
    }
}

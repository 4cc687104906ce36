//! Group and instance normalisation.

use serde::{Deserialize, Serialize};

use super::{Built, affine, along, signed};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, ReducedAxes, TensorId};

impl Builder {
    /// Normalises each of `groups` runs of channels in each sample of `x`, `[batch, channels, …]`, and applies
    /// `[scale, bias]`, which have an entry for each channel.
    pub fn group_norm(
        &mut self,
        x: TensorId,
        [scale, bias]: [TensorId; 2],
        groups: usize,
        epsilon: f64,
    ) -> Result<TensorId, GraphError> {
        self.apply(GroupNorm { groups: Some(groups), epsilon }, &[x, scale, bias])
    }

    /// A [`group_norm`](Self::group_norm) with a group for each channel.
    pub fn instance_norm(
        &mut self,
        x: TensorId,
        [scale, bias]: [TensorId; 2],
        epsilon: f64,
    ) -> Result<TensorId, GraphError> {
        self.apply(GroupNorm { groups: None, epsilon }, &[x, scale, bias])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GroupNorm {
    groups: Option<usize>,
    epsilon: f64,
}

impl Composite for GroupNorm {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, scale, bias] = g.operands()?;
        let channels = g.dims(x)[g.axis(x, 1)?];
        let groups = self.groups.unwrap_or(channels).max(usize::from(channels == 0));
        if !channels.is_multiple_of(groups) {
            return Err(g.refuse(format!("{channels} channels do not make {groups} equal groups")));
        }
        let wide = g.widened_float(x)?;
        let (scale, bias) = (per_channel(g, "scale", scale, wide)?, per_channel(g, "bias", bias, wide)?);
        let mean = group_mean(g, wide, groups)?;
        let centred = g.sub(wide, mean)?;
        let variance = if g.graph.formulas.one_pass_variance {
            let (squares, squared_mean) = (g.mul(wide, wide)?, g.mul(mean, mean)?);
            let mean_square = group_mean(g, squares, groups)?;
            g.sub(mean_square, squared_mean).and_then(|variance| g.relu(variance))?
        } else {
            let squares = g.mul(centred, centred)?;
            group_mean(g, squares, groups)?
        };
        let floored = affine(g, variance, 1.0, self.epsilon)?;
        let deviation = g.sqrt(floored)?;
        let gain = g.div(scale, deviation)?;
        let scaled = g.mul(centred, gain)?;
        let y = g.add(scaled, bias)?;
        Ok(vec![g.in_type_of(y, x)?])
    }
}

fn per_channel(g: &mut Composer, what: &str, vector: TensorId, x: TensorId) -> Built {
    let (found, dims) = (g.dims(vector), g.dims(x));
    if *found != [dims[1]] {
        return Err(
            g.refuse(format!("the {what} has shape {found}, but needs an entry for each of {} channels", dims[1]))
        );
    }
    let vector = g.in_type_of(vector, x)?;
    g.reshaped(vector, &along(dims.rank(), 1, dims[1]))
}

/// For each channel, the mean of its group. Only the channels' means are reshaped, so `x` may have any layout.
fn group_mean(g: &mut Composer, x: TensorId, groups: usize) -> Built {
    let dims = g.dims(x);
    let of_channels = if dims.rank() > 2 { g.global_average_pool(x)? } else { x };
    if groups == dims[1] {
        return Ok(of_channels);
    }
    let (members, kept) = (dims[1] / groups, g.dims(of_channels));
    let (grouped, within) = match g.graph.formulas.strided_groups {
        true => ([dims[0], members, groups], 1),
        false => ([dims[0], groups, members], 2),
    };
    let means = g.reshaped(of_channels, &grouped)?;
    let means = g.reduce_mean(means, [within], ReducedAxes::Keep)?;
    let means = g.expand(means, &signed(&grouped)[..])?;
    g.reshaped(means, &kept)
}

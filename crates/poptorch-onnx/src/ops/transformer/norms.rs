//! Layer and RMS normalisation, alone and fused with the sum before them.

use poptorch_ir::{LayerNorm, ReducedAxes, TensorId};
use poptorch_tensor::DType;

use super::heads::positions;
use crate::error::Result;
use crate::node::Node;
use crate::ops::Outputs;
use crate::tensor::element_type;

/// The default of the ops that ONNX Runtime made for BERT.
const BERT_EPSILON: f64 = 1e-12;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Layer,
    Rms,
}

#[derive(Clone, Copy)]
struct Norm {
    kind: Kind,
    axis: i64,
    epsilon: f64,
    /// The type of the statistics. They are computed in at least this, the input's type and `f32`.
    stash: DType,
}

pub(super) fn layer_norm(n: &mut Node) -> Outputs {
    let ([x, scale], bias, norm) = (n.operands()?, n.optional(2), Norm::read(n, Kind::Layer)?);
    let mut outputs = vec![norm.apply(n, x, scale, bias)?];
    if n.is_read(1) || n.is_read(2) {
        outputs.extend(norm.statistics(n, x)?);
    }
    Ok(outputs)
}

pub(super) fn rms_norm(n: &mut Node) -> Outputs {
    let ([x, scale], norm) = (n.operands()?, Norm::read(n, Kind::Rms)?);
    let mut outputs = vec![norm.apply(n, x, scale, None)?];
    if n.is_read(1) && n.proto.op_type() == "SimplifiedLayerNormalization" {
        outputs.push(norm.statistics(n, x)?[1]);
    }
    Ok(outputs)
}

pub(super) fn skip(n: &mut Node, kind: Kind) -> Outputs {
    let ([x, skip, scale], norm) = (n.operands()?, Norm::fused(n, kind)?);
    let (shift, bias) = if kind == Kind::Layer { (n.optional(3), n.optional(4)) } else { (None, n.optional(3)) };
    let sum = n.add(x, skip)?;
    let sum = bias.map_or(Ok(sum), |bias| n.add(sum, bias))?;
    let y = norm.apply(n, sum, scale, shift)?;
    let statistics = if n.is_read(1) || n.is_read(2) { norm.statistics(n, sum)? } else { vec![sum; 2] };
    Ok(vec![y, statistics[0], statistics[1], sum])
}

pub(super) fn embed(n: &mut Node) -> Outputs {
    let [ids, words, places, scale, shift] = [0, 2, 3, 5, 6].map(|at| n.required(at));
    let (ids, norm) = (ids?, Norm::fused(n, Kind::Layer)?);
    // It says only whether the second output is there.
    n.int("mask_index_type")?;
    let optional = [n.optional(7), n.optional(8)];
    let per_token = n.later([ids], optional, 2, |g, [ids], [mask, given]| {
        let [batch, length] = g.dims_of("input_ids", ids)?;
        let lengths = match mask {
            Some(mask) => {
                let one = g.number(1.0, mask);
                let is_word = g.equal(mask, one).and_then(|is_word| g.cast(is_word, DType::I32))?;
                g.reduce_sum(is_word, [1], ReducedAxes::Drop)?
            }
            None => g.zeros(DType::I32, [batch as i64])?,
        };
        Ok(vec![given.map_or_else(|| positions(g, &[length]), Ok)?, lengths])
    })?;
    let (words, places) = (n.gather(words?, ids, 0)?, n.gather(places?, per_token[0], 0)?);
    let mut sum = n.add(words, places)?;
    match (n.optional(1), n.optional(4)) {
        (Some(ids), Some(table)) => sum = n.gather(table, ids, 0).and_then(|segments| n.add(sum, segments))?,
        (None, None) => {}
        _ => return Err(n.invalid("has only one of segment_ids and segment_embedding")),
    }
    Ok(vec![norm.apply(n, sum, scale?, Some(shift?))?, per_token[1], sum])
}

impl Norm {
    fn read(n: &mut Node, kind: Kind) -> Result<Self> {
        let stash = element_type(n.int("stash_type")?.unwrap_or(1), n.proto.title())?;
        if !stash.is_float() {
            n.refuse(format!("the stash_type {stash}"));
        }
        Ok(Self { kind, axis: n.int("axis")?.unwrap_or(-1), epsilon: n.float("epsilon")?.unwrap_or(1e-5), stash })
    }

    fn fused(n: &mut Node, kind: Kind) -> Result<Self> {
        Ok(Self { kind, axis: -1, epsilon: n.float("epsilon")?.unwrap_or(BERT_EPSILON), stash: DType::F32 })
    }

    fn apply(self, n: &mut Node, x: TensorId, scale: TensorId, bias: Option<TensorId>) -> Result<TensorId> {
        let x = if self.stash == DType::F64 { n.cast(x, DType::F64)? } else { x };
        let norm = LayerNorm::default().first_axis(self.axis).epsilon(self.epsilon);
        Ok(match self.kind {
            Kind::Layer => n.layer_norm(x, Some(scale), bias, norm)?,
            Kind::Rms => n.rms_norm(x, Some(scale), norm)?,
        })
    }

    /// The mean and the inverse deviation, which keep the normalised axes with size 1.
    fn statistics(self, n: &mut Node, x: TensorId) -> Outputs {
        n.later([x], [], 2, move |g, [x], []| {
            let axes: Vec<_> = (g.axis(x, self.axis)? as i64..g.dims(x).rank() as i64).collect();
            let x = if self.stash == DType::F64 { g.in_type(x, DType::F64)? } else { g.widened(x)? };
            let mut mean = g.reduce_mean(x, &axes[..], ReducedAxes::Keep)?;
            if self.kind == Kind::Rms {
                let (dtype, shape) = (g.dtype(mean), g.shape(mean)?);
                mean = g.zeros(dtype, shape)?;
            }
            let squares = g.sub(x, mean).and_then(|centred| g.mul(centred, centred))?;
            let (variance, epsilon) =
                (g.reduce_mean(squares, &axes[..], ReducedAxes::Keep)?, g.number(self.epsilon, x));
            let inverse = g.add(variance, epsilon).and_then(|sum| g.sqrt(sum)).and_then(|root| g.reciprocal(root))?;
            Ok(vec![g.in_type(mean, self.stash)?, g.in_type(inverse, self.stash)?])
        })
    }
}

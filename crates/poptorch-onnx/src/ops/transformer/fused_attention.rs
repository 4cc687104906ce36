//! ONNX Runtime's `Attention` and `MultiHeadAttention`.

use poptorch_ir::{Attention, Composer, GraphError, ScoreStage, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::attention::{Window, attend};
use super::heads::{
    after, integer, join_heads, nonzero, pair, part, parts, per_sample, positions, refuse_flags, required_count,
    split_heads,
};
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs};

const NAMES: [&str; 3] = ["the query", "the key", "the value"];

pub(super) fn with_projection(n: &mut Node) -> Outputs {
    let ([x, weights], bias, optional) = (n.operands()?, n.optional(2), [3, 4, 5].map(|at| n.optional(at)));
    let product = n.matmul(x, weights)?;
    let packed = bias.map_or(Ok(product), |bias| n.add(product, bias))?;
    attend_projected(n, packed, optional)
}

/// What follows the projection. The `optional` operands are the mask, the past and the scores' bias.
pub(in crate::ops) fn attend_projected(n: &mut Node, packed: TensorId, optional: [Option<TensorId>; 3]) -> Outputs {
    let settings = Settings::read(n)?;
    refuse_flags(n, &["do_rotary", "past_present_share_buffer"])?;
    // It means nothing without `do_rotary`.
    n.int("rotary_embedding_dim")?;
    let sizes = n.ints("qkv_hidden_sizes")?.map(|sizes| {
        let sizes: Option<Vec<_>> = sizes.iter().map(|&size| usize::try_from(size).ok()).collect();
        sizes.and_then(|sizes| <[_; 3]>::try_from(sizes).ok()).ok_or_else(|| n.invalid("needs 3 `qkv_hidden_sizes`"))
    });
    let (sizes, gives_present) = (sizes.transpose()?, n.is_read(1));
    n.later([packed], optional, 1 + usize::from(gives_present), move |g, [packed], [mask, past, bias]| {
        let [.., hidden] = g.dims_of::<3>("the input", packed)?;
        let mut operands = parts(g, "the projected input", packed, sizes.unwrap_or([hidden / 3; 3]))?;
        for (x, what) in operands.iter_mut().zip(NAMES) {
            *x = split_heads(g, what, *x, settings.heads)?;
        }
        let [past_key, past_value] = [0, 1].map(|at| past.map(|past| pick(g, past, 0, at)).transpose());
        let outputs = settings.attend(g, operands, [mask, bias, past_key?, past_value?], None)?;
        if !gives_present {
            return Ok(vec![outputs[0]]);
        }
        let present = [g.unsqueeze(outputs[1], [0])?, g.unsqueeze(outputs[2], [0])?];
        Ok(vec![outputs[0], g.concat(&present, 0)?])
    })
}

pub(super) fn multi_head(n: &mut Node) -> Outputs {
    let (query, [past_key, past_value], settings) = (n.required(0)?, pair(n, 6)?, Settings::read(n)?);
    let [key, value, bias, mask, score_bias] = [1, 2, 3, 4, 5].map(|at| n.optional(at));
    let stage = n.is_read(3).then_some(ScoreStage::Masked);
    let optional = [key, value, bias, mask, score_bias, past_key, past_value];
    n.later([query], optional, 3 + usize::from(stage.is_some()), move |g, [query], [key, value, bias, rest @ ..]| {
        // Keys and values that come in heads are a cache, which has had its bias.
        let with_bias = if key.is_some_and(|key| g.dims(key).rank() == 4) { 1 } else { 3 };
        let mut operands = unpack(g, query, key, value, settings.heads)?;
        if let Some(bias) = bias {
            let widths = operands.map(|x| g.dims(x)[3]);
            let biases = parts(g, "the bias", bias, widths.map(|width| settings.heads.saturating_mul(width)))?;
            for at in 0..with_bias {
                let bias = g.reshaped(biases[at], &[settings.heads, 1, widths[at]])?;
                operands[at] = g.add(operands[at], bias)?;
            }
        }
        settings.attend(g, operands, rest, stage)
    })
}

/// The query, the key and the value as `[batch, heads, length, width]`, however they were packed.
fn unpack(
    g: &mut Composer,
    query: TensorId,
    key: Option<TensorId>,
    value: Option<TensorId>,
    heads: usize,
) -> Result<[TensorId; 3], GraphError> {
    let packed = |g: &mut Composer, x, at, of| match g.dims(x)[..] {
        [_, _, found, count, _] if (found, count) == (heads, of) => {
            pick(g, x, 3, at).and_then(|x| g.transpose(x, &[0, 2, 1, 3]))
        }
        _ => Err(g.refuse(format!("a packed input must be [batch, length, {heads}, {of}, width]"))),
    };
    let plain = |g: &mut Composer, x, at: usize| match g.dims(x).rank() {
        4 if at > 0 => Ok(x),
        _ => split_heads(g, NAMES[at], x, heads),
    };
    Ok(match (key, value) {
        (Some(key), Some(value)) => [plain(g, query, 0)?, plain(g, key, 1)?, plain(g, value, 2)?],
        (Some(both), None) => [plain(g, query, 0)?, packed(g, both, 0, 2)?, packed(g, both, 1, 2)?],
        (None, None) => [packed(g, query, 0, 3)?, packed(g, query, 1, 3)?, packed(g, query, 2, 3)?],
        (None, Some(_)) => return Err(g.refuse("it has a value but no key")),
    })
}

fn pick(g: &mut Composer, x: TensorId, axis: i64, at: usize) -> Built {
    part(g, x, axis, at..at + 1).and_then(|x| g.squeeze(x, [axis]))
}

struct Settings {
    heads: usize,
    attention: Attention,
    is_causal: bool,
    /// What is added to the score of a key that is padding.
    penalty: f64,
}

impl Settings {
    fn read(n: &mut Node) -> Result<Self> {
        Ok(Self {
            heads: required_count(n, "num_heads")?,
            attention: nonzero(n, "scale")?.into_iter().fold(Attention::default(), Attention::scale),
            is_causal: n.flag("unidirectional")?,
            penalty: n.float("mask_filter_value")?.unwrap_or(-10_000.0),
        })
    }

    /// The result, all the keys, all the values, and the scores if a `stage` is given.
    fn attend(
        &self,
        g: &mut Composer,
        [query, new_key, new_value]: [TensorId; 3],
        [padding, bias, past_key, past_value]: [Option<TensorId>; 4],
        stage: Option<ScoreStage>,
    ) -> Result<Vec<TensorId>, GraphError> {
        let (key, value) = (after(g, past_key, new_key)?, after(g, past_value, new_value)?);
        let ([batch, _, queries, _], keys) = (g.dims_of("the query", query)?, g.dims(key)[2]);
        let [zero, penalty, lowest] =
            [0.0, self.penalty, f32::MIN.into()].map(|value| g.constant(Tensor::scalar(DType::F32, value)));
        let mut mask = match padding {
            Some(padding) => Some(words(g, padding, batch, keys).and_then(|words| g.select(words, zero, penalty))?),
            None => None,
        };
        // A finite score, as in ONNX Runtime, decides what a query gives that sees only padding.
        if self.is_causal && queries > 1 {
            let cached = keys - g.dims(new_key)[2];
            let first = integer(g, cached as i64);
            let is_past = Window { before: None, after: Some(0) }.masks(g, first, queries, keys)?[0];
            mask = Some(g.select(is_past, mask.unwrap_or(zero), lowest)?);
        }
        let masks: Vec<_> = mask.into_iter().chain(bias).collect();
        let (y, scores) = attend(g, [query, key, value], &masks, self.attention.clone(), stage)?;
        Ok([join_heads(g, y)?, key, value].into_iter().chain(scores).collect())
    }
}

/// Which keys are not padding, from a mask of them, from their number, or from where they end and start.
fn words(g: &mut Composer, padding: TensorId, batch: usize, keys: usize) -> Built {
    let (dims, all, zero) = (g.dims(padding), positions(g, &[keys])?, g.number(0.0, padding));
    let bound = |g: &mut Composer, at: usize| {
        part(g, padding, 0, at * batch..(at + 1) * batch).and_then(|bound| per_sample(g, "the mask", bound, batch))
    };
    match dims[..] {
        [count] if count == batch || count == 3 * batch + 2 => bound(g, 0).and_then(|end| g.less(all, end)),
        [count] if count == 2 * batch => {
            let (end, start) = (bound(g, 0)?, bound(g, 1)?);
            let (is_early, is_late) = (g.less(all, end)?, g.less_equal(start, all)?);
            g.and(is_early, is_late)
        }
        [_, _] => g.less(zero, padding).and_then(|words| g.unsqueeze(words, [1, 2])),
        [_, _, _] => g.less(zero, padding).and_then(|words| g.unsqueeze(words, [1])),
        _ => Err(g.refuse(format!(
            "the mask has shape {dims}; give [batch], [2 * batch], [batch, keys] or [batch, queries, keys]"
        ))),
    }
}

//! The standard's attention.

use poptorch_ir::{Attention, Composer, GraphError, ScoreStage, TensorId};
use poptorch_tensor::DType;

use super::heads::{after, count, integer, join_heads, pair, per_sample, plus, positions, split_heads};
use crate::error::Result;
use crate::later::Late;
use crate::node::Node;
use crate::ops::{Built, Outputs};
use crate::tensor::element_type;

pub(super) fn attention(n: &mut Node) -> Outputs {
    let (operands, mask, [past_key, past_value]) = (n.operands()?, n.optional(3), pair(n, 4)?);
    let lengths = if n.opset >= 24 { n.optional(6) } else { None };
    if lengths.is_some() && past_key.is_some() {
        return Err(n.invalid("has both nonpad_kv_seqlen and past keys, which exclude each other"));
    }
    let settings = Settings::read(n)?;
    let outputs = 3 + usize::from(settings.stage.is_some());
    n.later(operands, [mask, past_key, past_value, lengths], outputs, move |g, operands, optional| {
        settings.compose(g, operands, optional)
    })
}

struct Settings {
    attention: Attention,
    /// The query's, then those of the key and the value.
    heads: [Option<usize>; 2],
    is_causal: bool,
    window: Window,
    precision: Option<DType>,
    stage: Option<ScoreStage>,
}

impl Settings {
    fn read(n: &mut Node) -> Result<Self> {
        let mut attention = n.float("scale")?.into_iter().fold(Attention::default(), Attention::scale);
        if let Some(cap) = n.float("softcap")?.filter(|&cap| cap > 0.0) {
            attention = attention.softcap(cap);
        }
        let stage = match n.int("qk_matmul_output_mode")?.unwrap_or(0) {
            0 => ScoreStage::Scaled,
            1 => ScoreStage::Capped,
            2 => ScoreStage::Masked,
            3 => ScoreStage::Probabilities,
            other => {
                n.refuse(format!("qk_matmul_output_mode={other}"));
                ScoreStage::Scaled
            }
        };
        let window = match n.opset {
            ..25 => Window::default(),
            _ => Window { before: reach(n, "left_window_size")?, after: reach(n, "right_window_size")? },
        };
        Ok(Self {
            attention,
            heads: [count(n, "q_num_heads")?, count(n, "kv_num_heads")?],
            is_causal: n.flag("is_causal")?,
            window,
            precision: softmax_precision(n)?,
            stage: n.is_read(3).then_some(stage),
        })
    }

    fn compose(&self, g: &mut Composer, mut operands: [TensorId; 3], optional: [Option<TensorId>; 4]) -> Late {
        let [mask, past_key, past_value, lengths] = optional;
        let (is_packed, dtype) = (g.dims(operands[0]).rank() == 3, g.dtype(operands[0]));
        for ((x, what), heads) in operands.iter_mut().zip(["Q", "K", "V"]).zip([0, 1, 1].map(|at| self.heads[at])) {
            match heads {
                Some(heads) if is_packed => *x = split_heads(g, what, *x, heads)?,
                None if is_packed => return Err(g.refuse("inputs of 3 axes need `q_num_heads` and `kv_num_heads`")),
                _ => _ = g.dims_of::<4>(what, *x)?,
            }
        }
        let [mut query, new_key, new_value] = operands;
        let (key, value) = (after(g, past_key, new_key)?, after(g, past_value, new_value)?);
        let ([batch, _, queries, _], keys) = (g.dims_of("Q", query)?, g.dims(key)[2]);
        let (mut attention, mut window, cached) = (self.attention.clone(), self.window, keys - g.dims(new_key)[2]);
        let mut masks = Vec::from_iter(mask.map(|mask| padded(g, mask, keys)).transpose()?);
        let first = match lengths {
            Some(lengths) => {
                let (lengths, all) = (per_sample(g, "nonpad_kv_seqlen", lengths, batch)?, positions(g, &[keys])?);
                masks.push(g.less(all, lengths)?);
                window.after = if self.is_causal { Some(0) } else { window.after };
                plus(g, lengths, -(queries as i64))?
            }
            None => {
                attention = if self.is_causal { attention.causal(cached as i64) } else { attention };
                integer(g, cached as i64)
            }
        };
        masks.extend(window.masks(g, first, queries, keys)?);
        if self.precision == Some(DType::F64) {
            query = g.in_type(query, DType::F64)?;
        }
        let (y, scores) = attend(g, [query, key, value], &masks, attention, self.stage)?;
        let y = if is_packed { join_heads(g, y)? } else { y };
        let scores = scores.map(|scores| g.in_type(scores, dtype)).transpose()?;
        Ok([g.in_type(y, dtype)?, key, value].into_iter().chain(scores).collect())
    }
}

/// Attention, with its scores if a `stage` is given.
pub(super) fn attend(
    g: &mut Composer,
    operands: [TensorId; 3],
    masks: &[TensorId],
    attention: Attention,
    stage: Option<ScoreStage>,
) -> Result<(TensorId, Option<TensorId>), GraphError> {
    match stage {
        Some(stage) => g.attention_with_scores(operands, masks, attention, stage).map(|(y, scores)| (y, Some(scores))),
        None => Ok((g.attention(operands, masks, attention)?, None)),
    }
}

pub(super) fn softmax_precision(n: &mut Node) -> Result<Option<DType>> {
    let precision = n.int("softmax_precision")?.map(|code| element_type(code, n.proto.title())).transpose()?;
    if let Some(dtype) = precision.filter(|dtype| !dtype.is_float()) {
        n.refuse(format!("the softmax_precision {dtype}"));
    }
    Ok(precision)
}

/// A window's size, where -1 is no bound.
pub(super) fn reach(n: &mut Node, name: &'static str) -> Result<Option<i64>> {
    match n.int(name)?.unwrap_or(-1) {
        -1 => Ok(None),
        // No sequence is longer, and a position plus this cannot overflow.
        size @ 0.. => Ok(Some(size.min(i64::MAX / 2))),
        _ => Err(n.invalid(format!("has a `{name}` below -1"))),
    }
}

/// How many keys a query sees on each side of its own position.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    pub(super) before: Option<i64>,
    pub(super) after: Option<i64>,
}

impl Window {
    /// A mask for each bound, given the position of the `first` query.
    pub(super) fn masks(self, g: &mut Composer, first: TensorId, queries: usize, keys: usize) -> Late {
        let mut masks = Vec::new();
        for (reach, is_upper) in [(self.before.map(|before| -before), false), (self.after, true)] {
            let Some(reach) = reach else { continue };
            let (steps, all) = (positions(g, &[queries, 1])?, positions(g, &[keys])?);
            let bound = plus(g, first, reach).and_then(|first| g.add(first, steps))?;
            masks.push(if is_upper { g.less_equal(all, bound)? } else { g.less_equal(bound, all)? });
        }
        Ok(masks)
    }
}

/// A mask that is shorter than the keys hides the rest.
fn padded(g: &mut Composer, mask: TensorId, keys: usize) -> Built {
    let mut shape: Vec<_> = g.dims(mask).iter().map(|&size| size as i64).collect();
    match shape.last_mut() {
        Some(last) if *last < keys as i64 => *last = keys as i64 - *last,
        _ => return Ok(mask),
    }
    let is_boolean = g.dtype(mask) == DType::Bool;
    let mask = if is_boolean || g.dtype(mask).is_float() { mask } else { g.cast(mask, DType::F32)? };
    let hidden = g.number(if is_boolean { 0.0 } else { f64::NEG_INFINITY }, mask);
    let rest = g.expand(hidden, &shape[..])?;
    g.concat(&[mask, rest], -1)
}

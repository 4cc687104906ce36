//! ONNX Runtime's `GroupQueryAttention`, whose cache may be filled to another length in each sample.

use poptorch_ir::{Attention, Composer, GraphError, LayerNorm, TensorId};
use poptorch_tensor::DType;

use super::attention::{Window, reach};
use super::heads::{
    integer, join_heads, nonzero, pair, part, parts, per_sample, plus, positions, refuse_flags, required_count,
    split_heads,
};
use super::rotary::{Pairs, rotate};
use crate::error::Result;
use crate::later::Late;
use crate::node::Node;
use crate::ops::{Built, Outputs};

pub(super) fn attention(n: &mut Node) -> Outputs {
    let (required, settings) = ([n.required(0)?, n.required(5)?, n.required(6)?], Settings::read(n)?);
    let ([key, value], [past_key, past_value], [cos, sin]) = (pair(n, 1)?, pair(n, 3)?, pair(n, 7)?);
    let ([ids, bias, sink], [query_scale, key_scale]) = ([9, 10, 11].map(|at| n.optional(at)), pair(n, 14)?);
    if settings.rotary.is_some() && cos.is_none() {
        return Err(n.invalid("has `do_rotary` but no cos_cache"));
    }
    for (at, what) in [(12, "k_scale"), (13, "v_scale")] {
        if n.optional(at).is_some() {
            n.refuse(format!("a quantised cache ({what})"));
        }
    }
    let optional = [key, value, past_key, past_value, cos, sin, ids, bias, sink, query_scale, key_scale];
    n.later(required, optional, 3, move |g, required, optional| settings.compose(g, required, optional))
}

struct Settings {
    heads: usize,
    shared_heads: usize,
    attention: Attention,
    window: Window,
    rotary: Option<Pairs>,
    is_smooth: bool,
    /// Of the norms of the query and the key.
    epsilons: [f64; 2],
}

impl Settings {
    fn read(n: &mut Node) -> Result<Self> {
        refuse_flags(n, &["sliding_window_cache", "kv_cache_bit_width", "qk_output"])?;
        n.choice("k_quant_type", &["NONE"])?;
        n.choice("v_quant_type", &["NONE"])?;
        let attention = nonzero(n, "scale")?.into_iter().fold(Attention::default(), Attention::scale);
        let (pairs, epsilon) = (Pairs::read(n, "rotary_interleaved")?, n.float("qk_norm_epsilon")?.unwrap_or(1e-6));
        // The window's size counts the query's own position.
        let before = reach(n, "local_window_size")?.map(|size| size - 1);
        Ok(Self {
            heads: required_count(n, "num_heads")?,
            shared_heads: required_count(n, "kv_num_heads")?,
            attention: n.float("softcap")?.into_iter().filter(|&cap| cap > 0.0).fold(attention, Attention::softcap),
            window: Window { before, after: n.flag_or_true("causal")?.then_some(0) },
            rotary: n.flag("do_rotary")?.then_some(pairs),
            // ONNX Runtime's own default is -1.
            is_smooth: n.int("smooth_softmax")? != Some(-1) && n.flag("smooth_softmax")?,
            epsilons: [n.float("q_norm_epsilon")?.unwrap_or(epsilon), n.float("k_norm_epsilon")?.unwrap_or(epsilon)],
        })
    }

    fn compose(&self, g: &mut Composer, [query, last, total]: [TensorId; 3], optional: [Option<TensorId>; 11]) -> Late {
        let [key, value, past_key, past_value, cos, sin, ids, bias, sink, scales @ ..] = optional;
        let mut operands = self.unpack(g, query, key.zip(value))?;
        let [batch, _, queries, _] = g.dims_of("the query", operands[0])?;
        let total = match g.known_ints("total_sequence_length", total)?[..] {
            [total] if total >= queries as i64 => total as usize,
            _ => return Err(g.refuse(format!("total_sequence_length must be one number, at least {queries}"))),
        };
        let room = past_key.map_or(Ok([0; 4]), |past| g.dims_of("past_key", past))?[2];
        if total > room + queries {
            return Err(g.refuse(format!("total_sequence_length is {total}, but there are {} keys", room + queries)));
        }
        let lengths = per_sample(g, "seqlens_k", last, batch).and_then(|last| plus(g, last, 1))?;
        let lengths = checked(g, lengths, if total == queries { 0 } else { queries }, total)?;
        // A first prompt is padded on the right, and ignores the cache.
        let cached = if total == queries { integer(g, 0) } else { plus(g, lengths, -(queries as i64))? };
        let angles = match (self.rotary, cos.zip(sin)) {
            (Some(pairs), Some((cos, sin))) => {
                let ids = ids.map_or_else(|| token_positions(g, cached, queries), Ok)?;
                Some((pairs, [g.gather(cos, ids, 0)?, g.gather(sin, ids, 0)?]))
            }
            _ => None,
        };
        for ((x, scale), epsilon) in operands.iter_mut().zip(scales).zip(self.epsilons) {
            if scale.is_some() {
                *x = g.rms_norm(*x, scale, LayerNorm::default().epsilon(epsilon))?;
            }
            *x = angles.map_or(Ok(*x), |(pairs, angles)| rotate(g, *x, angles, pairs))?;
        }
        let keys = total.max(room);
        let present_key = written(g, past_key, operands[1], cached, keys)?;
        let present_value = written(g, past_value, operands[2], cached, keys)?;
        let (mut key, mut value) = (part(g, present_key, 2, 0..total)?, part(g, present_value, 2, 0..total)?);
        let (mut masks, all) = (self.window.masks(g, cached, queries, total)?, positions(g, &[total])?);
        masks.push(g.less(all, lengths)?);
        masks.extend(bias.map(|bias| part(g, bias, -1, 0..total)).transpose()?);
        if sink.is_some() || self.is_smooth {
            // A sink is one more key, with a score of its own and a value of zero.
            [key, value] = [g.pad(key, ONE_MORE_KEY)?, g.pad(value, ONE_MORE_KEY)?];
            masks = with_sink(g, &masks, sink, total)?;
        }
        let y = g.attention([operands[0], key, value], &masks, self.attention.clone())?;
        Ok(vec![join_heads(g, y)?, present_key, present_value])
    }

    fn unpack(
        &self,
        g: &mut Composer,
        query: TensorId,
        others: Option<(TensorId, TensorId)>,
    ) -> Result<[TensorId; 3], GraphError> {
        let (heads, shared) = (self.heads, self.shared_heads);
        let [query, key, value] = match others {
            Some((key, value)) => [query, key, value],
            None => {
                let width = g.dims_of::<3>("the query", query)?[2] / heads.saturating_add(shared.saturating_mul(2));
                parts(g, "the packed query", query, [heads * width, shared * width, shared * width])?
            }
        };
        let (query, key) = (split_heads(g, "the query", query, heads)?, split_heads(g, "the key", key, shared)?);
        if g.dims(key)[2] != g.dims(query)[2] {
            return Err(g.refuse("the key and the query must have the same length"));
        }
        Ok([query, key, split_heads(g, "the value", value, shared)?])
    }
}

const ONE_MORE_KEY: [i64; 8] = [0, 0, 0, 0, 0, 0, 1, 0];

/// The `lengths`, of which one outside `least..=most` stops the step as an index out of range.
fn checked(g: &mut Composer, lengths: TensorId, least: usize, most: usize) -> Built {
    let (valid, least, beyond) = (positions(g, &[most + 1])?, integer(g, least as i64), integer(g, most as i64 + 1));
    let index = g.less(lengths, least).and_then(|is_short| g.select(is_short, beyond, lengths))?;
    g.gather(valid, index, 0)
}

/// The position of each of `length` tokens, `[batch, length]`, after those that are `cached`.
fn token_positions(g: &mut Composer, cached: TensorId, length: usize) -> Built {
    let samples = g.dims(cached).elements();
    let (first, steps) = (g.reshaped(cached, &[samples, 1])?, positions(g, &[length])?);
    g.add(first, steps)
}

/// A cache of `length` places: each sample's `cached` entries of the `past`, then the `new` ones, then zeros.
fn written(g: &mut Composer, past: Option<TensorId>, new: TensorId, cached: TensorId, length: usize) -> Built {
    let [batch, heads, added, width] = g.dims_of("the key", new)?;
    let Some(past) = past else { return Ok(new) };
    let room = g.dims_of::<4>("the cache", past)?[2];
    let rows = g.concat(&[past, new], 2).and_then(|both| g.pad(both, ONE_MORE_KEY))?;
    let (each, places) = (room + added + 1, positions(g, &[length])?);
    let (is_old, zero_row) = (g.less(places, cached)?, integer(g, each as i64 - 1));
    let late = g.sub(places, cached).and_then(|since| plus(g, since, room as i64))?;
    let source = g.select(is_old, places, late).and_then(|source| g.min(source, zero_row))?;
    let (run, stride) = (positions(g, &[batch, heads, 1, 1])?, integer(g, each as i64));
    let source = g.mul(run, stride).and_then(|start| g.add(start, source))?;
    let (rows, source) =
        (g.reshaped(rows, &[batch * heads * each, width])?, g.reshaped(source, &[batch, heads, length])?);
    g.gather(rows, source, 0)
}

/// The `masks` of so many `keys`, extended to a last key that every query sees with the score of its head's `sink`.
fn with_sink(g: &mut Composer, masks: &[TensorId], sink: Option<TensorId>, keys: usize) -> Late {
    let (all, count) = (positions(g, &[keys + 1])?, integer(g, keys as i64));
    let (is_sink, mut extended) = (g.equal(all, count)?, Vec::new());
    for &mask in masks {
        let mut amounts = vec![0; 2 * g.dims(mask).rank()];
        amounts.last_mut().into_iter().for_each(|last| *last = 1);
        let longer = g.pad(mask, &amounts[..])?;
        extended.push(if g.dtype(mask) == DType::Bool { g.or(longer, is_sink)? } else { longer });
    }
    if let Some(sink) = sink {
        let (heads, dtype) = (g.dims(sink).elements(), g.dtype(sink));
        let (sink, place) = (g.reshaped(sink, &[heads, 1, 1])?, g.in_type(is_sink, dtype)?);
        extended.push(g.mul(sink, place)?);
    }
    Ok(extended)
}

//! The layers that carry a state from token to token: linear attention, and the convolution in front of it.
//!
//! Linear attention goes through a sequence in chunks. Within one, a token's update depends linearly on those before
//! it, so all are found by solving one triangular system, and only the state passes from chunk to chunk.

use poptorch_ir::{Composer, Conv, GraphError, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::activations::swish;
use super::heads::{check_dims, count, join_heads, nonzero, part, required_count, split_heads};
use crate::later::Late;
use crate::node::Node;
use crate::ops::{Built, Outputs};

/// Tokens in a chunk. A decay for each feature makes a chunk's tables as many times larger as there are features.
const CHUNK: usize = 64;
const CHUNK_WITH_DECAY_PER_FEATURE: usize = 16;

/// The exponential of this is 0 in `f32`. Unlike minus infinity, it can be added and taken away again.
const FASTEST_DECAY: f64 = -200.0;

pub(super) fn causal_conv(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(2), n.optional(3)]);
    let is_gated = n.choice("activation", &["none", "silu", "swish"])? != "none";
    let dilation = if n.opset >= 29 { n.int("dilation")?.unwrap_or(1) } else { 1 };
    let dilation = usize::try_from(dilation).ok().filter(|&dilation| dilation > 0);
    let dilation = dilation.ok_or_else(|| n.invalid("needs a positive `dilation`"))?;
    n.later(operands, optional, 2, move |g, [x, filters], [bias, past]| {
        let ([batch, channels, length], [.., taps]) =
            (g.dims_of("the input", x)?, g.dims_of::<3>("the weight", filters)?);
        let history = taps.checked_sub(1).and_then(|gaps| i64::try_from(gaps.checked_mul(dilation)?).ok());
        let history = history.ok_or_else(|| g.refuse(format!("it cannot have {taps} taps, {dilation} apart")))?;
        let whole = match past {
            Some(past) => {
                check_dims(g, "past_state", past, &[batch, channels, history as usize])?;
                g.concat(&[past, x], 2)?
            }
            None => g.pad(x, [0, 0, history, 0, 0, 0])?,
        };
        let present = part(g, whole, 2, length..usize::MAX)?;
        if length == 0 || channels == 0 {
            return Ok(vec![x, present]);
        }
        let (whole, filters, bias) = (g.widened(whole)?, g.widened(filters)?, bias.map(|bias| g.widened(bias)));
        let y = g.conv(whole, filters, bias.transpose()?, Conv::default().dilations(&[dilation]).groups(channels))?;
        let (y, dtype) = (if is_gated { swish(g, y, 1.0)? } else { y }, g.dtype(x));
        Ok(vec![g.in_type(y, dtype)?, present])
    })
}

pub(super) fn linear_attention(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [3, 4, 5].map(|at| n.optional(at)));
    let rule = n.choice("update_rule", &["gated_delta", "gated", "delta", "linear"])?;
    for (given, what, is_needed) in
        [(optional[1], "decay", rule.contains("gated")), (optional[2], "beta", rule.contains("delta"))]
    {
        if given.is_some() != is_needed {
            let verb = if is_needed { "lacks" } else { "cannot take" };
            return Err(n.invalid(format!("{verb} the input `{what}` under the update_rule {rule}")));
        }
    }
    // It is a hint that changes no result.
    n.int("chunk_size")?;
    let (query_heads, key_heads) = (required_count(n, "q_num_heads")?, required_count(n, "kv_num_heads")?);
    let value_heads = if n.opset >= 29 { count(n, "v_num_heads")? } else { None };
    if value_heads.map_or(query_heads % key_heads != 0, |heads| heads % key_heads != 0 || query_heads != key_heads) {
        return Err(n.invalid("has head counts that are not multiples of `kv_num_heads`, in the query or in the value"));
    }
    let heads = [query_heads, key_heads, value_heads.unwrap_or(key_heads)];
    let layer = Linear { heads, scale: nonzero(n, "scale")?, gives_states: n.opset >= 29 && n.is_read(2) };
    n.later(operands, optional, 2 + usize::from(layer.gives_states), move |g, x, optional| {
        layer.compose(g, x, optional)
    })
}

struct Linear {
    /// Those of the query, the key and the value.
    heads: [usize; 3],
    scale: Option<f64>,
    gives_states: bool,
}

impl Linear {
    fn compose(&self, g: &mut Composer, operands: [TensorId; 3], [past, decay, beta]: [Option<TensorId>; 3]) -> Late {
        let ([batch, length, hidden], [query_heads, _, heads]) = (g.dims_of("the query", operands[0])?, self.heads);
        let (dtype, state_type) = (g.dtype(operands[0]), g.dtype(past.unwrap_or(operands[0])));
        let (depth, width) = (hidden / query_heads, g.dims_of::<3>("the value", operands[2])?[2] / heads);
        let state_dims = [batch, heads, depth, width];
        let initial = match past {
            Some(past) => check_dims(g, "past_state", past, &state_dims).map(|()| past)?,
            None => zeros(g, state_type, &state_dims)?,
        };
        if length == 0 {
            let y = zeros(g, dtype, &[batch, 0, heads.max(query_heads) * width])?;
            let states = zeros(g, state_type, &[batch, 0, heads, depth, width])?;
            return Ok([y, initial].into_iter().chain(self.gives_states.then_some(states)).collect());
        }
        let most = match decay {
            _ if self.gives_states => 1,
            Some(decay) if g.dims(decay).last() != Some(&heads) => CHUNK_WITH_DECAY_PER_FEATURE,
            _ => CHUNK,
        };
        let layout = Layout { batch, length, heads, size: most.min(length.next_power_of_two()) };
        let query = layout.chunks(g, "the query", operands[0], query_heads)?;
        let query = g.times(query, self.scale.unwrap_or(1.0 / (depth as f64).sqrt()))?;
        let (key, value) = (
            layout.chunks(g, "the key", operands[1], self.heads[1])?,
            layout.chunks(g, "the value", operands[2], heads)?,
        );
        let decay = decay.map(|decay| layout.chunks(g, "decay", decay, heads)).transpose()?;
        let beta_heads = if beta.is_some_and(|beta| g.dims(beta).last() == Some(&1)) { 1 } else { heads };
        let beta = beta.map(|beta| layout.chunks(g, "beta", beta, beta_heads)).transpose()?;
        if beta.is_some_and(|beta| g.dims(beta)[5] != 1) {
            return Err(g.refuse(format!("beta must have 1 or {heads} rates for each token")));
        }
        let chunks = Chunks::new(g, [query, key, value], decay, beta)?;

        let wide = g.widened(initial).and_then(|state| g.cast_like(state, query))?;
        let (mut state, mut results, mut states) = (g.unsqueeze(wide, [2, 3])?, Vec::new(), Vec::new());
        g.check_unrolled(length.div_ceil(layout.size), "chunks")?;
        for at in 0..length.div_ceil(layout.size) {
            results.push(chunks.step(g, at, &mut state)?);
            states.push(state);
        }
        let y = g.concat(&results, 3)?;
        let y = g.reshaped(y, &[batch, heads.max(query_heads), results.len() * layout.size, width])?;
        let y = part(g, y, 2, 0..length).and_then(|y| join_heads(g, y))?;
        let present = g.reshaped(state, &state_dims)?;
        let mut outputs = vec![g.in_type(y, dtype)?, g.in_type(present, state_type)?];
        if self.gives_states {
            let states = g.concat(&states, 3).and_then(|states| g.squeeze(states, [2]))?;
            outputs.push(g.transpose(states, &[0, 2, 1, 3, 4]).and_then(|states| g.in_type(states, state_type))?);
        }
        Ok(outputs)
    }
}

fn zeros(g: &mut Composer, dtype: DType, dims: &[usize]) -> Built {
    g.zeros(dtype, &dims.iter().map(|&size| size as i64).collect::<Vec<_>>()[..])
}

struct Layout {
    batch: usize,
    length: usize,
    /// Those of the state.
    heads: usize,
    size: usize,
}

impl Layout {
    /// `x`, which has so many `heads`, as `[batch, state's heads, heads for each, chunks, size, width]`. The tokens
    /// that fill the last chunk are zeros, which leave the state as it is.
    fn chunks(&self, g: &mut Composer, what: &str, x: TensorId, heads: usize) -> Built {
        let [.., hidden] = g.dims_of::<3>(what, x)?;
        check_dims(g, what, x, &[self.batch, self.length, hidden])?;
        let (count, width) = (self.length.div_ceil(self.size), hidden / heads);
        let mut x = g.widened(x).and_then(|x| split_heads(g, what, x, heads))?;
        x = g.pad(x, [0, 0, 0, 0, 0, 0, (count * self.size - self.length) as i64, 0])?;
        if heads < self.heads {
            x = g.unsqueeze(x, [2]).and_then(|x| g.expand(x, [(self.heads / heads) as i64, 1, 1]))?;
        }
        g.reshaped(x, &[self.batch, self.heads, heads.div_ceil(self.heads), count, self.size, width])
    }
}

/// All that can be computed for every chunk at once. With `S` the state before a chunk, its tokens' updates are
/// `U = updates - recalls·S`, its results `queries·S + mixes·U`, and the state after it `keeps*S + keys·U`.
struct Chunks {
    updates: TensorId,
    recalls: Option<TensorId>,
    queries: TensorId,
    mixes: TensorId,
    keeps: Option<TensorId>,
    keys: TensorId,
}

const SWAP: [i64; 6] = [0, 1, 2, 3, 5, 4];

impl Chunks {
    fn new(
        g: &mut Composer,
        [query, key, value]: [TensorId; 3],
        decay: Option<TensorId>,
        beta: Option<TensorId>,
    ) -> Result<Self, GraphError> {
        let decay = decay.map(|decay| Decay::new(g, decay)).transpose()?;
        let weighted = |g: &mut Composer, x, factor: Option<TensorId>| factor.map_or(Ok(x), |factor| g.mul(x, factor));
        let (since_start, between) = (decay.map(|decay| decay.since_start), decay.map(|decay| decay.between));
        let (mut updates, mut recalls) = (value, None);
        if let Some(beta) = beta {
            let overlaps = affinities(g, key, key, between).and_then(|overlaps| g.mul(overlaps, beta))?;
            let (solver, faded) = (unit_triangular_inverse(g, overlaps)?, weighted(g, key, since_start)?);
            updates = g.mul(value, beta).and_then(|value| g.matmul(solver, value))?;
            recalls = Some(g.mul(faded, beta).and_then(|key| g.matmul(solver, key))?);
        }
        let mixes = affinities(g, query, key, between).and_then(|all| only(g, all, |row, column| column <= row))?;
        let keys = weighted(g, key, decay.map(|decay| decay.until_end)).and_then(|keys| g.transpose(keys, &SWAP))?;
        let keeps = decay.map(|decay| g.transpose(decay.whole, &SWAP)).transpose()?;
        Ok(Self { updates, recalls, queries: weighted(g, query, since_start)?, mixes, keeps, keys })
    }

    /// The results of chunk number `at`, which also moves the `state` on.
    fn step(&self, g: &mut Composer, at: usize, state: &mut TensorId) -> Built {
        let chunk = |g: &mut Composer, x| part(g, x, 3, at..at + 1);
        let product = |g: &mut Composer, x, by| chunk(g, x).and_then(|x| g.matmul(x, by));
        let mut updates = chunk(g, self.updates)?;
        if let Some(recalls) = self.recalls {
            updates = product(g, recalls, *state).and_then(|recalled| g.sub(updates, recalled))?;
        }
        let (old, new) = (product(g, self.queries, *state)?, product(g, self.mixes, updates)?);
        let kept = self.keeps.map_or(Ok(*state), |keeps| chunk(g, keeps).and_then(|keeps| g.mul(keeps, *state)))?;
        *state = product(g, self.keys, updates).and_then(|added| g.add(kept, added))?;
        g.add(old, new)
    }
}

/// What is left of the state over stretches of a chunk. Each is the exponential of a sum, so none overflows.
#[derive(Clone, Copy)]
struct Decay {
    since_start: TensorId,
    until_end: TensorId,
    whole: TensorId,
    /// From one token to a later one: `[…, later, earlier, features]`.
    between: TensorId,
}

impl Decay {
    fn new(g: &mut Composer, rates: TensorId) -> Result<Self, GraphError> {
        let (dtype, size, fastest) = (g.dtype(rates), g.dims(rates)[4], g.number(FASTEST_DECAY, rates));
        // Differences of long sums need the precision.
        let rates = g.max(rates, fastest).and_then(|rates| g.cast(rates, DType::F64))?;
        let up_to = table(g, size, |row, column| column <= row)?;
        let totals = g.cast(up_to, DType::F64).and_then(|up_to| g.matmul(up_to, rates))?;
        let whole = part(g, totals, 4, size - 1..size)?;
        let (later, earlier) = (g.unsqueeze(totals, [5])?, g.unsqueeze(totals, [4])?);
        let (is_forwards, zero) = (g.unsqueeze(up_to, [2])?, g.number(0.0, totals));
        let between = g.sub(later, earlier).and_then(|between| g.select(is_forwards, between, zero))?;
        let sums = [totals, g.sub(whole, totals)?, whole, between];
        let [since_start, until_end, whole, between] = sums.map(|sum| g.in_type(sum, dtype).and_then(|sum| g.exp(sum)));
        Ok(Self { since_start: since_start?, until_end: until_end?, whole: whole?, between: between? })
    }
}

/// The product of each row of `later` with each `key` of its chunk, as that has faded `between` the two.
fn affinities(g: &mut Composer, later: TensorId, key: TensorId, between: Option<TensorId>) -> Built {
    if let Some(between) = between.filter(|&between| g.dims(between)[6] != 1) {
        let (later, key) = (g.unsqueeze(later, [5])?, g.unsqueeze(key, [4])?);
        let terms = g.mul(key, between).and_then(|faded| g.mul(later, faded))?;
        return g.reduce_sum(terms, [6], ReducedAxes::Drop);
    }
    let products = g.transpose(key, &SWAP).and_then(|key| g.matmul(later, key))?;
    between.map_or(Ok(products), |between| g.squeeze(between, [6]).and_then(|between| g.mul(products, between)))
}

/// The inverse of the identity plus what lies below the diagonal of `x`, whose size is a power of two.
///
/// Each round joins the inverses of pairs of diagonal blocks, which is as stable as substitution.
fn unit_triangular_inverse(g: &mut Composer, x: TensorId) -> Built {
    let size = g.dims(x)[5];
    let mut inverse = table(g, size, |row, column| row == column).and_then(|identity| g.cast_like(identity, x))?;
    for level in 0..size.ilog2() {
        let corners = only(g, x, |row, column| row > column && (row ^ column) >> level == 1)?;
        let correction = g.matmul(inverse, corners).and_then(|left| g.matmul(left, inverse))?;
        inverse = g.sub(inverse, correction)?;
    }
    Ok(inverse)
}

/// The square matrices `x` with zeros where `keep` is false.
fn only(g: &mut Composer, x: TensorId, keep: impl Fn(usize, usize) -> bool) -> Built {
    let (size, zero) = (g.dims(x)[5], g.number(0.0, x));
    table(g, size, keep).and_then(|keep| g.select(keep, x, zero))
}

fn table(g: &mut Composer, size: usize, holds: impl Fn(usize, usize) -> bool) -> Built {
    g.check_table(&[size, size])?;
    let values: Vec<_> = (0..size * size).map(|at| u8::from(holds(at / size, at % size))).collect();
    let values = g.constant(Tensor::new([size, size], &values)?);
    g.cast(values, DType::Bool)
}

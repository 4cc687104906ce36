//! Scaled dot-product attention.

use poptorch_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, Op, ReducedAxes, TensorId};

type Built = Result<TensorId, GraphError>;

impl Builder {
    /// `softmax(query · keyᵀ * scale + masks) · value`, for `query` `[…, heads, queries, width]`, `key`
    /// `[…, heads, keys, width]` and `value` `[…, heads, keys, any]`.
    ///
    /// Leading axes broadcast. `key` and `value` may have fewer heads, each of which then serves a run of the query's.
    /// Each mask broadcasts to `[…, heads, queries, keys]`: a boolean one is true where a query may see a key, and any
    /// other is added to the scores. A query that may see no key gives zeros. It works in `f32` at least, and the
    /// result has the type of `query`.
    pub fn attention(&mut self, operands: [TensorId; 3], masks: &[TensorId], attention: Attention) -> Built {
        self.apply(attention, &[&operands[..], masks].concat())
    }

    /// The result of [`attention`](Self::attention), and its `[…, heads, queries, keys]` scores as they are at `stage`.
    pub fn attention_with_scores(
        &mut self,
        operands: [TensorId; 3],
        masks: &[TensorId],
        attention: Attention,
        stage: ScoreStage,
    ) -> Result<(TensorId, TensorId), GraphError> {
        let op = Op(Attention { scores: Some(stage), ..attention }.into());
        let outputs = self.apply_many(op, &[&operands[..], masks].concat())?;
        Ok((outputs[0], outputs[1]))
    }
}

/// How far along attention's scores are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScoreStage {
    /// The scaled products of queries and keys.
    Scaled,
    /// After the soft cap.
    Capped,
    /// After the masks.
    Masked,
    /// After the softmax.
    Probabilities,
}

/// The settings of [`Builder::attention`]. By default: a scale of `1 / sqrt(width)`, no cap, and every key in sight.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Attention {
    #[serde(skip_serializing_if = "Option::is_none")]
    scale: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    softcap: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    causal: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scores: Option<ScoreStage>,
    /// The score that boolean masks leave where they are false, if it is finite. They then apply before the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hidden_score: Option<f64>,
    /// Whether it stands for ops that were written out. Its keys are then `[…, width, keys]`, and its result has
    /// the type of the values.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_spelt_out: bool,
    /// Whether a query that may see no key gives NaN, as a softmax that was written out does.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) blind_is_nan: bool,
}

impl Attention {
    /// What the products of queries and keys are multiplied by.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Squeezes the scores, before they are masked, to `cap * tanh(score / cap)`.
    pub fn softcap(self, cap: f64) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Lets query `i` see only the keys up to `i + offset`. The offset is the number of cached keys; PyTorch's is 0.
    pub fn causal(self, offset: i64) -> Self {
        Self { causal: Some(offset), ..self }
    }

    /// The scores with the masks applied, and which queries may see no key, if there can be any.
    fn masked(
        &self,
        g: &mut Composer,
        mut scores: TensorId,
        masks: &[TensorId],
    ) -> Result<(TensorId, Option<TensorId>), GraphError> {
        let (zero, hidden) = (g.number(0.0, scores), g.number(self.hidden_score.unwrap_or(f64::NEG_INFINITY), scores));
        let causal = self.causal.map(|offset| causal_mask(g, scores, offset)).transpose()?;
        let mut bias = None;
        for &mask in masks.iter().chain(&causal) {
            let term = match g.dtype(mask) {
                DType::Bool if self.hidden_score.is_some() => {
                    scores = g.select(mask, scores, hidden)?;
                    continue;
                }
                DType::Bool => g.select(mask, zero, hidden)?,
                _ => g.in_type(mask, g.dtype(scores))?,
            };
            bias = Some(bias.map_or(Ok(term), |bias| g.add(bias, term))?);
        }
        let Some(bias) = bias else { return Ok((scores, None)) };
        let all_see = masks.is_empty() && self.causal >= Some(0);
        let blind = match self.blind_is_nan || all_see || g.dims(bias).elements() == 0 {
            true => None,
            false => Some(blind_queries(g, bias)?),
        };
        Ok((g.add(scores, bias)?, blind))
    }
}

impl Composite for Attention {
    fn output_count(&self) -> usize {
        1 + usize::from(self.scores.is_some())
    }

    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let Some((&[query, key, value], masks)) = inputs.split_first_chunk() else {
            return Err(g.refuse("it needs a query, a key and a value"));
        };
        let operands = [query, key, value].map(|x| g.ty(x));
        if !self.was_spelt_out && operands.iter().any(|ty| !ty.dtype.is_float() || ty.shape.rank() < 2) {
            return Err(g.refuse("the query, the key and the value must be floats of at least 2 axes"));
        }
        let (dtype, width) = (g.dtype(if self.was_spelt_out { value } else { query }), g.dims(query).last().copied());
        let working = if operands.iter().any(|ty| ty.dtype == DType::F64) { DType::F64 } else { DType::F32 };
        let (query, mut key) = (g.in_type(query, working)?, g.in_type(key, working)?);
        if !self.was_spelt_out {
            let mut order: Vec<_> = (0..g.dims(key).rank() as i64).collect();
            order.rchunks_mut(2).take(1).for_each(<[i64]>::reverse);
            key = g.transpose(key, &order)?;
        }
        let products = grouped_product(g, query, key)?;
        let scaled = g.times(products, self.scale.unwrap_or(1.0 / (width.unwrap_or(1).max(1) as f64).sqrt()))?;
        let capped = self.softcap.map_or(Ok(scaled), |cap| {
            let squeezed = g.times(scaled, 1.0 / cap).and_then(|x| g.tanh(x))?;
            g.times(squeezed, cap)
        })?;
        let (masked, blind) = self.masked(g, capped, masks)?;
        // Cleared before the softmax too, whose gradient would else be NaN.
        let probabilities = cleared(g, masked, blind).and_then(|scores| g.softmax(scores, -1))?;
        let mixed = g.in_type(value, working).and_then(|value| grouped_product(g, probabilities, value))?;
        let result = cleared(g, mixed, blind)?;
        let scores = match self.scores {
            None => None,
            Some(ScoreStage::Scaled) => Some(scaled),
            Some(ScoreStage::Capped) => Some(capped),
            Some(ScoreStage::Masked) => Some(masked),
            Some(ScoreStage::Probabilities) => Some(cleared(g, probabilities, blind)?),
        };
        [result].into_iter().chain(scores).map(|output| g.in_type(output, dtype)).collect()
    }
}

/// `a · b`, where each head of `b` may serve a run of those of `a`. Those are stacked, so that `b` is not copied.
fn grouped_product(g: &mut Composer, a: TensorId, b: TensorId) -> Built {
    let (left, right) = (g.dims(a), g.dims(b));
    let ([batch @ .., heads, rows, depth], [.., shared, _, _]) = (&left[..], &right[..]) else { return g.matmul(a, b) };
    if heads == shared || *heads <= 1 || *shared <= 1 {
        return g.matmul(a, b);
    }
    if heads % shared != 0 {
        return Err(g.refuse(format!("the query's {heads} heads must be a multiple of the {shared} that they share")));
    }
    let stacked = g.reshaped(a, &[batch, &[*shared, heads / shared * rows, *depth]].concat())?;
    let product = g.matmul(stacked, b)?;
    let dims = g.dims(product);
    g.reshaped(product, &dims.with(dims.rank() - 3, *heads).with(dims.rank() - 2, *rows))
}

fn causal_mask(g: &mut Composer, scores: TensorId, offset: i64) -> Built {
    let [.., queries, keys] = g.dims(scores)[..] else {
        return Err(g.refuse("causal scores must have 2 axes or more"));
    };
    g.check_table(&[queries.max(keys)])?;
    let last_seen: Vec<_> = (0..queries as i64).map(|query| query.saturating_add(offset)).collect();
    let last_seen = g.constant(Tensor::new([queries, 1], &last_seen)?);
    let positions = g.constant(Tensor::new([keys], &(0..keys as i64).collect::<Vec<_>>())?);
    g.less_equal(positions, last_seen)
}

/// Whether a query's `bias` hides every key.
fn blind_queries(g: &mut Composer, bias: TensorId) -> Built {
    let greatest = if g.dims(bias).rank() == 0 { bias } else { g.reduce_max(bias, [-1], ReducedAxes::Keep)? };
    let hidden = g.number(f64::NEG_INFINITY, bias);
    g.equal(greatest, hidden)
}

fn cleared(g: &mut Composer, x: TensorId, blind: Option<TensorId>) -> Built {
    let is_any = |blind: &TensorId| g.graph().constant(*blind).is_none_or(|rows| rows.scalars().any(|is| is.is_true()));
    let Some(blind) = blind.filter(is_any) else { return Ok(x) };
    let zero = g.number(0.0, x);
    g.select(blind, zero, x)
}

//! Attention: a product, perhaps scaled, capped and masked, a softmax, and another product.

use super::reader::{DEPTH, Reader};
use super::{Layer, softmax};
use crate::ops::Statistic;
use crate::{Attention, TensorId};

pub(super) fn find(r: &Reader, y: TensorId) -> Option<Layer> {
    let [weights, value] = r.operands("matmul", y)?;
    let weights = uncast(r, weights);
    let cleared = r.operands("select", weights).filter(|&[_, zero, _]| is_scalar(r, zero, 0.0));
    let probabilities = cleared.map_or(weights, |[.., probabilities]| probabilities);
    let masked = uncast(r, softmax::scores(r, uncast(r, probabilities))?);
    let Scores { product, factor, cap, hiding, biases } = Scores::masked(r, masked, DEPTH)?;
    let sole_mask = biases.first().copied().filter(|_| biases.len() == 1 && hiding.is_none());
    if cleared.is_some_and(|[rows, ..]| !are_blind(r, rows, probabilities, sole_mask)) {
        return None;
    }
    let [(query, of_query), (key, of_key)] = r.operands("matmul", product)?.map(|operand| r.scaled(operand));
    let scale = Some(factor * of_query.value * of_key.value).filter(|scale| scale.is_normal())?;

    let mut attention = cap.into_iter().fold(Attention::default().scale(scale), Attention::softcap);
    attention.was_spelt_out = true;
    attention.blind_is_nan = cleared.is_none();
    attention.hidden_score = hiding.map(|hiding| hiding.score).filter(|score| score.is_finite());
    let operands = [query, key, value].into_iter().chain(hiding.map(|hiding| hiding.mask)).chain(biases);
    Some(Layer::new(operands, [product], move |g, x| {
        let mut masks = x[3..].to_vec();
        if hiding.is_some_and(|hiding| hiding.hides_where_true) {
            masks[0] = g.not(masks[0])?;
        }
        g.attention([x[0], x[1], x[2]], &masks, attention.clone())
    }))
}

/// Whether `rows` picks out the queries that see no key: where the `probabilities` are NaN, or the `mask` hides all.
fn are_blind(r: &Reader, rows: TensorId, probabilities: TensorId, mask: Option<TensorId>) -> bool {
    let is_nan = r.operand("not", rows).and_then(|same| r.operands("equal", same)) == Some([probabilities; 2]);
    let hides_all = r.either("equal", rows, |greatest, hidden| {
        let (of, axes) = r.reduced(Statistic::Max, greatest)?;
        (Some(of) == mask && axes == [-1] && is_scalar(r, hidden, f64::NEG_INFINITY)).then_some(())
    });
    is_nan || hides_all.is_some()
}

/// The scores have at least the one axis that such a constant may have.
fn is_scalar(r: &Reader, x: TensorId, value: f64) -> bool {
    r.is_number(x, x, value) && r.rank(x) <= Some(1)
}

fn uncast(r: &Reader, x: TensorId) -> TensorId {
    (0..DEPTH).fold(x, |x, _| r.uncast(x))
}

/// A boolean mask that replaces scores.
#[derive(Clone, Copy)]
struct Hiding {
    mask: TensorId,
    hides_where_true: bool,
    score: f64,
}

/// The way from the `product` of queries and keys to the softmax.
struct Scores {
    product: TensorId,
    factor: f64,
    cap: Option<f64>,
    hiding: Option<Hiding>,
    biases: Vec<TensorId>,
}

impl Scores {
    fn masked(r: &Reader, y: TensorId, depth: usize) -> Option<Self> {
        let with_bias = r.either("add", y, |rest, bias| {
            let mut scores = Self::masked(r, rest, depth.checked_sub(1)?)?;
            scores.biases.push(bias);
            Some(scores)
        });
        let hidden = r.operands("select", y).and_then(|[mask, a, b]| {
            [(a, b, false), (b, a, true)].into_iter().find_map(|(rest, score, hides_where_true)| {
                let score = Some(r.number(score, rest)?.value).filter(|&score| score < f64::INFINITY)?;
                Some(Self { hiding: Some(Hiding { mask, hides_where_true, score }), ..Self::unmasked(r, rest)? })
            })
        });
        with_bias.or(hidden).or_else(|| Self::unmasked(r, y))
    }

    fn unmasked(r: &Reader, y: TensorId) -> Option<Self> {
        let (mut product, outer) = r.scaled(y);
        let (mut factor, mut cap) = (outer.value, None);
        if let Some((inside, inner)) = r.operand("tanh", product).map(|inside| r.scaled(inside)) {
            (product, factor, cap) = (inside, outer.value * inner.value, Some(outer.value));
        }
        let product = uncast(r, product);
        r.operands::<2>("matmul", product).map(|_| Self { product, factor, cap, hiding: None, biases: Vec::new() })
    }
}

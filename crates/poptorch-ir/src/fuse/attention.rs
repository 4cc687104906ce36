//! Attention: a product, perhaps scaled, capped and masked, a softmax, and another product.

use super::reader::{DEPTH, Reader};
use super::{Layer, softmax};
use crate::{Attention, TensorId};

pub(super) fn find(r: &Reader, y: TensorId) -> Option<Layer> {
    let [weights, value] = r.operands("matmul", y)?;
    let mut casts = 0;
    let mut uncast = |mut x| {
        while r.uncast(x) != x {
            (x, casts) = (r.uncast(x), casts + 1);
        }
        x
    };
    let weights = uncast(weights);
    let probabilities = before_clearing_nan(r, weights);
    let masked = softmax::scores(r, uncast(probabilities.unwrap_or(weights))).map(uncast)?;
    let Scores { product, factor, cap, hiding, biases } = Scores::masked(r, masked, DEPTH)?;
    let [(query, of_query), (key, of_key)] = r.operands("matmul", product)?.map(|operand| r.scaled(operand));
    let scale = Some(factor * of_query.value * of_key.value).filter(|scale| scale.is_normal())?;

    let mut attention = cap.into_iter().fold(Attention::default().scale(scale), Attention::softcap);
    attention.was_spelt_out = true;
    attention.blind_is_nan = probabilities.is_none();
    attention.hidden_score = hiding.map(|hiding| hiding.score).filter(|score| score.is_finite());
    let operands = [query, key, value].into_iter().chain(hiding.map(|hiding| hiding.mask)).chain(biases);
    Some(Layer::new(operands, [product], move |g, x| {
        let mut masks = x[3..].to_vec();
        if hiding.is_some_and(|hiding| hiding.hides_where_true) {
            masks[0] = g.not(masks[0])?;
        }
        let y = g.attention([x[0], x[1], x[2]], &masks, attention.clone())?;
        if casts == 0 { Ok(y) } else { g.cast_like(y, x[2]) }
    }))
}

/// What `y` was before its NaNs became zeros.
fn before_clearing_nan(r: &Reader, y: TensorId) -> Option<TensorId> {
    let [is_nan, zero, x] = r.operands("select", y)?;
    let tested = r.operands("equal", r.operand("not", is_nan)?)?;
    // The scores have at least the one axis that such a constant may have.
    (tested == [x, x] && r.is_number(zero, zero, 0.0) && r.rank(zero)? <= 1).then_some(x)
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
        r.operands::<2>("matmul", product).map(|_| Self { product, factor, cap, hiding: None, biases: Vec::new() })
    }
}

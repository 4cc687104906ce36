//! Attention whose scores and probabilities pass through subgraphs.

use poptorch_ir::{Attention, Composer, ScoreStage, TensorId};
use poptorch_tensor::DType;

use super::attention::softmax_precision;
use super::heads::check_dims;
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs};
use crate::proto::GraphProto;

pub(super) fn attention(n: &mut Node) -> Outputs {
    let (operands, precision) = (n.operands()?, softmax_precision(n)?);
    let attention = n.float("scale")?.into_iter().fold(Attention::default(), Attention::scale);
    let (score_mod, prob_mod) = (n.subgraph("score_mod")?, n.subgraph("prob_mod")?);
    let is_plain = score_mod.is_none() && prob_mod.is_none();
    let first = n.later(operands, [], 1, move |g, [query, key, value], []| {
        for (what, x) in [("Q", query), ("K", key), ("V", value)] {
            g.dims_of::<4>(what, x)?;
        }
        let wide = if precision == Some(DType::F64) { g.in_type(query, DType::F64)? } else { g.widened(query)? };
        let (y, scores) = g.attention_with_scores([wide, key, value], &[], attention.clone(), ScoreStage::Scaled)?;
        let (output, dtype) = if is_plain { (y, g.dtype(query)) } else { (scores, precision.unwrap_or(g.dtype(wide))) };
        Ok(vec![g.in_type(output, dtype)?])
    })?;
    if is_plain {
        return Ok(first);
    }
    let scores = modified(n, score_mod, first[0])?;
    let probabilities = n.softmax(scores, -1)?;
    let (probabilities, value) = (modified(n, prob_mod, probabilities)?, operands[2]);
    let inputs = [first[0], scores, probabilities, value];
    n.later_on_all(&inputs, 1, |g, x| {
        let dims = g.dims(x[0]);
        check_dims(g, "the result of score_mod", x[1], &dims)?;
        check_dims(g, "the result of prob_mod", x[2], &dims)?;
        Ok(vec![mixed(g, x[2], x[3])?])
    })
}

fn modified<'a>(n: &mut Node<'_, 'a>, graph: Option<&'a GraphProto>, x: TensorId) -> Result<TensorId> {
    let Some(graph) = graph else { return Ok(x) };
    match n.inline(graph, &[x])?[..] {
        [y] => Ok(y),
        _ => Err(n.invalid("has a subgraph that does not give exactly one tensor")),
    }
}

/// `probabilities · value`, where each head of `value` serves a run of the other's.
fn mixed(g: &mut Composer, probabilities: TensorId, value: TensorId) -> Built {
    let [batch, heads, queries, keys] = g.dims_of("the probabilities", probabilities)?;
    let ([_, shared, _, width], dtype) = (g.dims_of("V", value)?, g.dtype(value));
    let stacked = g.reshaped(probabilities, &[batch, shared, heads / shared.max(1) * queries, keys])?;
    let stacked = g.widened(stacked)?;
    let y = g.cast_like(value, stacked).and_then(|value| g.matmul(stacked, value))?;
    g.reshaped(y, &[batch, heads, queries, width]).and_then(|y| g.in_type(y, dtype))
}

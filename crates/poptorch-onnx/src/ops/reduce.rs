//! Reductions, softmax and losses.

use poptorch_ir::{Builder, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::elementwise::Unary;
use super::{Built, Outputs, one};
use crate::error::Result;
use crate::node::Node;

/// The label that the builder's losses leave out.
const IGNORED_LABEL: i64 = -100;

type Reduction = fn(&mut Builder, TensorId, TensorId, ReducedAxes) -> Built;

/// `after` of the `reduction` of `before`.
pub(super) fn reduce(n: &mut Node, before: Unary, reduction: Reduction, after: Unary) -> Outputs {
    let since = if n.proto.op_type() == "ReduceSum" { 13 } else { 18 };
    let ([x], axes) = (n.operands()?, n.list("axes", 1, since)?);
    let axes = axes.map_or_else(|| n.vector(&[]), Ok)?;
    let reduced = if n.int("keepdims")? == Some(0) { ReducedAxes::Drop } else { ReducedAxes::Keep };
    let terms = before(n, x)?;
    if n.opset >= since && n.flag("noop_with_empty_axes")? {
        match n.known_shape(axes) {
            Some([0]) => return one(after(n, terms)),
            Some(_) => {}
            None => n.refuse("noop_with_empty_axes and a computed number of axes"),
        }
    }
    let total = reduction(n, terms, axes, reduced)?;
    one(after(n, total))
}

pub(super) fn softmax(n: &mut Node, op: fn(&mut Builder, TensorId, i64) -> Built) -> Outputs {
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(if n.opset < 13 { 1 } else { -1 }));
    let is_last = axis == -1 || n.known_shape(x).is_some_and(|shape| shape.len() as i64 - 1 == axis);
    if n.opset >= 13 || is_last {
        return one(op(n, x, axis));
    }
    // Before opset 13 it spans `axis` and every later one.
    let (rows, shape) = (n.flatten(x, axis)?, n.shape(x)?);
    let result = op(n, rows, 1)?;
    one(n.reshape(result, shape))
}

pub(super) fn negative_log_likelihood(n: &mut Node) -> Outputs {
    let (scores, labels) = scores_and_labels(n)?;
    one(n.nll(scores, labels))
}

pub(super) fn cross_entropy(n: &mut Node) -> Outputs {
    let (scores, labels) = scores_and_labels(n)?;
    let mut outputs = vec![n.cross_entropy(scores, labels)?];
    if n.is_read(1) {
        outputs.push(n.log_softmax(scores, 1)?);
    }
    Ok(outputs)
}

fn scores_and_labels(n: &mut Node) -> Result<(TensorId, TensorId)> {
    let [scores, labels] = n.operands()?;
    n.choice("reduction", &["mean"])?;
    if n.optional(2).is_some() {
        n.refuse("class weights");
    }
    let Some(ignored) = n.int("ignore_index")?.filter(|&label| label != IGNORED_LABEL) else {
        return Ok((scores, labels));
    };
    let [theirs, ours] = [ignored, IGNORED_LABEL].map(|label| n.constant(Tensor::scalar(DType::I64, label)));
    let labels = n.cast(labels, DType::I64)?;
    let is_ignored = n.equal(labels, theirs)?;
    Ok((scores, n.select(is_ignored, ours, labels)?))
}

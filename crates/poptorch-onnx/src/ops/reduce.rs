//! Reductions, softmax and losses.

use poptorch_ir::{Builder, TensorId};
use poptorch_tensor::{DType, Tensor};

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

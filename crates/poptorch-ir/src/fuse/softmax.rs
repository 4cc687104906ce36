//! Softmax and its logarithm.

use poptorch_primitive::SoftmaxKind;

use super::Layer;
use super::reader::Reader;
use crate::TensorId;
use crate::ops::{Kind, Statistic};

pub(super) fn find(r: &Reader, y: TensorId) -> Option<Layer> {
    let Found { x, axis, kind, inner } = spelt_out(r, y).or_else(|| flattened(r, y))?;
    Some(Layer::new([x], [inner], move |g, x| match kind {
        SoftmaxKind::Log => g.log_softmax(x[0], axis),
        _ => g.softmax(x[0], axis),
    }))
}

/// The scores, if `y` is their softmax along the last axis in any spelling.
pub(super) fn scores(r: &Reader, y: TensorId) -> Option<TensorId> {
    let Found { x, axis, kind, .. } = whole(r, y).or_else(|| spelt_out(r, y)).or_else(|| flattened(r, y))?;
    (kind == SoftmaxKind::Plain && is_last(r, x, axis)).then_some(x)
}

struct Found {
    x: TensorId,
    axis: i64,
    kind: SoftmaxKind,
    inner: TensorId,
}

fn whole(r: &Reader, y: TensorId) -> Option<Found> {
    let (Kind::Softmax(softmax), &[x]) = r.op(y)? else { return None };
    Some(Found { x, axis: softmax.axis, kind: softmax.kind, inner: y })
}

/// `exp(x - max) / sum(exp(x - max))`, or `x - max - log(sum(exp(x - max)))`.
fn spelt_out(r: &Reader, y: TensorId) -> Option<Found> {
    let (kind, shifted, total) = match r.operands("div", y) {
        Some([terms, total]) => (SoftmaxKind::Plain, r.operand("exp", terms)?, total),
        None => r.operands("sub", y).and_then(|[x, log]| Some((SoftmaxKind::Log, x, r.operand("log", log)?)))?,
    };
    let ((terms, axes), [x, greatest]) = (r.reduced(Statistic::Sum, total)?, r.operands("sub", shifted)?);
    r.reduced(Statistic::Max, greatest).filter(|(of, along)| r.same(*of, x) && *along == axes)?;
    let &[axis] = &axes[..] else { return None };
    r.same(r.operand("exp", terms)?, shifted).then_some(Found { x, axis, kind, inner: greatest })
}

/// A softmax over the rows of `x`, which is flattened up to its last axis and then given its shape again.
fn flattened(r: &Reader, y: TensorId) -> Option<Found> {
    let [probabilities, shape] = r.operands("reshape", y)?;
    let found = whole(r, probabilities).filter(|found| is_last(r, found.x, found.axis))?;
    let (Kind::Flatten(flatten), &[x]) = r.op(found.x)? else { return None };
    let fits = r.operand("shape", shape) == Some(x) && is_last(r, x, flatten.axis);
    fits.then_some(Found { x, axis: -1, kind: found.kind, inner: found.x })
}

fn is_last(r: &Reader, x: TensorId, axis: i64) -> bool {
    axis == -1 || r.rank(x).is_some_and(|rank| rank as i64 - 1 == axis)
}

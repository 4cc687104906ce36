//! Layer norm and RMS norm.

use super::Layer;
use super::reader::Reader;
use crate::ops::Statistic;
use crate::{LayerNorm, TensorId};

pub(super) fn find_layer_norm(r: &Reader, y: TensorId) -> Option<Layer> {
    let with_bias = r.either("add", y, |scaled, bias| {
        let found = Normal::scaled(r, scaled).filter(|found| found.scale.is_some() && is_parameter(r, bias))?;
        Some((found, Some(bias)))
    });
    let (found, bias) = with_bias.or_else(|| Some((Normal::scaled(r, y)?, None)))?;
    let [x, mean] = r.operands("sub", found.x)?;
    r.reduced(Statistic::Mean, mean).filter(|(terms, axes)| r.same(*terms, x) && *axes == found.axes)?;
    let (operands, norm) = ([Some(x), found.scale, bias].into_iter().flatten(), found.settings());
    Some(Layer::new(operands, [mean, found.squares], move |g, x| {
        g.layer_norm(x[0], x.get(1).copied(), x.get(2).copied(), norm.clone())
    }))
}

pub(super) fn find_rms_norm(r: &Reader, y: TensorId) -> Option<Layer> {
    let found = Normal::scaled(r, y)?;
    let (operands, norm) = ([found.x].into_iter().chain(found.scale), found.settings());
    Some(Layer::new(operands, [found.squares], move |g, x| g.rms_norm(x[0], x.get(1).copied(), norm.clone())))
}

/// `x / sqrt(mean(squares) + epsilon) * scale`.
struct Normal {
    x: TensorId,
    squares: TensorId,
    axes: Vec<i64>,
    epsilon: f64,
    scale: Option<TensorId>,
}

impl Normal {
    fn scaled(r: &Reader, y: TensorId) -> Option<Self> {
        // A cast in between is to the scale's type, which is the one that the op gives.
        let with_scale = r.either("mul", y, |normal, scale| {
            is_parameter(r, scale).then(|| Some(Self { scale: Some(scale), ..Self::plain(r, r.uncast(normal))? }))?
        });
        with_scale.or_else(|| Self::plain(r, y))
    }

    fn plain(r: &Reader, y: TensorId) -> Option<Self> {
        let (x, floored) = over_root(r, y, |x| x)?;
        let (variance, epsilon) = r.shifted(floored)?;
        let (squares, axes) = r.reduced(Statistic::Mean, variance)?;
        let product = r.operands("mul", squares).filter(|&[a, b]| r.same(a, b)).map(|[a, _]| a);
        let base = product.or_else(|| r.power(squares, 2.0))?;
        // Both branches meet in one op, so a cast on just one of them changes nothing.
        (r.same(base, x) || r.same(r.uncast(base), x)).then_some(Self { x, squares, axes, epsilon, scale: None })
    }

    fn settings(&self) -> LayerNorm {
        LayerNorm::default().axes(&self.axes).epsilon(self.epsilon)
    }
}

/// `a` and `b`, if `y` is `a / sqrt(b)`. `plain` gives a tensor without the steps that are of no account.
pub(super) fn over_root(
    r: &Reader,
    y: TensorId,
    plain: impl Fn(TensorId) -> TensorId + Copy,
) -> Option<(TensorId, TensorId)> {
    let quotient = r.operands("div", y).and_then(|[a, b]| Some((a, root(r, plain(b))?)));
    quotient.or_else(|| r.either("mul", y, |a, b| Some((a, inverse_root(r, b, plain)?))))
}

/// `x`, if `y` is `1 / sqrt(x)`.
fn inverse_root(r: &Reader, y: TensorId, plain: impl Fn(TensorId) -> TensorId) -> Option<TensorId> {
    let y = plain(y);
    let divisor = r.operands("div", y).filter(|&[one, by]| r.is_number(one, by, 1.0)).map(|[_, by]| by);
    match divisor.or_else(|| r.operand("reciprocal", y)) {
        Some(divisor) => root(r, plain(divisor)),
        None => r.power(y, -0.5),
    }
}

fn root(r: &Reader, y: TensorId) -> Option<TensorId> {
    r.operand("sqrt", y).or_else(|| r.power(y, 0.5))
}

/// Whether `x` belongs to the layer, unlike a residual or a gate that is applied after it.
fn is_parameter(r: &Reader, x: TensorId) -> bool {
    let x = r.uncast(x);
    r.graph.state(x).is_some() || r.graph.constant(x).is_some()
}

//! The norms of image models, other than batch norm.

use poptorch_ir::{Builder, Composer, ReducedAxes, TensorId};
use poptorch_tensor::DType;

use super::{count, signed, with};
use crate::node::Node;
use crate::ops::{Built, Outputs, one};
use crate::tensor::element_type;

pub(super) fn instance_norm(n: &mut Node) -> Outputs {
    let ([x, scale, bias], epsilon) = (n.operands()?, n.float("epsilon")?.unwrap_or(1e-5));
    one(n.instance_norm(x, [scale, bias], epsilon))
}

pub(super) fn group_norm(n: &mut Node) -> Outputs {
    let ([x, scale, bias], groups) = (n.operands()?, count(n, "num_groups", None)?);
    let epsilon = n.float("epsilon")?.unwrap_or(1e-5);
    if n.opset < 21 {
        // These versions have a scale and a bias for each group, and not for each channel.
        return n.later([x, scale, bias], [], 1, move |g, [x, scale, bias], []| {
            let channels = g.dims(x)[g.axis(x, 1)?];
            if [scale, bias].iter().any(|&vector| *g.dims(vector) != [groups]) {
                return Err(g.refuse(format!("before opset 21 its scale and bias need {groups} entries, one a group")));
            }
            let mut spread = |vector| {
                let column = g.reshaped(vector, &[groups, 1])?;
                let rows = g.expand(column, &signed(&[groups, channels / groups])[..])?;
                g.reshape(rows, [-1])
            };
            let parameters = [spread(scale)?, spread(bias)?];
            Ok(vec![g.group_norm(x, parameters, groups, epsilon)?])
        });
    }
    // The statistics are never narrower than `f32`, or than the input.
    if element_type(n.int("stash_type")?.unwrap_or(1), n.proto.title())? != DType::F64 {
        return one(n.group_norm(x, [scale, bias], groups, epsilon));
    }
    let wide = n.cast(x, DType::F64)?;
    let y = n.group_norm(wide, [scale, bias], groups, epsilon)?;
    one(n.cast_like(y, x))
}

pub(super) fn local_response_norm(n: &mut Node) -> Outputs {
    let ([x], size, bias) = (n.operands()?, count(n, "size", None)?, n.float("bias")?.unwrap_or(1.0));
    let (alpha, beta) = (n.float("alpha")?.unwrap_or(1e-4), n.float("beta")?.unwrap_or(0.75));
    in_full_precision(n, x, move |g, x| {
        let (rank, channels) = (g.dims(x).rank(), g.dims(x)[g.axis(x, 1)?] as i64);
        let (before, after) = ((size as i64 - 1) / 2, size as i64 / 2);
        let mut amounts = vec![0; 2 * rank];
        (amounts[1], amounts[rank + 1]) = (before.min(channels), after.min(channels));
        let padded = g.pad(x, &amounts[..])?;
        let mut sum = g.mul(x, x)?;
        for start in (0..=amounts[1] + amounts[rank + 1]).filter(|&start| start != amounts[1]) {
            let neighbour = g.slice(padded, [start], [start + channels], [1], [])?;
            let square = g.mul(neighbour, neighbour)?;
            sum = g.add(sum, square)?;
        }
        let scaled = with(g, Builder::mul, sum, alpha / size as f64)?;
        let base = with(g, Builder::add, scaled, bias)?;
        let divisor = with(g, Builder::pow, base, beta)?;
        g.div(x, divisor)
    })
}

pub(super) fn lp_norm(n: &mut Node) -> Outputs {
    let ([x], axis, p) = (n.operands()?, n.int("axis")?.unwrap_or(-1), n.int("p")?.unwrap_or(2));
    if !matches!(p, 1 | 2) {
        n.refuse(format!("p={p}"));
    }
    in_full_precision(n, x, move |g, x| {
        // Dividing by the greatest element first keeps the squares from overflowing or vanishing.
        let fixed = g.detach(x)?;
        let sizes = g.abs(fixed)?;
        let greatest = g.reduce_max(sizes, [axis], ReducedAxes::Keep)?;
        let (is_zero, unit) = (with(g, Builder::equal, greatest, 0.0)?, g.number(1.0, x));
        let scale = g.select(is_zero, unit, greatest)?;
        let scaled = g.div(x, scale)?;
        let powers = if p == 1 { g.abs(scaled)? } else { g.mul(scaled, scaled)? };
        let sum = g.reduce_sum(powers, [axis], ReducedAxes::Keep)?;
        let sum = g.select(is_zero, unit, sum)?;
        let norm = if p == 1 { sum } else { g.sqrt(sum)? };
        g.div(scaled, norm)
    })
}

pub(super) fn mean_variance_norm(n: &mut Node) -> Outputs {
    let ([x], axes) = (n.operands()?, n.ints("axes")?.unwrap_or(&[0, 2, 3]).to_vec());
    let epsilon = if n.opset >= 29 { n.float("epsilon")? } else { None }.unwrap_or(1e-9);
    in_full_precision(n, x, move |g, x| {
        let mean = g.reduce_mean(x, &axes[..], ReducedAxes::Keep)?;
        let centred = g.sub(x, mean)?;
        let squares = g.mul(centred, centred)?;
        let variance = g.reduce_mean(squares, &axes[..], ReducedAxes::Keep)?;
        // The root of a variance of 0 would make the gradient NaN.
        let (is_zero, [zero, unit]) = (with(g, Builder::equal, variance, 0.0)?, [0.0, 1.0].map(|n| g.number(n, x)));
        let variance = g.select(is_zero, unit, variance)?;
        let deviation = g.sqrt(variance)?;
        let deviation = g.select(is_zero, zero, deviation)?;
        let divisor = with(g, Builder::add, deviation, epsilon)?;
        g.div(centred, divisor)
    })
}

/// `norm` of `x`, in `f32` if `x` is narrower.
fn in_full_precision(
    n: &mut Node,
    x: TensorId,
    norm: impl Fn(&mut Composer, TensorId) -> Built + Send + Sync + 'static,
) -> Outputs {
    n.later([x], [], 1, move |g, [x], []| {
        let wide = g.widened_float(x)?;
        let y = norm(g, wide)?;
        Ok(vec![g.in_type_of(y, x)?])
    })
}

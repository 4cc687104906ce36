//! Padding and cropping.

use poptorch_ir::{Border, Composer, TensorId};
use poptorch_tensor::DType;

use super::{axes_or_all, known_sizes, signed};
use crate::node::Node;
use crate::ops::{Built, Outputs};

pub(super) fn pad(n: &mut Node) -> Outputs {
    let ([x], pads) = (n.operands()?, n.list("pads", 1, 11)?);
    let pads = n.given("pads", pads)?;
    // PyTorch's exporter writes `wrap` at opsets before 19, which introduced it.
    let border = match n.choice("mode", &["constant", "edge", "reflect", "wrap"])? {
        "constant" => None,
        "edge" => Some(Border::Edge),
        "reflect" => Some(Border::Reflect),
        _ => Some(Border::Wrap),
    };
    let fill = match n.opset {
        ..11 => n.float("value")?.map(|value| n.scalar(value, x)).transpose()?,
        _ => n.optional(2),
    };
    let axes = if n.opset >= 18 { n.optional(3) } else { None };
    n.later([x, pads], [fill, axes], 1, move |g, [x, pads], [fill, axes]| {
        let axes = axes.map(|axes| g.known_ints("axes", axes)).transpose()?;
        let (axes, pads) = (axes_or_all(g, x, axes.as_deref())?, g.known_ints("pads", pads)?);
        if pads.len() != 2 * axes.len() {
            return Err(g.refuse(format!("its pads {pads:?} must hold {} numbers, two for each axis", 2 * axes.len())));
        }
        let rank = g.dims(x).rank();
        let mut amounts = vec![0; 2 * rank];
        for (at, &axis) in axes.iter().enumerate() {
            (amounts[axis], amounts[rank + axis]) = (pads[at], pads[axes.len() + at]);
        }
        Ok(vec![match border {
            Some(border) => g.pad_with(x, &amounts[..], border)?,
            None => surround(g, x, &amounts, fill)?,
        }])
    })
}

pub(super) fn center_crop_pad(n: &mut Node) -> Outputs {
    let ([x, shape], axes) = (n.operands()?, n.ints("axes")?.map(<[_]>::to_vec));
    n.later([x, shape], [], 1, move |g, [x, shape], []| {
        let (axes, sizes) = (axes_or_all(g, x, axes.as_deref())?, known_sizes(g, "shape", shape)?);
        if sizes.len() != axes.len() {
            return Err(g.refuse(format!("its shape {sizes:?} must hold {} sizes, one for each axis", axes.len())));
        }
        let dims = g.dims(x);
        let mut amounts = vec![0; 2 * dims.rank()];
        for (axis, size) in axes.into_iter().zip(sizes) {
            let change = size as i64 - dims[axis] as i64;
            (amounts[axis], amounts[dims.rank() + axis]) = (change / 2, change - change / 2);
        }
        Ok(vec![surround(g, x, &amounts, None)?])
    })
}

/// `x` with `fill`, or zeros, around it. Negative amounts crop.
pub(super) fn surround(g: &mut Composer, x: TensorId, amounts: &[i64], fill: Option<TensorId>) -> Built {
    let added: Vec<_> = amounts.iter().map(|&amount| amount.max(0)).collect();
    let mut y = x;
    if added.iter().any(|&amount| amount > 0) {
        y = g.pad(x, &added[..])?;
        let is_zero = |fill| g.graph().constant(fill).is_some_and(|fill| fill.bytes().iter().all(|&byte| byte == 0));
        if let Some(fill) = fill.filter(|&fill| !is_zero(fill) && g.dims(fill).elements() > 0) {
            let (fill, shape) = (g.reshaped(fill, &[])?, signed(&g.dims(x)));
            let marks = g.ones(DType::Bool, &shape[..])?;
            let is_inside = g.pad(marks, &added[..])?;
            y = g.select(is_inside, y, fill)?;
        }
    }
    if added == amounts {
        return Ok(y);
    }
    // Cropping comes last, as it may take away more than `x` has.
    let (sizes, (before, after)) = (signed(&g.dims(y)), amounts.split_at(amounts.len() / 2));
    let starts: Vec<_> = before.iter().map(|&amount| amount.min(0).saturating_neg()).collect();
    let ends: Vec<_> = sizes.iter().zip(after).map(|(size, &amount)| size + amount.min(0)).collect();
    if starts.iter().zip(&ends).any(|(start, end)| start > end) {
        return Err(g.refuse(format!("its pads {amounts:?} take away more than an axis has; crop less")));
    }
    g.slice(y, &starts[..], &ends[..], [], [])
}

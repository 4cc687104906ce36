//! The ops of object detectors.

use poptorch_ir::{BoxFormat, RegionPool};
use poptorch_tensor::{DType, Tensor};

use super::count;
use crate::node::Node;
use crate::ops::layers::sizes;
use crate::ops::{Outputs, one};

pub(super) fn roi_align(n: &mut Node) -> Outputs {
    let [x, boxes, samples] = n.operands()?;
    let bins = [count(n, "output_height", Some(1))?, count(n, "output_width", Some(1))?];
    let kind = if n.choice("mode", &["avg", "max"])? == "avg" { RegionPool::align } else { RegionPool::align_max };
    let mut pool = kind(bins).scale(n.float("spatial_scale")?.unwrap_or(1.0));
    if n.int("sampling_ratio")?.is_some_and(|ratio| ratio > 0) {
        pool = pool.samples(count(n, "sampling_ratio", None)?);
    }
    if n.opset >= 16
        && n.choice("coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel"
    {
        pool = pool.half_pixel();
    }
    one(n.pool_regions(x, boxes, samples, pool))
}

pub(super) fn max_roi_pool(n: &mut Node) -> Outputs {
    let ([x, regions], bins) = (n.operands()?, sizes(n, "pooled_shape", Some(2))?);
    let bins = n.given("pooled_shape", bins)?;
    let pool = RegionPool::max([bins[0], bins[1]]).scale(n.float("spatial_scale")?.unwrap_or(1.0));
    let (samples, boxes) = (n.slice(regions, [0], [1], [1], [])?, n.slice(regions, [1], [i64::MAX], [1], [])?);
    let samples = n.squeeze(samples, [1])?;
    let samples = n.cast(samples, DType::I64)?;
    one(n.pool_regions(x, boxes, samples, pool))
}

pub(super) fn non_max_suppression(n: &mut Node) -> Outputs {
    let (operands, limits) = (n.operands()?, [2, 3, 4].map(|at| n.optional(at)));
    let format = match n.int("center_point_box")?.unwrap_or(0) {
        0 => BoxFormat::Corners,
        1 => BoxFormat::CentreAndSize,
        other => return Err(n.invalid(format!("has the center_point_box {other}, which must be 0 or 1"))),
    };
    n.later(operands, limits, 1, move |g, [boxes, scores], given| {
        let defaults = [(DType::I64, 0.0), (DType::F32, 0.0), (DType::F32, f64::NEG_INFINITY)];
        let limits = std::array::from_fn(|at| match given[at] {
            Some(limit) if g.dims(limit).elements() > 0 => limit,
            _ => g.constant(Tensor::scalar(defaults[at].0, defaults[at].1)),
        });
        Ok(vec![g.non_max_suppression(boxes, scores, limits, format)?])
    })
}

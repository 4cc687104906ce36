//! Ops on images and signals.

mod detect;
mod norm;
mod pad;
mod rearrange;
mod resize;
mod sample;
mod signal;
mod sliding;

use poptorch_ir::{Builder, Composer, GraphError, TensorId};
use poptorch_tensor::{DType, Scalar, Tensor, TensorType};

pub(super) use self::sliding::average_settings;
use super::elementwise::unary;
use super::products::signed;
use super::{Built, Table};
use crate::error::Result;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("AffineGrid", 20, sample::affine_grid),
    ("AveragePool", 1, sliding::average_pool),
    ("BlackmanWindow", 17, |n| signal::window(n, [0.42, 0.5, 0.08])),
    ("CenterCropPad", 18, pad::center_crop_pad),
    ("Col2Im", 18, rearrange::col_to_im),
    ("ConvTranspose", 1, sliding::conv_transpose),
    ("DFT", 17, signal::dft),
    ("DeformConv", 19, sample::deform_conv),
    ("DepthToSpace", 1, rearrange::depth_to_space),
    ("Det", 11, |n| unary(n, Builder::det)),
    ("GlobalLpPool", 2, sliding::global_lp_pool),
    ("GridSample", 16, sample::grid_sample),
    ("GroupNormalization", 18, norm::group_norm),
    ("HammingWindow", 17, signal::hamming_window),
    ("HannWindow", 17, |n| signal::window(n, [0.5, 0.5, 0.0])),
    ("InstanceNormalization", 6, norm::instance_norm),
    ("LRN", 1, norm::local_response_norm),
    ("LpNormalization", 1, norm::lp_norm),
    ("LpPool", 2, sliding::lp_pool),
    ("MaxPool", 1, sliding::max_pool),
    ("MaxRoiPool", 1, detect::max_roi_pool),
    ("MaxUnpool", 9, sliding::max_unpool),
    ("MeanVarianceNormalization", 9, norm::mean_variance_norm),
    ("MelWeightMatrix", 17, signal::mel_weight_matrix),
    ("NonMaxSuppression", 10, detect::non_max_suppression),
    ("Pad", 2, pad::pad),
    ("Resize", 10, resize::resize),
    ("RoiAlign", 10, detect::roi_align),
    ("STFT", 17, signal::stft),
    ("SpaceToDepth", 1, rearrange::space_to_depth),
    ("Upsample", 7, resize::upsample),
];

/// The most elements in a table that a rule works out, and the greatest size that it takes. Far above any real one.
const LIMIT: usize = 1 << 28;

/// An integer attribute that must be above 0.
fn count(n: &mut Node, name: &'static str, default: Option<i64>) -> Result<usize> {
    let value = n.int(name)?.or(default);
    let value = n.given(name, value)?;
    let count = usize::try_from(value).ok().filter(|count| (1..=LIMIT).contains(count));
    count.ok_or_else(|| n.invalid(format!("has the {name} {value}, which must be from 1 to {LIMIT}")))
}

/// The sizes that `x` holds.
fn known_sizes(g: &mut Composer, what: &'static str, x: TensorId) -> Result<Vec<usize>, GraphError> {
    let values = g.known_ints(what, x)?;
    let sizes: Option<_> =
        values.iter().map(|&size| usize::try_from(size).ok().filter(|&size| size <= LIMIT)).collect();
    sizes.ok_or_else(|| g.refuse(format!("its {what} {values:?} must be from 0 to {LIMIT}")))
}

fn known_size(g: &mut Composer, what: &'static str, x: TensorId) -> Result<usize, GraphError> {
    match known_sizes(g, what, x)?[..] {
        [size] => Ok(size),
        _ => Err(g.refuse(format!("its {what} must be a single number"))),
    }
}

fn known_floats(g: &mut Composer, what: &'static str, x: TensorId) -> Result<Vec<f64>, GraphError> {
    Ok(g.known(what, x)?.scalars().map(|value| value.to_f64()).collect())
}

/// The distinct `axes` of `x` counted from the start, or all of them.
fn axes_or_all(g: &Composer, x: TensorId, axes: Option<&[i64]>) -> Result<Vec<usize>, GraphError> {
    let Some(axes) = axes else { return Ok((0..g.dims(x).rank()).collect()) };
    let found = axes.iter().map(|&axis| g.axis(x, axis)).collect::<Result<Vec<_>, _>>()?;
    if (1..found.len()).any(|at| found[..at].contains(&found[at])) {
        return Err(g.refuse(format!("its axes {axes:?} name one twice")));
    }
    Ok(found)
}

/// A constant whose elements, in order, are `value` of 0, 1, 2…
fn table(g: &mut Composer, dtype: DType, dims: &[usize], value: impl Fn(usize) -> f64) -> Built {
    g.check_table(dims)?;
    let values = (0..dims.iter().product()).map(|at| Scalar::Float(value(at)));
    Ok(g.constant(Tensor::from_scalars(TensorType::new(dtype, dims), values)?))
}

fn with(g: &mut Composer, op: fn(&mut Builder, TensorId, TensorId) -> Built, x: TensorId, number: f64) -> Built {
    let number = g.number(number, x);
    op(g, x, number)
}

/// A shape of `rank` axes that has `size` along `axis` and 1 along the others.
fn along(rank: usize, axis: usize, size: usize) -> Vec<usize> {
    (0..rank).map(|at| if at == axis { size } else { 1 }).collect()
}

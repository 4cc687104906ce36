//! Gemm, convolution, pooling and dropout.

use poptorch_ir::{Conv, Gemm, Padding, Pool};
use poptorch_tensor::{DType, Tensor};

use super::{Outputs, one};
use crate::error::Result;
use crate::node::Node;

pub(super) fn gemm(n: &mut Node) -> Outputs {
    let ([a, b], c) = (n.operands()?, n.optional(2));
    let mut gemm = Gemm::default().alpha(n.float("alpha")?.unwrap_or(1.0)).beta(n.float("beta")?.unwrap_or(1.0));
    if n.flag("transA")? {
        gemm = gemm.transpose_a();
    }
    if n.flag("transB")? {
        gemm = gemm.transpose_b();
    }
    if n.opset >= 29 && n.known_shape(a).is_some_and(|shape| shape.len() != 2) {
        n.refuse("a first factor that is not a matrix");
        return Ok(vec![a]);
    }
    one(n.gemm(a, b, c, gemm))
}

pub(super) fn conv(n: &mut Node) -> Outputs {
    let ([x, filters], bias, window) = (n.operands()?, n.optional(2), Window::read(n)?);
    if let (Some(size), Some(shape)) = (&window.size, n.known_shape(filters))
        && shape.get(2..) != Some(size)
    {
        return Err(n.invalid(format!("has the kernel_shape {size:?} but filters of shape {shape:?}")));
    }
    let groups = usize::try_from(n.int("group")?.unwrap_or(1)).map_err(|_| n.invalid("has a negative `group`"))?;
    let conv = Conv::default().strides(&window.strides).dilations(&window.dilations).padding(window.padding);
    one(n.conv(x, filters, bias, conv.groups(groups)))
}

pub(super) fn max_pool(n: &mut Node) -> Outputs {
    // It orders only the indices, an output that is refused.
    n.flag("storage_order")?;
    pool(n, Pool::max)
}

pub(super) fn average_pool(n: &mut Node) -> Outputs {
    let kind = if n.flag("count_include_pad")? { Pool::average } else { Pool::average_without_padding };
    pool(n, kind)
}

fn pool(n: &mut Node, kind: fn(&[usize]) -> Pool) -> Outputs {
    let ([x], window) = (n.operands()?, Window::read(n)?);
    let mut pool = kind(&n.given("kernel_shape", window.size)?).strides(&window.strides).dilations(&window.dilations);
    match (n.flag("ceil_mode")?, window.auto_pad) {
        (true, "NOTSET") => pool = pool.ceil_mode(),
        // The specification and ONNX Runtime give this different output sizes.
        (true, "VALID") => n.refuse("both ceil_mode and auto_pad=VALID"),
        // Same padding fixes the output's size, however it is rounded.
        _ => {}
    }
    one(n.pool(x, pool.padding(window.padding)))
}

/// The attributes that convolution and pooling share.
struct Window {
    size: Option<Vec<usize>>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    auto_pad: &'static str,
    padding: Padding,
}

impl Window {
    fn read(n: &mut Node) -> Result<Self> {
        let size = sizes(n, "kernel_shape", None)?;
        let rank = size.as_ref().map(Vec::len);
        let strides = sizes(n, "strides", rank)?.unwrap_or(vec![1]);
        let dilations = sizes(n, "dilations", rank)?.unwrap_or(vec![1]);
        let pads = sizes(n, "pads", rank.map(|rank| 2 * rank))?.unwrap_or(vec![0, 0]);
        let auto_pad = n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])?;
        let auto_pad = if auto_pad.is_empty() { "NOTSET" } else { auto_pad };
        if pads.len() % 2 == 1 || (auto_pad != "NOTSET" && pads.iter().any(|&pad| pad != 0)) {
            return Err(n.invalid(format!("has the pads {pads:?} with auto_pad={auto_pad}")));
        }
        let (before, after) = pads.split_at(pads.len() / 2);
        let padding = match auto_pad {
            "SAME_UPPER" => Padding::SameUpper,
            "SAME_LOWER" => Padding::SameLower,
            _ => Padding::Explicit(before.iter().copied().zip(after.iter().copied()).collect()),
        };
        Ok(Self { size, strides, dilations, auto_pad, padding })
    }
}

/// A list of sizes, of the length `count` if that is known. An empty list counts as none.
fn sizes(n: &mut Node, name: &'static str, count: Option<usize>) -> Result<Option<Vec<usize>>> {
    let Some(values) = n.ints(name)?.filter(|values| !values.is_empty()) else { return Ok(None) };
    match values.iter().map(|&value| usize::try_from(value)).collect::<Result<Vec<_>, _>>() {
        Ok(sizes) if count.is_none_or(|count| count == sizes.len()) => Ok(Some(sizes)),
        _ => Err(n.invalid(format!("has the {name} {values:?}, which is negative or of the wrong length"))),
    }
}

/// Whatever mode it was exported in, it drops in a training step and nowhere else.
pub(super) fn dropout(n: &mut Node) -> Outputs {
    const DEFAULT_RATIO: f64 = 0.5;
    let [x] = n.operands()?;
    let (ratio, is_training) = if n.opset < 12 {
        (Some(n.float("ratio")?.unwrap_or(DEFAULT_RATIO)), false)
    } else {
        // The session's seed takes its place.
        n.int("seed")?;
        let ratio = n.optional(1).map_or(Some(DEFAULT_RATIO), |ratio| n.constant_scalar(ratio));
        (ratio, n.optional(2).is_some_and(|training| !n.is_zero(training)))
    };
    let Some(ratio) = ratio else {
        n.refuse("a ratio that is not a constant");
        return Ok(vec![x, x]);
    };
    if is_training && ratio != 0.0 && n.optional(2).and_then(|training| n.constant_scalar(training)).is_none() {
        n.refuse("a training mode that is not a constant");
    }
    // Before opset 12 the mask has no defined value.
    if !n.is_read(1) || n.opset < 12 {
        return one(match is_training {
            _ if ratio == 0.0 => Ok(x),
            true => n.dropout_training(x, ratio),
            false => n.dropout(x, ratio),
        });
    }
    if is_training && ratio != 0.0 {
        n.refuse("training mode on and a mask that is read");
    }
    let (kept, shape) = (n.constant(Tensor::scalar(DType::Bool, true)), n.shape(x)?);
    Ok(vec![x, n.expand(kept, shape)?])
}

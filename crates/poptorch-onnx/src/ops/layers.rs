//! Convolution and pooling.

use poptorch_ir::{Conv, Padding};

use super::{Outputs, one};
use crate::error::Result;
use crate::node::Node;

pub(super) fn conv(n: &mut Node) -> Outputs {
    let ([x, filters], bias) = (n.operands()?, n.optional(2));
    let conv = conv_settings(n, filters)?;
    one(n.conv(x, filters, bias, conv))
}

pub(super) fn conv_settings(n: &mut Node, filters: poptorch_ir::TensorId) -> Result<Conv> {
    let window = Window::read(n)?;
    if let (Some(size), Some(shape)) = (&window.size, n.known_shape(filters))
        && shape.get(2..) != Some(size)
    {
        return Err(n.invalid(format!("has the kernel_shape {size:?} but filters of shape {shape:?}")));
    }
    let groups = usize::try_from(n.int("group")?.unwrap_or(1)).map_err(|_| n.invalid("has a negative `group`"))?;
    let conv = Conv::default().strides(&window.strides).dilations(&window.dilations).padding(window.padding);
    Ok(conv.groups(groups))
}

/// The attributes that convolution and pooling share.
pub(super) struct Window {
    pub(super) size: Option<Vec<usize>>,
    pub(super) strides: Vec<usize>,
    pub(super) dilations: Vec<usize>,
    pub(super) auto_pad: &'static str,
    pub(super) padding: Padding,
}

impl Window {
    pub(super) fn read(n: &mut Node) -> Result<Self> {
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
pub(super) fn sizes(n: &mut Node, name: &'static str, count: Option<usize>) -> Result<Option<Vec<usize>>> {
    let Some(values) = n.ints(name)?.filter(|values| !values.is_empty()) else { return Ok(None) };
    match values.iter().map(|&value| usize::try_from(value)).collect::<Result<Vec<_>, _>>() {
        Ok(sizes) if count.is_none_or(|count| count == sizes.len()) => Ok(Some(sizes)),
        _ => Err(n.invalid(format!("has the {name} {values:?}, which is negative or of the wrong length"))),
    }
}

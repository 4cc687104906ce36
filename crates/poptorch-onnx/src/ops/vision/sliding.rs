//! Pools and transposed convolution.

use poptorch_ir::{Builder, Combine, Composer, ConvTranspose, GraphError, Pool, TensorId};
use poptorch_tensor::DType;

use super::{along, count, known_sizes, signed, table, with};
use crate::error::Result;
use crate::node::Node;
use crate::ops::layers::{Window, sizes};
use crate::ops::{Built, Outputs, one};

pub(super) fn conv_transpose(n: &mut Node) -> Outputs {
    let ([x, filters], bias, window) = (n.operands()?, n.optional(2), Window::read(n)?);
    if let (Some(size), Some(shape)) = (&window.size, n.known_shape(filters))
        && shape.get(2..) != Some(size)
    {
        return Err(n.invalid(format!("has the kernel_shape {size:?} but filters of shape {shape:?}")));
    }
    let mut conv = ConvTranspose::default().strides(&window.strides).dilations(&window.dilations);
    conv = conv.padding(window.padding).groups(count(n, "group", Some(1))?);
    if let Some(positions) = sizes(n, "output_padding", None)? {
        conv = conv.output_padding(&positions);
    }
    if let Some(shape) = sizes(n, "output_shape", None)? {
        // Older files count the batch and the channels too.
        let has_channels =
            n.known_shape(filters).is_some_and(|filters| filters.len() == shape.len() && shape.len() > 2);
        conv = conv.output_size(&shape[if has_channels { 2 } else { 0 }..]);
    }
    one(n.conv_transpose(x, filters, bias, conv))
}

pub(super) fn max_pool(n: &mut Node) -> Outputs {
    let ([x], is_column_major, pool) = (n.operands()?, n.flag("storage_order")?, settings(n, Pool::max)?);
    let y = n.pool(x, pool.clone())?;
    if n.opset < 8 || !n.is_read(1) {
        return Ok(vec![y]);
    }
    let indices = n.later([x], [], 1, move |g, [x], []| {
        let (dims, mut within) = (g.dims(x), g.max_pool_indices(x, pool.clone())?);
        if is_column_major {
            within = column_major(g, within, &dims[2..])?;
        }
        let (plane, planes) = (dims[2..].iter().product::<usize>(), [&dims[..2], &vec![1; dims.rank() - 2]].concat());
        let starts = table(g, DType::I64, &planes, |at| (at * plane) as f64)?;
        Ok(vec![g.add(starts, within)?])
    })?;
    Ok(vec![y, indices[0]])
}

/// The row-major `indices` into a tensor of `dims`, counted with the first axis fastest.
fn column_major(g: &mut Composer, mut indices: TensorId, dims: &[usize]) -> Built {
    let mut result = g.number(0.0, indices);
    for &size in dims.iter().rev() {
        let position = with(g, Builder::modulo, indices, size as f64)?;
        let earlier = with(g, Builder::mul, result, size as f64)?;
        (result, indices) = (g.add(earlier, position)?, with(g, Builder::div, indices, size as f64)?);
    }
    Ok(result)
}

pub(super) fn average_pool(n: &mut Node) -> Outputs {
    let ([x], pool) = (n.operands()?, average_settings(n)?);
    one(n.pool(x, pool))
}

pub(in crate::ops) fn average_settings(n: &mut Node) -> Result<Pool> {
    let kind = if n.flag("count_include_pad")? { Pool::average } else { Pool::average_without_padding };
    settings(n, kind)
}

pub(super) fn lp_pool(n: &mut Node) -> Outputs {
    let ([x], p, pool) = (n.operands()?, count(n, "p", Some(2))?, settings(n, Pool::average)?);
    one(n.lp_pool(x, p as f64, pool))
}

pub(super) fn global_lp_pool(n: &mut Node) -> Outputs {
    let ([x], p) = (n.operands()?, count(n, "p", Some(2))?);
    n.later([x], [], 1, move |g, [x], []| {
        let positions = g.dims(x)[g.axis(x, 2)?..].to_vec();
        Ok(vec![g.lp_pool(x, p as f64, Pool::average(&positions))?])
    })
}

fn settings(n: &mut Node, kind: fn(&[usize]) -> Pool) -> Result<Pool> {
    let window = Window::read(n)?;
    let mut pool = kind(&n.given("kernel_shape", window.size)?).strides(&window.strides).dilations(&window.dilations);
    match (n.flag("ceil_mode")?, window.auto_pad) {
        (true, "NOTSET") => pool = pool.ceil_mode(),
        // The specification and ONNX Runtime give this different output sizes.
        (true, "VALID") if window.strides.iter().any(|&stride| stride > 1) => {
            n.refuse("both ceil_mode and auto_pad=VALID");
        }
        // Same padding fixes the output's size, however it is rounded.
        _ => {}
    }
    Ok(pool.padding(window.padding))
}

pub(super) fn max_unpool(n: &mut Node) -> Outputs {
    let ([x, indices], shape, taps) = (n.operands()?, n.optional(2), sizes(n, "kernel_shape", None)?);
    let taps = n.given("kernel_shape", taps)?;
    let rank = taps.len();
    let strides = sizes(n, "strides", Some(rank))?.unwrap_or(vec![1; rank]);
    let pads = sizes(n, "pads", Some(2 * rank))?.unwrap_or(vec![0; 2 * rank]);
    n.later([x, indices], [shape], 1, move |g, [x, indices], [shape]| {
        let mut dims = g.dims(x);
        if dims.rank() != rank + 2 || g.dims(indices) != dims {
            return Err(g.refuse(format!("the values and the indices must have one shape, of {} axes", rank + 2)));
        }
        let (values, indices) = (g.reshaped(x, &[dims.elements()])?, g.reshaped(indices, &[dims.elements()])?);
        for (at, size) in dims[2..].iter_mut().enumerate() {
            let covered = size.saturating_sub(1).saturating_mul(strides[at]).saturating_add(taps[at]);
            *size = covered.saturating_sub(pads[at]).saturating_sub(pads[rank + at]);
        }
        if let Some(shape) = shape {
            dims = known_sizes(g, "output_shape", shape)?.into();
        }
        let dtype = g.dtype(x);
        let zeros = g.zeros(dtype, &signed(&dims)[..])?;
        let zeros = g.reshaped(zeros, &[dims.elements()])?;
        let y = g.scatter(zeros, indices, values, 0, Combine::Replace)?;
        Ok(vec![g.reshaped(y, &dims)?])
    })
}

/// The windows along one axis of an image, for ops that work out the positions of their taps.
pub(super) struct Sweep {
    pub(super) taps: usize,
    pub(super) windows: usize,
    pub(super) padding: (usize, usize),
    stride: usize,
    dilation: usize,
}

/// The attributes of such an op.
pub(super) struct Sweeps {
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    pads: Option<Vec<usize>>,
}

impl Sweeps {
    pub(super) fn read(n: &mut Node) -> Result<Self> {
        let (strides, dilations) = (sizes(n, "strides", None)?, sizes(n, "dilations", None)?);
        Ok(Self { strides, dilations, pads: sizes(n, "pads", None)? })
    }

    pub(super) fn over(&self, g: &Composer, image: &[usize], taps: &[usize]) -> Result<Vec<Sweep>, GraphError> {
        let rank = image.len();
        let or = |list: &Option<Vec<usize>>, default, count| list.clone().unwrap_or(vec![default; count]);
        let (strides, dilations, pads) =
            (or(&self.strides, 1, rank), or(&self.dilations, 1, rank), or(&self.pads, 0, 2 * rank));
        let sweep = |axis: usize| {
            let (taps, stride, dilation, padding) =
                (taps[axis], strides[axis], dilations[axis], (pads[axis], pads[rank + axis]));
            let span = taps.checked_sub(1)?.checked_mul(dilation)?.checked_add(1)?;
            let room = image[axis].checked_add(padding.0)?.checked_add(padding.1)?.checked_sub(span)?;
            Some(Sweep { taps, windows: room.checked_div(stride)? + 1, padding, stride, dilation })
        };
        let fits = rank > 0 && [taps.len(), strides.len(), dilations.len()] == [rank; 3] && pads.len() == 2 * rank;
        fits.then(|| (0..rank).map(sweep).collect()).flatten().ok_or_else(|| {
            let settings = format!("strides {strides:?}, dilations {dilations:?} and pads {pads:?}");
            g.refuse(format!("windows of {taps:?} with {settings} do not fit an image of {image:?}"))
        })
    }
}

impl Sweep {
    /// Where each tap lies along this, the given one of `rank` axes, shaped to broadcast to `[taps…, windows…]`.
    /// Position 0 is the start of the padding.
    pub(super) fn positions(&self, g: &mut Composer, axis: usize, rank: usize) -> Built {
        let dims = [along(rank, axis, self.taps), along(rank, axis, self.windows)].concat();
        table(g, DType::I64, &dims, |at| (at / self.windows * self.dilation + at % self.windows * self.stride) as f64)
    }
}

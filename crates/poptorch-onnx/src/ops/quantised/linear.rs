//! Between floats and their codes.

use poptorch_ir::{Composer, GraphError, ReducedAxes, TensorId};
use poptorch_tensor::DType;

use super::narrow::BITS;
use super::{Built, Codes, Outputs, centred, floats, parameter};
use crate::error::Result;
use crate::node::Node;
use crate::proto::is_standard;
use crate::tensor::element_type;

pub(super) fn quantize(n: &mut Node) -> Outputs {
    let (operands, zero, grain) = (n.operands()?, n.optional(2), Grain::read(n)?);
    let (asked, precision) = (named_type(n, "output_dtype", 21)?, named_type(n, "precision", 23)?);
    let (bits, follows_scale) = (n.int(BITS)?.map(|bits| bits.clamp(1, 8) as u32), n.opset >= 23);
    if n.opset >= 19 {
        // It concerns only 8-bit floats, which are refused.
        n.flag("saturate")?;
    }
    n.later(operands, [zero], 1, move |g, [x, scale], [zero]| {
        let dtype = zero.map(|zero| g.dtype(zero)).or(asked).unwrap_or(DType::U8);
        if asked.is_some_and(|asked| asked != dtype) {
            return Err(g.refuse("its `output_dtype` must be the type of its zero point"));
        }
        let codes = Codes::of(g, dtype, bits)?;
        let precision = precision.or(follows_scale.then(|| g.dtype(scale))).filter(|dtype| dtype.is_float());
        let y = grain.apply(g, [x, scale], zero, |g, x, scale, zero| {
            let precision = precision.unwrap_or(DType::F32);
            let (x, scale) = (g.cast(x, precision)?, g.cast(scale, precision)?);
            let steps = g.div(x, scale)?;
            let steps = floats(g, steps)?;
            codes.nearest(g, steps, zero)
        })?;
        Ok(vec![g.codes(&[y], dtype)?])
    })
}

pub(super) fn dequantize(n: &mut Node) -> Outputs {
    let (operands, zero, grain) = (n.operands()?, n.optional(2), Grain::read(n)?);
    let asked = named_type(n, "output_dtype", 23)?;
    n.later(operands, [zero], 1, move |g, [x, scale], [zero]| {
        let dtype = asked.unwrap_or(g.dtype(scale));
        if !dtype.is_float() || zero.is_some_and(|zero| g.dtype(zero) != g.dtype(x)) {
            return Err(g.refuse("its result must be floats, and its zero point of the type of its operand"));
        }
        let y = grain.apply(g, [x, scale], zero, |g, x, scale, zero| {
            let steps = centred(g, x, zero)?;
            g.mul(steps, scale)
        })?;
        Ok(vec![g.cast(y, dtype)?])
    })
}

pub(super) fn dynamic_quantize(n: &mut Node) -> Outputs {
    let operands = n.operands()?;
    n.later(operands, [], 3, |g, [x], []| Ok(to_own_range(g, x)?.to_vec()))
}

/// `x` as bytes that span its values and 0, with their scale and zero point.
pub(super) fn to_own_range(g: &mut Composer, x: TensorId) -> Result<[TensorId; 3], GraphError> {
    let (x, codes) = (floats(g, x)?, Codes::of(g, DType::U8, None)?);
    let (values, [zero, unit, top]) = (g.detach(x)?, [0.0, 1.0, codes.high].map(|value| g.number(value, x)));
    let (mut low, mut high) = (zero, zero);
    if g.dims(x).elements() > 0 {
        let least = g.reduce_min(values, [], ReducedAxes::Drop)?;
        let most = g.reduce_max(values, [], ReducedAxes::Drop)?;
        (low, high) = (g.min(least, zero)?, g.max(most, zero)?);
    }
    let (width, is_flat) = (g.sub(high, low)?, g.equal(high, low)?);
    let scale = g.div(width, top)?;
    let (scale, below) = (g.select(is_flat, unit, scale)?, g.sub(zero, low)?);
    let (origin, steps) = (g.div(below, scale)?, g.div(x, scale)?);
    let origin = codes.encode(g, origin, None)?;
    Ok([codes.encode(g, steps, Some(origin))?, scale, origin])
}

/// An element type that the op has had as an attribute `since` some opset.
fn named_type(n: &mut Node, name: &'static str, since: i64) -> Result<Option<DType>> {
    let code = if n.opset >= since { n.int(name)?.filter(|&code| code != 0) } else { None };
    code.map(|code| element_type(code, n.proto.title())).transpose()
}

/// Which elements share a scale, unless all do: those at one position of `axis`, or each run of `block` along it.
#[derive(Clone, Copy)]
struct Grain {
    axis: i64,
    block: usize,
}

impl Grain {
    fn read(n: &mut Node) -> Result<Self> {
        let axis = if n.opset >= 13 || !is_standard(n.proto.domain()) { n.int("axis")? } else { None };
        let block = if n.opset >= 21 { n.int("block_size")? } else { None };
        let block = usize::try_from(block.unwrap_or(0)).map_err(|_| n.invalid("has a negative `block_size`"))?;
        Ok(Self { axis: axis.unwrap_or(1), block })
    }

    /// An elementwise `function` of `x`, `scale` and `zero`, which it gets as `f32`, shaped to broadcast.
    fn apply(
        self,
        g: &mut Composer,
        [x, scale]: [TensorId; 2],
        zero: Option<TensorId>,
        function: impl FnOnce(&mut Composer, TensorId, TensorId, Option<TensorId>) -> Built,
    ) -> Built {
        let (dims, given) = (g.dims(x), g.dims(scale));
        if zero.is_some_and(|zero| g.dims(zero) != given && (g.dims(zero).elements(), given.elements()) != (1, 1)) {
            return Err(g.refuse("its zero point must have the shape of its scale"));
        }
        let (x, scale, zero) = (floats(g, x)?, parameter(g, scale)?, zero.map(|zero| parameter(g, zero)).transpose()?);
        if given.elements() == 1 {
            return function(g, x, scale, zero);
        }
        let axis = g.axis(x, self.axis)?;
        let (size, block) = (dims[axis], self.block.clamp(1, dims[axis].max(1)));
        let (runs, is_blocked) = (size.div_ceil(block), self.block > 0);
        let expected = if is_blocked { dims.with(axis, runs) } else { [size].into() };
        if given != expected {
            return Err(g.refuse(format!("its scale must have one element or the shape {expected}, not {given}")));
        }
        let in_runs = |length: usize| [&dims[..axis], &[runs, length], &dims[axis + 1..]].concat();
        let along_axis = || [size].into_iter().chain(dims[axis + 1..].iter().map(|_| 1)).collect();
        let spread = if is_blocked { in_runs(1) } else { along_axis() };
        let (scale, zero) = (g.reshaped(scale, &spread)?, zero.map(|zero| g.reshaped(zero, &spread)).transpose()?);
        if !is_blocked {
            return function(g, x, scale, zero);
        }
        let x = super::padded(g, x, axis, runs * block)?;
        let x = g.reshaped(x, &in_runs(block))?;
        let y = function(g, x, scale, zero)?;
        let y = g.reshaped(y, &dims.with(axis, runs * block))?;
        super::part(g, y, axis, 0..size)
    }
}

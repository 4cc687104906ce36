//! Quantisation. The arithmetic is done on whole numbers in floats, where it is both exact and fast.

mod bits;
mod blocks;
mod exact;
mod fused;
mod linear;
mod narrow;
mod products;

use poptorch_ir::{Composer, GraphError, TensorId};
use poptorch_tensor::DType;

pub(crate) use self::narrow::widen_narrow_types;
use super::{Built, Outputs, Table};

pub(super) const OPS: Table = &[
    ("ConvInteger", 10, products::conv_integer),
    ("DequantizeLinear", 10, linear::dequantize),
    ("DequantizePacked", 29, blocks::dequantize_packed),
    ("DynamicQuantizeLinear", 11, linear::dynamic_quantize),
    ("MatMulInteger", 10, products::matmul_integer),
    ("Pack", 29, bits::pack),
    ("QLinearConv", 10, products::linear_conv),
    ("QLinearMatMul", 10, products::linear_matmul),
    ("QuantizeLinear", 10, linear::quantize),
    ("Unpack", 29, bits::unpack),
    ("com.microsoft.DequantizeLinear", 1, linear::dequantize),
    ("com.microsoft.DynamicQuantizeMatMul", 1, products::dynamic_matmul),
    ("com.microsoft.MatMulIntegerToFloat", 1, products::matmul_to_float),
    ("com.microsoft.MatMulNBits", 1, bits::matmul),
    ("com.microsoft.QAttention", 1, products::attention),
    ("com.microsoft.QGemm", 1, products::gemm),
    ("com.microsoft.QLinearAdd", 1, |n| fused::binary(n, poptorch_ir::Builder::add)),
    ("com.microsoft.QLinearAveragePool", 1, fused::average_pool),
    ("com.microsoft.QLinearConcat", 1, fused::concat),
    ("com.microsoft.QLinearGlobalAveragePool", 1, fused::global_average_pool),
    ("com.microsoft.QLinearLeakyRelu", 1, fused::leaky_relu),
    ("com.microsoft.QLinearMul", 1, |n| fused::binary(n, poptorch_ir::Builder::mul)),
    ("com.microsoft.QLinearSigmoid", 1, |n| fused::unary(n, |g, x| g.sigmoid(x))),
    ("com.microsoft.QLinearSoftmax", 1, fused::softmax),
    ("com.microsoft.QuantizeLinear", 1, linear::quantize),
];

/// The integers that a tensor may hold, which are fewer than its type has if that stands in for a narrower one.
#[derive(Clone, Copy)]
struct Codes {
    dtype: DType,
    low: f64,
    high: f64,
}

impl Codes {
    fn of(g: &Composer, dtype: DType, bits: Option<u32>) -> Result<Self, GraphError> {
        if !dtype.is_integer() || dtype.size() > 2 {
            return Err(g.refuse(format!("its quantised tensors must be integers of at most 16 bits, not {dtype}")));
        }
        let count = f64::from(1 << bits.unwrap_or(8 * dtype.size() as u32));
        let low = if matches!(dtype, DType::I8 | DType::I16) { -count / 2.0 } else { 0.0 };
        Ok(Self { dtype, low, high: low + count - 1.0 })
    }

    /// The codes nearest to `steps` from `zero`, as floats. The gradient passes straight through, unless they saturate.
    fn nearest(self, g: &mut Composer, steps: TensorId, zero: Option<TensorId>) -> Built {
        let [low, high, none] = [self.low, self.high, 0.0].map(|value| g.number(value, steps));
        let whole = g.round(steps)?;
        let whole = zero.map_or(Ok(whole), |zero| g.add(whole, zero))?;
        let held = g.clip(whole, low, high)?;
        let (held, is_inside) = (g.detach(held)?, g.equal(held, whole)?);
        let moving = g.select(is_inside, steps, none)?;
        let still = g.detach(moving)?;
        let slope = g.sub(moving, still)?;
        g.add(held, slope)
    }

    /// As [`nearest`](Self::nearest), but as integers.
    fn encode(self, g: &mut Composer, steps: TensorId, zero: Option<TensorId>) -> Built {
        let zero = zero.map(|zero| scalar(g, zero)).transpose()?;
        let floats = self.nearest(g, steps, zero)?;
        g.codes(&[floats], self.dtype)
    }
}

fn floats(g: &mut Composer, x: TensorId) -> Built {
    g.cast(x, DType::F32)
}

/// A scale or a zero point as `f32`, with no gradient. One with a single element becomes a scalar.
fn parameter(g: &mut Composer, x: TensorId) -> Built {
    let x = floats(g, x)?;
    let x = g.detach(x)?;
    if g.dims(x).elements() == 1 { g.reshaped(x, &[]) } else { Ok(x) }
}

/// A [`parameter`] that must be one for the whole tensor.
fn scalar(g: &mut Composer, x: TensorId) -> Built {
    if g.dims(x).elements() != 1 {
        return Err(g.refuse(format!("it needs a single scale or zero point where it has {}", g.ty(x))));
    }
    parameter(g, x)
}

/// `x - zero` as `f32`, for a `zero` that is that already.
fn centred(g: &mut Composer, x: TensorId, zero: Option<TensorId>) -> Built {
    let x = floats(g, x)?;
    zero.map_or(Ok(x), |zero| g.sub(x, zero))
}

/// `x` with zeros after it along `axis`, up to `size`.
fn padded(g: &mut Composer, x: TensorId, axis: usize, size: usize) -> Built {
    let dims = g.dims(x);
    let mut amounts = vec![0; 2 * dims.rank()];
    amounts[dims.rank() + axis] = size.saturating_sub(dims[axis]) as i64;
    if size <= dims[axis] { Ok(x) } else { g.pad(x, &amounts[..]) }
}

/// The `range` of `x` along `axis`.
fn part(g: &mut Composer, x: TensorId, axis: usize, range: std::ops::Range<usize>) -> Built {
    if range == (0..g.dims(x)[axis]) {
        return Ok(x);
    }
    g.slice(x, [range.start as i64], [range.end as i64], [axis as i64], [])
}

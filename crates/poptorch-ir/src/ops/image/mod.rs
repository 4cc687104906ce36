//! Ops on images and signals.

mod conv_transpose;
mod fourier;
mod group_norm;
mod pad;
mod pools;
mod resize;
mod sample;

use poptorch_tensor::{Scalar, Tensor, TensorType};

pub use conv_transpose::ConvTranspose;
pub(crate) use fourier::Dft;
pub use fourier::Fourier;
pub(crate) use group_norm::GroupNorm;
pub use pad::Border;
pub(crate) use pad::PadWith;
pub(crate) use pools::{LpPool, MaxPoolIndices};
pub use resize::{Alignment, Interpolation, Nearest, Resize};
pub use sample::GridSample;

use crate::{Composer, GraphError, TensorId};

type Built = Result<TensorId, GraphError>;

/// The longest table of positions or weights that an op works out while it is specialised. Far above any real one.
const TABLE_LIMIT: usize = 1 << 28;

/// A constant in the element type of `like`.
fn numbers(g: &mut Composer, dims: &[usize], values: &[f64], like: TensorId) -> Built {
    let ty = TensorType::new(g.dtype(like), dims);
    Ok(g.constant(Tensor::from_scalars(ty, values.iter().map(|&value| Scalar::Float(value)))?))
}

fn positions(g: &mut Composer, dims: &[usize], values: &[i64]) -> Built {
    Ok(g.constant(Tensor::new(dims, values)?))
}

/// `x * factor + offset`.
fn affine(g: &mut Composer, mut x: TensorId, factor: f64, offset: f64) -> Built {
    if factor != 1.0 {
        let factor = g.number(factor, x);
        x = g.mul(x, factor)?;
    }
    if offset != 0.0 {
        let offset = g.number(offset, x);
        x = g.add(x, offset)?;
    }
    Ok(x)
}

fn clamped(g: &mut Composer, x: TensorId, low: f64, high: f64) -> Built {
    let (low, high) = (g.number(low, x), g.number(high, x));
    g.clip(x, low, high)
}

fn total(g: &mut Composer, terms: &[TensorId]) -> Built {
    terms[1..].iter().try_fold(terms[0], |sum, &term| g.add(sum, term))
}

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect()
}

/// A shape of `rank` axes that has `size` along `axis` and 1 along the others.
fn along(rank: usize, axis: usize, size: usize) -> Vec<usize> {
    (0..rank).map(|at| if at == axis { size } else { 1 }).collect()
}

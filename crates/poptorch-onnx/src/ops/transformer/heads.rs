//! What the rules of this family share: heads, positions, caches and working precision.

use std::ops::Range;

use poptorch_ir::{Composer, GraphError, TensorId};
use poptorch_tensor::{DType, Tensor};

use crate::error::Result;
use crate::node::Node;
use crate::ops::Built;

/// An attribute that counts something, unless it is absent or 0.
pub(super) fn count(n: &mut Node, name: &'static str) -> Result<Option<usize>> {
    let count =
        usize::try_from(n.int(name)?.unwrap_or(0)).map_err(|_| n.invalid(format!("has a negative `{name}`")))?;
    Ok((count > 0).then_some(count))
}

pub(super) fn required_count(n: &mut Node, name: &'static str) -> Result<usize> {
    count(n, name)?.ok_or_else(|| n.invalid(format!("needs a positive `{name}`")))
}

/// A float attribute for which 0 stands for the default.
pub(super) fn nonzero(n: &mut Node, name: &'static str) -> Result<Option<f64>> {
    Ok(n.float(name)?.filter(|&value| value != 0.0))
}

/// Refuses each of these integer attributes unless it is 0.
pub(super) fn refuse_flags(n: &mut Node, names: &[&'static str]) -> Result<()> {
    for name in names {
        if n.flag(name)? {
            n.refuse(format!("`{name}` set"));
        }
    }
    Ok(())
}

/// Two optional inputs in a row, which are given together or not at all.
pub(super) fn pair(n: &mut Node, first: usize) -> Result<[Option<TensorId>; 2]> {
    let pair = [n.optional(first), n.optional(first + 1)];
    if pair[0].is_some() != pair[1].is_some() {
        return Err(n.invalid(format!("has only one of inputs {} and {}, which go together", first + 1, first + 2)));
    }
    Ok(pair)
}

/// From `[batch, length, heads * width]` to `[batch, heads, length, width]`.
pub(super) fn split_heads(g: &mut Composer, what: &str, x: TensorId, heads: usize) -> Built {
    let [batch, length, hidden] = g.dims_of(what, x)?;
    if heads == 0 || hidden % heads != 0 {
        return Err(g.refuse(format!("{what} has {hidden} features, which do not divide into {heads} heads")));
    }
    let split = g.reshaped(x, &[batch, length, heads, hidden / heads])?;
    g.transpose(split, &[0, 2, 1, 3])
}

pub(super) fn join_heads(g: &mut Composer, x: TensorId) -> Built {
    let [batch, heads, length, width] = g.dims_of("the result", x)?;
    let tokens = g.transpose(x, &[0, 2, 1, 3])?;
    g.reshaped(tokens, &[batch, length, heads * width])
}

pub(super) fn part(g: &mut Composer, x: TensorId, axis: i64, range: Range<usize>) -> Built {
    let [start, end] = [range.start, range.end].map(|at| i64::try_from(at).unwrap_or(i64::MAX));
    g.slice(x, [start], [end], [axis], [])
}

/// `x` cut along its last axis into parts of these `sizes`.
pub(super) fn parts<const N: usize>(
    g: &mut Composer,
    what: &str,
    x: TensorId,
    sizes: [usize; N],
) -> Result<[TensorId; N], GraphError> {
    let dims = g.dims(x);
    if dims.last() != sizes.iter().try_fold(0_usize, |sum, &size| sum.checked_add(size)).as_ref() {
        return Err(g.refuse(format!("{what} has shape {dims}, which does not split into parts of {sizes:?}")));
    }
    let (mut parts, mut start) = ([x; N], 0);
    for (piece, size) in parts.iter_mut().zip(sizes) {
        *piece = part(g, x, -1, start..start + size)?;
        start += size;
    }
    Ok(parts)
}

/// The keys or values `new` after those of the `past`.
pub(super) fn after(g: &mut Composer, past: Option<TensorId>, new: TensorId) -> Built {
    past.map_or(Ok(new), |past| g.concat(&[past, new], 2))
}

/// The numbers from 0 up, in the shape `dims`.
pub(super) fn positions(g: &mut Composer, dims: &[usize]) -> Built {
    g.check_table(dims)?;
    let values: Vec<_> = (0..dims.iter().product::<usize>() as i64).collect();
    Ok(g.constant(Tensor::new(dims, &values)?))
}

pub(super) fn integer(g: &mut Composer, value: i64) -> TensorId {
    g.constant(Tensor::scalar(DType::I64, value))
}

pub(super) fn plus(g: &mut Composer, position: TensorId, amount: i64) -> Built {
    let amount = integer(g, amount);
    g.add(position, amount)
}

/// A number for each of the `batch`, as `i64` that broadcast against the scores.
pub(super) fn per_sample(g: &mut Composer, what: &str, x: TensorId, batch: usize) -> Built {
    if g.dims(x).elements() != batch || !g.dtype(x).is_integer() {
        return Err(g.refuse(format!("{what} must hold an integer for each of {batch} samples, but is {}", g.ty(x))));
    }
    let wide = g.in_type(x, DType::I64)?;
    g.reshaped(wide, &[batch, 1, 1, 1])
}

pub(super) fn check_dims(g: &Composer, what: &str, x: TensorId, expected: &[usize]) -> Result<(), GraphError> {
    match g.dims(x) {
        found if *found == *expected => Ok(()),
        found => Err(g.refuse(format!("{what} must have shape {expected:?}, but has {found}"))),
    }
}

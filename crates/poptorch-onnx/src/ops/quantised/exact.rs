//! Exact products of integers, by the kernels for `f32`.
//!
//! An `f32` holds every whole number up to 2^24, so a product is exact while no sum can pass that. A deeper one is cut
//! into slices that cannot.

use std::ops::Range;

use poptorch_ir::{Composer, Conv, GraphError, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::{Built, Codes, centred, parameter, part, scalar};

const EXACT: f64 = (1 << f32::MANTISSA_DIGITS) as f64;
/// Slices' results are split at this unit. The sums of both halves are exact for as many slices.
const SPLIT: usize = 1 << 12;

/// Codes, and their zero point if they have one.
pub(super) type Operand = (TensorId, Option<TensorId>);

/// One or two tensors of whole floats, which add up to an exact result.
pub(super) struct Sum(Vec<TensorId>);

impl Sum {
    pub(super) fn integers(self, g: &mut Composer) -> Built {
        g.codes(&self.0, DType::I32)
    }

    /// The nearest `f32`.
    pub(super) fn floats(self, g: &mut Composer) -> Built {
        let total = self.0[1..].iter().try_fold(self.0[0], |total, &part| g.add(total, part))?;
        g.cast(total, DType::F32)
    }
}

/// The product of `a`, with a zero point for each row or for all, and `b`, with one for each column or for all.
pub(super) fn matmul(g: &mut Composer, a: Operand, b: Operand, turned: [bool; 2]) -> Result<Sum, GraphError> {
    let (peaks, is_shallow) = bounds(g, a, b, |dims| match *dims {
        [_, depth] if turned[1] => Some(Lines::Rows(depth)),
        [_, columns] => Some(Lines::Columns(columns)),
        _ => None,
    })?;
    let mut factors = [a.0, b.0];
    for (at, (codes, zero)) in [a, b].into_iter().enumerate() {
        let x = super::floats(g, codes)?;
        let x = if turned[at] { crate::ops::products::flipped(g, x)? } else { x };
        let zero = zero.map(|zero| if at == 0 { per_row(g, zero, x) } else { per_column(g, zero, x) }).transpose()?;
        factors[at] = centred(g, x, zero)?;
    }
    let ([a, b], ranks) = (factors, factors.map(|factor| g.dims(factor).rank()));
    let axes = [ranks[0].saturating_sub(1), ranks[1].saturating_sub(2)];
    // The matmul reports any misfit.
    if is_shallow || ranks.contains(&0) || g.dims(a)[axes[0]] != g.dims(b)[axes[1]] {
        return Ok(Sum(vec![g.matmul(a, b)?]));
    }
    let depth = g.dims(a)[axes[0]];
    in_slices(g, factors, depth, peaks, |g, [a, b], range| {
        let (a, b) = (part(g, a, axes[0], range.clone())?, part(g, b, axes[1], range)?);
        g.matmul(a, b)
    })
}

/// The convolution of `x`, with one zero point, and `filters`, with one for each filter or for all.
pub(super) fn conv(g: &mut Composer, x: Operand, filters: Operand, conv: &Conv) -> Result<Sum, GraphError> {
    let (peaks, is_shallow) = bounds(g, x, filters, |dims| Some(Lines::Rows(dims.iter().skip(1).product())))?;
    let (image, dims) = (g.dims(x.0), g.dims(filters.0));
    let zeros = (x.1.map(|zero| scalar(g, zero)), filters.1.map(|zero| along(g, zero, &dims, 0)));
    let factors = [centred(g, x.0, zeros.0.transpose()?)?, centred(g, filters.0, zeros.1.transpose()?)?];
    // The convolution reports any misfit.
    if is_shallow || dims.rank() < 3 || image.rank() != dims.rank() || dims[1] == 0 || image[1] % dims[1] != 0 {
        return Ok(Sum(vec![g.conv(factors[0], factors[1], None, conv.clone())?]));
    }
    let (channels, groups, taps) = (dims[1], image[1] / dims[1], dims[2..].iter().product::<usize>());
    in_slices(g, factors, channels, peaks * taps as f64, |g, [x, filters], range| {
        let grouped = g.reshaped(x, &[&[image[0], groups, channels], &image[2..]].concat())?;
        let (x, filters) = (part(g, grouped, 2, range.clone())?, part(g, filters, 1, range.clone())?);
        let x = g.reshaped(x, &image.with(1, groups * range.len()))?;
        g.conv(x, filters, None, conv.clone())
    })
}

/// The sum of a `product` over slices of the `depth`, each position of which adds at most `peak`.
fn in_slices(
    g: &mut Composer,
    [a, b]: [TensorId; 2],
    depth: usize,
    peak: f64,
    product: impl Fn(&mut Composer, [TensorId; 2], Range<usize>) -> Built,
) -> Result<Sum, GraphError> {
    let deepest = (EXACT / peak.max(1.0)) as usize;
    if deepest == 0 || depth / deepest >= SPLIT {
        let wide = [g.cast(a, DType::F64)?, g.cast(b, DType::F64)?];
        return Ok(Sum(vec![product(g, wide, 0..depth)?]));
    }
    let count = depth.div_ceil(deepest).max(1);
    let slices = (0..count).map(|at| product(g, [a, b], at * depth / count..(at + 1) * depth / count));
    let slices = slices.collect::<Result<Vec<_>, _>>()?;
    if count <= 2 {
        return Ok(Sum(slices));
    }
    let [unit, inverse, zero] = [SPLIT as f64, 1.0 / SPLIT as f64, 0.0].map(|value| g.number(value, a));
    let (mut highs, mut lows) = (zero, zero);
    for slice in slices {
        let units = g.mul(slice, inverse)?;
        let units = g.floor(units)?;
        let high = g.mul(units, unit)?;
        let low = g.sub(slice, high)?;
        (highs, lows) = (g.add(highs, high)?, g.add(lows, low)?);
    }
    Ok(Sum(vec![highs, lows]))
}

/// Which elements of a factor meet in one sum: the rows or the columns of a matrix with rows so long.
enum Lines {
    Rows(usize),
    Columns(usize),
}

/// The most that one term of the product can be, and whether `b` is a constant so small that no sum is inexact. Trained
/// weights nearly always are.
fn bounds(
    g: &Composer,
    a: Operand,
    b: Operand,
    lines: impl Fn(&[usize]) -> Option<Lines>,
) -> Result<(f64, bool), GraphError> {
    let ((of_a, _), (of_b, zeros)) = (reach(g, a)?, reach(g, b)?);
    let heaviest = g.graph().constant(b.0).and_then(|codes| {
        let lines = lines(codes.shape())?;
        let of_bytes = codes.values::<u8>().map(|codes| heaviest(codes, zeros, &lines));
        of_bytes.or_else(|_| codes.values::<i8>().map(|codes| heaviest(codes, zeros, &lines))).ok()
    });
    Ok((of_a * of_b, heaviest.is_some_and(|weight| weight as f64 * of_a <= EXACT)))
}

/// How far a code can be from its zero point, and the least and greatest that this may be.
fn reach(g: &Composer, (codes, zero): Operand) -> Result<(f64, [i32; 2]), GraphError> {
    let Codes { dtype, low, high } = Codes::of(g, g.dtype(codes), None)?;
    if zero.is_some_and(|zero| g.dtype(zero) != dtype) {
        return Err(g.refuse("each zero point must have the type of its codes"));
    }
    let ends = |zeros: &Tensor| {
        zeros.scalars().fold((high, low), |(least, most), zero| (least.min(zero.to_f64()), most.max(zero.to_f64())))
    };
    let (least, most) = zero.map_or((0.0, 0.0), |zero| g.graph().constant(zero).map_or((low, high), ends));
    Ok(((high - least).max(most - low), [least as i32, most as i32]))
}

/// The greatest sum, over a line, of the codes' distances from their zero point.
fn heaviest<T: Copy + Into<i32>>(codes: &[T], [least, most]: [i32; 2], lines: &Lines) -> u64 {
    let distance = |&code: &T| u64::from((code.into() - least).max(most - code.into()).unsigned_abs());
    match *lines {
        Lines::Rows(length) => codes.chunks(length.max(1)).map(|row| row.iter().map(distance).sum()).max(),
        Lines::Columns(length) => {
            let mut sums = vec![0; length.min(codes.len())];
            for row in codes.chunks(length.max(1)) {
                sums.iter_mut().zip(row).for_each(|(sum, code)| *sum += distance(code));
            }
            sums.into_iter().max()
        }
    }
    .unwrap_or(0)
}

/// A scale or zero point for the rows of the left `factor`, shaped to broadcast over it and over the product.
pub(super) fn per_row(g: &mut Composer, x: TensorId, factor: TensorId) -> Built {
    let dims = g.dims(factor);
    across(g, x, &dims, [2, 1])
}

/// As [`per_row`], for the columns of the right `factor`.
pub(super) fn per_column(g: &mut Composer, x: TensorId, factor: TensorId) -> Built {
    let dims = g.dims(factor);
    across(g, x, &dims, [1, 2])
}

/// The axes that are `kept` and `summed` are counted from the end, from 1.
fn across(g: &mut Composer, x: TensorId, dims: &[usize], [kept, summed]: [usize; 2]) -> Built {
    let given = g.dims(x);
    if dims.len() < 2 {
        return scalar(g, x);
    }
    if given.rank() < 2 || given.elements() == 1 {
        return along(g, x, dims, dims.len() - kept);
    }
    if given[given.rank() - summed] != 1 || given.broadcast(dims).is_none_or(|both| *both != *dims) {
        return Err(g.refuse(format!("a scale or zero point of shape {given} does not fit a factor of shape {dims:?}")));
    }
    parameter(g, x)
}

/// A scale or zero point for all of a tensor of shape `dims`, or for each position of `axis`, shaped to broadcast.
pub(super) fn along(g: &mut Composer, x: TensorId, dims: &[usize], axis: usize) -> Built {
    let given = g.dims(x);
    if dims.get(axis..=axis) != Some(&given[..]) || given.elements() == 1 {
        return scalar(g, x);
    }
    let x = parameter(g, x)?;
    g.reshaped(x, &given.iter().copied().chain(dims[axis + 1..].iter().map(|_| 1)).collect::<Vec<_>>())
}

//! Matrix products and convolutions of codes.

use poptorch_ir::{Composer, TensorId};

use super::exact::{self, Operand, along, per_column, per_row};
use super::linear::to_own_range;
use super::{Built, Codes, Outputs, floats, scalar};
use crate::node::Node;
use crate::ops::layers::conv_settings;
use crate::ops::transformer::attend_projected;

pub(super) fn matmul_integer(n: &mut Node) -> Outputs {
    let (operands, zeros) = (n.operands()?, [n.optional(2), n.optional(3)]);
    n.later(operands, zeros, 1, |g, [a, b], [a_zero, b_zero]| {
        Ok(vec![exact::matmul(g, (a, a_zero), (b, b_zero), [false; 2])?.integers(g)?])
    })
}

pub(super) fn conv_integer(n: &mut Node) -> Outputs {
    let (operands, zeros) = (n.operands()?, [n.optional(2), n.optional(3)]);
    let conv = conv_settings(n, operands[1])?;
    n.later(operands, zeros, 1, move |g, [x, filters], [x_zero, filter_zero]| {
        Ok(vec![exact::conv(g, (x, x_zero), (filters, filter_zero), &conv)?.integers(g)?])
    })
}

pub(super) fn linear_matmul(n: &mut Node) -> Outputs {
    let operands = n.operands()?;
    n.later(operands, [], 1, |g, [a, a_scale, a_zero, b, b_scale, b_zero, scale, zero], []| {
        let sums = exact::matmul(g, (a, Some(a_zero)), (b, Some(b_zero)), [false; 2])?.floats(g)?;
        let unit = unit(g, [a, b], [a_scale, b_scale])?;
        Ok(vec![requantised(g, sums, unit, scale, zero)?])
    })
}

pub(super) fn linear_conv(n: &mut Node) -> Outputs {
    let (operands, bias) = (n.operands()?, n.optional(8));
    let conv = conv_settings(n, operands[3])?;
    n.later(
        operands,
        [bias],
        1,
        move |g, [x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero], [bias]| {
            let mut sums = exact::conv(g, (x, Some(x_zero)), (filters, Some(filter_zero)), &conv)?.floats(g)?;
            let dims = g.dims(sums);
            if let Some(bias) = bias {
                let bias = along(g, bias, &dims, 1)?;
                sums = g.add(sums, bias)?;
            }
            let (x_scale, filter_scale) = (scalar(g, x_scale)?, along(g, filter_scale, &dims, 1)?);
            let unit = g.mul(x_scale, filter_scale)?;
            Ok(vec![requantised(g, sums, unit, scale, zero)?])
        },
    )
}

pub(super) fn dynamic_matmul(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(3), n.optional(4)]);
    n.later(operands, optional, 1, |g, [x, b, b_scale], [b_zero, bias]| {
        let [a, a_scale, a_zero] = to_own_range(g, x)?;
        let y = scaled_matmul(g, (a, Some(a_zero)), (b, b_zero), [a_scale, b_scale], bias)?;
        Ok(vec![g.cast_like(y, x)?])
    })
}

pub(super) fn matmul_to_float(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(4), n.optional(5), n.optional(6)]);
    n.later(operands, optional, 1, |g, [a, b, a_scale, b_scale], [a_zero, b_zero, bias]| {
        let y = scaled_matmul(g, (a, a_zero), (b, b_zero), [a_scale, b_scale], bias)?;
        Ok(vec![g.cast_like(y, a_scale)?])
    })
}

pub(super) fn attention(n: &mut Node) -> Outputs {
    let (operands, [mask, x_zero, weight_zero, past]) = (n.operands()?, [5, 6, 7, 8].map(|at| n.optional(at)));
    let packed =
        n.later(operands, [x_zero, weight_zero], 1, |g, [x, weights, bias, x_scale, scale], [x_zero, zero]| {
            let y = scaled_matmul(g, (x, x_zero), (weights, zero), [x_scale, scale], Some(bias))?;
            Ok(vec![g.cast_like(y, bias)?])
        })?;
    attend_projected(n, packed[0], [mask, past, None])
}

pub(super) fn gemm(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(6), n.optional(7), n.optional(8)]);
    let (alpha, turned) = (n.float("alpha")?.unwrap_or(1.0), [n.is_nonzero("transA")?, n.is_nonzero("transB")?]);
    if optional[1].is_some() != optional[2].is_some() {
        return Err(n.invalid("needs both a scale and a zero point for its result, or neither"));
    }
    n.later(operands, optional, 1, move |g, [a, a_scale, a_zero, b, b_scale, b_zero], [bias, scale, zero]| {
        let mut sums = exact::matmul(g, (a, Some(a_zero)), (b, Some(b_zero)), turned)?.floats(g)?;
        let dims = g.dims_of::<2>("its product", sums)?;
        if let Some(bias) = bias {
            let bias = floats(g, bias)?;
            sums = g.add(sums, bias)?;
        }
        let (alpha, a_scale, b_scale) = (g.number(alpha, sums), scalar(g, a_scale)?, along(g, b_scale, &dims, 1)?);
        let unit = g.mul(alpha, a_scale)?;
        let unit = g.mul(unit, b_scale)?;
        Ok(vec![match scale.zip(zero) {
            Some((scale, zero)) => requantised(g, sums, unit, scale, zero)?,
            None => g.mul(sums, unit)?,
        }])
    })
}

fn scaled_matmul(g: &mut Composer, a: Operand, b: Operand, scales: [TensorId; 2], bias: Option<TensorId>) -> Built {
    let (sums, unit) = (exact::matmul(g, a, b, [false; 2])?.floats(g)?, unit(g, [a.0, b.0], scales)?);
    let y = g.mul(sums, unit)?;
    let Some(bias) = bias else { return Ok(y) };
    let bias = floats(g, bias)?;
    g.add(y, bias)
}

/// What 1 stands for in the product of `a` and `b`.
fn unit(g: &mut Composer, [a, b]: [TensorId; 2], [a_scale, b_scale]: [TensorId; 2]) -> Built {
    let (rows, columns) = (per_row(g, a_scale, a)?, per_column(g, b_scale, b)?);
    // The product lacks the axis that a vector stands in for.
    let drop = |g: &mut Composer, x, other, axis| match (g.dims(x).rank(), g.dims(other).rank()) {
        (2.., 1) => g.squeeze(x, [axis]),
        _ => Ok(x),
    };
    let (rows, columns) = (drop(g, rows, b, -1)?, drop(g, columns, a, -2)?);
    g.mul(rows, columns)
}

/// `sums` of so many of `unit`, as codes with another `scale`.
fn requantised(g: &mut Composer, sums: TensorId, unit: TensorId, scale: TensorId, zero: TensorId) -> Built {
    let scale = scalar(g, scale)?;
    let ratio = g.div(unit, scale)?;
    let steps = g.mul(sums, ratio)?;
    Codes::of(g, g.dtype(zero), None)?.encode(g, steps, Some(zero))
}

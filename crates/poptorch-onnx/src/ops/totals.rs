//! Reductions and running totals.

use poptorch_ir::{Builder as B, Composer, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::elementwise::Unary;
use super::functions::as_wide_float;
use super::{Built, Outputs, Table, one};
use crate::error::Result;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("CumProd", 26, |n| running(n, B::cumprod, 1.0)),
    ("CumSum", 11, |n| running(n, B::cumsum, 0.0)),
    ("LogCumSumExp", 29, log_cumsum_exp),
    ("ReduceL1", 1, |n| sum_of(n, B::abs, None)),
    ("ReduceL2", 1, |n| sum_of(n, square, Some(root))),
    ("ReduceLogSum", 1, |n| sum_of(n, |_, x| Ok(x), Some(|g, x| g.log(x)))),
    ("ReduceLogSumExp", 1, |n| reduce(n, B::reduce_log_sum_exp)),
    ("ReduceMax", 1, |n| reduce(n, B::reduce_max)),
    ("ReduceMean", 1, |n| reduce(n, B::reduce_mean)),
    ("ReduceMin", 1, |n| reduce(n, B::reduce_min)),
    ("ReduceProd", 1, |n| reduce(n, B::reduce_product)),
    ("ReduceSum", 1, |n| reduce(n, B::reduce_sum)),
    ("ReduceSumSquare", 1, |n| sum_of(n, square, None)),
];

type Reduction = fn(&mut B, TensorId, TensorId, ReducedAxes) -> Built;

/// What the attributes of a reduction say.
#[derive(Clone, Copy)]
struct Settings {
    reduced: ReducedAxes,
    /// Whether an empty list of axes means none, rather than all.
    may_skip: bool,
}

impl Settings {
    /// With the operand and the axes.
    fn read(n: &mut Node) -> Result<(Self, [TensorId; 2])> {
        let since = if n.proto.op_type() == "ReduceSum" { 13 } else { 18 };
        let ([x], axes) = (n.operands()?, n.list("axes", 1, since)?);
        let axes = axes.map_or_else(|| n.vector(&[]), Ok)?;
        Ok((
            Self { reduced: reduced_axes(n)?, may_skip: n.opset >= since && n.flag("noop_with_empty_axes")? },
            [x, axes],
        ))
    }

    fn apply(self, g: &mut Composer, reduction: Reduction, x: TensorId, axes: TensorId) -> Built {
        if self.may_skip && g.dims(axes).elements() == 0 { Ok(x) } else { reduction(g, x, axes, self.reduced) }
    }
}

pub(super) fn reduced_axes(n: &mut Node) -> Result<ReducedAxes> {
    Ok(if n.flag_or_true("keepdims")? { ReducedAxes::Keep } else { ReducedAxes::Drop })
}

fn reduce(n: &mut Node, reduction: Reduction) -> Outputs {
    let (settings, [x, axes]) = Settings::read(n)?;
    if !settings.may_skip || n.known_shape(axes).is_some_and(|shape| !shape.contains(&0)) {
        return one(reduction(n, x, axes, settings.reduced));
    }
    n.later([x, axes], [], 1, move |g, [x, axes], []| Ok(vec![settings.apply(g, reduction, x, axes)?]))
}

/// The function `after` of the sum of a `term` of each value.
fn sum_of(n: &mut Node, term: Unary, after: Option<fn(&mut Composer, TensorId) -> Built>) -> Outputs {
    let (settings, operands) = Settings::read(n)?;
    n.later(operands, [], 1, move |g, [given, axes], []| {
        let x = if g.dtype(given).is_float() || after.is_some() { as_wide_float(g, given)? } else { given };
        let terms = term(g, x)?;
        let sum = settings.apply(g, B::reduce_sum, terms, axes)?;
        let result = after.map_or(Ok(sum), |after| after(g, sum))?;
        Ok(vec![g.cast_like(result, given)?])
    })
}

fn square(b: &mut B, x: TensorId) -> Built {
    b.mul(x, x)
}

/// A norm of zero has a gradient of zero, as in PyTorch, where that of a plain root would be NaN.
fn root(g: &mut Composer, x: TensorId) -> Built {
    let (zero, one) = (g.number(0.0, x), g.number(1.0, x));
    let is_zero = g.equal(x, zero)?;
    let safe = g.select(is_zero, one, x)?;
    let root = g.sqrt(safe)?;
    g.select(is_zero, zero, root)
}

/// `empty` is the total of no values.
fn running(n: &mut Node, scan: fn(&mut B, TensorId, i64) -> Built, empty: f64) -> Outputs {
    let (operands, is_exclusive, is_reversed) = (n.operands()?, n.flag("exclusive")?, n.flag("reverse")?);
    n.later(operands, [], 1, move |g, [x, axis], []| {
        let [axis] = g.known_ints("axis", axis)?[..] else { return Err(g.refuse("its axis must be one number")) };
        let (at, shape) = (g.axis(x, axis)?, g.dims(x));
        let mut x = if is_reversed { g.flip(x, axis)? } else { x };
        if is_exclusive && shape[at] > 0 {
            let sizes: Vec<_> = shape.with(at, 1).iter().map(|&size| size as i64).collect();
            let empty = g.number(empty, x);
            let parts = [g.expand(empty, &sizes[..])?, g.slice(x, [0], [-1], [axis], [])?];
            x = g.concat(&parts, axis)?;
        }
        let totals = scan(g, x, axis)?;
        Ok(vec![if is_reversed { g.flip(totals, axis)? } else { totals }])
    })
}

fn log_cumsum_exp(n: &mut Node) -> Outputs {
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(0));
    one(n.log_cumsum_exp(x, axis))
}

/// A constant `i64`.
pub(super) fn whole_number(b: &mut B, number: usize) -> TensorId {
    b.constant(Tensor::scalar(DType::I64, number as i64))
}

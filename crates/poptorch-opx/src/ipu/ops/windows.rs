//! Pools whose windows are too large to give each to one tile.

use poptorch_primitive::{Pool, PoolGrad, Pooling, Primitive, Reduce, Reduction, Region, Term, View, Window};
use poptorch_program::Operand;
use poptorch_program::ipu::Grid;
use poptorch_tensor::Shape;

use super::pool::whole_windows;
use super::reduce::{choose_grid, in_stages};
use super::work::{Value, expr, result, viewed};
use crate::ipu::{GrowCx, OpxError, Site};

/// The taps that a tile pools in the time of the extra steps.
const MOST_WHOLE_TAPS: usize = 1024;

/// Whether a window has well over a tile's share of the input.
pub(super) fn are_large(op: &Site, pool: &Pool) -> bool {
    let share = op.computation().inputs()[0].shape.elements() / op.tiles().len();
    share > 0 && taps(pool) > share.max(MOST_WHOLE_TAPS)
}

/// Emits `pool` as a reduction if its windows lie side by side, and otherwise along one axis after another.
pub(super) fn pool(cx: &mut GrowCx, pool: &Pool, x: &Value) -> Result<Operand, OpxError> {
    let shape = &cx.site().computation().outputs()[0].shape;
    if let Some(windows) = side_by_side(pool, x, shape) {
        return reduce(cx, pool, windows, shape);
    }
    let passes = passes(pool);
    let inputs = inputs_of(cx, &passes, x)?;
    whole_windows(cx, passes[passes.len() - 1].clone().into(), &inputs[passes.len() - 1..], output)
}

/// Emits the gradient of a max pool, back through its passes.
pub(super) fn max_gradient(cx: &mut GrowCx, pool: &Pool, x: &Value, dy: &Value) -> Result<Operand, OpxError> {
    let passes = passes(pool);
    let (inputs, mut gradient) = (inputs_of(cx, &passes, x)?, dy.clone());
    for (pass, input) in passes.iter().zip(inputs).skip(1).rev() {
        gradient = intermediate(cx, PoolGrad::new(pass.clone()).into(), &[input, gradient])?;
    }
    whole_windows(cx, PoolGrad::new(passes[0].clone()).into(), &[x.clone(), gradient], output)
}

fn taps(pool: &Pool) -> usize {
    pool.windows.iter().map(|window| window.size).fold(1, usize::saturating_mul)
}

/// `x` with each spatial axis as its windows and their taps, if they are whole and neither overlap nor leave gaps.
fn side_by_side(pool: &Pool, x: &Value, pooled: &[usize]) -> Option<Value> {
    let (mut region, mut shape) = (Region::whole(x.shape()), pooled[..2].to_vec());
    for (axis, window) in (2..).zip(&pool.windows) {
        let abut = window.dilation == 1 && window.padding.0 == 0 && (window.stride == window.size || pooled[axis] == 1);
        let covered = pooled[axis].checked_mul(window.size).filter(|&covered| abut && covered <= x.shape()[axis])?;
        region[axis] = 0..covered;
        shape.extend([pooled[axis], window.size]);
    }
    let covered = Operand::new(x.operand.variable, x.operand.layout.restrict(&region));
    Some(Value { operand: viewed(&covered, &View::Reshape(shape[..].into()))?, dtype: x.dtype })
}

fn reduce(cx: &mut GrowCx, pool: &Pool, windows: Value, shape: &Shape) -> Result<Operand, OpxError> {
    let (axes, inputs): (Vec<_>, _) = ((3..windows.shape().len()).step_by(2).collect(), [windows]);
    let (reduction, term) = match pool.pooling {
        Pooling::Max => (Reduction::Max, Term::arg(0)),
        _ => (Reduction::Sum, Term::arg(0) * (taps(pool) as f64).recip()),
    };
    let (reduce, grid) = (Reduce::new(reduction, &axes, expr(&inputs, &[term])?), choose_grid(cx, &inputs, &axes));
    let reshaped = |operand: &Operand, shape: Shape| viewed(operand, &View::Reshape(shape)).expect("only ones differ");
    let pooled = in_stages(cx, &reduce, &inputs, &grid, |cx, results| {
        let kept = results.splits().iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        reshaped(&output(cx, &results.with_splits(kept.map(|(_, split)| split.clone()))), results.shape())
    })?;
    Ok(reshaped(&pooled, shape.clone()))
}

/// A pool along each axis. The last goes first, so that a tie goes to the tap that it would in the whole window.
fn passes(pool: &Pool) -> Vec<Pool> {
    let along = |axis: usize| {
        let mut windows = vec![Window::new(1, 1, 1, (0, 0)); pool.windows.len()];
        windows[axis] = pool.windows[axis];
        Pool::new(pool.pooling, windows, pool.rounding)
    };
    (0..pool.windows.len()).rev().map(along).collect()
}

/// Emits all the `passes` but the last, and gives the input of each.
fn inputs_of(cx: &mut GrowCx, passes: &[Pool], x: &Value) -> Result<Vec<Value>, OpxError> {
    let mut inputs = vec![x.clone()];
    for (number, pass) in passes[..passes.len() - 1].iter().enumerate() {
        let pooled = intermediate(cx, pass.clone().into(), &inputs[number..])?;
        inputs.push(pooled);
    }
    Ok(inputs)
}

fn intermediate(cx: &mut GrowCx, primitive: Primitive, inputs: &[Value]) -> Result<Value, OpxError> {
    let dtype = inputs[0].dtype;
    let place = |cx: &mut GrowCx, grid: &Grid| Value::scratch(cx, "partials", dtype, grid).operand;
    Ok(Value { operand: whole_windows(cx, primitive, inputs, place)?, dtype })
}

/// Where the op's own result goes.
pub(super) fn output(cx: &mut GrowCx, grid: &Grid) -> Operand {
    result(cx, 0, grid.clone())
}

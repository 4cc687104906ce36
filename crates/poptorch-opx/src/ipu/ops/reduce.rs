//! Reductions: on each tile first, then across tiles in as many stages as pay.

use poptorch_primitive::{Expr, Layout, Primitive, Reduce, Reduction, Term};
use poptorch_program::Operand;
use poptorch_program::ipu::cost::{Traffic, exchange_cycles, sum_cycles};
use poptorch_program::ipu::{Grid, Mapping, Split};
use poptorch_tensor::{DType, Shape};

use super::follow::{best_grid, grid_behind};
use super::spread::{Turns, boxes, even_parts, one_for_each, tiles_for};
use super::work::{Value, blocks, map, result};
use crate::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// The fewest values that a tile must turn into one for its partial results to be cheaper to send than its inputs.
const LEAST_DEPTH: usize = 4;
/// The elements that a tile reduces in the time that another stage takes.
const STAGE_ELEMENTS: usize = 512;

/// Lowers a reduction.
pub(super) struct ReduceOpx;

impl Opx for ReduceOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let computation = cx.site().computation();
        let Primitive::Reduce(reduce) = computation.primitive() else { return Err(OpxError::NoOpx) };
        if computation.inputs()[0].shape.contains(&0) {
            let ty = &computation.outputs()[0];
            let (grid, identity) = (boxes(cx, &ty.shape, &[]), reduce.reduction.identity(ty.dtype));
            let output = result(cx, 0, grid.clone());
            if grid.count() > 0 {
                cx.compute([map(&[], &[Term::constant(ty.dtype, identity)], std::slice::from_ref(&output), &grid)?]);
            }
            return Ok(vec![output]);
        }
        let inputs = Value::inputs(cx);
        let grid = choose_grid(cx, &inputs, &reduce.axes);
        Ok(vec![in_stages(cx, reduce, &inputs, &grid, |cx, grid| result(cx, 0, grid.clone()))?])
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        if op.input_view(input).is_injective() { CreatorType::Create } else { CreatorType::DeadEnd }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        super::LAST_RESORT
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        Ok(boxes(cx, &cx.computation().inputs()[input].shape, &[]).into())
    }
}

/// The grid of the best of `inputs`, which are not empty, or else one that makes few partial results.
pub(super) fn choose_grid(cx: &GrowCx, inputs: &[Value], axes: &[usize]) -> Grid {
    let grids: Vec<_> = inputs.iter().filter_map(|input| grid_behind(cx, &input.operand)).collect();
    let streamed = inputs.iter().filter(|input| input.operand.layout.is_injective()).count();
    let shrinks = |grid: &Grid| {
        let depth: usize = axes.iter().map(|&axis| grid.splits()[axis].longest()).product();
        partial_count(grid, axes) == 1 || depth * streamed >= LEAST_DEPTH
    };
    best_grid(cx, grids.into_iter().filter(shrinks)).unwrap_or_else(|| own_grid(cx, inputs[0].shape(), axes))
}

/// Emits `reduce` on `grid`, and the stages after it. `place` gets the grid of the last results, and says where they go.
pub(super) fn in_stages(
    cx: &mut GrowCx,
    reduce: &Reduce,
    inputs: &[Value],
    grid: &Grid,
    place: impl FnOnce(&mut GrowCx, &Grid) -> Operand,
) -> Result<Operand, OpxError> {
    let dtype = reduce.expr.output_types().next().expect("a reduction has one result");
    let (mut reduce, mut inputs, mut grid) = (reduce.clone(), inputs.to_vec(), grid.clone());
    let shape = results_of(&grid, &reduce.axes).shape();
    while partial_count(&grid, &reduce.axes) > 1 {
        let partials = partials(cx, &reduce, &inputs, &grid, dtype)?;
        let stack: Shape = [partial_count(&grid, &reduce.axes)].into_iter().chain(shape.iter().copied()).collect();
        grid = next_grid(cx, &stack, dtype);
        inputs = vec![Value { operand: Operand::new(partials.variable, Layout::row_major(&stack)), dtype }];
        reduce = Reduce::new(reduce.reduction, &[0], Expr::identity(dtype));
    }
    let results = results_of(&grid, &reduce.axes);
    // A stage of partial results has one axis more than the op.
    let added = results.splits().len() - shape.rank();
    let output = Value { operand: place(cx, &results.with_splits(results.splits()[added..].iter().cloned())), dtype };
    cx.compute([blocks(reduce, &inputs, &[output.broadcast(&results.shape()).operand], grid)?]);
    Ok(output.operand)
}

/// Emits a reduction of `term` along `axis` of `grid`, to which `inputs` are broadcast, into a new variable.
pub(super) fn along(
    cx: &mut GrowCx,
    (reduction, axis): (Reduction, usize),
    inputs: &[&Value],
    term: Term,
    grid: &Grid,
) -> Result<Value, OpxError> {
    let inputs: Vec<_> = inputs.iter().map(|input| input.broadcast(&grid.shape())).collect();
    let reduce = Reduce::new(reduction, &[axis], super::work::expr(&inputs, &[term])?);
    let dtype = reduce.expr.output_types().next().expect("it was given one term");
    let operand = in_stages(cx, &reduce, &inputs, grid, |cx, grid| Value::scratch(cx, "totals", dtype, grid).operand)?;
    Ok(Value { operand, dtype })
}

/// Emits one stage, whose results stay on the tiles that make them.
fn partials(
    cx: &mut GrowCx,
    reduce: &Reduce,
    inputs: &[Value],
    grid: &Grid,
    dtype: DType,
) -> Result<Operand, OpxError> {
    let splits = grid.splits().iter().enumerate();
    let parts = splits.clone().filter(|(axis, _)| reduce.axes.contains(axis)).map(|(_, split)| one_for_each(split));
    let kept = splits.map(|(axis, split)| if reduce.axes.contains(&axis) { Split::whole(1) } else { split.clone() });
    let first = Layout::row_major(&kept.clone().map(|split| split.size()).collect::<Shape>());
    let partials = Value::scratch(cx, "partials", dtype, &grid.with_splits(parts.chain(kept))).operand;
    cx.compute([blocks(reduce.clone(), inputs, &[Operand::new(partials.variable, first)], grid.clone())?]);
    Ok(partials)
}

/// The grid on which a `stack` of partial results is reduced along its first axis.
fn next_grid(cx: &GrowCx, stack: &[usize], dtype: DType) -> Grid {
    let (depth, results) = (stack[0], &stack[1..]);
    let parts = even_parts(results, tiles_for(cx, stack.iter().product()), 1);
    let each: usize = results.iter().zip(&parts).map(|(size, &parts)| size.div_ceil(parts)).product();
    let stage = |depth: usize| {
        let mut traffic = Traffic::default();
        (traffic.received_bytes, traffic.received_messages) = ((depth * each * dtype.size()) as u64, depth as u64);
        cx.target().sync_cycles + exchange_cycles(cx.target(), &traffic) + sum_cycles(cx.target(), dtype, each, depth)
    };
    let groups = depth.isqrt().min(cx.tiles().len() / parts.iter().product::<usize>());
    let groups = if stage(depth.div_ceil(groups)) + stage(groups) < stage(depth) { groups } else { 1 };
    cx.grid(stack, &[&[groups], &parts[..]].concat())
}

/// Cuts the axes that are kept first, and the others only where that saves more than a stage costs.
fn own_grid(cx: &GrowCx, shape: &[usize], axes: &[usize]) -> Grid {
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.sort_by_key(|axis| axes.contains(axis));
    let parts_for = |sizes: &dyn Fn(usize) -> usize, tiles: usize| {
        let (mut parts, sorted) = (vec![1; shape.len()], order.iter().map(|&axis| sizes(axis)).collect::<Vec<_>>());
        order.iter().zip(even_parts(&sorted, tiles, 1)).for_each(|(&axis, count)| parts[axis] = count);
        (shape.iter().zip(&parts).map(|(size, &parts)| size.div_ceil(parts)).product::<usize>(), parts)
    };
    let tiles = tiles_for(cx, shape.iter().product());
    let (uncut_block, uncut) = parts_for(&|axis| if axes.contains(&axis) { 1 } else { shape[axis] }, tiles);
    let (cut_block, cut) = parts_for(&|axis| shape[axis], tiles);
    cx.grid(shape, if cut_block + STAGE_ELEMENTS < uncut_block { &cut } else { &uncut })
}

/// Where the blocks of the first part of each of `axes` make their results.
fn results_of(grid: &Grid, axes: &[usize]) -> Grid {
    let is_reduced = |axis: &usize| axes.contains(axis);
    let offset = (0..grid.splits().len()).filter(is_reduced).map(|axis| grid.splits()[axis].part(0).1).sum();
    let splits = grid.splits().iter().enumerate();
    grid.with_splits(splits.map(|(axis, split)| if is_reduced(&axis) { Split::whole(1) } else { split.clone() }))
        .rotated(offset)
}

fn partial_count(grid: &Grid, axes: &[usize]) -> usize {
    grid.splits().iter().enumerate().filter(|(axis, _)| axes.contains(axis)).map(|(_, split)| split.count()).product()
}

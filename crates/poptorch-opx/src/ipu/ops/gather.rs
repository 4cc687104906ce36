//! Gathers and scatters. A large table stays where it is, and the indices go to it.
//!
//! Where its rows are cut into groups, each group works on every index, clamped to its own rows, and a mask drops
//! those that belong to another group.

use poptorch_primitive::{Expr, Fault, Gather, Primitive, Reduce, Reduction, ScatterAdd, Term};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping, Split, Work};
use poptorch_tensor::{DType, Scalar, Shape, Tensor};

use super::follow::grid_behind;
use super::reduce::{choose_grid, in_stages};
use super::spread::{Turns, boxes, one_for_each, stacked, with_split};
use super::table::Table;
use super::work::{Value, blocks, checks, expr, map, result};
use crate::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// Lowers a gather.
pub(super) struct GatherOpx;

impl Opx for GatherOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (table, inputs, computation) = (table_of(cx.site())?, Value::inputs(cx), cx.site().computation());
        let (axis, shape) = (table.axis, &computation.outputs()[0].shape);
        if shape.contains(&0) {
            return Ok(vec![result(cx, 0, Mapping::new([]))]);
        }
        // Few later ops would run well on the columns in which rows are picked.
        let (home, results) = (grid_behind(cx, &inputs[0].operand), boxes(cx, shape, &[]));
        let output = result(cx, 0, results.clone());
        let grid = match (table.parts_if_moved(cx, home.as_ref()), home) {
            (None, Some(home)) if home.splits()[axis].count() > 1 => {
                gather_in_groups(cx, &inputs, axis, &home, (&output, &results))?;
                return Ok(vec![output]);
            }
            (None, Some(home)) => group_grid(&home, axis, 0, table.indices),
            (parts, _) => cx.grid(shape, &parts.expect("a table with no grid is moved")),
        };
        cx.compute([blocks(Gather::new(axis), &inputs, std::slice::from_ref(&output), grid)?]);
        Ok(vec![output])
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        if input == 0 && op.input_view(0).is_injective() { CreatorType::Create } else { CreatorType::DeadEnd }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        f64::MAX
    }

    fn create_input(&self, cx: &CreateCx, _: usize) -> Result<Mapping, OpxError> {
        Ok(table_of(cx)?.home(cx).into())
    }
}

/// Lowers a scatter.
pub(super) struct ScatterAddOpx;

impl Opx for ScatterAddOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (table, inputs) = (table_of(cx.site())?, Value::inputs(cx));
        let wanted = cx.wanted(0).and_then(|wanted| grid_behind(cx, wanted));
        let (axis, rows, home) = (table.axis, table.shape[table.axis], wanted.unwrap_or_else(|| table.home(cx)));
        let output = result(cx, 0, home.clone());
        if inputs[0].shape().contains(&0) {
            cx.fill_zeros(&output)?;
        } else if rows == 0 {
            cx.compute(index_checks(cx, &inputs[1], rows));
        } else if let Some(parts) = table.parts_if_moved(cx, Some(&home)) {
            let grid = cx.grid(inputs[0].shape(), &parts);
            scatter_in_parts(cx, &inputs, (axis, rows), &grid, &output)?;
        } else if home.splits()[axis].count() > 1 {
            scatter_in_groups(cx, &inputs, axis, &home, &output)?;
        } else {
            cx.compute([blocks(ScatterAdd::new(axis, rows), &inputs, std::slice::from_ref(&output), home)?]);
        }
        Ok(vec![output])
    }
}

fn table_of<'a>(op: &'a Site) -> Result<Table<'a>, OpxError> {
    let (operands, indices) = (op.computation().operands(), op.computation().inputs()[1].shape[0]);
    match op.computation().primitive() {
        Primitive::Gather(gather) => Ok(Table { shape: &operands[0].shape, axis: gather.axis, indices }),
        Primitive::ScatterAdd(scatter) => Ok(Table { shape: &operands[2].shape, axis: scatter.axis, indices }),
        _ => Err(OpxError::NoOpx),
    }
}

fn gather_in_groups(
    cx: &mut GrowCx,
    inputs: &[Value],
    axis: usize,
    home: &Grid,
    (output, results): (&Operand, &Grid),
) -> Result<(), OpxError> {
    let (table, groups, count) = (&inputs[0], &home.splits()[axis], inputs[1].shape()[0]);
    let (local, is_own) = localise(cx, &inputs[1], groups)?;
    let picked = for_each_group(cx, table, axis, home, count);
    let gather = |(group, (rows, _))| {
        let (inputs, grid) = ([table.part(axis, rows), local.row(group)], group_grid(home, axis, group, count));
        blocks(Gather::new(axis), &inputs, &[picked.row(group).operand], grid)
    };
    cx.compute(groups.parts().enumerate().map(gather).collect::<Result<Vec<_>, _>>()?);
    // Unlike a sum with zeros, a maximum keeps the sign of a zero, and suits booleans.
    let lowest = Term::constant(table.dtype, Reduction::Max.identity(table.dtype));
    let inputs = [mask(&is_own, axis, picked.shape()), picked];
    let merge = Reduce::new(Reduction::Max, &[0], expr(&inputs, &[Term::arg(0).select(Term::arg(1), lowest)])?);
    let output = Value { operand: output.clone(), dtype: table.dtype };
    let output = output.broadcast(&Shape::from(inputs[1].shape()).with(0, 1));
    cx.compute([blocks(merge, &inputs, &[output.operand], stacked(Split::whole(groups.count()), results))?]);
    Ok(())
}

fn scatter_in_groups(
    cx: &mut GrowCx,
    inputs: &[Value],
    axis: usize,
    home: &Grid,
    output: &Operand,
) -> Result<(), OpxError> {
    let (updates, groups, count) = (&inputs[0], &home.splits()[axis], inputs[1].shape()[0]);
    let (local, is_own) = localise(cx, &inputs[1], groups)?;
    let own = for_each_group(cx, updates, axis, home, count);
    let (is_own, term) = (mask(&is_own, axis, own.shape()), Term::arg(0).select(Term::arg(1), 0.0));
    cx.compute([map(
        &[&is_own, updates],
        &[term],
        std::slice::from_ref(&own.operand),
        &groups_grid(home, axis, count),
    )?]);
    let output = Value { operand: output.clone(), dtype: updates.dtype };
    let scatter = |(group, (rows, _)): (_, (std::ops::Range<usize>, _))| {
        let (scatter, grid) = (ScatterAdd::new(axis, rows.len()), group_grid(home, axis, group, rows.len()));
        blocks(scatter, &[own.row(group), local.row(group)], &[output.part(axis, rows).operand], grid)
    };
    cx.compute(groups.parts().enumerate().map(scatter).collect::<Result<Vec<_>, _>>()?);
    Ok(())
}

/// Each part of the indices, as `grid` cuts the updates, fills a table of its own. Those are then added up.
fn scatter_in_parts(
    cx: &mut GrowCx,
    inputs: &[Value],
    (axis, rows): (usize, usize),
    grid: &Grid,
    output: &Operand,
) -> Result<(), OpxError> {
    let (parts, dtype) = (&grid.splits()[axis], inputs[0].dtype);
    let scatter = |part: usize, output: Operand| -> Result<Blocks, OpxError> {
        let inputs = [inputs[0].part(axis, parts.part(part).0), inputs[1].part(0, parts.part(part).0)];
        blocks(ScatterAdd::new(axis, rows), &inputs, &[output], group_grid(grid, axis, part, rows))
    };
    if parts.count() == 1 {
        cx.compute([scatter(0, output.clone())?]);
        return Ok(());
    }
    let tables = [Value::scratch(cx, "partials", dtype, &groups_grid(grid, axis, rows))];
    let scatters = (0..parts.count()).map(|part| scatter(part, tables[0].row(part).operand));
    cx.compute(scatters.collect::<Result<Vec<_>, _>>()?);
    let (sum, grid) = (Reduce::new(Reduction::Sum, &[0], Expr::identity(dtype)), choose_grid(cx, &tables, &[0]));
    let output = Value { operand: output.clone(), dtype };
    in_stages(cx, &sum, &tables, &grid, |_, results| output.broadcast(&results.shape()).operand).map(drop)
}

/// Checks `indices`. Gives, for each of the `groups` of rows and each index, the nearest row counted from the
/// group's first, and whether that is the row that was asked for.
fn localise(cx: &mut GrowCx, indices: &Value, groups: &Split) -> Result<(Value, Value), OpxError> {
    let (rows, grid) = (groups.size(), boxes(cx, &[groups.count(), indices.shape()[0]], &[]));
    let dtype = if i32::try_from(rows).is_ok() { DType::I32 } else { DType::I64 };
    let bounds: Vec<_> = groups.parts().flat_map(|(rows, _)| [rows.start as i64, rows.len() as i64 - 1]).collect();
    let bounds = Tensor::new([groups.count(), 2], &bounds).and_then(|bounds| bounds.cast(dtype));
    let bounds = Value { operand: cx.constant(bounds.map_err(|error| OpxError::Failed(error.to_string()))?), dtype };
    let (index, start, last) = (Term::arg(0).cast(dtype), Term::arg(1), Term::arg(2));
    let wanted = index.less(0.0).select(&index + Term::constant(dtype, rows as i64), &index) - start;
    let nearest = wanted.max(0.0).min(last);
    let (local, is_own) = (Value::scratch(cx, "rows", dtype, &grid), Value::scratch(cx, "mask", DType::Bool, &grid));
    let (inputs, terms) =
        ([indices, &bounds.part(1, 0..1), &bounds.part(1, 1..2)], [nearest.clone(), nearest.equal(wanted)]);
    let localising = map(&inputs, &terms, &[local.operand.clone(), is_own.operand.clone()], &grid)?;
    cx.compute(index_checks(cx, indices, rows).into_iter().chain([localising.into()]));
    Ok((local, is_own))
}

fn index_checks(cx: &GrowCx, indices: &Value, size: usize) -> Vec<Work> {
    let check = move |index: Scalar, _| match index.to_i128() {
        index if (-(size as i128)..size as i128).contains(&index) => Ok(()),
        index => Err(Fault::Index { index, size }),
    };
    checks(cx, "check_indices", indices, check).into_iter().map(Work::from).collect()
}

/// Room for `count` rows, stored as `like` is, on the tiles of each group of `home`.
fn for_each_group(cx: &mut GrowCx, like: &Value, axis: usize, home: &Grid, count: usize) -> Value {
    let stored = cx.dtype_of(&like.operand);
    Value { dtype: like.dtype, ..Value::scratch(cx, "picked rows", stored, &groups_grid(home, axis, count)) }
}

/// `[groups, indices]` repeated to `shape`, which is the groups and then the axes of the table.
fn mask(is_own: &Value, axis: usize, shape: &[usize]) -> Value {
    let kept = |(at, &size): (usize, &usize)| if at == 0 || at == axis + 1 { size } else { 1 };
    is_own.squeezed_to(&shape.iter().enumerate().map(kept).collect::<Shape>()).broadcast(shape)
}

/// The tiles of one part of `axis`, with `size` positions along it.
fn group_grid(grid: &Grid, axis: usize, group: usize, size: usize) -> Grid {
    with_split(grid, axis, Split::whole(size)).rotated(grid.splits()[axis].part(group).1)
}

/// Every [`group_grid`], along a new first axis.
fn groups_grid(grid: &Grid, axis: usize, size: usize) -> Grid {
    stacked(one_for_each(&grid.splits()[axis]), &with_split(grid, axis, Split::whole(size)))
}

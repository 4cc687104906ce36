//! Gathers and scatters on a table whose rows are cut into groups.
//!
//! Each group works on every index, clamped to its own rows, and a mask drops those that belong to another group.

use std::ops::Range;

use poptorch_primitive::{Fault, Gather, Reduce, Reduction, ScatterAdd, Term};
use poptorch_program::ipu::{Action, Grid, Split, Work};
use poptorch_program::{Cut, Operand};
use poptorch_tensor::{DType, Scalar, Shape, Tensor};

use super::spread::{boxes, one_for_each, stacked, with_split};
use super::table::{Table, Teams};
use super::work::{Value, blocks, checks, expr, map};
use crate::ipu::{GrowCx, OpxError};

/// Gathers from a table that lies on `home` into `output`, which is best made on the grid `results`.
pub(super) fn gather_in_slices(
    cx: &mut GrowCx,
    inputs: &[Value],
    table: &Table,
    home: &Grid,
    (output, results): (&Operand, &Grid),
) -> Result<(), OpxError> {
    let teams = table.teams(cx, home);
    let (axis, slices) = (table.axis, teams.slices);
    let output = Value { operand: output.clone(), dtype: inputs[0].dtype };
    in_slices(cx, slices, |cx, indices| {
        let part = output.part(axis, indices.clone());
        let results = if slices.parts() == 1 { results.clone() } else { boxes(cx, part.shape(), &[]) };
        gather_in_groups(cx, &[inputs[0].clone(), inputs[1].part(0, indices)], axis, &teams, (&part.operand, &results))
    })
}

/// Scatters into `output`, which lies on `home`.
pub(super) fn scatter_in_slices(
    cx: &mut GrowCx,
    inputs: &[Value],
    table: &Table,
    home: &Grid,
    output: &Operand,
) -> Result<(), OpxError> {
    let (axis, slices, dtype) = (table.axis, table.slices(cx, home), inputs[0].dtype);
    // Each slice fills a second table, which must not take more room than slicing saves.
    if slices.parts() == 1 || table.indices <= home.splits()[axis].longest() {
        return scatter_in_groups(cx, inputs, axis, home, output);
    }
    cx.fill_zeros(output)?;
    in_slices(cx, slices, |cx, indices| {
        let (sums, total) = (Value::scratch(cx, "partials", dtype, home), Value { operand: output.clone(), dtype });
        let inputs = [inputs[0].part(axis, indices.clone()), inputs[1].part(0, indices)];
        scatter_in_groups(cx, &inputs, axis, home, &sums.operand)?;
        cx.compute([map(&[&total, &sums], &[Term::arg(0) + Term::arg(1)], std::slice::from_ref(output), home)?]);
        Ok(())
    })
}

/// Emits the work on each of the `slices` of the indices, as a loop if there are several.
fn in_slices(
    cx: &mut GrowCx,
    slices: Cut,
    emit: impl Fn(&mut GrowCx, Range<usize>) -> Result<(), OpxError>,
) -> Result<(), OpxError> {
    if slices.parts() == 1 {
        return emit(cx, slices.part(0));
    }
    let trips = (0..slices.parts()).map(|slice| cx.record(|cx| emit(cx, slices.part(slice))));
    trips.collect::<Result<_, _>>().map(|trips| cx.push(Action::Serial(trips)))
}

fn gather_in_groups(
    cx: &mut GrowCx,
    inputs: &[Value],
    axis: usize,
    teams: &Teams,
    (output, results): (&Operand, &Grid),
) -> Result<(), OpxError> {
    let (table, groups, count) = (&inputs[0], &teams.grid.splits()[axis], inputs[1].shape()[0]);
    let by_team = Split::even(Cut::new(count, teams.count, 1), teams.grid.count());
    let (local, is_own) = localise(cx, &inputs[1], groups)?;
    let picked = picked_rows(cx, table, &with_split(&groups_grid(&teams.grid, axis, count), axis + 1, by_team.clone()));
    let gather = |(group, (rows, _))| {
        let grid = with_split(&group_grid(&teams.grid, axis, group, count), axis, by_team.clone());
        blocks(Gather::new(axis), &[table.part(axis, rows), local.row(group)], &[picked.row(group).operand], grid)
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
    let own = picked_rows(cx, updates, &groups_grid(home, axis, count));
    let (is_own, term) = (mask(&is_own, axis, own.shape()), Term::arg(0).select(Term::arg(1), 0.0));
    cx.compute([map(
        &[&is_own, updates],
        &[term],
        std::slice::from_ref(&own.operand),
        &groups_grid(home, axis, count),
    )?]);
    let output = Value { operand: output.clone(), dtype: updates.dtype };
    let scatter = |(group, (rows, _)): (_, (Range<usize>, _))| {
        let (scatter, grid) = (ScatterAdd::new(axis, rows.len()), group_grid(home, axis, group, rows.len()));
        blocks(scatter, &[own.row(group), local.row(group)], &[output.part(axis, rows).operand], grid)
    };
    cx.compute(groups.parts().enumerate().map(scatter).collect::<Result<Vec<_>, _>>()?);
    Ok(())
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

/// Work that stops the step at an index that an axis of `size` lacks.
pub(super) fn index_checks(cx: &GrowCx, indices: &Value, size: usize) -> Vec<Work> {
    let check = move |index: Scalar, _| match index.to_i128() {
        index if (-(size as i128)..size as i128).contains(&index) => Ok(()),
        index => Err(Fault::Index { index, size }),
    };
    checks(cx, "check_indices", indices, check).into_iter().map(Work::from).collect()
}

/// Room on `grid` for each group's rows, stored as `like` is.
fn picked_rows(cx: &mut GrowCx, like: &Value, grid: &Grid) -> Value {
    let stored = cx.dtype_of(&like.operand);
    Value { dtype: like.dtype, ..Value::scratch(cx, "picked rows", stored, grid) }
}

/// `[groups, indices]` repeated to `shape`, which is the groups and then the axes of the table.
fn mask(is_own: &Value, axis: usize, shape: &[usize]) -> Value {
    let kept = |(at, &size): (usize, &usize)| if at == 0 || at == axis + 1 { size } else { 1 };
    is_own.squeezed_to(&shape.iter().enumerate().map(kept).collect::<Shape>()).broadcast(shape)
}

/// The tiles of one part of `axis`, with `size` positions along it.
pub(super) fn group_grid(grid: &Grid, axis: usize, group: usize, size: usize) -> Grid {
    with_split(grid, axis, Split::whole(size)).rotated(grid.splits()[axis].part(group).1)
}

/// Every [`group_grid`], along a new first axis.
pub(super) fn groups_grid(grid: &Grid, axis: usize, size: usize) -> Grid {
    stacked(one_for_each(&grid.splits()[axis]), &with_split(grid, axis, Split::whole(size)))
}

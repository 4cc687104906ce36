//! Gathers and scatters. A large table stays where it is, and the indices go to it.

use poptorch_primitive::{Expr, Gather, Primitive, Reduce, Reduction, ScatterAdd};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping};

use super::follow::grid_behind;
use super::groups::{gather_in_slices, group_grid, groups_grid, index_checks, scatter_in_slices};
use super::reduce::{choose_grid, in_stages};
use super::spread::{Turns, boxes};
use super::table::Table;
use super::work::{Value, blocks, result};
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
                gather_in_slices(cx, &inputs, &table, &home, (&output, &results))?;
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
            scatter_in_slices(cx, &inputs, &table, &home, &output)?;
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

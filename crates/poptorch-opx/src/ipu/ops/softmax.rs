//! Softmax and cross-entropy: whole rows on tiles, or staged reductions where rows are few or long.

use poptorch_primitive::{CrossEntropy, Primitive, Reduction, Scores, Softmax, SoftmaxKind, Term, UnaryOp};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping, Split, Work};
use poptorch_tensor::{DType, Tensor, TensorType};

use super::follow::{best_grid, grid_behind};
use super::reduce::along;
use super::spread::{boxes, with_split};
use super::work::{Value, checks, map, result, result_in_place};
use crate::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// The elements that a tile normalises in the time that the extra steps of staged reductions take.
const STAGING_ELEMENTS: usize = 1024;
/// A row that is more than this part of a tile's memory is cut even if there are rows enough for all the tiles.
const ROWS_IN_A_TILE: usize = 32;

/// Lowers a softmax or a cross-entropy.
pub(super) struct SoftmaxOpx;

impl Opx for SoftmaxOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (computation, inputs, axis) = (cx.site().computation(), Value::inputs(cx), axis_of(cx));
        let (shape, behind) = (inputs[0].shape(), grid_behind(cx, &inputs[0].operand));
        if let Primitive::CrossEntropy(loss) = computation.primitive()
            && shape.contains(&0)
        {
            return without_classes(cx, loss, &inputs[1]);
        }
        if is_staged(cx) {
            let grid = best_grid(cx, behind).unwrap_or_else(|| boxes(cx, shape, &[]));
            return match computation.primitive() {
                Primitive::Softmax(softmax) => staged_softmax(cx, softmax, &inputs[0], &grid),
                Primitive::CrossEntropy(loss) => staged_cross_entropy(cx, loss, &inputs[0], &inputs[1], &grid),
                _ => Err(OpxError::NoOpx),
            };
        }
        let behind = behind.filter(|grid| grid.splits()[axis].count() == 1);
        let grid = best_grid(cx, behind).unwrap_or_else(|| boxes(cx, shape, &[axis]));
        let losses = (computation.outputs().len() == 2).then(|| with_split(&grid, 1, one_position(&grid.splits()[1])));
        let grids = losses.into_iter().chain([grid.clone()]);
        let outputs: Vec<_> = grids.enumerate().map(|(output, grid)| result(cx, output, grid)).collect();
        cx.compute([Blocks::new(computation.clone(), [cx.inputs(), &outputs].concat(), grid)]);
        Ok(outputs)
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        if input == 0 && op.input_view(0).is_injective() { CreatorType::Create } else { CreatorType::DeadEnd }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        super::LAST_RESORT
    }

    fn create_input(&self, cx: &CreateCx, _: usize) -> Result<Mapping, OpxError> {
        let whole = if is_staged(cx) { vec![] } else { vec![axis_of(cx)] };
        Ok(boxes(cx, &cx.computation().inputs()[0].shape, &whole).into())
    }
}

fn axis_of(op: &Site) -> usize {
    if let Primitive::Softmax(softmax) = op.computation().primitive() { softmax.axis } else { 1 }
}

/// Whether whole rows would leave too many tiles idle, or take too much of a tile's memory.
fn is_staged(op: &Site) -> bool {
    let (ty, tiles) = (&op.computation().inputs()[0], op.tiles().len());
    let (length, elements) = (ty.shape[axis_of(op)], ty.shape.elements());
    // Arithmetic in 16 bits would round at every stage.
    if elements == 0 || tiles == 1 || ty.dtype.size() < 4 {
        return false;
    }
    let (in_rows, fair) = ((elements / length).div_ceil(tiles) * length, elements.div_ceil(tiles));
    in_rows > fair + fair / 2 + STAGING_ELEMENTS
        || length * op.stored()[0].size() > op.target().bytes_per_tile / ROWS_IN_A_TILE
}

fn staged_softmax(cx: &mut GrowCx, softmax: &Softmax, x: &Value, grid: &Grid) -> Result<Vec<Operand>, OpxError> {
    let greatest = along(cx, (Reduction::Max, softmax.axis), &[x], Term::arg(0), grid)?;
    let shifted = Term::arg(0) - Term::arg(1);
    let (total, term) = if softmax.kind == SoftmaxKind::Log {
        (log_sum(cx, x, &greatest, softmax.axis, grid)?, shifted - Term::arg(2))
    } else {
        (along(cx, (Reduction::Sum, softmax.axis), &[x, &greatest], shifted.exp(), grid)?, shifted.exp() / Term::arg(2))
    };
    let outputs = vec![result_in_place(cx, &[], 0, &grid.clone().into())];
    cx.compute([map(&[x, &greatest, &total], &[term], &outputs, grid)?]);
    Ok(outputs)
}

fn staged_cross_entropy(
    cx: &mut GrowCx,
    loss: &CrossEntropy,
    x: &Value,
    labels: &Value,
    grid: &Grid,
) -> Result<Vec<Operand>, OpxError> {
    let by_row = boxes(cx, &[x.shape()[0], 1], &[]);
    let (class, numbers) = number_classes(cx, loss, labels, x.shape()[1], &by_row)?;
    let [score, own_class, number, greatest, statistic, at_label] = [0, 1, 2, 3, 4, 5].map(Term::arg);
    let (is_label, zero, sum) = (own_class.equal(&number), Term::constant(x.dtype, 0.0), (Reduction::Sum, 1));
    let unless_skipped = |term: Term| own_class.less(0.0).select(&zero, term);
    let picked = along(cx, sum, &[x, &class, &numbers], is_label.select(&score, &zero), grid)?;
    let losses = result(cx, 0, by_row.clone());
    let loss_by_row = Value { operand: losses.clone(), dtype: x.dtype }.squeezed_to(picked.shape()).operand;
    let gradient = [result_in_place(cx, &[], 1, &grid.clone().into())];
    if loss.scores != Scores::Logits {
        cx.compute([
            map(&[&picked, &class], &[unless_skipped(score.neg())], &[loss_by_row], &by_row)?,
            map(&[x, &class, &numbers], &[is_label.select(-1.0, &zero)], &gradient, grid)?,
        ]);
        return Ok([&[losses][..], &gradient].concat());
    }
    let greatests = along(cx, (Reduction::Max, 1), &[x], Term::arg(0), grid)?;
    // The label's term is near 1 where the loss is small. Leaving it out keeps the terms that make up that loss.
    let shifted = &score - &greatest;
    let others = along(cx, sum, &[x, &class, &numbers, &greatests], is_label.select(&zero, shifted.exp()), grid)?;
    let log_sum = (&statistic + shifted.unary(UnaryOp::Expm1)).unary(UnaryOp::Log1p);
    let row_loss = &log_sum - &shifted;
    let terms = [unless_skipped(row_loss.clone()), log_sum, row_loss.neg().unary(UnaryOp::Expm1)];
    let [log_sums, at_labels] = ["totals", "gradients"].map(|name| Value::scratch(cx, name, x.dtype, &by_row));
    let outputs = [loss_by_row, log_sums.operand.clone(), at_labels.operand.clone()];
    cx.compute([map(&[&picked, &class, &class, &greatests, &others], &terms, &outputs, &by_row)?]);
    let term = unless_skipped(is_label.select(at_label, (shifted - statistic).exp()));
    cx.compute([map(&[x, &class, &numbers, &greatests, &log_sums, &at_labels], &[term], &gradient, grid)?]);
    Ok([&[losses][..], &gradient].concat())
}

/// Checks `labels`. Gives each row's class, or -1 if it is skipped, and the numbers of all the classes.
fn number_classes(
    cx: &mut GrowCx,
    loss: &CrossEntropy,
    labels: &Value,
    classes: usize,
    by_row: &Grid,
) -> Result<(Value, Value), OpxError> {
    // Floats are compared a vector at a time, and integers singly.
    let dtype = if classes <= 1 << f32::MANTISSA_DIGITS { DType::F32 } else { DType::I64 };
    let (class, label) = (Value::scratch(cx, "classes", dtype, by_row), Term::arg(0).cast(DType::I64));
    let skipping = |ignored| label.equal(Term::constant(DType::I64, ignored)).select(-1.0, &label);
    let term = loss.ignored.map_or(label.clone(), skipping).cast(dtype);
    let numbering = map(&[&labels.squeezed_to(class.shape())], &[term], std::slice::from_ref(&class.operand), by_row)?;
    cx.compute(label_checks(cx, loss, labels, classes).into_iter().chain([numbering.into()]));
    let numbers = Tensor::from_scalars(TensorType::new(dtype, [classes]), (0..classes).map(|at| (at as i64).into()));
    let operand = cx.constant(numbers.map_err(|error| OpxError::Failed(error.to_string()))?);
    Ok((class, Value { operand, dtype }))
}

/// The logarithm of the sum of `exp(x - greatest)` along `axis`.
///
/// The greatest score's term is 1. Counting such terms apart keeps those that are too small to change that.
fn log_sum(cx: &mut GrowCx, x: &Value, greatest: &Value, axis: usize, grid: &Grid) -> Result<Value, OpxError> {
    let (shifted, sum) = (Term::arg(0) - Term::arg(1), (Reduction::Sum, axis));
    let others = along(cx, sum, &[x, greatest], shifted.equal(0.0).select(0.0, shifted.exp()), grid)?;
    let ties = along(cx, sum, &[x, greatest], shifted.equal(0.0).cast(x.dtype), grid)?;
    let rows = grid_behind(cx, &others.operand).unwrap_or_else(|| boxes(cx, others.shape(), &[]));
    let term = (Term::arg(0) + (Term::arg(1) - 1.0)).unary(UnaryOp::Log1p);
    cx.compute([map(&[&others, &ties], &[term], std::slice::from_ref(&others.operand), &rows)?]);
    Ok(others)
}

/// With no scores there are no blocks, but every label must still be one that is skipped.
fn without_classes(cx: &mut GrowCx, loss: &CrossEntropy, labels: &Value) -> Result<Vec<Operand>, OpxError> {
    cx.compute(label_checks(cx, loss, labels, 0));
    let outputs = vec![result(cx, 0, boxes(cx, labels.shape(), &[])), result(cx, 1, Mapping::new([]))];
    cx.fill_zeros(&outputs[0])?;
    Ok(outputs)
}

fn label_checks(cx: &GrowCx, loss: &CrossEntropy, labels: &Value, classes: usize) -> Vec<Work> {
    let loss = loss.clone();
    let vertices = checks(cx, "check_labels", labels, move |label, row| loss.class(label, row, classes).map(drop));
    vertices.into_iter().map(Work::from).collect()
}

/// One position, on the tile of the first part of `split`.
fn one_position(split: &Split) -> Split {
    Split::listed(1, [(0..1, split.part(0).1)]).expect("one part cannot overlap another")
}

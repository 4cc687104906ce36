//! Softmax and cross-entropy: whole rows on tiles, or staged reductions where rows are few or long.

use poptorch_primitive::{CrossEntropy, Primitive, Reduction, Scores, Softmax, SoftmaxKind, Term, UnaryOp};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping, Split, Work};
use poptorch_tensor::{DType, Tensor};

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
    // Arithmetic in 16 bits would round at every stage, and classes are numbered in 32.
    if elements == 0 || tiles == 1 || ty.dtype.size() < 4 || i32::try_from(length).is_err() {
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
    let (rows, classes) = (x.shape()[0], x.shape()[1]);
    let (by_row, labels_by_row) = (boxes(cx, &[rows, 1], &[]), labels.squeezed_to(&[rows, 1]));
    // Each row's class, or -1 if it is skipped.
    let (class, label) = (Value::scratch(cx, "classes", DType::I32, &by_row), Term::arg(0).cast(DType::I64));
    let skipping = |ignored| label.equal(Term::constant(DType::I64, ignored)).select(-1.0, &label);
    let class_term = loss.ignored.map_or(label.clone(), skipping).cast(DType::I32);
    let numbering = map(&[&labels_by_row], &[class_term], std::slice::from_ref(&class.operand), &by_row)?;
    cx.compute(label_checks(cx, loss, labels, classes).into_iter().chain([numbering.into()]));

    let numbers = Tensor::new([classes], &(0..classes as i32).collect::<Vec<_>>());
    let numbers = cx.constant(numbers.map_err(|error| OpxError::Failed(error.to_string()))?);
    let numbers = Value { operand: numbers, dtype: DType::I32 };
    let [score, own_class, number] = [0, 1, 2].map(Term::arg);
    let (is_label, zero) = (own_class.equal(&number), Term::constant(x.dtype, 0.0));
    let picked = along(cx, (Reduction::Sum, 1), &[x, &class, &numbers], is_label.select(&score, &zero), grid)?;

    let mut statistics = Vec::new();
    if loss.scores == Scores::Logits {
        let greatest = along(cx, (Reduction::Max, 1), &[x], Term::arg(0), grid)?;
        statistics = vec![log_sum(cx, x, &greatest, 1, grid)?, greatest];
    }
    let log_probability = |first: usize| {
        if statistics.is_empty() { score.clone() } else { &score - Term::arg(first + 1) - Term::arg(first) }
    };
    let probability = if statistics.is_empty() { zero.clone() } else { log_probability(3).exp() };
    let unless_skipped = |term: Term| [own_class.less(0.0).select(&zero, term)];
    let losses = Value { operand: result(cx, 0, by_row.clone()), dtype: x.dtype };
    let gradient = result_in_place(cx, &[], 1, &grid.clone().into());
    let of_rows: Vec<_> = [&picked, &class].into_iter().chain(&statistics).collect();
    let of_scores: Vec<_> = [x, &class, &numbers].into_iter().chain(&statistics).collect();
    cx.compute([
        map(&of_rows, &unless_skipped(log_probability(2).neg()), &[losses.squeezed_to(&[rows, 1]).operand], &by_row)?,
        map(&of_scores, &unless_skipped(probability - is_label.cast(x.dtype)), std::slice::from_ref(&gradient), grid)?,
    ]);
    Ok(vec![losses.operand, gradient])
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

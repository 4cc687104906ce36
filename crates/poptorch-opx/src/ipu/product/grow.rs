//! A whole product: its trips, and where its epilogue runs.

use poptorch_primitive::{Computation, Contraction, Expr, ExprNode, Map, Term};
use poptorch_program::ipu::{Action, Blocks, Grid, Mapping};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{DType, TensorType};

use super::placement::Placement;
use super::problem::{RESULT, Role};
use super::sums::Trip;
use crate::ipu::{GrowCx, OpxError};

/// Emits a planned product, and returns its outputs.
pub(super) fn planned(
    cx: &mut GrowCx,
    contraction: &Contraction,
    placement: &Placement,
) -> Result<Vec<Operand>, OpxError> {
    let state = updated_state(cx, placement);
    let home = state.as_ref().and_then(|state| cx.mapping_of(state));
    let outputs = outputs(cx, &home.unwrap_or_else(|| placement.homes[RESULT].clone().into()));
    let epilogue = Epilogue { expr: &contraction.epilogue, inputs: cx.inputs()[2..].to_vec(), outputs, state };
    let factors = [0, 1].map(|factor| cx.inputs()[factor].clone());
    in_trips(cx, contraction, placement, &factors, &epilogue)?;
    Ok(epilogue.outputs)
}

/// Emits the product of `factors`, with `epilogue` in place of the contraction's own.
pub(super) fn in_trips(
    cx: &mut GrowCx,
    contraction: &Contraction,
    placement: &Placement,
    factors: &[Operand; 2],
    epilogue: &Epilogue,
) -> Result<(), OpxError> {
    let trips: Vec<_> =
        placement.slices().into_iter().map(|slice| Trip::new(placement, contraction, factors, slice)).collect();
    match placement.plan.serial.map(|(sliced, _)| placement.problem.dimensions[sliced].role) {
        None => whole(cx, placement, &trips[0], epilogue)?,
        Some(Role::Depth) => {
            let output = &epilogue.outputs[0];
            let sums_in_place =
                only_rounds(epilogue.expr) && cx.dtype_of(output) == trips[0].partials_type() && cx.wanted(0).is_none();
            let total = if sums_in_place { output.clone() } else { trips[0].new_sums(cx) };
            let add = |cx: &mut GrowCx, (number, trip): (usize, &Trip)| match number {
                0 => trip.sum_into(cx, &total),
                _ => accumulate(cx, placement, trip, &total),
            };
            serial(cx, trips.iter().enumerate(), add)?;
            if !sums_in_place {
                epilogue.apply(cx, &total, placement.homes[RESULT].clone())?;
            }
        }
        Some(_) => serial(cx, &trips, |cx, trip| whole(cx, placement, trip, &epilogue.part(trip)))?,
    }
    Ok(())
}

/// Emits a product that has no terms, or no results.
pub(super) fn empty(cx: &mut GrowCx, contraction: &Contraction) -> Result<Vec<Operand>, OpxError> {
    let ty = TensorType::new(contraction.epilogue.args()[0], &cx.computation().outputs()[0].shape);
    let outputs = outputs(cx, &cx.next_linear(&ty));
    if ty.shape.elements() == 0 {
        return Ok(outputs);
    }
    let (zeros, state) = (cx.zeros(&ty)?, Some(outputs[0].clone()));
    let epilogue = Epilogue { expr: &contraction.epilogue, inputs: cx.inputs()[2..].to_vec(), outputs, state };
    epilogue.apply(cx, &zeros, Grid::on_tile(&ty.shape, cx.tiles().start))?;
    Ok(epilogue.outputs)
}

pub(super) fn outputs(cx: &mut GrowCx, mapping: &Mapping) -> Vec<Operand> {
    let outputs = 0..cx.computation().outputs().len();
    outputs.map(|at| cx.wanted(at).cloned().unwrap_or_else(|| cx.output(at, mapping.clone()))).collect()
}

/// State as large as the result, such as a weight that the epilogue updates. The sums go to it, not it to the sums.
fn updated_state(cx: &GrowCx, placement: &Placement) -> Option<Operand> {
    // With one row, a bias is as large as the result, and is laid out as that is.
    let may_update = placement.problem.size(Role::Row) > 1
        || (0..cx.computation().outputs().len()).any(|at| cx.wanted(at).is_some());
    let is_state = |input: &&Operand| matches!(cx.variable_of(input).storage, Storage::State(_));
    cx.inputs()[2..].iter().filter(is_state).find(|input| may_update && input.layout.is_injective()).cloned()
}

pub(super) fn serial<T>(
    cx: &mut GrowCx,
    trips: impl IntoIterator<Item = T>,
    emit: impl Fn(&mut GrowCx, T) -> Result<(), OpxError>,
) -> Result<(), OpxError> {
    let trips = trips.into_iter().map(|trip| cx.record(|cx| emit(cx, trip))).collect::<Result<_, _>>()?;
    cx.push(Action::Serial(trips));
    Ok(())
}

/// A trip that finishes its sums.
fn whole(cx: &mut GrowCx, placement: &Placement, trip: &Trip, epilogue: &Epilogue) -> Result<(), OpxError> {
    // A vertex needs room for its running sums, which only an output that is as wide can give.
    let holds_sums = |output: &Operand| cx.dtype_of(output).size() >= trip.partials_type().size();
    if trip.partials() == 1 && epilogue.state.is_none() && epilogue.outputs.iter().any(holds_sums) {
        return trip.multiply(cx, epilogue.expr.clone(), [&epilogue.inputs[..], &epilogue.outputs].concat());
    }
    if trip.partials() > 1 && only_rounds(epilogue.expr) {
        return trip.sum_into(cx, &epilogue.outputs[0]);
    }
    let sums = trip.new_sums(cx);
    trip.sum_into(cx, &sums)?;
    epilogue.apply(cx, &sums, placement.grid(trip.finished_splits()))
}

/// A trip that adds its sums to `total`.
fn accumulate(cx: &mut GrowCx, placement: &Placement, trip: &Trip, total: &Operand) -> Result<(), OpxError> {
    let add = Expr::new(&[trip.dtype(); 2], &[Term::arg(0) + Term::arg(1)])?;
    whole(
        cx,
        placement,
        trip,
        &Epilogue { expr: &add, inputs: vec![total.clone()], outputs: vec![total.clone()], state: None },
    )
}

/// Whether storing the sums in the output's variable does all that `expr` does.
fn only_rounds(expr: &Expr) -> bool {
    let narrows =
        matches!(expr.nodes(), [(ExprNode::Arg(0), DType::F32), (ExprNode::Cast(0), DType::F16 | DType::BF16)]);
    expr.is_identity() || (narrows && expr.outputs() == [1])
}

pub(super) struct Epilogue<'a> {
    pub(super) expr: &'a Expr,
    /// Those after the sums.
    pub(super) inputs: Vec<Operand>,
    pub(super) outputs: Vec<Operand>,
    /// An operand on whose tiles it should run.
    pub(super) state: Option<Operand>,
}

impl Epilogue<'_> {
    fn part(&self, trip: &Trip) -> Self {
        let parts = |operands: &[Operand]| operands.iter().map(|operand| trip.part_of(RESULT, operand)).collect();
        let state = self.state.as_ref().map(|state| trip.part_of(RESULT, state));
        Self { expr: self.expr, inputs: parts(&self.inputs), outputs: parts(&self.outputs), state }
    }

    /// Emits it as a step of its own, where the state is or else on `grid`.
    pub(super) fn apply(&self, cx: &mut GrowCx, sums: &Operand, grid: Grid) -> Result<(), OpxError> {
        let shape = sums.layout.shape();
        let inputs = self.expr.args().iter().map(|&dtype| TensorType::new(dtype, shape)).collect();
        let map = Computation::new(Map::new(shape.clone(), self.expr.clone()).into(), inputs)?;
        let operands = [std::slice::from_ref(sums), &self.inputs, &self.outputs].concat();
        let grids = self.state.as_ref().and_then(|state| cx.grids_of(state)).unwrap_or_else(|| vec![grid]);
        cx.compute(grids.into_iter().map(|grid| Blocks::new(map.clone(), operands.clone(), grid)));
        Ok(())
    }
}

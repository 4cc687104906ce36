//! The [`Opx`] of matmuls and convolutions.
//!
//! A product is described as a [`Problem`], the [search](search::plan) finds its plan, and a [`Placement`] lays that on
//! tiles. The same placement creates the factors and grows the steps, so a factor made for it moves least.

mod estimate;
mod grow;
mod placement;
mod problem;
mod search;
mod share;
mod sums;
mod taps;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use poptorch_primitive::{Contraction, Primitive};
use poptorch_program::Operand;
use poptorch_program::ipu::Mapping;
use poptorch_program::ipu::cost::ProductTypes;
use poptorch_tensor::Shape;

use self::placement::Placement;
use self::problem::{Problem, RESULT};
use self::taps::Taps;
use super::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// The Opx of `primitive`, if it is a contraction.
pub(super) fn opx_for(primitive: &Primitive) -> Option<&'static dyn Opx> {
    matches!(primitive, Primitive::Contraction(_)).then_some(&ProductOpx)
}

struct ProductOpx;

/// The plans made so far, by problem, tiles and the bits of the memory proportion.
#[derive(Default)]
struct Plans(HashMap<(Problem, Range<usize>, u64), Rc<Placement>>);

impl Opx for ProductOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let op = cx.site();
        if is_empty(op) {
            return grow::empty(cx, contraction(op)?);
        }
        match sliced_taps(op) {
            Some(taps) => taps.grow(cx),
            None => grow::planned(cx, contraction(op)?, &*placement(op)?),
        }
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        let has_one_plan = !is_empty(op) && sliced_taps(op).is_none();
        let creates = has_one_plan && (input < RESULT || op.input_view(input).is_injective());
        if creates { CreatorType::Create } else { CreatorType::DeadEnd }
    }

    /// A weight is laid out for the product that reads it, not for the one whose epilogue updates it.
    fn priority(&self, _: &Site, input: usize) -> f64 {
        if input < RESULT { 0.0 } else { -0.5 }
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        Ok(placement(cx)?.homes[input.min(RESULT)].clone().into())
    }
}

fn contraction<'a>(op: &'a Site) -> Result<&'a Contraction, OpxError> {
    match op.computation().primitive() {
        Primitive::Contraction(contraction) => Ok(contraction),
        _ => Err(OpxError::NoOpx),
    }
}

fn is_empty(op: &Site) -> bool {
    op.computation().operands().iter().any(|ty| ty.shape.elements() == 0)
}

fn sliced_taps<'a>(op: &'a Site) -> Option<Taps<'a>> {
    Taps::of(op, contraction(op).ok()?)
}

/// The shapes of the two factors and the result.
fn shapes(op: &Site) -> [Shape; 3] {
    let computation = op.computation();
    [&computation.inputs()[0], &computation.inputs()[1], &computation.outputs()[0]].map(|ty| ty.shape.clone())
}

fn placement(op: &Site) -> Result<Rc<Placement>, OpxError> {
    placement_of(op, contraction(op)?, shapes(op))
}

/// The placement of the op's product, or of a slice of it.
fn placement_of(op: &Site, contraction: &Contraction, shapes: [Shape; 3]) -> Result<Rc<Placement>, OpxError> {
    let types = ProductTypes::new([op.stored()[0], op.stored()[1]], contraction.partials);
    let is_broadcast = |factor: usize, axis: usize| {
        let view = op.input_view(factor);
        view.shape()[axis] > 1 && view.strides()[axis] == 0
    };
    let problem = Problem::new(&contraction.product, shapes, types, is_broadcast).ok_or(OpxError::NoOpx)?;
    let proportion = op.available_memory_proportion();
    Ok(op.with_cache(|plans: &mut Plans| {
        let plan = |(problem, tiles, _): &(Problem, Range<usize>, u64)| {
            let plan = search::plan(problem, &op.target().clone().with_tiles(tiles.len()), proportion);
            Rc::new(Placement::new(problem.clone(), plan, tiles.clone()))
        };
        plans.0.entry((problem, op.tiles(), proportion.to_bits())).or_insert_with_key(plan).clone()
    }))
}

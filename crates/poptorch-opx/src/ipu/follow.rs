//! How the optimizer's state sees the ops that read it: as ways to its weight, whose layout it copies.

use poptorch_program::Operand;
use poptorch_program::ipu::Mapping;

use super::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// Stands in for every op's own [`Opx`] in the search for the creators of moments and accumulators. It never grows.
pub(super) struct FollowWeight;

impl Opx for FollowWeight {
    fn grow(&self, _: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        Err(OpxError::NoOpx)
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        match is_paired(op, input) {
            true if self.must_exist_before_create(op, input).is_empty() => CreatorType::Unwind,
            true => CreatorType::Create,
            false => CreatorType::DeadEnd,
        }
    }

    fn must_exist_before_create(&self, op: &Site, input: usize) -> Vec<Vec<usize>> {
        op.weights
            .iter()
            .filter(|&&weight| weight != input && is_paired(op, weight))
            .map(|&weight| vec![weight])
            .collect()
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        let copied = cx.dependencies().find_map(|(_, weight)| cx.mapping_of(weight));
        Ok(copied.unwrap_or_else(|| cx.next_linear(&cx.computation().inputs()[input])))
    }

    fn unwind_layout(&self, _: &Site, _: usize, _: usize, mapping: &Mapping) -> Result<Option<Mapping>, OpxError> {
        Ok(Some(mapping.clone()))
    }
}

/// Whether each element of `input` goes with exactly one of the output.
fn is_paired(op: &Site, input: usize) -> bool {
    op.computation().is_elementwise_in(input) && op.input_view(input).is_injective()
}

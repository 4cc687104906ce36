//! Holds an [`Opx`] to its contract.

use std::collections::HashSet;

use poptorch_primitive::Region;
use poptorch_program::Operand;
use poptorch_program::ipu::Action;
use poptorch_tensor::TensorType;

use super::{GrowCx, Opx, OpxError};

pub(super) fn check_types(cx: &GrowCx, outputs: &[Operand]) -> Result<(), OpxError> {
    let types = cx.computation().outputs();
    if outputs.len() != types.len() {
        return Err(OpxError::OutputCount { expected: types.len(), found: outputs.len() });
    }
    for (output, (place, ty)) in outputs.iter().zip(types).enumerate() {
        let expected = TensorType::new(cx.stored()[cx.inputs().len() + output], &ty.shape);
        let found = cx.emitter.ty(place);
        if found != expected {
            return Err(OpxError::OutputType { output, expected: expected.into(), found: found.into() });
        }
    }
    Ok(())
}

/// Refuses an output that shares an element with an input that the op was given no leave to change or to view.
pub(super) fn check_aliases(cx: &GrowCx, opx: &dyn Opx, outputs: &[Operand]) -> Result<(), OpxError> {
    let inputs = || cx.inputs().iter().enumerate();
    for (output, place) in outputs.iter().enumerate() {
        for (input, read) in inputs().filter(|&(input, read)| !may_change(cx, input) && overlap(read, place)) {
            // One tensor may be several inputs, and a declaration for any of them counts.
            if !inputs().any(|(other, same)| same == read && opx.aliases(cx, other, output)) {
                return Err(OpxError::Alias { input, output });
            }
        }
    }
    Ok(())
}

/// Makes the simulator check that the steps from `first_step` on keep the inputs that the op may not change.
pub(super) fn watch_inputs(cx: &mut GrowCx, first_step: usize, describe: impl Fn(usize) -> String) {
    let kept = cx.inputs().iter().enumerate().filter(|&(input, _)| !may_change(cx, input));
    let operands: Vec<_> = kept.map(|(input, x)| (format!("input {input} ({})", describe(input)), x.clone())).collect();
    if !operands.is_empty() && first_step < cx.emitter.steps.len() {
        let body = cx.emitter.steps.split_off(first_step);
        cx.push(Action::Unchanged { operands, body });
    }
}

fn may_change(cx: &GrowCx, input: usize) -> bool {
    cx.input_dies(input) || cx.wanted.iter().flatten().any(|wanted| wanted.variable == cx.inputs()[input].variable)
}

/// Whether they share an element. A broadcast overlaps itself and can never be written, so it is let through.
fn overlap(a: &Operand, b: &Operand) -> bool {
    if a.variable != b.variable || !a.layout.is_injective() || !b.layout.is_injective() {
        return false;
    }
    let positions = |operand: &Operand| {
        let mut positions = HashSet::new();
        Region::whole(operand.layout.shape()).for_each(|index| _ = positions.insert(operand.layout.position(index)));
        positions
    };
    if a.layout == b.layout { !a.layout.shape().contains(&0) } else { !positions(a).is_disjoint(&positions(b)) }
}

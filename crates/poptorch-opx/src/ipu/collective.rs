//! Exchanges between replicas.

use poptorch_program::Operand;
use poptorch_program::ipu::Action;

use super::spread::collective_of;
use super::{GrowCx, Opx, OpxError, Site};

/// Its results arrive wherever they are wanted.
pub(super) struct CollectiveOpx;

impl Opx for CollectiveOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let collective = collective_of(cx.computation().primitive()).ok_or(OpxError::NoOpx)?;
        let place = |output| cx.wanted(output).expect("the outputs are created externally").clone();
        let outputs: Vec<_> = (0..cx.computation().outputs().len()).map(place).collect();
        cx.push(Action::Collective { collective, inputs: cx.inputs().to_vec(), outputs: outputs.clone() });
        Ok(outputs)
    }

    fn is_output_created_externally(&self, _: &Site, _: usize) -> bool {
        true
    }
}

//! Host functions, and custom ops that have no [`Opx`] of their own.

use poptorch_ir::Attributes;
use poptorch_primitive::Function;
use poptorch_program::Operand;
use poptorch_program::ipu::{Action, Vertex};
use poptorch_tensor::{DType, TensorType};

use super::{GrowCx, Opx, OpxError};

pub(super) enum FunctionOpx {
    Host(Function),
    Custom(Function, Attributes),
}

impl FunctionOpx {
    pub(super) fn attributes(&self) -> Option<&Attributes> {
        if let Self::Custom(_, attributes) = self { Some(attributes) } else { None }
    }
}

impl Opx for FunctionOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (inputs, computation) = (cx.inputs().to_vec(), cx.site().computation());
        let types = computation.outputs().iter().enumerate();
        let outputs: Vec<_> = types.map(|(output, ty)| cx.output(output, cx.next_linear(ty))).collect();
        match self {
            Self::Host(function) => {
                cx.push(Action::Host { function: function.clone(), inputs, outputs: outputs.clone() })
            }
            Self::Custom(function, _) => {
                let tile = cx.next_linear(&TensorType::new(DType::U8, [])).pieces()[0].tile(0);
                // Nothing is known of the function but that it reads or writes each element.
                let cycles = computation.operands().iter().map(|ty| ty.shape.elements() as u64).sum::<u64>();
                let vertex = Vertex::new(cx.kind(), function.clone(), tile).with_cycles(cycles.max(1));
                let vertex = inputs.into_iter().fold(vertex, |vertex, input| vertex.input("inputs", input));
                cx.compute([outputs.iter().fold(vertex, |vertex, output| vertex.output("outputs", output.clone()))]);
            }
        }
        Ok(outputs)
    }
}

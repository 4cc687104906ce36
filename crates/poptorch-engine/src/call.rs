//! Compute sets that run a function and not a kernel.

use std::slice;

use poptorch_primitive::{Call, CallError, Function, Layout, Primitive};
use poptorch_program::ComputeSet;
use poptorch_tensor::{TensorView, TensorViewMut};
use smallvec::SmallVec;

use crate::{EngineError, Executable};

/// A call with no more operands than this allocates nothing.
type Few<T> = SmallVec<[T; 16]>;

impl Executable {
    /// Gives each [`Call`] in the program the function that `find` returns for it. A call that has none faults.
    ///
    /// A function runs on the step's own thread and in that thread's usual floating-point mode. The engine's workers
    /// are free meanwhile, so it may run other executables on them. A call with no name stands for a whole program, so
    /// an [`EngineError`] from its function is passed on as it is.
    pub fn bind_calls<E: From<EngineError>>(
        &mut self,
        mut find: impl FnMut(&Call) -> Result<Function, E>,
    ) -> Result<(), E> {
        for (set, bound) in self.program.sets().iter().zip(&mut self.sets) {
            let Primitive::Call(call) = set.computation().primitive() else { continue };
            if !set.operands().iter().all(|x| x.layout.is_equivalent(&Layout::row_major(x.layout.shape()))) {
                return Err(failure(set, "its operands must be row-major, and start their variables".into()).into());
            }
            bound.function = Some(find(call)?);
        }
        Ok(())
    }
}

/// Runs the `function` that was bound to `set`.
///
/// # Safety
/// `operands` point to the variables of the set's operands. Nobody else writes them, or reads the outputs'.
#[inline(never)]
pub(crate) unsafe fn run_call(function: &Function, set: &ComputeSet, operands: &[*mut u8]) -> Result<(), EngineError> {
    let call = || -> Result<(), CallError> {
        let (mut inputs, mut outputs) = (Few::new(), Few::new());
        for (number, (ty, &start)) in set.computation().operands().iter().zip(operands).enumerate() {
            let length = ty.bytes()?;
            if number < set.inputs().len() {
                // SAFETY: binding checked that the operand is dense from the start of its variable, and the program's
                // checks that it ends inside it.
                let bytes = unsafe { slice::from_raw_parts(start, length) };
                inputs.push(TensorView::from_bytes(ty.dtype, &ty.shape, bytes)?);
            } else {
                // SAFETY: as above. The program's checks also give each output a writable variable of its own.
                let bytes = unsafe { slice::from_raw_parts_mut(start, length) };
                outputs.push(TensorViewMut::from_bytes(ty.dtype, &ty.shape, bytes)?);
            }
        }
        function.call(&inputs, &mut outputs)
    };
    call().map_err(|problem| match problem.downcast_ref::<EngineError>() {
        Some(error) if name(set).is_empty() => error.clone(),
        _ => failure(set, problem.to_string()),
    })
}

fn name(set: &ComputeSet) -> &str {
    if let Primitive::Call(call) = set.computation().primitive() { &call.name } else { "" }
}

#[cold]
fn failure(set: &ComputeSet, problem: String) -> EngineError {
    EngineError::Call { label: set.label().into(), name: name(set).into(), problem }
}

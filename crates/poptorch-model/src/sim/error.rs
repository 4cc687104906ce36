//! Why a simulation stopped.

use poptorch_kernels::KernelError;
use poptorch_primitive::{CallError, Fault};
use poptorch_program::ipu::{Step, TileError};
use poptorch_tensor::{TensorError, TensorType};

/// Why a [`Sim`](super::Sim) could not be made, written, run or read. A `label` is that of the step at fault.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum SimError {
    #[error("`{label}`: {fault}")]
    Fault { label: String, fault: Fault },
    #[error("`{name}`{} failed: {problem}", if label == name { String::new() } else { format!(" in `{label}`") })]
    Call { label: String, name: String, problem: String },
    #[error("`{label}` has no kernel: {problem}")]
    Kernel { label: String, problem: Box<KernelError> },
    #[error("`{label}` reads elements of `{variable}` that were never written; write all of them first")]
    Unwritten { label: String, variable: String },
    #[error("`{label}` writes an element of `{variable}` twice; give each vertex elements of its own")]
    Overlap { label: String, variable: String },
    #[error("`{label}` changed `{operand}`, which it must leave alone; write the result to another variable")]
    Changed { label: String, operand: String },
    #[error("`{variable}` has no value; write it if it is an input or state, or else run a routine that stores it")]
    NoValue { variable: String },
    #[error("`{variable}` cannot be written from the host; declare it as an input or as state")]
    NotWritable { variable: String },
    #[error("`{variable}` is {expected} but was given {found}; check the element type and the shape")]
    Type { variable: String, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("the variable belongs to another program; use the ids that this program's builder gave")]
    ForeignVariable,
    #[error("there is no routine {routine}; the program has {routines}, counted from 0")]
    NoSuchRoutine { routine: usize, routines: usize },
    #[error("a step is shared by {expected} replicas, but {found} are running; run that many with `Sim::together`")]
    Replicas { expected: usize, found: usize },
    #[error("another replica stopped before a step that they share; have all run the same routines")]
    ReplicaStopped,
    #[error(transparent)]
    Program(#[from] TileError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl SimError {
    /// The failure of the function `name`, which may be a primitive's fault.
    pub(super) fn of_call(step: &Step, name: &str, problem: CallError) -> Self {
        let label = step.label.to_string();
        match problem.downcast::<Fault>() {
            Ok(fault) => Self::Fault { label, fault: *fault },
            Err(problem) => Self::Call { label, name: name.into(), problem: problem.to_string() },
        }
    }

    pub(super) fn of_kernel(step: &Step, problem: KernelError) -> Self {
        let label = step.label.to_string();
        match problem {
            KernelError::Fault(fault) => Self::Fault { label, fault },
            problem => Self::Kernel { label, problem: Box::new(problem) },
        }
    }
}

use poptorch_hostio::StreamError;
use poptorch_kernels::KernelError;
use poptorch_primitive::Fault;

/// Why a program could not be loaded or run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum EngineError {
    #[error("cannot start {threads} threads: {cause}; ask for fewer")]
    Threads { threads: usize, cause: String },
    #[error("a step needs {bytes} bytes, which the system refused; use a smaller batch")]
    OutOfMemory { bytes: usize },
    #[error("`{label}` has no kernel: {problem}")]
    Kernel { label: String, problem: Box<KernelError> },
    #[error("{variable} takes {expected} bytes but its buffer has {found}; check the element type and the shape")]
    BufferSize { variable: String, expected: usize, found: usize },
    #[error("the buffer of {variable} must start at a multiple of {alignment} bytes; copy it into a tensor")]
    BufferAlignment { variable: String, alignment: usize },
    #[error("a step writes {variable}; bind it with `bind_mut`")]
    ReadOnlyBuffer { variable: String },
    #[error("{variable} has no buffer; bind one before the step runs")]
    Unbound { variable: String },
    #[error("variable {index} takes no buffer; bind only this program's inputs, outputs, loss and state")]
    NotExternal { index: usize },
    #[error(transparent)]
    Stream(#[from] Box<StreamError>),
    #[error("{variable} cannot be combined between ranks; share only floats")]
    NotShareable { variable: String },
    #[error(transparent)]
    Ranks(#[from] crate::RankError),
    #[error("the step was interrupted between two device iterations; those before have run")]
    Interrupted,
    /// The compute sets before the one at fault have run, and none after it.
    #[error("`{label}`: {fault}")]
    Fault { label: String, fault: Fault },
    /// A host function, a custom op, or something in a loop or a branch failed. No later compute set has run.
    #[error("`{name}`{} failed: {problem}", if label == name { String::new() } else { format!(" in `{label}`") })]
    Call { label: String, name: String, problem: String },
}

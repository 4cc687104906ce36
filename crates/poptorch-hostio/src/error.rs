use poptorch_tensor::TensorType;

/// Why the host's buffers do not fit a run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum StreamError {
    #[error(
        "{iterations} device iterations of {accumulation} micro-batches on {replicas} replicas cannot run; \
         each must be at least 1, and their product must fit in an address"
    )]
    Counts { iterations: usize, accumulation: usize, replicas: usize },
    #[error("`input_group_size` is {size}, which does not divide the {replicas} replicas; choose a size that does")]
    GroupSize { size: usize, replicas: usize },
    #[error(
        "input `{name}` is {found}, but a step takes {chunks} micro-batches (device iterations × gradient \
         accumulation × input groups); give a multiple of {chunks} rows"
    )]
    Indivisible { name: String, found: Box<TensorType>, chunks: usize },
    #[error(
        "output `{name}` is returned every {period} micro-batches, which does not divide the {iterations} device \
         iterations; choose an `output_return_period` that does"
    )]
    Period { name: String, period: usize, iterations: usize },
    #[error("`{name}` is {expected} but its buffer is {found}; give a buffer of that type and shape")]
    Mismatch { name: String, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("output `{name}` has no buffer; give one of {expected}")]
    MissingBuffer { name: String, expected: Box<TensorType> },
    #[error("there is a buffer for `{name}`, but the step's outputs are {known:?}; rename it or leave it out")]
    UnknownOutput { name: String, known: Vec<String> },
    #[error("`{name}` is registered twice; register each weight once, and `replace` its buffer to change it")]
    RegisteredTwice { name: String },
    #[error("`{name}` is not registered; `register` it first")]
    NotRegistered { name: String },
    #[error(transparent)]
    Tensor(#[from] poptorch_tensor::TensorError),
}

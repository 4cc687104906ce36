use crate::{
    DeviceError, EngineError, GraphError, LowerError, OptimizerError, OptionError, PassError, StreamError, TensorError,
    TensorType,
};

/// Why a session could not be built, or could not do what was asked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("the session has no optimizer, so it cannot train; give one to `Compiler::optimizer`")]
    NoOptimizer,
    #[error(
        "the model has no loss to train on or to evaluate; add one, such as a cross-entropy, and set it as the loss"
    )]
    NoLoss,
    #[error("weight `{name}` is {expected} but was given as {found}; give a tensor of that type and shape")]
    WeightMismatch { name: String, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("the random state cannot be read or written; set the option `enableLoadAndOffloadRNGState` to true")]
    RandomStateClosed,
    #[error("weight `{name}` is compiled in, as `constantWeights` is set; unset that, or build another session")]
    ConstantWeight { name: String },
    #[error("`constantWeights` is set, but the session has an optimizer that changes them; unset it to train")]
    ConstantWeightsInTraining,
    #[error("anchor `{anchor}` is a gradient or an updated value, which only training makes; give an optimizer")]
    AnchorWithoutOptimizer { anchor: String },
    #[error("no buffer is listed as updatable; name each in the option `updatableNamedBuffers`")]
    NoNamedBuffers,
    #[error(
        "a step updates the buffer `{name}`, which replicas with different inputs cannot keep the same; \
         set `broadcast_buffers` to false to let each keep its own"
    )]
    BroadcastBuffers { name: String },
    #[error("`{weight}` is in groups of {size} replicas, but there are {replicas}; give a size that divides that")]
    ReplicaGroupSize { weight: String, size: usize, replicas: usize },
    #[error("the program is compiled, but cannot be used, as the option `compileEngine` is false; unset it")]
    NoEngine,
    #[error("a dump that the options ask for failed: {problem}")]
    Dump { problem: String },
    #[error(transparent)]
    Executable(#[from] crate::ExecutableError),
    /// A buffer does not fit the step, or an output's mode does not fit the iterations. Nothing has run.
    #[error(transparent)]
    Stream(#[from] StreamError),
    #[error(
        "stochastic rounding is not yet available inside a loop or a conditional; \
         compute in f32 there, or turn `enableStochasticRounding` off"
    )]
    StochasticRoundingInBody,
    #[error("these micro-batches cannot be weighted into one update; {cure}")]
    MicroBatches { cure: &'static str },
    #[error(
        "the model's shapes depend on its data, and differ within the step: micro-batch 0 gives {first} where \
         micro-batch {micro_batch} gives {other}; set `device_iterations`, `gradient_accumulation` and \
         `replication_factor` to 1"
    )]
    SizesDiffer { first: String, other: String, micro_batch: u64 },
    #[error(
        "the model's shapes depend on `{name}`, which changes between the micro-batches of a step; \
         set `device_iterations` to 1, and for a buffer `gradient_accumulation` and `replication_factor` too"
    )]
    SizesFromChangingState { name: String },
    #[error("the model's shapes depend on what it computes; to train it, turn `enableStochasticRounding` off")]
    SizesWithStochasticRounding,
    #[error("the model's shapes depend on its data, so its programs cannot be saved; keep the model itself instead")]
    SizesInExecutable,
    #[error("{reason}")]
    DoesNotFit { reason: String },
    #[error("the CPU has no tiles to account for; set the option `device` to `ipu-model`")]
    NoTiles,
    #[error("a micro-batch has {rows} rows, but `micro_batch_size` is {most}; give fewer rows, or unset the option")]
    LargeMicroBatch { rows: usize, most: usize },
    #[error(
        "`{key}` is {micro_batches}, but must be greater than or equal to the number of pipeline stages, which is \
         {stages}{}; raise it, or set `execution_mode` to Sharded",
        if stages > forward { format!(" ({forward} forward and {} more backward)", stages - forward) } else { String::new() }
    )]
    ShortPipeline { key: &'static str, micro_batches: usize, stages: usize, forward: usize },
    #[error("`{name}` is to be streamed while the IPU computes, but {cure}")]
    Overlap { name: String, cure: &'static str },
    #[error("the model marks ops for recomputation, and `autoRecomputation` is set too; choose one of the two")]
    MixedRecomputation,
    #[error(transparent)]
    Sim(#[from] crate::SimError),
    /// The model is at fault, or an input is missing, unknown or of the wrong type.
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Options(#[from] OptionError),
    #[error(transparent)]
    Optimizer(#[from] OptimizerError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Pass(PassError),
    #[error(transparent)]
    Lower(#[from] LowerError),
    /// Memory ran out, or a step met a value that it cannot work on, such as a label out of range.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<crate::RankError> for Error {
    fn from(error: crate::RankError) -> Self {
        Self::Engine(error.into())
    }
}

/// A mistake has the same variant whichever layer finds it.
impl From<PassError> for Error {
    fn from(error: PassError) -> Self {
        match error {
            PassError::NoLoss => Self::NoLoss,
            PassError::Graph(error) => error.into(),
            PassError::Optimizer(error) => error.into(),
            other => Self::Pass(other),
        }
    }
}

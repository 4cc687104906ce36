use std::path::PathBuf;

use poptorch_data::DataError;
use poptorch_ir::GraphError;
use poptorch_tensor::{Scalar, Shape, TensorError};

use crate::{CheckpointProblem, Loss};

/// Why training could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TrainError {
    #[error("there is no loss called `{name}`; choose cross-entropy, nll, bce, mse, l1 or output:NAME")]
    UnknownLoss { name: String },
    #[error("there are no labels; give some, or use the loss output:NAME if the model computes its own")]
    NoLabels,
    #[error("the loss {loss} is computed by the model, and takes no labels; give them as one of the model's inputs")]
    UnusedLabels { loss: Loss },
    #[error(transparent)]
    Labels(#[from] Box<LabelProblem>),
    #[error("the model has no output of floats to train on; export it without its final argmax or threshold")]
    NoFloatOutput,
    #[error("the loss {loss} does not suit output `{output}`, which {problem}; {cure}")]
    UnsuitableLoss { loss: Loss, output: String, problem: String, cure: &'static str },
    #[error("the loss depends on no trainable weight; freeze fewer, or export the model with its parameters")]
    NothingToTrain,
    #[error(
        "the model was exported for batches of {fixed} and cannot be given a batch of {needed}, because {reason}; \
         export it with an open batch dimension (`dynamic_shapes` in `torch.onnx.export`), or use batches of {fixed} \
         and a number of rows that {fixed} divides"
    )]
    FixedBatch { fixed: usize, needed: usize, reason: String },
    #[error("batch norm `{layer}` would see one value per channel, and learn nothing; use a batch size above 1")]
    LoneRow { layer: String },
    #[error("the training loop does not yet take option `{key}` = {value}; leave it at 1, or call a session directly")]
    SessionOnly { key: &'static str, value: usize },
    #[error(
        "{rows} rows do not come out in updates of {step_rows}, and only a running mean can weigh the short last one; \
         leave the options `accumulation_and_replication_reduction_type` and \
         `meanAccumulationAndReplicationReductionStrategy` unset"
    )]
    ShortGroup { rows: usize, step_rows: usize },
    #[error("the schedule's {setting} is {value}; it must be {expected}")]
    Schedule { setting: &'static str, value: f64, expected: String },
    #[error("the loss is {loss} at step {step}; {}", divergence_cure(culprit))]
    NonFiniteLoss { step: u64, loss: f64, culprit: Option<(String, usize)> },
    #[error(
        "every label in the batch of step {step} is -100, so it has no loss; remove such rows, or use larger batches"
    )]
    AllIgnored { step: u64 },
    #[error("`{weight}` holds NaN or infinity after step {step}; {}", divergence_cure(culprit))]
    NonFiniteWeight { step: u64, weight: String, culprit: Option<(String, usize)> },
    #[error("the loss on the held-back rows is {loss} after step {step}; {}", divergence_cure(culprit))]
    NonFiniteValidation { step: u64, loss: f64, culprit: Option<(String, usize)> },
    #[error("cannot resume from `{}`: {problem}", path.display())]
    Checkpoint { path: PathBuf, problem: Box<CheckpointProblem> },
    #[error(transparent)]
    Compiler(Box<poptorch_compiler::Error>),
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error("a checkpoint cannot replace `{}` ({reason}); move that file, or choose another name", path.display())]
    Occupied { path: PathBuf, reason: String },
    #[error(transparent)]
    Data(Box<DataError>),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

// These are boxed so that a `Result` stays small.
impl From<poptorch_compiler::Error> for TrainError {
    fn from(error: poptorch_compiler::Error) -> Self {
        Self::Compiler(error.into())
    }
}

impl From<poptorch_compiler::RankError> for TrainError {
    fn from(error: poptorch_compiler::RankError) -> Self {
        poptorch_compiler::Error::from(error).into()
    }
}

impl From<DataError> for TrainError {
    fn from(error: DataError) -> Self {
        Self::Data(error.into())
    }
}

/// `culprit` is an input and its first row that is not finite.
fn divergence_cure(culprit: &Option<(String, usize)>) -> String {
    match culprit {
        Some((input, row)) => format!("row {row} of input `{input}` holds NaN or infinity, so mend or remove it"),
        None => "lower the learning rate, or scale the inputs and targets to about 1".into(),
    }
}

/// What is wrong with the labels. Rows count from 0.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum LabelProblem {
    #[error(
        "the labels have the shape {found}, but for {rows} rows of input the loss {loss} on output `{output}` needs \
         {expected}; {cure}"
    )]
    Shape { found: Shape, expected: Shape, rows: usize, loss: Loss, output: String, cure: &'static str },
    #[error(
        "row {row} has the label {label}, but the model has {classes} classes; \
         number them from 0 to {}, or give the model more outputs", classes - 1
    )]
    Class { row: usize, label: Scalar, classes: usize },
    #[error("row {row} has the label {label}, which is not a whole number; give class numbers, or use the loss mse")]
    Fraction { row: usize, label: Scalar },
    #[error("row {row} has the label {label}, but the loss bce needs labels from 0 to 1; map them to that range")]
    Probability { row: usize, label: Scalar },
    #[error("row {row} has the label {label}, which is not finite in the model's type; mend or remove the row")]
    NonFinite { row: usize, label: Scalar },
}

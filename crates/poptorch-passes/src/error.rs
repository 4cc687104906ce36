use poptorch_ir::GraphError;
use poptorch_optim::OptimizerError;
use poptorch_primitive::PrimitiveError;

/// Why a graph could not be compiled.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum PassError {
    #[error("the model has no loss, so it cannot be trained; add one, such as a cross-entropy, and set it as the loss")]
    NoLoss,
    #[error(
        "there is nothing to train: no gradient of the loss reaches a weight; \
         check that the model has float weights, and that not all of them are frozen or detached"
    )]
    NothingToTrain,
    #[error(
        "no gradient can pass through the quantised integers {tensor}; \
         freeze the weights in front of them, or train the model from before it was quantised"
    )]
    Quantised { tensor: String },
    #[error("gradients are accumulated only in training; give an optimizer, or set `gradient_accumulation` to 1")]
    AccumulationInInference,
    #[error(
        "anchor `{anchor}` asks for the gradient of {tensor}, which has none; \
         anchor a float that is not a constant, and that the loss depends on other than through a detach"
    )]
    NoGradient { anchor: String, tensor: String },
    #[error("anchor `{anchor}` asks for the new value of {tensor}, which a step does not change; anchor its value")]
    NotUpdated { anchor: String, tensor: String },
    #[error(
        "anchor `{anchor}` asks for a new value in every micro-batch, but accumulation and replicas update the \
         weights less often; read the session's weights after the step"
    )]
    UpdatedWhileAccumulating { anchor: String },
    #[error(
        "`batchSerializationSettings.factor` is {factor}, which does not divide the micro-batch of {batch} in input \
         `{input}`; choose a divisor of {batch}, or a batch size that is a multiple of {factor}"
    )]
    BatchSlices { input: String, batch: usize, factor: usize },
    #[error(
        "loss scaling is to track the gradient of `{name}`, which has none; name a float between a weight and the loss"
    )]
    Untracked { name: String },
    #[error("{op} fails on its constant operands: {problem}")]
    Fold { op: String, problem: Box<PrimitiveError> },
    #[error("after the pass `{pass}`, {problem}")]
    Malformed { pass: &'static str, problem: Box<GraphError> },
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Placement(#[from] crate::PlacementError),
    #[error(transparent)]
    Optimizer(#[from] OptimizerError),
}

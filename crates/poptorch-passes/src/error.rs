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
    #[error("{op} fails on its constant operands: {problem}")]
    Fold { op: String, problem: Box<PrimitiveError> },
    #[error("after the pass `{pass}`, {problem}")]
    Malformed { pass: &'static str, problem: Box<GraphError> },
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Optimizer(#[from] OptimizerError),
}

use poptorch_ir::GraphError;
use poptorch_tensor::{DType, TensorError, TensorType};

use crate::OptimizerType;
use crate::attribute::Key;

/// Why an optimizer cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OptimizerError {
    #[error("the optimizer's {setting} is {value}; it must be {expected}")]
    Setting { setting: &'static str, value: f64, expected: &'static str },
    #[error("{owner} has no attribute `{attribute}`; it has {known}")]
    UnknownAttribute { owner: String, attribute: String, known: String },
    #[error("the attribute `{attribute}` is given twice; give it once")]
    RepeatedAttribute { attribute: &'static str },
    #[error("{optimizer} needs the attribute `{attribute}`; give it a value")]
    MissingAttribute { optimizer: OptimizerType, attribute: &'static str },
    #[error("the optimizer's {setting} is {dtype}; it must be a float type")]
    StateType { setting: &'static str, dtype: DType },
    #[error("in parameter group {group}, {problem}")]
    Group { group: usize, problem: Box<OptimizerError> },
    #[error("the weight `{weight}` is in parameter group {first} and again in group {second}; list it once")]
    GroupedTwice { weight: String, first: usize, second: usize },
    #[error("a replacement optimizer must keep {what}, but changes it from {old} to {new}; {cure}")]
    Replacement { what: String, old: String, new: String, cure: &'static str },
    #[error("the optimizer's state `{name}` is {expected} but was given as {found}; give that type and shape")]
    StateMismatch { name: String, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("the optimizer's state `{name}` was given as {value}; it must be {expected}")]
    StateValue { name: String, value: f64, expected: &'static str },
    #[error("{tensor} cannot be trained; only a weight of a float type can")]
    NotTrainable { tensor: String },
    #[error("the gradient of {weight} is {gradient}; it must have the weight's type and shape")]
    Gradient { weight: String, gradient: String },
    #[error(
        "loss scaling has {count} names in `toTrackTensors`; it needs some if `gradientTensorTrackingMethod` is \
         GradientsOfUserSpecifiedTensors, and takes none otherwise"
    )]
    TrackedTensors { count: usize },
    #[error(transparent)]
    Graph(#[from] GraphError),
}

impl OptimizerError {
    pub(crate) fn unknown_attribute(owner: &str, attribute: &str, known: impl Iterator<Item = Key>) -> Self {
        let known = known.map(Key::name).collect::<Vec<_>>().join(", ");
        Self::UnknownAttribute { owner: owner.into(), attribute: attribute.into(), known }
    }

    pub(crate) fn in_group(self, group: usize) -> Self {
        Self::Group { group, problem: self.into() }
    }
}

impl From<TensorError> for OptimizerError {
    fn from(error: TensorError) -> Self {
        Self::Graph(error.into())
    }
}

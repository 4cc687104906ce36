use poptorch_ir::{Builder, Role, State, TensorId};
use poptorch_tensor::{DType, Tensor};

use crate::error::check_not_negative;
use crate::update::Update;
use crate::{AdamW, OptimizerError, Sgd};

/// The name of the state, an `f64` scalar, that holds the learning rate. Writing it needs no recompile.
pub const LEARNING_RATE: &str = "LearningRate___";

/// Any of the optimizers, with its settings. [`Sgd`] and [`AdamW`] convert to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer(Family);

#[derive(Clone, Debug, PartialEq)]
enum Family {
    Sgd(Sgd),
    AdamW(AdamW),
}

impl From<Sgd> for Optimizer {
    fn from(sgd: Sgd) -> Self {
        Self(Family::Sgd(sgd))
    }
}

impl From<AdamW> for Optimizer {
    fn from(adamw: AdamW) -> Self {
        Self(Family::AdamW(adamw))
    }
}

impl Optimizer {
    /// The first value of the state [`LEARNING_RATE`].
    pub fn learning_rate(&self) -> f64 {
        match &self.0 {
            Family::Sgd(sgd) => sgd.learning_rate,
            Family::AdamW(adamw) => adamw.learning_rate,
        }
    }

    /// The same optimizer with another learning rate.
    #[must_use]
    pub fn with_learning_rate(mut self, learning_rate: f64) -> Self {
        match &mut self.0 {
            Family::Sgd(sgd) => sgd.learning_rate = learning_rate,
            Family::AdamW(adamw) => adamw.learning_rate = learning_rate,
        }
        self
    }

    /// Checks that every setting is in its range.
    pub fn validate(&self) -> Result<(), OptimizerError> {
        check_not_negative("learning rate", self.learning_rate())?;
        match &self.0 {
            Family::Sgd(sgd) => sgd.validate(),
            Family::AdamW(adamw) => adamw.validate(),
        }
    }

    /// Adds the optimizer's state to a graph, and one pass over each weight that updates it and its moments.
    ///
    /// `gradients` pairs every weight that is trained with its gradient. Call this once for a graph.
    ///
    /// # Panics
    /// If a tensor is not one of this graph's.
    pub fn update(&self, builder: &mut Builder, gradients: &[(TensorId, TensorId)]) -> Result<(), OptimizerError> {
        self.validate()?;
        let rate = Tensor::scalar(DType::F64, self.learning_rate());
        let rate = builder.state(State::new(LEARNING_RATE, Role::Optimizer, rate))?;
        for &(weight, gradient) in gradients {
            let update = Update::new(builder, weight, gradient)?;
            match &self.0 {
                Family::Sgd(sgd) => sgd.update(update, rate)?,
                Family::AdamW(adamw) => adamw.update(update, rate)?,
            }
        }
        builder.set_label(None);
        Ok(())
    }
}

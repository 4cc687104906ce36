use poptorch_ir::{GraphError, TensorId};

use crate::OptimizerError;
use crate::error::check_not_negative;
use crate::update::{FIRST_MOMENT, Update};

/// Stochastic gradient descent, as `torch.optim.SGD`. By default it has no momentum and no weight decay.
///
/// ```text
/// g = gradient + weight_decay * w
/// velocity = momentum * velocity + g
/// w = w - learning_rate * velocity
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    pub(crate) learning_rate: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// Plain gradient descent.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The share of the velocity that each step keeps. At 0 no velocity is stored.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The share of a weight that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), OptimizerError> {
        check_not_negative("momentum", self.momentum)?;
        check_not_negative("weight decay", self.weight_decay)
    }

    pub(crate) fn update(&self, mut update: Update, rate: TensorId) -> Result<(), GraphError> {
        let (weight, mut direction) = (update.weight(), update.gradient());
        if self.weight_decay != 0.0 {
            direction = direction + &weight * self.weight_decay;
        }
        if self.momentum != 0.0 {
            direction = update.moment(FIRST_MOMENT, |velocity| velocity * self.momentum + direction)?;
        }
        let rate = update.coefficient(rate)?;
        update.finish(&(weight - rate * direction))
    }
}

use poptorch_ir::{GraphError, TensorId};
use poptorch_primitive::Term;

use crate::OptimizerError;
use crate::error::{check_fraction, check_not_negative};
use crate::update::{FIRST_MOMENT, SECOND_MOMENT, Update};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`. By default the betas are 0.9 and 0.999, epsilon is 1e-8
/// and the weight decay is 0.01.
///
/// ```text
/// m = beta1 * m + (1 - beta1) * gradient
/// v = beta2 * v + (1 - beta2) * gradient²
/// w = w * (1 - learning_rate * weight_decay)
///     - learning_rate * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + epsilon)
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    pub(crate) learning_rate: f64,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl AdamW {
    /// AdamW with the default settings.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.01 }
    }

    /// The shares of the first and the second moment that each step keeps.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { beta1, beta2, ..self }
    }

    /// What is added to the root of the second moment before dividing by it.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Each step shrinks a weight by this share of it, times the learning rate.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), OptimizerError> {
        check_fraction("first beta", self.beta1)?;
        check_fraction("second beta", self.beta2)?;
        check_not_negative("epsilon", self.epsilon)?;
        check_not_negative("weight decay", self.weight_decay)
    }

    pub(crate) fn update(&self, mut update: Update, rate: TensorId) -> Result<(), GraphError> {
        let gradient = update.gradient();
        let first = update.moment(FIRST_MOMENT, |m| &m + (&gradient - &m) * (1.0 - self.beta1))?;
        let second = update.moment(SECOND_MOMENT, |v| v * self.beta2 + &gradient * (1.0 - self.beta2) * &gradient)?;
        // Both corrections move into the scalars, which leaves one root and one division for each element.
        let scalars = update.step_coefficients(rate, |rate, step| {
            let correction = |beta: f64| 1.0 - Term::from(beta).pow(&step);
            let root = correction(self.beta2).sqrt();
            let mut scalars = vec![&rate * &root / correction(self.beta1), root * self.epsilon];
            scalars.extend((self.weight_decay != 0.0).then(|| 1.0 - rate * self.weight_decay));
            scalars
        })?;
        let (step_size, epsilon, decay) = (&scalars[0], &scalars[1], scalars.get(2));
        let decayed = decay.map_or_else(|| update.weight(), |decay| update.weight() * decay);
        update.finish(&(decayed - step_size * first / (second.sqrt() + epsilon)))
    }
}

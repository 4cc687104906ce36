use std::sync::Arc;

use crate::attribute::{Attributes, Key, setters};
use crate::{Attribute, OptimizerError};

/// Weights with attributes of their own. What a group does not set, it takes from its optimizer.
///
/// Setting an attribute that the optimizer's family lacks is an error once the optimizer is checked.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ParameterGroup {
    pub(crate) weights: Arc<[String]>,
    pub(crate) attributes: Attributes,
    pub(crate) maximizes: bool,
}

impl ParameterGroup {
    /// The weights that have these names.
    pub fn new(weights: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let weights = weights.into_iter().map(Into::into).collect();
        Self { weights, attributes: Attributes::default(), maximizes: false }
    }

    /// Sets attributes by PopTorch's names for them, such as `learningRate`.
    pub fn attributes<'a>(self, named: impl IntoIterator<Item = (&'a str, Attribute)>) -> Result<Self, OptimizerError> {
        let keys = Key::ALL.into_iter().filter(|&key| key != Key::LossScaling);
        Ok(Self { attributes: Attributes::parse("a parameter group", keys, named)?.or(&self.attributes), ..self })
    }

    setters! {
        /// The group's learning rate.
        learning_rate LearningRate,
        /// The group's weight decay.
        weight_decay WeightDecay,
        /// The group's momentum, for SGD and RMSprop.
        momentum Momentum,
        /// The group's dampening, for SGD.
        dampening Dampening,
        /// The group's velocity scaling, for SGD.
        velocity_scaling VelocityScaling,
        /// The group's epsilon, for all but SGD.
        epsilon Epsilon,
        /// The group's limit on a weight's norm, for LAMB.
        max_weight_norm MaxWeightNorm,
        /// The group's smoothing constant, for RMSprop.
        alpha Alpha,
    }

    /// The group's betas, for Adam, AdamW and LAMB.
    pub fn betas(self, beta1: impl Into<Attribute>, beta2: impl Into<Attribute>) -> Self {
        self.with(Key::Beta1, beta1).with(Key::Beta2, beta2)
    }

    /// Gives the group Nesterov's momentum, for SGD.
    pub fn nesterov(self) -> Self {
        self.with(Key::Nesterov, 1.0)
    }

    /// Makes the group's weights climb the loss: their gradients change sign before any weight decay is added.
    pub fn maximize(self) -> Self {
        Self { maximizes: true, ..self }
    }

    fn with(self, key: Key, value: impl Into<Attribute>) -> Self {
        Self { attributes: self.attributes.with(key, value), ..self }
    }
}

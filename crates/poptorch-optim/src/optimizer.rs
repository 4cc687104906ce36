//! An optimizer's description, and the checks of it.

use std::collections::HashMap;
use std::sync::Arc;

use poptorch_tensor::DType;

use crate::attribute::{Attributes, Key};
use crate::state::Trained;
use crate::{Attribute, AutomaticLossScaling, OptimizerError, OptimizerType, ParameterGroup};

/// Any of the optimizers, with its settings. [`Sgd`](crate::Sgd), [`Adam`](crate::Adam), [`AdamW`](crate::AdamW),
/// [`Lamb`](crate::Lamb) and [`RmsProp`](crate::RmsProp) convert to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    pub(crate) kind: OptimizerType,
    pub(crate) defaults: Attributes,
    pub(crate) groups: Vec<ParameterGroup>,
    /// Infinite if nothing is clipped.
    pub(crate) max_grad_norm: f64,
    pub(crate) types: StateTypes,
    pub(crate) is_tensorflow: bool,
    pub(crate) automatic: Option<AutomaticLossScaling>,
    pub(crate) has_f32_loss_scale: bool,
    /// Known once it is tied to a model.
    pub(crate) trained: Option<Arc<Trained>>,
}

/// Each is `None` where it follows the weight.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct StateTypes {
    pub(crate) accumulator: Option<DType>,
    pub(crate) first: Option<DType>,
    pub(crate) second: Option<DType>,
}

impl StateTypes {
    pub(crate) fn named(self) -> [(&'static str, Option<DType>); 3] {
        [("accumulator_type", self.accumulator), ("first_moment_type", self.first), ("second_moment_type", self.second)]
    }
}

/// The type in which a weight's update is computed.
pub(crate) fn working_type(weight: DType) -> DType {
    if weight == DType::F64 { DType::F64 } else { DType::F32 }
}

impl Optimizer {
    pub(crate) fn new(kind: OptimizerType, defaults: Attributes) -> Self {
        Self {
            kind,
            defaults,
            groups: Vec::new(),
            max_grad_norm: f64::INFINITY,
            types: StateTypes::default(),
            is_tensorflow: false,
            automatic: None,
            has_f32_loss_scale: false,
            trained: None,
        }
    }

    /// An optimizer from PopTorch's names, such as `learningRate`. Every attribute of the type must be given once.
    pub fn from_attributes<'a>(
        kind: OptimizerType,
        named: impl IntoIterator<Item = (&'a str, Attribute)>,
    ) -> Result<Self, OptimizerError> {
        let attributes = Attributes::parse(&kind.to_string(), kind.keys(), named)?;
        if let Some(key) = kind.keys().find(|&key| attributes.find(key).is_none()) {
            return Err(OptimizerError::MissingAttribute { optimizer: kind, attribute: key.name() });
        }
        let optimizer = Self::new(kind, attributes);
        optimizer.validate().map(|()| optimizer)
    }

    /// Which update rule it follows.
    pub fn optimizer_type(&self) -> OptimizerType {
        self.kind
    }

    /// The attributes of the weights that are in no group, by PopTorch's names.
    pub fn attributes(&self) -> impl Iterator<Item = (&'static str, Attribute)> + '_ {
        self.defaults.iter().map(|(key, value)| (key.name(), value))
    }

    /// The learning rate of the weights whose group has none of its own.
    pub fn learning_rate(&self) -> f64 {
        self.defaults.get(Key::LearningRate).value
    }

    /// The same optimizer with another [`learning_rate`](Self::learning_rate), as constant or variable as the old one.
    #[must_use]
    pub fn with_learning_rate(mut self, learning_rate: f64) -> Self {
        let mut attribute = self.defaults.get(Key::LearningRate);
        attribute.value = learning_rate;
        self.defaults = self.defaults.with(Key::LearningRate, attribute);
        self
    }

    /// The same optimizer with every learning rate, the groups' too, multiplied by `factor`. Schedules are made so.
    #[must_use]
    pub fn with_learning_rates_scaled(mut self, factor: f64) -> Self {
        for attributes in self.groups.iter_mut().map(|group| &mut group.attributes).chain([&mut self.defaults]) {
            if let Some(mut rate) = attributes.find(Key::LearningRate) {
                rate.value *= factor;
                *attributes = attributes.with(Key::LearningRate, rate);
            }
        }
        self
    }

    /// Scales all gradients down together when their joint L2 norm exceeds `max_grad_norm`, as PyTorch's
    /// `clip_grad_norm_` does. It must be above 0; infinity turns clipping off.
    #[must_use]
    pub fn with_max_grad_norm(self, max_grad_norm: f64) -> Self {
        Self { max_grad_norm, ..self }
    }

    /// Adds a group of weights with attributes of their own. Groups are numbered from 0.
    #[must_use]
    pub fn with_group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        Self { trained: None, ..self }
    }

    /// The type in which the gradients of a weight of type `weight` are to be summed over micro-batches.
    pub fn accumulator_type(&self, weight: DType) -> DType {
        let default = if self.kind == OptimizerType::Sgd1 { weight } else { working_type(weight) };
        self.types.accumulator.unwrap_or(default)
    }

    /// Checks that every setting is in its range, and that no weight is in two groups.
    pub fn validate(&self) -> Result<(), OptimizerError> {
        self.check_settings()?;
        self.group_numbers().map(drop)
    }

    pub(crate) fn check_settings(&self) -> Result<(), OptimizerError> {
        self.defaults.check()?;
        if self.defaults.is_nesterov() && !self.defaults.has_momentum() {
            return Err(OptimizerError::Setting { setting: "momentum", value: 0.0, expected: "above 0 with nesterov" });
        }
        if self.max_grad_norm.is_nan() || self.max_grad_norm <= 0.0 {
            let value = self.max_grad_norm;
            return Err(OptimizerError::Setting { setting: "max_grad_norm", value, expected: "above 0" });
        }
        for (setting, dtype) in self.types.named() {
            if let Some(dtype) = dtype.filter(|dtype| !dtype.is_float()) {
                return Err(OptimizerError::StateType { setting, dtype });
            }
        }
        for (number, group) in self.groups.iter().enumerate() {
            self.check_group(group).map_err(|problem| problem.in_group(number))?;
        }
        self.automatic.as_ref().map_or(Ok(()), AutomaticLossScaling::check)
    }

    fn check_group(&self, group: &ParameterGroup) -> Result<(), OptimizerError> {
        let keys = self.kind.group_keys();
        match group.attributes.iter().find(|(key, _)| keys.clone().all(|known| known != *key)) {
            Some((key, _)) => Err(OptimizerError::unknown_attribute(&self.kind.to_string(), key.name(), keys)),
            None => group.attributes.or(&self.defaults).check(),
        }
    }

    /// The group of each weight that is in one.
    pub(crate) fn group_numbers(&self) -> Result<HashMap<&str, usize>, OptimizerError> {
        let mut numbers = HashMap::new();
        for (second, group) in self.groups.iter().enumerate() {
            for weight in group.weights.iter() {
                if let Some(first) = numbers.insert(weight.as_str(), second) {
                    return Err(OptimizerError::GroupedTwice { weight: weight.clone(), first, second });
                }
            }
        }
        Ok(numbers)
    }

    /// All the attributes of a group, or of the weights that are in none.
    pub(crate) fn attributes_of(&self, group: Option<usize>) -> Attributes {
        group.map_or(self.defaults, |group| self.groups[group].attributes.or(&self.defaults))
    }
}

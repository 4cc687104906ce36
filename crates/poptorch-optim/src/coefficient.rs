//! The scalars that updates read. They are derived from the attributes on the host, in `f64`, so that a step spends
//! nothing on them: a constant one is part of an expression, and a variable one is state.

use poptorch_ir::{Role, State};
use poptorch_tensor::{DType, Tensor};

use crate::attribute::{Attributes, Key};
use crate::kind::Family;
use crate::state::Cohort;
use crate::{Attribute, Optimizer, OptimizerType};

/// `exp` of it is 0 in every type, and it stays finite when multiplied by a step count.
const LOG_OF_ZERO: f64 = -1000.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coefficient {
    Plain(Key),
    /// One less the attribute.
    Complement(Key),
    Log(Key),
    /// What decoupled weight decay leaves of a weight.
    Decay,
    /// The learning rate over the velocity scaling.
    VelocityRate,
    /// The share of the gradient that reaches SGD's velocity.
    Undamped,
    /// One over the loss scaling.
    Unscale,
}

impl Coefficient {
    pub(crate) fn of(self, attributes: &Attributes) -> Attribute {
        let derive = |a, b, f: fn(f64, f64) -> f64| {
            let (a, b) = (attributes.get(a), attributes.get(b));
            let make = if a.is_constant() && b.is_constant() { Attribute::constant } else { Attribute::variable };
            make(f(a.value, b.value))
        };
        match self {
            Self::Plain(key) => attributes.get(key),
            Self::Complement(key) => derive(key, key, |value, _| 1.0 - value),
            Self::Log(key) => derive(key, key, |value, _| value.ln().max(LOG_OF_ZERO)),
            Self::Decay if attributes.get(Key::WeightDecay).is_always(0.0) => Attribute::constant(1.0),
            Self::Decay => derive(Key::LearningRate, Key::WeightDecay, |rate, decay| 1.0 - rate * decay),
            Self::VelocityRate => derive(Key::LearningRate, Key::VelocityScaling, |rate, scaling| rate / scaling),
            Self::Undamped if attributes.get(Key::Dampening).is_always(0.0) => Attribute::constant(1.0),
            Self::Undamped => {
                derive(
                    Key::Momentum,
                    Key::Dampening,
                    |momentum, dampening| {
                        if momentum == 0.0 { 1.0 } else { 1.0 - dampening }
                    },
                )
            }
            Self::Unscale => derive(Key::LossScaling, Key::LossScaling, |scaling, _| 1.0 / scaling),
        }
    }

    /// The state that holds `value` for a cohort.
    pub(crate) fn state(self, cohort: Cohort, value: f64) -> State {
        State::new(self.name(cohort), Role::Optimizer, Tensor::scalar(cohort.dtype, value))
    }

    fn name(self, cohort: Cohort) -> String {
        let (prefix, name) = match self {
            Self::Plain(key) => ("", key.name()),
            Self::Complement(key) => ("complement_", key.name()),
            Self::Log(key) => ("log_", key.name()),
            Self::Decay => ("", "decay"),
            Self::VelocityRate => ("", "velocityRate"),
            Self::Undamped => ("", "undamped"),
            Self::Unscale => ("", "unscale"),
        };
        format!("{prefix}{name}___{cohort}")
    }

    /// Those that the updates of a type may read, besides its attributes.
    fn derived(kind: OptimizerType) -> &'static [Self] {
        match kind.family() {
            Family::Sgd => &[Self::VelocityRate, Self::Undamped],
            Family::RmsProp => &[Self::Complement(Key::Alpha)],
            Family::Adam | Family::Lamb => &[
                Self::Complement(Key::Beta1),
                Self::Complement(Key::Beta2),
                Self::Log(Key::Beta1),
                Self::Log(Key::Beta2),
                Self::Decay,
            ],
        }
    }
}

/// Loss scaling belongs to no group, and its type need not be a weight's.
pub(crate) const WHOLE_MODEL: Cohort = Cohort { group: None, dtype: DType::F64 };

/// A coefficient that is state.
#[derive(Debug, PartialEq)]
pub(crate) struct Variable {
    name: String,
    cohort: Cohort,
    coefficient: Coefficient,
}

impl Optimizer {
    /// The scalar state through which compiled steps read the variable attributes: each one's name, its type and its
    /// value under this optimizer. It covers the model of [`for_model`](Self::for_model), and allocates nothing.
    pub fn hyperparameters(&self) -> impl Iterator<Item = (&str, DType, f64)> {
        self.trained.iter().flat_map(|trained| &trained.variables).map(|Variable { name, cohort, coefficient }| {
            (name.as_str(), cohort.dtype, coefficient.of(&self.attributes_of(cohort.group)).value)
        })
    }

    pub(crate) fn variables(&self, cohorts: impl Iterator<Item = Cohort>) -> Vec<Variable> {
        let of_cohorts = cohorts.flat_map(|cohort| {
            let derived = Coefficient::derived(self.kind).iter().copied().chain([Coefficient::Unscale]);
            self.kind.group_keys().map(Coefficient::Plain).chain(derived).map(move |coefficient| (cohort, coefficient))
        });
        (of_cohorts.chain([(WHOLE_MODEL, Coefficient::Plain(Key::LossScaling))]))
            .filter(|(cohort, coefficient)| !coefficient.of(&self.attributes_of(cohort.group)).is_constant())
            .map(|(cohort, coefficient)| Variable { name: coefficient.name(cohort), cohort, coefficient })
            .collect()
    }
}

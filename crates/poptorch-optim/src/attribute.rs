//! An optimizer's numbers, each constant or variable.

use crate::OptimizerError;

/// One number of an optimizer, which is either compiled in or can be changed between steps.
///
/// A plain `f64` converts to it. As a learning rate it is then variable, and as anything else constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attribute {
    pub(crate) value: f64,
    /// `None` leaves the choice to the key.
    is_constant: Option<bool>,
}

impl Attribute {
    /// A value that is compiled in. Terms that it makes needless, such as a weight decay of 0, are left out.
    pub fn constant(value: f64) -> Self {
        Self { value, is_constant: Some(true) }
    }

    /// A value that a replacement optimizer may change, at the cost of no recompile.
    pub fn variable(value: f64) -> Self {
        Self { value, is_constant: Some(false) }
    }

    /// The number.
    pub fn value(self) -> f64 {
        self.value
    }

    /// Whether it is compiled in.
    pub fn is_constant(self) -> bool {
        self.is_constant != Some(false)
    }

    /// Whether it is `value` in every step.
    pub(crate) fn is_always(self, value: f64) -> bool {
        self.is_constant() && self.value == value
    }
}

impl From<f64> for Attribute {
    fn from(value: f64) -> Self {
        Self { value, is_constant: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    LearningRate,
    WeightDecay,
    Momentum,
    Dampening,
    VelocityScaling,
    Nesterov,
    Beta1,
    Beta2,
    Epsilon,
    MaxWeightNorm,
    Alpha,
    LossScaling,
}

impl Key {
    pub(crate) const ALL: [Self; 12] = [
        Self::LearningRate,
        Self::WeightDecay,
        Self::Momentum,
        Self::Dampening,
        Self::VelocityScaling,
        Self::Nesterov,
        Self::Beta1,
        Self::Beta2,
        Self::Epsilon,
        Self::MaxWeightNorm,
        Self::Alpha,
        Self::LossScaling,
    ];

    /// PopTorch's spelling.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::LearningRate => "learningRate",
            Self::WeightDecay => "weightDecay",
            Self::Momentum => "momentum",
            Self::Dampening => "dampening",
            Self::VelocityScaling => "velocityScaling",
            Self::Nesterov => "nesterov",
            Self::Beta1 => "beta1",
            Self::Beta2 => "beta2",
            Self::Epsilon => "eps",
            Self::MaxWeightNorm => "maxWeightNorm",
            Self::Alpha => "alpha",
            Self::LossScaling => "lossScaling",
        }
    }

    fn check(self, Attribute { value, is_constant }: Attribute) -> Result<(), OptimizerError> {
        let is_not_negative = value.is_finite() && value >= 0.0;
        let (is_valid, expected) = match self {
            Self::LearningRate if value == 0.0 => {
                (is_constant != Some(true), "above 0 if it is constant, or nothing would ever be learnt")
            }
            Self::Beta1 | Self::Beta2 => ((0.0..1.0).contains(&value), "at least 0 and less than 1"),
            Self::Alpha => ((0.0..=1.0).contains(&value), "from 0 to 1"),
            Self::Nesterov => (value == 0.0 || value == 1.0, "0 or 1"),
            Self::Epsilon | Self::VelocityScaling | Self::LossScaling => {
                (is_not_negative && (value as f32).is_normal(), "above 0 and within the range of an f32")
            }
            _ => (is_not_negative, "a finite number, 0 or more"),
        };
        if is_valid { Ok(()) } else { Err(OptimizerError::Setting { setting: self.name(), value, expected }) }
    }
}

/// The attributes of an optimizer, or those that a group overrides.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Attributes([Option<Attribute>; Key::ALL.len()]);

impl Attributes {
    /// Takes each of `named` once, if its name is that of one of `keys`. `owner` is for messages.
    pub(crate) fn parse<'a>(
        owner: &str,
        keys: impl Iterator<Item = Key> + Clone,
        named: impl IntoIterator<Item = (&'a str, Attribute)>,
    ) -> Result<Self, OptimizerError> {
        named.into_iter().try_fold(Self::default(), |attributes, (name, value)| {
            let key = keys.clone().find(|key| key.name() == name);
            let key = key.ok_or_else(|| OptimizerError::unknown_attribute(owner, name, keys.clone()))?;
            match attributes.find(key) {
                Some(_) => Err(OptimizerError::RepeatedAttribute { attribute: key.name() }),
                None => Ok(attributes.with(key, value)),
            }
        })
    }

    pub(crate) fn with(mut self, key: Key, value: impl Into<Attribute>) -> Self {
        let Attribute { value, is_constant } = value.into();
        // Nesterov's form is another expression, not another number.
        let is_constant = key == Key::Nesterov || is_constant.unwrap_or(key != Key::LearningRate);
        self.0[key as usize] = Some(Attribute { value, is_constant: Some(is_constant) });
        self
    }

    pub(crate) fn find(&self, key: Key) -> Option<Attribute> {
        self.0[key as usize]
    }

    /// An attribute that the family lacks reads as a constant 0.
    pub(crate) fn get(&self, key: Key) -> Attribute {
        self.find(key).unwrap_or(Attribute::constant(0.0))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Key, Attribute)> + '_ {
        Key::ALL.into_iter().filter_map(|key| Some((key, self.find(key)?)))
    }

    /// These, and `defaults` for the rest.
    pub(crate) fn or(&self, defaults: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].or(defaults.0[at])))
    }

    pub(crate) fn has_momentum(&self) -> bool {
        !self.get(Key::Momentum).is_always(0.0)
    }

    pub(crate) fn is_nesterov(&self) -> bool {
        self.get(Key::Nesterov).value != 0.0
    }

    pub(crate) fn check(&self) -> Result<(), OptimizerError> {
        self.iter().try_for_each(|(key, value)| key.check(value))?;
        let dampening = self.get(Key::Dampening);
        let expected = match dampening.value {
            value if value > 0.0 && self.is_nesterov() => "0 with nesterov",
            _ if dampening.is_always(1.0) && self.has_momentum() => "other than a constant 1, which drops the gradient",
            _ => return Ok(()),
        };
        Err(OptimizerError::Setting { setting: Key::Dampening.name(), value: dampening.value, expected })
    }
}

/// Methods that each set one attribute, by way of the type's `with`.
macro_rules! setters {
    ($($(#[$doc:meta])* $method:ident $Key:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(self, $method: impl Into<Attribute>) -> Self {
            self.with(Key::$Key, $method)
        }
    )*};
}
pub(crate) use setters;

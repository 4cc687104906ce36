use std::fmt;

use crate::attribute::Key;

/// Which update rule an [`Optimizer`](crate::Optimizer) follows. It prints as PopTorch's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OptimizerType {
    /// SGD that stores its velocity as the next step will begin it.
    Sgd1,
    /// SGD that stores its velocity as `torch.optim.SGD` does.
    Sgd2,
    /// Adam, whose weight decay is part of the gradient.
    Adam,
    /// Adam with decoupled weight decay.
    AdamW,
    /// AdamW without bias correction.
    AdamWNoBias,
    /// RMSprop.
    RmsProp,
    /// RMSprop that divides by the gradient's standard deviation.
    RmsPropCentered,
    /// LAMB.
    Lamb,
    /// LAMB without bias correction.
    LambNoBias,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Sgd,
    Adam,
    Lamb,
    RmsProp,
}

impl OptimizerType {
    pub(crate) fn family(self) -> Family {
        match self {
            Self::Sgd1 | Self::Sgd2 => Family::Sgd,
            Self::Adam | Self::AdamW | Self::AdamWNoBias => Family::Adam,
            Self::Lamb | Self::LambNoBias => Family::Lamb,
            Self::RmsProp | Self::RmsPropCentered => Family::RmsProp,
        }
    }

    pub(crate) fn corrects_bias(self) -> bool {
        matches!(self, Self::Adam | Self::AdamW | Self::Lamb)
    }

    /// The attributes that each group has its own value of.
    pub(crate) fn group_keys(self) -> impl Iterator<Item = Key> + Clone {
        let own: &[Key] = match self.family() {
            Family::Sgd => &[Key::Momentum, Key::Dampening, Key::VelocityScaling, Key::Nesterov],
            Family::Adam => &[Key::Beta1, Key::Beta2, Key::Epsilon],
            Family::Lamb => &[Key::Beta1, Key::Beta2, Key::Epsilon, Key::MaxWeightNorm],
            Family::RmsProp => &[Key::Alpha, Key::Momentum, Key::Epsilon],
        };
        [Key::LearningRate, Key::WeightDecay].into_iter().chain(own.iter().copied())
    }

    pub(crate) fn keys(self) -> impl Iterator<Item = Key> + Clone {
        self.group_keys().chain([Key::LossScaling])
    }
}

impl fmt::Display for OptimizerType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sgd1 => "SGD1",
            Self::Sgd2 => "SGD2",
            Self::Adam => "ADAM",
            Self::AdamW => "ADAMW",
            Self::AdamWNoBias => "ADAMW_NO_BIAS",
            Self::RmsProp => "RMSPROP",
            Self::RmsPropCentered => "RMSPROP_CENTERED",
            Self::Lamb => "LAMB",
            Self::LambNoBias => "LAMB_NO_BIAS",
        })
    }
}

//! One builder for each family, which offers only the settings that the family has.

use poptorch_tensor::DType;

use crate::attribute::{Attributes, Key, setters};
use crate::{Attribute, Optimizer, OptimizerType, ParameterGroup};

macro_rules! builder {
    ($(#[$doc:meta])* $Builder:ident, $Type:ident, $($Key:ident = $default:expr),*) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        #[must_use]
        pub struct $Builder(Optimizer);

        impl From<$Builder> for Optimizer {
            fn from(builder: $Builder) -> Self {
                builder.0
            }
        }

        impl $Builder {
            /// The optimizer with its default settings.
            pub fn new(learning_rate: impl Into<Attribute>) -> Self {
                let attributes = Attributes::default().with(Key::LearningRate, learning_rate);
                let attributes = attributes.with(Key::LossScaling, 1.0)$(.with(Key::$Key, $default))*;
                Self(Optimizer::new(OptimizerType::$Type, attributes))
            }

            setters! {
                /// How strongly weights are pulled towards 0.
                weight_decay WeightDecay,
                /// What gradients are multiplied by while they are computed, so that small ones survive in `f16`. The
                /// update divides it out again.
                loss_scaling LossScaling,
            }

            /// See [`Optimizer::with_max_grad_norm`].
            pub fn max_grad_norm(self, max_grad_norm: f64) -> Self {
                Self(self.0.with_max_grad_norm(max_grad_norm))
            }

            /// See [`Optimizer::with_group`].
            pub fn group(self, group: ParameterGroup) -> Self {
                Self(self.0.with_group(group))
            }

            /// The type in which gradients are summed over micro-batches.
            pub fn accumulator_type(mut self, dtype: DType) -> Self {
                self.0.types.accumulator = Some(dtype);
                self
            }

            /// The type in which `Accl1___` is stored.
            pub fn first_moment_type(mut self, dtype: DType) -> Self {
                self.0.types.first = Some(dtype);
                self
            }

            fn with(mut self, key: Key, value: impl Into<Attribute>) -> Self {
                self.0.defaults = self.0.defaults.with(key, value);
                self
            }
        }
    };
}

macro_rules! adaptive {
    ($($Builder:ident),*) => {$(
        impl $Builder {
            setters! {
                /// What keeps the divisor away from 0.
                epsilon Epsilon,
            }

            /// The type in which `Accl2___` is stored.
            pub fn second_moment_type(mut self, dtype: DType) -> Self {
                self.0.types.second = Some(dtype);
                self
            }
        }
    )*};
}

macro_rules! betas {
    ($($Builder:ident),*) => {$(
        impl $Builder {
            /// The shares of the first and the second moment that each step keeps.
            pub fn betas(self, beta1: impl Into<Attribute>, beta2: impl Into<Attribute>) -> Self {
                self.with(Key::Beta1, beta1).with(Key::Beta2, beta2)
            }
        }
    )*};
}

builder! {
    /// Stochastic gradient descent, as `torch.optim.SGD`. By default it has no momentum and no weight decay.
    ///
    /// ```text
    /// g = gradient + weight_decay * w
    /// velocity = momentum * velocity + (1 - dampening) * g      (the first step is not damped)
    /// w = w - learning_rate * velocity
    /// ```
    Sgd, Sgd2, WeightDecay = 0.0, Momentum = 0.0, Dampening = 0.0, VelocityScaling = 1.0, Nesterov = 0.0
}

builder! {
    /// Adam, as `torch.optim.Adam`: [`AdamW`], but with `weight_decay * w` added to the gradient. By default the betas
    /// are 0.9 and 0.999, epsilon is 1e-8 and there is no weight decay.
    Adam, Adam, WeightDecay = 0.0, Beta1 = 0.9, Beta2 = 0.999, Epsilon = 1e-8
}

builder! {
    /// Adam with decoupled weight decay, as `torch.optim.AdamW`. By default the betas are 0.9 and 0.999, epsilon is
    /// 1e-8 and the weight decay is 0.01.
    ///
    /// ```text
    /// m = beta1 * m + (1 - beta1) * gradient
    /// v = beta2 * v + (1 - beta2) * gradient²
    /// u = m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + epsilon) + weight_decay * w
    /// w = w - learning_rate * u
    /// ```
    AdamW, AdamW, WeightDecay = 0.01, Beta1 = 0.9, Beta2 = 0.999, Epsilon = 1e-8
}

builder! {
    /// LAMB: [`AdamW`], with each weight's `u` scaled to that weight's norm. The defaults are AdamW's, and
    /// `max_weight_norm` is 65500.
    ///
    /// ```text
    /// w = w - learning_rate * min(‖w‖, max_weight_norm) / ‖u‖ * u      (the ratio is 1 if either side is 0)
    /// ```
    Lamb, Lamb, WeightDecay = 0.01, Beta1 = 0.9, Beta2 = 0.999, Epsilon = 1e-8, MaxWeightNorm = 65500.0
}

builder! {
    /// RMSprop, as `torch.optim.RMSprop`. By default alpha is 0.99, epsilon is 1e-8, and there is no momentum and no
    /// weight decay.
    ///
    /// ```text
    /// g = gradient + weight_decay * w
    /// s = alpha * s + (1 - alpha) * g²
    /// velocity = momentum * velocity + g / (sqrt(s) + epsilon)
    /// w = w - learning_rate * velocity
    /// ```
    RmsProp, RmsProp, WeightDecay = 0.0, Alpha = 0.99, Momentum = 0.0, Epsilon = 1e-8
}

adaptive!(Adam, AdamW, Lamb, RmsProp);
betas!(Adam, AdamW, Lamb);

impl Sgd {
    setters! {
        /// The share of the velocity that each step keeps. At a constant 0 no velocity is stored.
        momentum Momentum,
        /// The share of the gradient that is kept out of the velocity.
        dampening Dampening,
        /// What the stored velocity is multiplied by, so that it survives in `f16`. The update divides it out again.
        velocity_scaling VelocityScaling,
    }

    /// Steps along `g + momentum * velocity`. It needs momentum, and no dampening.
    pub fn nesterov(self) -> Self {
        self.with(Key::Nesterov, 1.0)
    }

    /// PopTorch's SGD1. The velocity is `Accl___`, has the weight's type, and is stored with the next step's momentum
    /// and weight decay already applied, so a change to either shows one step later.
    pub fn combined_velocity(mut self) -> Self {
        self.0.kind = OptimizerType::Sgd1;
        self
    }
}

impl AdamW {
    /// Uses the moments as they are, and counts no steps.
    pub fn without_bias_correction(mut self) -> Self {
        self.0.kind = OptimizerType::AdamWNoBias;
        self
    }
}

impl Lamb {
    setters! {
        /// The most that a weight's norm counts for. At 0 no update is scaled.
        max_weight_norm MaxWeightNorm,
    }

    /// Uses the moments as they are, and counts no steps.
    pub fn without_bias_correction(mut self) -> Self {
        self.0.kind = OptimizerType::LambNoBias;
        self
    }
}

impl RmsProp {
    setters! {
        /// The share of the running averages that each step keeps.
        alpha Alpha,
        /// The share of the velocity that each step keeps. At a constant 0 no velocity is stored.
        momentum Momentum,
    }

    /// Subtracts the square of the gradient's running average from `s` before taking the root.
    pub fn centered(mut self) -> Self {
        self.0.kind = OptimizerType::RmsPropCentered;
        self
    }

    /// TensorFlow's form: `s` starts at 1, epsilon is inside the root, and the learning rate is inside the velocity.
    pub fn tensorflow_variant(mut self) -> Self {
        self.0.is_tensorflow = true;
        self
    }
}

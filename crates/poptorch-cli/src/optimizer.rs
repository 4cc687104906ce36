//! The flags that choose the optimizer and its learning-rate schedule.

use std::num::NonZeroU64;

use anyhow::Result;
use clap::{Args, ValueEnum};
use poptorch_compiler::{Adam, AdamW, Lamb, Optimizer, RmsProp, Sgd};
use poptorch_train::{Length, Schedule};

use crate::args::values::{not_negative, positive, two_numbers, up_to_one};
use crate::args::wrong_call;

#[derive(Args)]
#[command(next_help_heading = "Optimizer")]
pub(crate) struct OptimizerArgs {
    /// With the defaults and arithmetic of torch.optim [default for train: adamw]
    #[arg(long = "optimizer", value_name = "OPTIMIZER")]
    pub(crate) name: Option<Name>,
    /// The learning rate [default: 0.01 for rmsprop, else 0.001]
    #[arg(long, value_parser = not_negative, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// How strongly weights are pulled towards zero [default: 0.01 for adamw and lamb, else 0]
    #[arg(long, value_parser = not_negative, allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// For sgd and rmsprop [default: 0]
    #[arg(long, value_parser = not_negative, allow_negative_numbers = true)]
    momentum: Option<f64>,
    /// For sgd with momentum: the share of the gradient that is kept out of the velocity [default: 0]
    #[arg(long, value_parser = not_negative, allow_negative_numbers = true, requires = "momentum")]
    dampening: Option<f64>,
    /// For sgd with momentum: Nesterov's form
    #[arg(long, requires = "momentum")]
    nesterov: bool,
    /// For adam, adamw and lamb [default: 0.9,0.999]
    #[arg(long, value_name = "BETA1,BETA2", value_parser = two_numbers, allow_hyphen_values = true)]
    betas: Option<(f64, f64)>,
    /// For all but sgd: what keeps the divisor away from zero [default: 1e-8]
    #[arg(long, value_parser = positive, allow_negative_numbers = true)]
    eps: Option<f64>,
    /// For rmsprop: the share of the running average that each step keeps [default: 0.99]
    #[arg(long, value_parser = not_negative, allow_negative_numbers = true)]
    alpha: Option<f64>,
    /// For rmsprop: divide by the gradient's standard deviation
    #[arg(long)]
    centered: bool,
    /// Scale all gradients down together when their joint L2 norm exceeds this
    #[arg(long, alias = "clip-norm", value_name = "NORM", value_parser = positive, allow_negative_numbers = true)]
    max_grad_norm: Option<f64>,
    /// Multiply gradients by this while they are computed, so that small ones survive in f16 [default: 1]
    #[arg(long, value_name = "FACTOR", value_parser = positive, allow_negative_numbers = true)]
    loss_scaling: Option<f64>,
}

#[derive(Args)]
#[command(next_help_heading = "Learning-rate schedule")]
pub(crate) struct ScheduleArgs {
    /// How the learning rate falls after the warm-up. linear and cosine span the run [default: constant]
    #[arg(long)]
    schedule: Option<Decay>,
    /// Raise the learning rate evenly to --lr over this many weight updates
    #[arg(long, alias = "warm-up", value_name = "STEPS")]
    warmup: Option<u64>,
    /// For linear and cosine: the learning rate at the end [default: 0]
    #[arg(long, value_name = "LR", value_parser = not_negative, allow_negative_numbers = true)]
    min_lr: Option<f64>,
    /// For step: the weight updates from one fall to the next
    #[arg(long, value_name = "STEPS")]
    step_size: Option<NonZeroU64>,
    /// For step: what each fall multiplies the learning rate by [default: 0.1]
    #[arg(long, value_parser = up_to_one, allow_negative_numbers = true)]
    gamma: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Name {
    Sgd,
    Adam,
    Adamw,
    Lamb,
    Rmsprop,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Decay {
    Constant,
    Linear,
    Cosine,
    Step,
}

/// A flag, whether it was given, and the choices that it applies to.
type Flag<T> = (&'static str, bool, &'static [T]);

/// The builder, with each setter called if its flag has a value.
macro_rules! with_given {
    ($builder:expr, $($setter:ident: $value:expr),*) => {{
        let builder = $builder;
        $(let builder = match $value {
            Some(value) => builder.$setter(value),
            None => builder,
        };)*
        builder
    }};
}

impl OptimizerArgs {
    /// What to add to the cure for values that are not finite, if the loss scale may be their cause.
    pub(crate) fn scale_advice(&self) -> &'static str {
        match self.loss_scaling {
            Some(scale) if scale > 1.0 => "; the loss scale can also make gradients overflow, so lower --loss-scaling",
            Some(scale) if scale < 1.0 => "; undoing a small loss scale can also overflow, so raise --loss-scaling",
            _ => "",
        }
    }

    pub(crate) fn optimizer(&self) -> Result<Optimizer> {
        let name = self.name.unwrap_or(Name::Adamw);
        check_applies("--optimizer", name, &self.flags())?;
        let rate = self.lr.unwrap_or(if name == Name::Rmsprop { 0.01 } else { 0.001 });
        macro_rules! common {
            ($builder:expr) => {
                with_given!($builder, weight_decay: self.weight_decay, loss_scaling: self.loss_scaling).into()
            };
        }
        macro_rules! adam {
            ($Builder:ident) => {{
                let adam = with_given!($Builder::new(rate), epsilon: self.eps);
                common!(self.betas.into_iter().fold(adam, |adam, (beta1, beta2)| adam.betas(beta1, beta2)))
            }};
        }
        let optimizer: Optimizer = match name {
            Name::Sgd => {
                let sgd = with_given!(Sgd::new(rate), momentum: self.momentum, dampening: self.dampening);
                common!(if self.nesterov { sgd.nesterov() } else { sgd })
            }
            Name::Adam => adam!(Adam),
            Name::Adamw => adam!(AdamW),
            Name::Lamb => adam!(Lamb),
            Name::Rmsprop => {
                let rms =
                    with_given!(RmsProp::new(rate), momentum: self.momentum, alpha: self.alpha, epsilon: self.eps);
                common!(if self.centered { rms.centered() } else { rms })
            }
        };
        let optimizer = with_given!(optimizer, with_max_grad_norm: self.max_grad_norm);
        optimizer.validate().map_err(wrong_call)?;
        Ok(optimizer)
    }

    /// One of the settings that were given, if any was.
    pub(crate) fn any_given(&self) -> Option<&'static str> {
        self.flags().into_iter().find_map(|(flag, is_given, _)| is_given.then_some(flag))
    }

    fn flags(&self) -> [Flag<Name>; 11] {
        use Name::{Adam, Adamw, Lamb, Rmsprop, Sgd};
        const ALL: &[Name] = &[Sgd, Adam, Adamw, Lamb, Rmsprop];
        [
            ("--lr", self.lr.is_some(), ALL),
            ("--weight-decay", self.weight_decay.is_some(), ALL),
            ("--dampening", self.dampening.is_some(), &[Sgd]),
            ("--nesterov", self.nesterov, &[Sgd]),
            ("--momentum", self.momentum.is_some(), &[Sgd, Rmsprop]),
            ("--betas", self.betas.is_some(), &[Adam, Adamw, Lamb]),
            ("--eps", self.eps.is_some(), &[Adam, Adamw, Lamb, Rmsprop]),
            ("--alpha", self.alpha.is_some(), &[Rmsprop]),
            ("--centered", self.centered, &[Rmsprop]),
            ("--max-grad-norm", self.max_grad_norm.is_some(), ALL),
            ("--loss-scaling", self.loss_scaling.is_some(), ALL),
        ]
    }
}

impl ScheduleArgs {
    /// The schedule for a run of `length` whose learning rate peaks at `rate`, unless that is to stay as it is.
    pub(crate) fn schedule(&self, length: Length, rate: f64) -> Result<Option<Schedule>> {
        let decay = self.schedule.unwrap_or(Decay::Constant);
        let flags: [Flag<Decay>; 3] = [
            ("--min-lr", self.min_lr.is_some(), &[Decay::Linear, Decay::Cosine]),
            ("--step-size", self.step_size.is_some(), &[Decay::Step]),
            ("--gamma", self.gamma.is_some(), &[Decay::Step]),
        ];
        check_applies("--schedule", decay, &flags)?;
        let floor = match self.min_lr.unwrap_or(0.0) {
            least if least > rate => {
                return Err(wrong_call(format!("--min-lr is above the learning rate, {rate}; lower it")));
            }
            0.0 => 0.0,
            least => least / rate,
        };
        let schedule = match decay {
            Decay::Constant if self.warmup.is_none() => return Ok(None),
            Decay::Constant => Schedule::constant(),
            Decay::Linear => Schedule::linear(length, floor),
            Decay::Cosine => Schedule::cosine(length, floor),
            Decay::Step => {
                let period = self.step_size.ok_or_else(|| wrong_call("--schedule step needs --step-size"))?;
                Schedule::step(Length::Steps(period.get()), self.gamma.unwrap_or(0.1))
            }
        };
        Ok(Some(schedule.warm_up(Length::Steps(self.warmup.unwrap_or(0)))))
    }
}

/// Refuses the first of `flags` that was given but does not apply to what the flag `chooser` has `chosen`.
fn check_applies<T: ValueEnum + PartialEq>(chooser: &str, chosen: T, flags: &[Flag<T>]) -> Result<()> {
    let Some((flag, _, choices)) = flags.iter().find(|(_, is_given, choices)| *is_given && !choices.contains(&chosen))
    else {
        return Ok(());
    };
    let spell = |choice: &T| choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let (chosen, choices) = (spell(&chosen), choices.iter().map(spell).collect::<Vec<_>>().join("|"));
    Err(wrong_call(format!("{flag} does not apply to {chosen}; leave it out, or use {chooser} {choices}")))
}

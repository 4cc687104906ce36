//! Which session options suit which command.

use anyhow::{Error, Result};
use poptorch_compiler::{DeviceError, EngineError, Error as SessionError, OptimizerError, RankError};
use poptorch_fit::FitError;
use poptorch_options::{Options, OutputMode, SyntheticData};
use poptorch_train::TrainError;

use crate::args::wrong_call;

/// What a command wants of its session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Run,
    Train,
    TimeInference,
    TimeTraining,
}

impl Purpose {
    /// Refuses the first of `options` under which the command would not do what it says.
    pub(crate) fn check(self, options: &Options) -> Result<()> {
        let (saves_outputs, trains) = (self == Self::Run, matches!(self, Self::Train | Self::TimeTraining));
        let needs_data = matches!(self, Self::Run | Self::Train);
        let rules = [
            (
                "syntheticDataMode",
                needs_data && options.synthetic_data() != SyntheticData::Off,
                "would put made-up data in place of the real; leave it out, or time the model with `poptorch bench`",
            ),
            (
                "output_mode",
                saves_outputs && options.output_mode().is_some_and(|mode| mode != OutputMode::All),
                "drops or merges rows, but `run` saves the outputs of every row; leave it out",
            ),
            (
                "input_group_size",
                saves_outputs && options.input_group_size() > 1,
                "repeats rows, but `run` saves the outputs of each row once; leave it out",
            ),
            (
                "gradient_accumulation",
                !trains && options.gradient_accumulation() > 1,
                "applies only to training; leave it out, or use `device_iterations` for several batches in a step",
            ),
            (
                "constantWeights",
                trains && options.constant_weights(),
                "applies only to inference, as training changes the weights; leave it out",
            ),
            (
                "updatableNamedBuffers",
                !options.updatable_named_buffers().is_empty(),
                "is for programs that replace buffers between steps, which no command does; leave it out",
            ),
        ];
        match rules.into_iter().find(|&(_, is_broken, _)| is_broken) {
            Some((key, _, reason)) => Err(wrong_call(format!("option `{key}` = {} {reason}", options.get(key)?))),
            None => Ok(()),
        }
    }
}

/// The batches of different rows that one step of inference takes.
pub(crate) fn batches_per_step(options: &Options) -> usize {
    options.device_iterations().saturating_mul(options.replication_factor() / options.input_group_size())
}

/// Whether a library refused a flag or an option, rather than the model or the data.
pub(crate) fn blames_settings(error: &Error) -> bool {
    let session_error = match error.downcast_ref() {
        _ if matches!(error.downcast_ref(), Some(FitError::NoTiles | FitError::BudgetOnTiles { .. })) => return true,
        Some(TrainError::Schedule { .. } | TrainError::SessionOnly { .. } | TrainError::ShortGroup { .. }) => {
            return true;
        }
        Some(TrainError::Compiler(error)) => Some(&**error),
        _ => match error.downcast_ref() {
            Some(FitError::Compiler(error)) => Some(error),
            _ => error.downcast_ref(),
        },
    };
    match session_error {
        Some(SessionError::Optimizer(error)) => !matches!(error, OptimizerError::Graph(_)),
        Some(SessionError::Engine(EngineError::Ranks(error))) => {
            matches!(error, RankError::NotConnected { .. } | RankError::Misplaced { .. })
        }
        Some(SessionError::ReplicaGroupSize { .. }) => true,
        Some(SessionError::Device(error)) => is_of_settings(error),
        Some(SessionError::Options(_) | SessionError::StochasticRoundingInBody) => true,
        Some(SessionError::ShortPipeline { .. } | SessionError::Overlap { .. } | SessionError::NoTiles) => true,
        Some(SessionError::Pass(poptorch_compiler::PassError::Placement(_))) => true,
        _ => error.downcast_ref().is_some_and(is_of_settings),
    }
}

fn is_of_settings(error: &DeviceError) -> bool {
    !matches!(
        error,
        DeviceError::Engine(_) | DeviceError::NoDriver | DeviceError::Busy { .. } | DeviceError::Provider { .. }
    )
}

//! The flags that set a session's options.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use poptorch_compiler::Options;

use super::TrainingArgs;
use super::values::pair;
use crate::purpose::Purpose;

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub(crate) struct SessionArgs {
    /// Where the model runs [default: cpu; ipu-model for profile and fit]
    #[arg(long, value_parser = ["cpu", "ipu-model", "sim", "offline-ipu", "ipu"])]
    device: Option<String>,
    /// The kind of IPU: ipu1, ipu2, ipu21, bow, or ipu:FILE for a description of one [default: ipu2]
    #[arg(long, value_name = "VERSION")]
    ipu_version: Option<String>,
    /// IPUs for each replica, over which the model is split [default: 1]
    #[arg(long, value_name = "N")]
    ipus: Option<NonZeroUsize>,
    /// Tiles of each IPU [default: all that it has]
    #[arg(long, value_name = "N")]
    tiles: Option<NonZeroUsize>,
    /// Data-parallel replicas in this process [default: 1]
    #[arg(long, value_name = "N")]
    replicas: Option<NonZeroUsize>,
    /// Threads that share a step [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Read session options from a TOML file. --option and the other flags override it
    #[arg(long = "options", value_name = "FILE")]
    options_file: Option<PathBuf>,
    /// Set any session option. `poptorch options` lists them
    #[arg(long = "option", value_name = "KEY=VALUE", value_parser = pair)]
    options: Vec<(String, String)>,
}

impl SessionArgs {
    pub(crate) fn options(&self, purpose: Purpose) -> Result<Options> {
        self.options_and(purpose, None)
    }

    /// With those that flags of `training` stand for.
    pub(crate) fn training_options(&self, purpose: Purpose, training: &TrainingArgs) -> Result<Options> {
        let accumulation = training.accumulate.map(|count| ("gradient_accumulation".to_owned(), count.to_string()));
        self.options_and(purpose, accumulation)
    }

    fn options_and(&self, purpose: Purpose, other: Option<(String, String)>) -> Result<Options> {
        let count = |count: Option<NonZeroUsize>| count.map(|count| count.to_string());
        let spelt_out = [
            ("device", self.device.clone()),
            ("ipu_version", self.ipu_version.clone()),
            ("num_ipus", count(self.ipus)),
            ("tiles_per_ipu", count(self.tiles)),
            ("replication_factor", count(self.replicas)),
            ("threads", count(self.threads)),
        ];
        let spelt_out: Vec<_> = spelt_out.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
        let flags = spelt_out.iter().chain(&other).chain(&self.options);
        let options = crate::options::gather(self.options_file.as_deref(), flags)?;
        purpose.check(&options)?;
        Ok(options)
    }
}

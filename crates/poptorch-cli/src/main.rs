//! The `poptorch` command: trains, runs and times ONNX models.
//!
//! This crate turns flags and files into calls to the libraries, and their results into text. It holds no algorithm.
//!
//! ```text
//! poptorch train model.onnx --input data.npz --labels y --epochs 5 --save trained.onnx
//! ```
#![forbid(unsafe_code)]

mod args;
mod bench;
mod budget;
mod data;
mod demo;
mod destinations;
mod devices;
mod export;
mod fit;
mod inspect;
mod logging;
mod loss_log;
mod made_up;
mod micro_batches;
mod model;
mod obstacles;
mod optimizer;
mod options;
mod per_op;
mod profile;
mod progress;
mod purpose;
mod ranks;
mod replica_groups;
mod report;
mod report_files;
mod run;
mod stop;
mod train;
mod unbatched;
mod weights;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::args::{Cli, Command, WrongCall};
use crate::ranks::Ranks;
use crate::report::Format;

fn main() -> ExitCode {
    let (cli, mut rank) = (Cli::parse(), None);
    let outcome = Ranks::start(matches!(cli.command, Command::Train(_))).and_then(|ranks| {
        rank = ranks.rank();
        execute(cli, &ranks).map(|()| ranks.finish())
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // With standard error closed, the exit status is all that is left to say it.
    let lines: Vec<_> =
        model::with_batch_advice(message(&error) + data::advice(&error)).lines().map(report::harmless).collect();
    let place = rank.map_or_else(String::new, |rank| format!("rank {rank}: "));
    // One write, so that the messages of several ranks stay apart.
    let _ = io::stderr().write_all(format!("error: {place}{}\n", lines.join("\n")).as_bytes());
    let status = if error.is::<WrongCall>() || purpose::blames_settings(&error) { 2 } else { 1 };
    ExitCode::from(error.downcast_ref().map_or(status, stop::Stopped::exit_status))
}

fn execute(cli: Cli, ranks: &Ranks) -> Result<()> {
    // The other ranks would only repeat its warnings.
    if ranks.is_first() || cli.verbose {
        logging::start(cli.verbose.then_some(tracing::Level::DEBUG))?;
    }
    let format = if cli.json { Format::Json } else { Format::Table };
    let report = match cli.command {
        Command::Demo(args) => demo::demo(&args, format),
        Command::Run(args) => run::run(&args),
        Command::Train(args) => train::train(&args, format, ranks),
        Command::Bench(args) => bench::bench(&args),
        Command::Inspect(args) => inspect::inspect(&args),
        Command::Profile(args) => profile::profile(&args),
        Command::Fit(args) => fit::fit(&args),
        Command::Export(args) => export::export(&args),
        Command::Completions { shell } => Ok(args::completions(shell)),
        Command::Devices => devices::list(),
        Command::Options { key } => options::list(key.as_deref()),
    }?;
    if ranks.is_first() { report.print(format) } else { Ok(()) }
}

/// The error with its causes. Most errors already quote theirs, which is then not repeated.
fn message(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

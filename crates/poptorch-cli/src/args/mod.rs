//! The command line, and the checks that need nothing but it.

mod session;
pub(crate) mod values;

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::Error;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use poptorch_train::Loss;

use self::session::SessionArgs;
use self::values::{fraction, seconds, shape};
use crate::data::{DataArgs, first_given};
use crate::optimizer::{OptimizerArgs, ScheduleArgs};
use crate::replica_groups::ReplicaGroupArgs;
use crate::report::Report;
use crate::report_files::ReportFiles;

/// Compiles an ONNX model, with its gradients and optimizer, into one program for this CPU.
#[derive(Parser)]
#[command(name = "poptorch", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print one JSON object in place of the table
    #[arg(long, global = true, help_heading = "Reporting")]
    pub(crate) json: bool,
    /// Trace options, the device and each compile phase. POPTORCH_LOG_LEVEL sets any level
    #[arg(long, global = true, help_heading = "Reporting")]
    pub(crate) verbose: bool,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
pub(crate) enum Command {
    /// Train a small convolutional net on the embedded digits, and print its test accuracy
    Demo(DemoArgs),
    /// Run a model, and save every output under its own name
    Run(RunArgs),
    /// Train a model, and save it with its new weights
    Train(Box<TrainArgs>),
    /// Time a step: training if --optimizer is given, else inference
    Bench(BenchArgs),
    /// List a model's inputs, outputs, ops and weights, and every obstacle to running or training it
    Inspect(ModelArgs),
    /// Estimate memory and cycles on an IPU: of a weight update if --optimizer is given, else of an inference
    Profile(ProfileArgs),
    /// Find the fewest IPUs that hold a model and the fastest plan on those, or a plan within the CPU's --max-memory
    Fit(FitArgs),
    /// Write a model for inference, with other weights or fixed shapes, or write its weights alone
    Export(ExportArgs),
    /// List the devices, and which IPUs are in use
    Devices,
    /// List the session options with their defaults
    Options {
        /// Describe only this option
        key: Option<String>,
    },
    /// Print the script by which a shell completes this command's flags
    Completions { shell: Shell },
}

pub(crate) fn completions(shell: Shell) -> Report {
    let (mut script, mut report) = (Vec::new(), Report::default());
    clap_complete::generate(shell, &mut Cli::command(), "poptorch", &mut script);
    let script = String::from_utf8_lossy(&script);
    report.key("script", &*script).note(script.trim_end());
    report
}

#[derive(Args)]
pub(crate) struct DemoArgs {
    /// Where to save the trained model. A name that ends in .safetensors gets its weights alone
    #[arg(long, value_name = "OUT.onnx")]
    pub(crate) save: Option<PathBuf>,
    /// Chooses the first weights, the held-back digits and the order of the rest
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) seed: u64,
    #[command(flatten)]
    pub(crate) session: SessionArgs,
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// Where to save the outputs. A name that ends in .csv or .tsv gets a table, with each row's likeliest class
    #[arg(long, value_name = "OUT.npz")]
    pub(crate) output: PathBuf,
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    #[command(flatten)]
    pub(crate) session: SessionArgs,
}

#[derive(Args)]
pub(crate) struct ExportArgs {
    /// Where to save the model. A name that ends in .safetensors gets its weights alone
    #[arg(long, value_name = "OUT.onnx")]
    pub(crate) output: PathBuf,
    /// Keep the file's own nodes, opset and metadata, and change only its weights and its training mode
    #[arg(long)]
    pub(crate) keep_nodes: bool,
    #[command(flatten)]
    pub(crate) model: ModelArgs,
}

#[derive(Args)]
pub(crate) struct TrainArgs {
    /// Where to save the trained model. A name that ends in .safetensors gets its weights alone
    #[arg(long, value_name = "OUT.onnx")]
    pub(crate) save: PathBuf,
    /// Where to save the trained weights as well
    #[arg(long, value_name = "OUT.safetensors")]
    pub(crate) save_weights: Option<PathBuf>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    pub(crate) epochs: Option<NonZeroU64>,
    /// Weight updates, in place of --epochs
    #[arg(long, value_name = "N")]
    pub(crate) steps: Option<NonZeroU64>,
    /// Visit the rows in their stored order
    #[arg(long)]
    pub(crate) no_shuffle: bool,
    /// Chooses the order of the rows, which are held back, and what dropout drops
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) seed: u64,
    /// Hold back this share of the rows, and score them after each epoch
    #[arg(long, value_name = "FRACTION", value_parser = fraction, allow_negative_numbers = true)]
    pub(crate) validate: Option<f64>,
    /// Train f16 and bf16 tensors in their own types [default: in f32, rounded when they are saved]
    #[arg(long)]
    pub(crate) keep_half: bool,
    /// Recompute activations and cut the batches as needed for the whole process to take no more than this, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::size)]
    pub(crate) max_memory: Option<u64>,
    /// Write one line of JSON for each weight update
    #[arg(long, value_name = "FILE")]
    pub(crate) log: Option<PathBuf>,
    /// Draw the loss and the validation scores on a page that works offline
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
    /// Keep in this file all that is needed to go on after a crash, Ctrl-C or SIGTERM
    #[arg(long, value_name = "FILE")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// Weight updates between checkpoints [default: those of an epoch]
    #[arg(long, value_name = "STEPS", requires = "checkpoint")]
    pub(crate) checkpoint_every: Option<NonZeroU64>,
    /// Go on from the checkpoint, if there is one, up to the same total of steps
    #[arg(long, requires = "checkpoint")]
    pub(crate) resume: bool,
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    #[command(flatten)]
    pub(crate) training: TrainingArgs,
    #[command(flatten)]
    pub(crate) schedule: ScheduleArgs,
    #[command(flatten)]
    pub(crate) replica_groups: ReplicaGroupArgs,
    #[command(flatten)]
    pub(crate) session: SessionArgs,
}

#[derive(Args)]
pub(crate) struct BenchArgs {
    /// Time steps for this long, and at least three of them
    #[arg(long, default_value_t = 1.0, value_parser = seconds, allow_negative_numbers = true)]
    pub(crate) seconds: f64,
    /// Time this many steps, in place of --seconds
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    pub(crate) steps: Option<NonZeroUsize>,
    /// List where the time goes
    #[arg(long)]
    pub(crate) per_op: bool,
    /// Chooses the data that is made up
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) seed: u64,
    #[command(flatten)]
    pub(crate) files: ReportFiles,
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    #[command(flatten)]
    pub(crate) training: TrainingArgs,
    #[command(flatten)]
    pub(crate) session: SessionArgs,
}

#[derive(Args)]
pub(crate) struct ProfileArgs {
    /// Keep inputs and outputs on the tiles, so that nothing is streamed to or from the host
    #[arg(long)]
    pub(crate) synthetic_data: bool,
    #[command(flatten)]
    pub(crate) files: ReportFiles,
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    #[command(flatten)]
    pub(crate) training: TrainingArgs,
    #[command(flatten)]
    pub(crate) session: SessionArgs,
}

#[derive(Args)]
pub(crate) struct FitArgs {
    /// Write the plan as a file for --options
    #[arg(long, value_name = "FILE")]
    pub(crate) save_options: Option<PathBuf>,
    /// Plan for the CPU, on which the whole process is to take no more than this, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::size, conflicts_with_all = ["ipus", "tiles", "ipu_version", "synthetic_data", "html", "trace", "dot"])]
    pub(crate) max_memory: Option<u64>,
    /// Stop improving a plan that fits after this long
    #[arg(long, default_value_t = 40.0, value_parser = seconds, allow_negative_numbers = true)]
    pub(crate) seconds: f64,
    #[command(flatten)]
    pub(crate) profile: ProfileArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub(crate) struct ModelArgs {
    /// An ONNX file
    #[arg(value_name = "MODEL", help_heading = "Arguments")]
    pub(crate) path: PathBuf,
    /// Use these weights in place of the model's own: a file, the index of its shards, or their folder
    #[arg(long, value_name = "FILE.safetensors")]
    pub(crate) weights: Option<PathBuf>,
    /// Let --weights lack some, which then keep the model's values
    #[arg(long, requires = "weights")]
    pub(crate) partial_weights: bool,
    /// Data for an input: npy, npz, CSV, IDX, or a folder of images. A lone file feeds the only input, or is keyed by
    /// input name
    #[arg(long = "input", value_name = "[NAME=]FILE")]
    pub(crate) inputs: Vec<String>,
    /// Fix an input's open dimensions. The first is the batch size
    #[arg(long = "shape", value_name = "NAME=1,3,224,224", value_parser = shape)]
    pub(crate) shapes: Vec<(String, Vec<usize>)>,
    /// Rows in each batch, per replica and micro-batch [default: the model's own, if that is fixed]
    #[arg(long, value_name = "N")]
    pub(crate) batch_size: Option<NonZeroUsize>,
    /// The batch size that is built into a model whose inputs leave it open. It is then taken out where needed
    #[arg(long, value_name = "N")]
    pub(crate) exported_batch: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) data: DataArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub(crate) struct TrainingArgs {
    /// Targets: a file, or an array or column of a file given to --input [default: an image folder's classes]
    #[arg(long, value_name = "FILE|NAME", allow_negative_numbers = true)]
    pub(crate) labels: Option<String>,
    /// Take a column of labels as the names of classes, even where they look like numbers
    #[arg(long, requires = "labels")]
    pub(crate) text_labels: bool,
    /// cross-entropy, nll, bce, mse, l1 or output:NAME [default: cross-entropy for whole-number or text labels, else mse]
    #[arg(long)]
    pub(crate) loss: Option<Loss>,
    /// Batches whose gradients go into one weight update [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) accumulate: Option<NonZeroUsize>,
    /// Leave alone the weights whose names match. * stands for any text, and ? for one character
    #[arg(long, value_name = "GLOB")]
    pub(crate) freeze: Vec<String>,
    #[command(flatten)]
    pub(crate) optimizer: OptimizerArgs,
}

impl ModelArgs {
    /// The model's file, and that of any other weights.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [self.path.as_path()].into_iter().chain(self.weights.as_deref())
    }
}

impl TrainingArgs {
    /// One of the flags that were given, if any was.
    pub(crate) fn any_given(&self) -> Option<&'static str> {
        let flags = [
            ("--labels", self.labels.is_some()),
            ("--loss", self.loss.is_some()),
            ("--accumulate", self.accumulate.is_some()),
            ("--freeze", !self.freeze.is_empty()),
        ];
        first_given(flags).or(self.optimizer.any_given())
    }
}

/// A mistake in the command line, which exits with status 2.
#[derive(Debug)]
pub(crate) struct WrongCall(String);

pub(crate) fn wrong_call(message: impl ToString) -> Error {
    WrongCall(message.to_string()).into()
}

impl fmt::Display for WrongCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongCall {}

//! The training loop: losses, epochs, learning-rate schedules, validation and checkpoints, on one rank or many.
//!
//! Start at [`Training`], which checks a model against its data and compiles a [`Trainer`]. This crate drives a
//! session, and knows nothing of terminals, launchers or how a step is computed. Warnings are `tracing` events.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use poptorch_compiler::{Builder, DType, Dim, Sgd, Tensor};
//! use poptorch_data::Dataset;
//! use poptorch_train::{Length, Training};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [Dim::open("batch"), 1.into()])?;
//! let y = g.linear("line", x, 1, 1)?;
//! g.output("y", y)?;
//!
//! let inputs = Dataset::new([("x", Tensor::new([3, 1], &[-1.0_f32, 0.0, 1.0])?)])?;
//! let targets = Tensor::new([3], &[1.0_f32, 3.0, 5.0])?;
//! let mut trainer = Training::new(g.finish(), inputs).labels(targets).optimizer(Sgd::new(0.3)).prepare()?;
//! let last = trainer.run(Length::Epochs(40), |_| ControlFlow::Continue(()))?;
//! assert!(last.is_some_and(|epoch| epoch.loss < 1e-6));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod accumulation;
mod batch;
mod checkpoint;
mod classes;
mod ending;
mod error;
mod facts;
mod finite;
mod labels;
mod loss;
mod objective;
mod ranks;
mod reach;
mod schedule;
mod score;
mod trainer;
mod training;

pub use batch::{fix_batch, fixed_batch_size, open_batch};
pub use checkpoint::{CheckpointProblem, Checkpoints};
pub use classes::ends_in_linear_layer;
pub use ending::ends_in_sigmoid;
pub use error::{LabelProblem, TrainError};
pub use loss::Loss;
pub use reach::Reach;
pub use schedule::Schedule;
pub use score::Score;
pub use trainer::{Epoch, Event, Length, Step, Trainer};
pub use training::{RowOrder, Training};

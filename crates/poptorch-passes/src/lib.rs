//! Graph to graph: from a model to the scheduled primitives of one step.
//!
//! Start at [`Pipeline`], whose `run` lists the passes in order. This crate decides what is computed, in which
//! order and on which IPU, never how, so it may not depend on layouts in memory, kernels, the engine or devices.
//!
//! ```
//! use poptorch_ir::{Builder, Dim};
//! use poptorch_optim::Sgd;
//! use poptorch_passes::Pipeline;
//! use poptorch_tensor::{DType, TensorType};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [Dim::open("batch"), 4.into()])?;
//! let target = g.input("target", DType::F32, [Dim::open("batch"), 2.into()])?;
//! let y = g.linear("fc", x, 4, 2)?;
//! let loss = g.mse(y, target)?;
//! g.set_loss(loss)?;
//!
//! let inputs = [("x", TensorType::new(DType::F32, [8, 4])), ("target", TensorType::new(DType::F32, [8, 2]))];
//! let step = Pipeline::training(&Sgd::new(0.1).into()).run(g.graph(), &inputs)?;
//! assert_eq!(step.updates().len(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod accumulate;
mod anchors;
mod autodiff;
mod batch_norm;
mod checkpoints;
mod common;
mod dead;
mod defer;
mod error;
mod float_checks;
mod fold;
mod fuse;
mod halves;
mod integers;
mod loss_scale;
mod order;
mod partials;
mod pipeline;
mod pool_grad;
mod precision;
mod query;
mod recompute;
mod reshapes;
mod schedule;
mod serialise;
mod spread;
mod stochastic;
mod sums;
#[cfg(test)]
mod testing;
mod views;
mod watch;
mod widen;

pub use accumulate::Accumulation;
pub use anchors::Anchored;
pub use error::PassError;
pub use halves::Halves;
pub use pipeline::Pipeline;
pub use precision::Precision;
pub use serialise::{BatchSlices, Serialiser};
pub use spread::PlacementError;
pub use spread::layers::Layer;
pub use watch::Stage;

//! Optimizers: their settings, the state that they keep, and the update that they add to a graph.
//!
//! Start at [`Sgd`] or [`AdamW`], which convert to an [`Optimizer`]. Defaults and arithmetic are those of
//! `torch.optim`. This crate is handed gradients and only describes the update, so it may not depend on autodiff,
//! kernels or devices.
//!
//! For a weight `w`, the momentum or first moment is the state `Accl1___w`, the second moment is `Accl2___w`, and the
//! number of steps taken is `Step___w`. Moments have the weight's type, but are `f32` for a 16-bit weight, in whose
//! own type they would underflow.
//!
//! ```
//! use poptorch_ir::Builder;
//! use poptorch_optim::{Optimizer, Sgd};
//! use poptorch_tensor::Tensor;
//!
//! let mut g = Builder::new();
//! let w = g.weight("w", Tensor::new([2], &[1.0_f32, 2.0])?)?;
//! let gradient = g.constant(Tensor::new([2], &[4.0_f32, -2.0])?);
//! Optimizer::from(Sgd::new(0.25)).update(&mut g, &[(w, gradient)])?;
//!
//! let step = g.finish().evaluate(&[])?;
//! assert_eq!(step.updates[0].1.values::<f32>()?, [0.0, 2.5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod adamw;
mod error;
mod optimizer;
mod sgd;
mod update;

pub use adamw::AdamW;
pub use error::OptimizerError;
pub use optimizer::{LEARNING_RATE, Optimizer};
pub use sgd::Sgd;

//! Optimizers: their settings, the state that they keep, and the update that they add to a graph.
//!
//! Start at [`Sgd`], [`Adam`], [`AdamW`], [`Lamb`] or [`RmsProp`], which convert to an [`Optimizer`]. Defaults and
//! arithmetic are those of `torch.optim`. This crate is handed gradients and only describes the update, so it may not
//! depend on autodiff, kernels or devices.
//!
//! ```
//! use poptorch_ir::Builder;
//! use poptorch_optim::{Optimizer, ParameterGroup, Sgd};
//! use poptorch_tensor::Tensor;
//!
//! let mut g = Builder::new();
//! let w = g.weight("w", Tensor::new([2], &[1.0_f32, 2.0])?)?;
//! let b = g.weight("b", Tensor::new([2], &[1.0_f32, 2.0])?)?;
//! let gradient = g.constant(Tensor::new([2], &[4.0_f32, -2.0])?);
//! let sgd = Sgd::new(0.25).group(ParameterGroup::new(["b"]).learning_rate(0.5));
//! Optimizer::from(sgd).update(&mut g, &[(w, gradient), (b, gradient)])?;
//!
//! let step = g.finish().evaluate(&[])?;
//! assert_eq!(step.updates[0].1.values::<f32>()?, [0.0, 2.5]);
//! assert_eq!(step.updates[1].1.values::<f32>()?, [-1.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod adam;
mod attribute;
mod builders;
mod coefficient;
mod emit;
mod error;
mod group;
mod kind;
mod optimizer;
mod replace;
mod rmsprop;
mod scaling;
mod settings;
mod sgd;
mod state;
mod step;
mod update;

pub use attribute::Attribute;
pub use builders::{Adam, AdamW, Lamb, RmsProp, Sgd};
pub use error::OptimizerError;
pub use group::ParameterGroup;
pub use kind::OptimizerType;
pub use optimizer::Optimizer;
pub use scaling::{AutomaticLossScaling, LossScale, TrackedGradients};

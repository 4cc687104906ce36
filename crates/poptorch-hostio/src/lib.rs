//! The tensors that pass between the host and a running program.
//!
//! [`StepIo`] lends a step its inputs, [`Outputs`] holds what it gives back, and [`Weights`] carries a model's state in
//! and out. This crate knows tensors by name alone, and nothing of graphs or programs.
//!
//! ```
//! use poptorch_hostio::StepIo;
//! use poptorch_tensor::{Tensor, TensorView};
//!
//! let pixels = [0.0_f32; 128];
//! let labels = Tensor::new([2], &[3_i64, 7])?;
//! let io = StepIo::new().input("pixels", TensorView::new(&[2, 64], &pixels)?).input("labels", &labels);
//! assert_eq!(io.get("pixels").map(|pixels| pixels.shape()), Some(&[2, 64][..]));
//! # Ok::<(), poptorch_tensor::TensorError>(())
//! ```
#![forbid(unsafe_code)]

mod named;
mod step;

pub use named::{Outputs, Weights};
pub use step::StepIo;

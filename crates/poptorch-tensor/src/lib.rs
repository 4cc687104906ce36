//! Element types, shapes and aligned host tensors.
//!
//! This crate holds data and knows nothing of what is computed from it.
//!
//! ```
//! use poptorch_tensor::{DType, Tensor};
//!
//! let pixels = Tensor::new([2, 2], &[0_u8, 64, 128, 255])?;
//! let floats = pixels.cast(DType::F32)?;
//! assert_eq!(floats.ty().to_string(), "f32[2,2]");
//! assert_eq!(floats.values::<f32>()?, [0.0, 64.0, 128.0, 255.0]);
//! # Ok::<(), poptorch_tensor::TensorError>(())
//! ```
#![forbid(unsafe_code)]

mod dtype;
mod error;
mod scalar;
mod shape;
mod storage;
mod tensor;
mod view;

pub use dtype::{DType, Element};
pub use error::TensorError;
pub use half::{bf16, f16};
pub use scalar::Scalar;
pub use shape::{Shape, TensorType};
pub use tensor::Tensor;
pub use view::{TensorView, TensorViewMut};

//! Users' data: NumPy and safetensors files, whole-or-nothing writes, and datasets in batches.
//!
//! This crate knows nothing of models or of what is computed from the data.
//!
//! ```
//! use poptorch_data::{Contents, Dataset, Order, read_tensors, write_npz};
//! use poptorch_tensor::Tensor;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("points.npz");
//! let x = Tensor::new([3, 2], &[0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0])?;
//! let y = Tensor::new([3], &[0_i64, 1, 0])?;
//! write_npz(&path, [("x", &x), ("y", &y)])?;
//!
//! let Contents::Named(tensors) = read_tensors(&path)? else { panic!("an .npz file has names") };
//! let dataset = Dataset::new(tensors)?;
//! let batches = dataset.batches(2, Order::Shuffled { seed: 7, epoch: 0 })?;
//! assert_eq!(batches.map(|batch| batch.rows()).collect::<Vec<_>>(), [2, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod atomic;
mod container;
mod dataset;
mod error;
mod matching;
mod npy;
mod npz;
mod read;
mod safetensors;
mod shuffle;

pub use atomic::{check_writable, write_atomically};
pub use container::{Container, ContainerProblem};
pub use dataset::{Batches, Dataset, Order};
pub use error::{DataError, FileProblem};
pub use matching::{Mismatch, match_tensors};
pub use npy::write_npy;
pub use npz::write_npz;
pub use read::{Contents, read_tensors};
pub use safetensors::{read_safetensors, write_safetensors};

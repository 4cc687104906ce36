//! Users' data: arrays, tables and images, whole-or-nothing writes, and datasets in batches.
//!
//! This crate knows nothing of models or of what is computed from the data. Tables and images, and `DataFile`, which
//! opens any format, come with the default feature `loaders`.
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
//! assert_eq!(batches.map(|batch| batch.unwrap().rows()).collect::<Vec<_>>(), [2, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod ahead;
mod atomic;
mod container;
mod convert;
#[cfg(feature = "loaders")]
mod data_file;
mod dataset;
mod error;
mod format;
mod idx;
#[cfg(feature = "loaders")]
mod images;
#[cfg(feature = "loaders")]
mod labels;
mod matching;
mod npy;
mod npz;
mod read;
mod rows;
mod safetensors;
mod shards;
mod shuffle;
mod source;
mod stored;
#[cfg(feature = "loaders")]
mod table;

pub use ahead::load_ahead;
pub use atomic::{check_writable, write_atomically};
pub use container::{Container, ContainerProblem};
pub use convert::Scaling;
#[cfg(feature = "loaders")]
pub use data_file::DataFile;
pub use dataset::{Batch, Batches, Dataset, Order};
pub use error::{DataError, FileProblem, TableProblem};
#[cfg(feature = "loaders")]
pub use images::{Framing, Images};
#[cfg(feature = "loaders")]
pub use labels::Labels;
pub use matching::{Mismatch, match_tensors};
pub use npy::write_npy;
pub use npz::write_npz;
pub use read::{Contents, read_rows, read_tensors};
pub use rows::Rows;
pub use safetensors::write_safetensors;
pub use shards::{read_safetensors, read_weights};
#[cfg(feature = "loaders")]
pub use table::{Column, Decimal, Header, Table, TableHints, write_csv};

//! ONNX files to graphs, and trained weights back.
//!
//! Start at [`OnnxModel`]. This is the only crate that knows opsets; it knows nothing of how a graph is run or trained.
//!
//! ```
//! use poptorch_onnx::OnnxModel;
//! use poptorch_tensor::Tensor;
//!
//! # let folder = tempfile::tempdir()?;
//! # let (path, trained) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scale.onnx"), folder.path().join("new.onnx"));
//! // The model is `y = x * w`.
//! let model = OnnxModel::open(path)?;
//! model.save(&trained, [("w", &Tensor::new([2], &[3.0_f32, 4.0])?)])?;
//!
//! let graph = OnnxModel::open(&trained)?.graph()?;
//! let results = graph.evaluate(&[("x", Tensor::new([1, 2], &[1.0_f32, 2.0])?)])?;
//! assert_eq!(results.outputs[0].1.values::<f32>()?, [3.0, 8.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod arrange;
mod body;
mod error;
mod export;
mod external;
mod functions;
mod import;
mod later;
mod limits;
mod load;
mod lossless;
mod model;
mod node;
mod ops;
mod proto;
mod save;
mod scope;
mod source;
mod sparse;
mod spelt_out;
mod state_dict;
mod stored;
mod summary;
mod template;
mod tensor;
#[cfg(test)]
mod tests;
mod weights;
mod widen;

pub use error::{ModelProblem, OnnxError, Unsupported};
pub use export::Export;
pub use model::OnnxModel;
pub use state_dict::{Coverage, StateDict};
pub use summary::{Declared, ModelSummary};
pub use template::ModelTemplate;

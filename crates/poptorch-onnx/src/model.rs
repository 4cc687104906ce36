use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use poptorch_ir::Graph;
use poptorch_tensor::Tensor;

use crate::error::{OnnxError, Result};
use crate::lossless::Lossless;
use crate::proto::{ModelProto, lookup};
use crate::state_dict::{Coverage, StateDict};
use crate::weights::Weights;
use crate::{ModelSummary, ModelTemplate, import, load, save, widen};

/// An ONNX file in memory, with its external data. The graphs that it gives share its weights.
#[derive(Clone)]
pub struct OnnxModel {
    path: PathBuf,
    data_files: Vec<PathBuf>,
    pub(crate) proto: Lossless<ModelProto>,
    weights: Weights,
    /// Some take an import to find, so they wait until they are asked for.
    warnings: OnceLock<Vec<String>>,
}

impl OnnxModel {
    /// Reads the model at `path` and any data files beside it. None of them is read again.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OnnxError> {
        let path = path.as_ref();
        let (mut proto, data_files) = load::load(path).map_err(|problem| OnnxError::loading(path, problem))?;
        crate::arrange::arrange(&mut proto).map_err(|problem| OnnxError::loading(path, problem))?;
        let weights = Weights::choose(&mut proto);
        Ok(Self { path: path.into(), data_files, proto, weights, warnings: OnceLock::new() })
    }

    /// The files beside the model that hold its tensors, in no particular order. Writing over one would break it.
    pub fn data_files(&self) -> impl Iterator<Item = &Path> {
        self.data_files.iter().map(PathBuf::as_path)
    }

    /// The text that the model's `metadata_props` hold under `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        lookup(&self.proto.metadata_props, key)
    }

    /// Sets that text, which is then saved with the model.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.proto.set_metadata(key, value);
    }

    /// Its inputs, outputs, ops and weights, even if it cannot be imported.
    pub fn summary(&self) -> ModelSummary {
        ModelSummary::of(&self.proto, &self.weights)
    }

    /// The model as a graph, with its open dimensions kept and its trainable weights chosen.
    ///
    /// If it uses ops, attributes or types that are not supported, the error lists them all.
    pub fn graph(&self) -> Result<Graph, OnnxError> {
        import::import(&self.proto, &self.weights).map_err(|problem| OnnxError::loading(&self.path, problem))
    }

    /// The graph of the model as [`save`](Self::save) writes it: its batch norms and dropouts act as in training only
    /// in a training step, even if the file was exported in training mode. Use it to train and validate.
    pub fn graph_for_training(&self) -> Result<Graph, OnnxError> {
        let mut proto = self.proto.clone();
        save::leave_training_mode(proto.main_mut());
        import::import(&proto, &self.weights).map_err(|problem| OnnxError::loading(&self.path, problem))
    }

    /// As [`graph_for_training`](Self::graph_for_training), with `f32` in place of `f16` and `bf16` throughout, inputs
    /// included. Gradients and updates that 16 bits would lose then survive. [`save`](Self::save) rounds the weights.
    pub fn graph_for_training_in_f32(&self) -> Result<Graph, OnnxError> {
        let mut wide = self.clone();
        widen::widen(&mut wide.proto).map_err(|problem| OnnxError::loading(&self.path, problem))?;
        wide.graph_for_training()
    }

    /// The ways in which training this file may differ from training the model that it was exported from, each with
    /// its cure. Show them to whoever trains it; they do not concern inference.
    pub fn training_warnings(&self) -> impl Iterator<Item = &str> {
        let warnings = self.warnings.get_or_init(|| {
            let imported = import::import_with_statistics(&self.proto, &self.weights);
            self.weights.warnings(&imported.map(|(_, statistics)| statistics).unwrap_or_default())
        });
        warnings.iter().map(String::as_str)
    }

    /// The initializers that the file also lists as inputs. Its graphs do not have them as inputs.
    pub fn initialised_inputs(&self) -> impl Iterator<Item = &str> {
        let graph = self.proto.main();
        let stored: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
        graph.input.iter().map(|input| input.name()).filter(move |name| stored.contains(name))
    }

    /// Writes the model to `path`, in inference mode, with `weights` replacing the weights and buffers so named.
    /// One of `f32` is rounded if the model holds it in 16 bits.
    ///
    /// The file is written whole or not at all, and may be the one that was opened. A model too large for one file
    /// keeps its tensors in a new `.data` file beside it.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<(), OnnxError> {
        save::save(self.proto.clone(), path.as_ref(), None, weights)
    }

    /// Replaces its weights and buffers by those of a `.safetensors` file, or of the shards that an index lists,
    /// converted to its own float types. Returns a warning for each name that was changed or left out; show them. After an error nothing has changed.
    ///
    /// The file may have tensors that the model has no use for, and a tied one under any of its names. If no name
    /// matches, a prefix such as `model.` may differ.
    pub fn load_weights(&mut self, path: impl AsRef<Path>, coverage: Coverage) -> Result<Vec<String>, OnnxError> {
        self.state_dict().load(self.proto.main_mut(), path.as_ref(), coverage)
    }

    /// What is needed to save a session's weights as a `.safetensors` file that PyTorch's `load_state_dict` takes.
    pub fn state_dict(&self) -> StateDict {
        StateDict::of(self.proto.main(), &self.weights)
    }

    /// Lets go of the weights and buffers that `names` lists. A session that trains a graph of this model copies each
    /// weight that the model still holds.
    pub fn without_weights<'a>(self, names: impl IntoIterator<Item = &'a str>) -> ModelTemplate {
        ModelTemplate::new(self.proto, &names.into_iter().collect())
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxModel").field("path", &self.path).finish_non_exhaustive()
    }
}

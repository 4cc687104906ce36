use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use poptorch_ir::Graph;
use poptorch_tensor::Tensor;
use prost::Message;
use prost::bytes::Bytes;

use crate::error::{ModelProblem, OnnxError, Result};
use crate::lossless::Lossless;
use crate::proto::ModelProto;
use crate::weights::Weights;
use crate::{external, import, save};

/// An ONNX file in memory, with its external data.
#[derive(Clone)]
pub struct OnnxModel {
    path: PathBuf,
    data_files: Vec<PathBuf>,
    pub(crate) proto: Lossless<ModelProto>,
    weights: Weights,
}

impl OnnxModel {
    /// Reads the model at `path` and any data files beside it. None of them is read again.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OnnxError> {
        let path = path.as_ref();
        let (mut proto, data_files) = read(path).map_err(|problem| OnnxError::loading(path, problem))?;
        let weights = Weights::choose(&mut proto);
        Ok(Self { path: path.into(), data_files, proto, weights })
    }

    /// The files beside the model that hold its tensors, in no particular order. Writing over one would break it.
    pub fn data_files(&self) -> impl Iterator<Item = &Path> {
        self.data_files.iter().map(PathBuf::as_path)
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

    /// The ways in which training this file may differ from training the model that it was exported from, each with
    /// its cure. Show them to whoever trains it; they do not concern inference.
    pub fn training_warnings(&self) -> impl Iterator<Item = &str> {
        self.weights.warnings.iter().map(String::as_str)
    }

    /// Writes the model to `path`, in inference mode, with `weights` replacing the weights and buffers so named.
    ///
    /// The file is written whole or not at all, and may be the one that was opened. A model too large for one file
    /// keeps its tensors in a new `.data` file beside it.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<(), OnnxError> {
        let (path, mut proto) = (path.as_ref(), self.proto.clone());
        save::replace_weights(proto.main_mut(), weights).map_err(|problem| OnnxError::saving(path, problem))?;
        save::leave_training_mode(proto.main_mut());
        save::write(proto, path, save::PROTOBUF_LIMIT)
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxModel").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Files that are mistaken for models: how each starts, what it is, and the cure.
const LOOKALIKES: [(&[u8], &str, &str); 6] = [
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", "export the model with `torch.onnx.export`"),
    (b"\x80\x02", "a Python pickle", "export the model with `torch.onnx.export`"),
    (b"\x93NUMPY", "a NumPy array", "give the path of the .onnx file"),
    (b"\x1f\x8b", "a gzip archive", "unpack it first"),
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the model with `git lfs pull`"),
    (b"<!", "a web page", "download the model's raw file"),
];

fn read(path: &Path) -> Result<(Lossless<ModelProto>, Vec<PathBuf>)> {
    let bytes = Bytes::from(fs::read(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ModelProblem::Missing,
        _ if path.is_dir() => ModelProblem::Folder,
        _ => ModelProblem::Io(error),
    })?);
    if bytes.is_empty() {
        return Err(ModelProblem::Empty);
    }
    let mut proto = decode(bytes.clone()).map_err(|detail| {
        match LOOKALIKES.iter().find(|(start, ..)| bytes.starts_with(start)) {
            Some(&(_, found, cure)) => ModelProblem::Foreign { found, cure },
            None => ModelProblem::Damaged { detail: detail.into() },
        }
    })?;
    let data_files = external::read_into(&mut proto, path)?;
    Ok((proto, data_files))
}

fn decode(bytes: Bytes) -> Result<Lossless<ModelProto>, &'static str> {
    let proto = Lossless::<ModelProto>::decode(bytes).map_err(|_| "it does not parse")?;
    // A file cut between two fields still parses.
    match (&proto.graph, &proto.opset_import[..]) {
        (None, _) => Err("it holds no graph"),
        (_, []) => Err("it names no opset"),
        _ => Ok(proto),
    }
}

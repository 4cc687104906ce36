use std::path::{Path, PathBuf};
use std::{fmt, io};

use poptorch_data::DataError;
use poptorch_ir::GraphError;
use poptorch_tensor::{DType, TensorError, TensorType};

/// Why a model could not be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OnnxError {
    #[error("cannot load `{}`: {problem}", path.display())]
    Load { path: PathBuf, problem: Box<ModelProblem> },
    #[error("cannot save `{}`: {problem}", path.display())]
    Save { path: PathBuf, problem: Box<ModelProblem> },
    #[error(transparent)]
    Write(#[from] DataError),
}

impl OnnxError {
    pub(crate) fn loading(path: &Path, problem: ModelProblem) -> Self {
        Self::Load { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn saving(path: &Path, problem: ModelProblem) -> Self {
        Self::Save { path: path.into(), problem: problem.into() }
    }
}

/// What is wrong with the model that an [`OnnxError`] names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ModelProblem {
    #[error("there is no such file; check the path")]
    Missing,
    #[error("the path names a folder; give the path of the .onnx file")]
    Folder,
    #[error("{0}; check the path and the file's permissions")]
    Io(io::Error),
    #[error("the file is empty; export or copy it again")]
    Empty,
    #[error("it is {found}, not an ONNX model; {cure}")]
    Foreign { found: &'static str, cure: &'static str },
    #[error("it is cut short, damaged or not an ONNX model ({detail}); export or copy it again")]
    Damaged { detail: String },
    #[error("it has over {most} {what}, which is the limit; if the file is sound, export the model in parts")]
    Limit { what: &'static str, most: usize },
    #[error("it is not valid ONNX: {detail}; export it again, and check it with `onnx.checker`")]
    Invalid { detail: String },
    #[error(
        "its weights are in `{}`, which cannot be read: {error}; copy that file along with the model", file.display()
    )]
    DataUnreadable { file: PathBuf, error: io::Error },
    #[error(
        "`{}` is cut short: it has {found} bytes but `{tensor}` ends at byte {needed}; copy it again", file.display()
    )]
    DataShort { file: PathBuf, tensor: String, needed: usize, found: usize },
    #[error(
        "the data of `{tensor}` is at `{location}`, outside the model's folder; save the model with its data beside it"
    )]
    DataOutside { tensor: String, location: String },
    #[error("its weights cannot go to `{}`; name another file in the model's folder", file.display())]
    DataDestination { file: PathBuf },
    #[error("it uses opset {found}; export it with an `opset_version` from {oldest} to {newest}")]
    Opset { found: i64, oldest: i64, newest: i64 },
    #[error("input `{name}` does not say how many axes it has; give it a shape, whose sizes may stay open")]
    UnknownRank { name: String },
    #[error(
        "it uses what is not supported; export the model without the following:{}",
        .0.iter().map(|each| format!("\n  {each}")).collect::<String>()
    )]
    Unsupported(Vec<Unsupported>),
    #[error("the model has no weight or buffer named `{name}`; save only the state of the graph that it gave")]
    UnknownWeight { name: String },
    #[error("`{name}` is {found} but the model holds {expected}; give a tensor of that type")]
    WeightType { name: String, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("`{name}` was not given, and the template does not hold it; give all of the session's weights")]
    MissingWeight { name: String },
    #[error("`{name}` has values too large for {dtype}, in which the model holds it; lower the learning rate")]
    WeightRange { name: String, dtype: DType },
    #[error(
        "its tensors are not the model's; give this model's own, and export it with `optimize=False` so that its \
         weights keep their names; if it rightly lacks some, ask for a partial load (--partial-weights):{0}"
    )]
    Mismatch(Box<poptorch_data::Mismatch>),
    #[error("the graph has no outputs; mark the tensors that the file is to give with `Builder::output`")]
    NoOutputs,
    #[error("output `{name}` has the name of an input or a weight, and ONNX has one name for one tensor; rename it")]
    OutputName { name: String },
    #[error("{op} can be exported only for fixed shapes; specialise the graph first")]
    NeedsFixedShapes { op: String },
    #[error("none of the sizes tried for its open dimensions fits ({problem}); specialise the graph first")]
    NoSampleSizes { problem: GraphError },
    #[error("{op} cannot be exported, as {reason}")]
    Inexpressible { op: String, reason: &'static str },
    #[error(transparent)]
    Graph(#[from] GraphError),
}

impl ModelProblem {
    pub(crate) fn invalid(detail: impl Into<String>) -> Self {
        Self::Invalid { detail: detail.into() }
    }

    /// A feature of one node or tensor, which `place` names.
    pub(crate) fn unsupported(feature: impl Into<String>, place: &str) -> Self {
        Self::Unsupported(vec![Unsupported::once(feature.into(), place)])
    }
}

impl From<TensorError> for ModelProblem {
    fn from(error: TensorError) -> Self {
        Self::Graph(error.into())
    }
}

/// An op, attribute or type that a model uses and the importer does not implement.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsupported {
    /// What it is, such as `op LSTM`.
    pub feature: String,
    /// How often it occurs.
    pub count: usize,
    /// The nodes or tensors where it does, up to the first 20.
    pub places: Vec<String>,
}

impl Unsupported {
    pub(crate) fn once(feature: String, place: &str) -> Self {
        Self { feature, count: 1, places: vec![place.into()] }
    }

    /// Takes in more occurrences of the same feature.
    pub(crate) fn add(&mut self, more: Self) {
        const MOST_PLACES: usize = 20;
        self.count += more.count;
        self.places.extend(more.places);
        self.places.truncate(MOST_PLACES);
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (feature, places) = (&self.feature, self.places.join("`, `"));
        match (self.count, self.count.saturating_sub(self.places.len())) {
            (1, _) => write!(f, "{feature}: once, at `{places}`"),
            (count, 0) => write!(f, "{feature}: {count} times, at `{places}`"),
            (count, more) => write!(f, "{feature}: {count} times, at `{places}` and {more} more"),
        }
    }
}

pub(crate) type Result<T, E = ModelProblem> = std::result::Result<T, E>;

use std::io;
use std::path::{Path, PathBuf};

use poptorch_tensor::{DType, TensorError};

use crate::Mismatch;

/// Why a file could not be read or written, or a dataset made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum DataError {
    #[error("cannot read `{}`: {problem}", path.display())]
    Read { path: PathBuf, problem: FileProblem },
    #[error("cannot write `{}`: {problem}", path.display())]
    Write { path: PathBuf, problem: FileProblem },
    #[error("`{}` does not fit the model; give this model's own weights, or rename them:{mismatch}", path.display())]
    Mismatch { path: PathBuf, mismatch: Box<Mismatch> },
    #[error("the dataset holds no data; give it at least one tensor that is not empty")]
    NoData,
    #[error("two tensors are named `{name}`; give each once")]
    DuplicateName { name: String },
    #[error("`{name}` is a scalar, which has no rows; give it a first axis with one entry per example")]
    NoRowAxis { name: String },
    #[error(
        "`{first}` has {first_rows} rows but `{other}` has {other_rows}; \
         every tensor needs one entry per example along its first axis"
    )]
    RowCounts { first: String, first_rows: usize, other: String, other_rows: usize },
    #[error("cannot hold back a fraction of {fraction}; choose one above 0 and below 1, such as 0.2")]
    Fraction { fraction: f64 },
    #[error(
        "holding back {fraction} of {rows} rows leaves one part empty; choose a fraction nearer 0.5 or give more rows"
    )]
    EmptySplit { fraction: f64, rows: usize },
    #[error("the batch size is 0; choose 1 or more")]
    ZeroBatchSize,
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl DataError {
    pub(crate) fn writing(path: &Path, problem: FileProblem) -> Self {
        Self::Write { path: path.into(), problem }
    }
}

/// What is wrong with the file that a [`DataError`] names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum FileProblem {
    #[error("there is no such file; check the path")]
    Missing,
    #[error("the folder `{}` does not exist; create it or choose another path", folder.display())]
    MissingFolder { folder: PathBuf },
    #[error("the path names a folder; give the path of a file")]
    Folder,
    #[error("the file is read-only; make it writable or choose another path")]
    ReadOnly,
    #[error("the file is empty; save or copy it again")]
    Empty,
    #[error("it is not a NumPy .npy or .npz file; save the data with `numpy.save` or `numpy.savez`")]
    Foreign,
    #[error("it is not a safetensors file; {cure}")]
    NotSafetensors { cure: &'static str },
    #[error("it is cut short: the header promises {expected} bytes of data but {found} follow; save or copy it again")]
    Truncated { expected: u64, found: u64 },
    #[error("{extra} bytes follow the array's end; save one array per .npy file, or several with `numpy.savez`")]
    TrailingBytes { extra: u64 },
    #[error("it is damaged or cut short ({detail}); save or copy it again")]
    Damaged { detail: String },
    #[error("it holds {found}, which a tensor cannot; {cure}")]
    UnsupportedElements { found: &'static str, cure: &'static str },
    #[error("it is packed in a way that NumPy does not write ({detail}); save it again with `numpy.savez_compressed`")]
    UnsupportedArchive { detail: String },
    #[error("NumPy has no {dtype} type; cast the tensor to f32 first")]
    NoNumpyType { dtype: DType },
    #[error("its name {reason}; rename it")]
    UnusableName { reason: &'static str },
    #[error("array `{name}`: {problem}")]
    Array { name: String, problem: Box<FileProblem> },
    #[error("{0}; {cure}", cure = io_cure(.0))]
    Io(io::Error),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl FileProblem {
    pub(crate) fn damaged(detail: impl ToString) -> Self {
        Self::Damaged { detail: detail.to_string() }
    }

    /// Tells a decoder's complaint about the bytes from the system's failure to deliver them.
    pub(crate) fn decoding(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(_) => Self::Io(error),
            None => Self::damaged(error),
        }
    }

    pub(crate) fn in_array(self, name: &str) -> Self {
        Self::Array { name: name.into(), problem: Box::new(self) }
    }
}

fn io_cure(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "check the permissions of the file and its folder",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space or choose another disk",
        io::ErrorKind::ReadOnlyFilesystem => "choose a path on a writable disk",
        _ => "check the path and the disk",
    }
}

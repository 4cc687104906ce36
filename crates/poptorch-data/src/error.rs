use std::io;
use std::path::{Path, PathBuf};

use poptorch_tensor::{DType, Scalar, Shape, TensorError, TensorType};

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
    #[error("row {row} of {name} holds {value}, which {dtype} cannot; bring the values into its range")]
    Unrepresentable { name: String, row: usize, value: Scalar, dtype: DType },
    #[error("{count} means or deviations do not suit data of the shape {shape}; give one, or one for each channel")]
    Channels { count: usize, shape: Shape },
    #[error("the function that streams an array gave {found} for {expected}; have it give just the rows asked for")]
    WrongRows { expected: Box<TensorType>, found: Box<TensorType> },
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl DataError {
    pub(crate) fn reading(path: &Path, problem: FileProblem) -> Self {
        Self::Read { path: path.into(), problem }
    }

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
    #[error(
        "its format is not one that is read here; save arrays with `numpy.save` or `numpy.savez`, and tables as \
         CSV in UTF-8"
    )]
    Foreign,
    #[error("it is {found}; {cure}")]
    Lookalike { found: &'static str, cure: &'static str },
    #[error("it has changed since it was opened; keep it as it is while it is in use")]
    Changed,
    #[error("its temporary copy cannot be written ({0}); set TMPDIR to a folder on a disk with room for it")]
    Temporary(io::Error),
    #[error("it disagrees with `{}` on where `{name}` is; copy all the shards and their index again", index.display())]
    OtherIndex { name: String, index: PathBuf },
    #[error(transparent)]
    Table(Box<TableProblem>),
    #[error("the folder holds no images; give a file of data, or a folder with a folder of images for each class")]
    NoImages,
    #[error("the image has no class; put each class's images in a folder of their own, or give other labels")]
    NoClass,
    #[error("it cannot be decoded as an image ({detail}); remove it, or save it again as PNG or JPEG")]
    Image { detail: String },
    #[error(
        "it is {} high and {} wide, but `{}` is {} by {}; say what size the images are to have",
        size[0], size[1], other.display(), other_size[0], other_size[1]
    )]
    MixedSizes { size: [usize; 2], other: PathBuf, other_size: [usize; 2] },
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

/// What is wrong with a table. Rows are the file's lines, and they and the columns count from 1, as in a spreadsheet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TableProblem {
    #[error("it is text, but no table with a row of data; save it as CSV, with an example in each row")]
    NoRows,
    #[error("row {line} is not UTF-8; save the table as \"CSV UTF-8\"")]
    Encoding { line: u64 },
    #[error("row {line} opens a quote that is never closed, or is over 16 MiB long; close or remove the quote")]
    Endless { line: u64 },
    #[error(
        "row {line} has {found} cells but the table has {expected} columns; mend or remove the row, and quote \
         cells that hold the delimiter"
    )]
    Ragged { line: u64, found: usize, expected: usize },
    #[error("row {line} repeats the header; remove it")]
    SecondHeader { line: u64 },
    #[error("row {line}, column {column}: {problem}; {cure}")]
    Cell { line: u64, column: String, problem: String, cure: &'static str },
    #[error("row {line}, column {column}: `{cell}` may be a fraction or thousands; say which the decimal mark is")]
    DecimalInDoubt { line: u64, column: String, cell: String },
    #[error("row {line} counts upwards, and may be data or the columns' names; say if there is a header")]
    MaybeHeader { line: u64 },
    #[error("several columns are called `{name}`; rename all but one")]
    SameName { name: String },
}

impl From<TableProblem> for FileProblem {
    fn from(problem: TableProblem) -> Self {
        Self::Table(problem.into())
    }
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
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "free some space or choose another disk"
        }
        io::ErrorKind::ReadOnlyFilesystem => "choose a path on a writable disk",
        _ => "check the path and the disk",
    }
}

//! Reading the formats that hold arrays.

use std::path::Path;

use poptorch_tensor::Tensor;

use crate::format::Format;
use crate::source::Source;
use crate::{DataError, FileProblem, Rows, idx, npy, npz, safetensors};

/// The arrays of a file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Contents<T = Tensor> {
    /// One with no name, as in an `.npy` file.
    Single(T),
    /// Named ones in the file's order, as in an `.npz` file.
    Named(Vec<(String, T)>),
}

/// Reads all of an npy, npz, IDX or safetensors file, gzipped or not, whatever its name. Pickled data is never run.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<Contents, DataError> {
    match read_rows(path, usize::MAX)? {
        Contents::Single(rows) => rows.read().map(Contents::Single),
        Contents::Named(arrays) => arrays
            .into_iter()
            .map(|(name, rows)| Ok((name, rows.read()?)))
            .collect::<Result<_, _>>()
            .map(Contents::Named),
    }
}

/// As [`read_tensors`], but an array of more than `memory` bytes is streamed: from its file, or if that is compressed
/// or in Fortran order, from a copy in the folder for temporary files.
///
/// An array of text or objects in an npz file is an error only when any of it, or [none](Rows::select), is read.
pub fn read_rows(path: impl AsRef<Path>, memory: usize) -> Result<Contents<Rows>, DataError> {
    let contents = Source::open(path.as_ref()).and_then(|(source, format)| arrays(source, format, memory));
    contents.map_err(|problem| DataError::reading(path.as_ref(), problem))
}

pub(crate) fn arrays(source: Source, format: Format, memory: usize) -> Result<Contents<Rows>, FileProblem> {
    let layout = match format {
        Format::Npy => npy::read_layout(source.reader(), source.length)?,
        Format::Idx => idx::read_layout(source.reader(), source.length)?,
        Format::Zip => return npz::read(&source, memory).map(Contents::Named),
        Format::Safetensors => return safetensors::read(&source, memory).map(|(arrays, _)| Contents::Named(arrays)),
        Format::Gzip | Format::Image | Format::Text => return Err(FileProblem::Foreign),
    };
    layout.rows_in(source, memory).map(Contents::Single)
}

//! Opening a file and telling its format from its first bytes.

use std::fs::File;
use std::io::{BufReader, Cursor, ErrorKind, Read, Seek};
use std::path::Path;

use poptorch_tensor::Tensor;

use crate::{DataError, FileProblem, npy, npz};

/// What a data file holds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Contents {
    /// One tensor with no name, as in an `.npy` file.
    Single(Tensor),
    /// Named tensors in the file's order, as in an `.npz` file.
    Named(Vec<(String, Tensor)>),
}

/// Reads an `.npy` or `.npz` file, whatever its extension. Pickled data is refused, never run.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<Contents, DataError> {
    let path = path.as_ref();
    read_file(path).map_err(|problem| DataError::Read { path: path.into(), problem })
}

fn read_file(path: &Path) -> Result<Contents, FileProblem> {
    if path.is_dir() {
        return Err(FileProblem::Folder);
    }
    let mut file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => FileProblem::Missing,
        _ => FileProblem::Io(error),
    })?;
    let mut start = Vec::new();
    (&mut file).take(npy::MAGIC.len() as u64).read_to_end(&mut start).map_err(FileProblem::Io)?;
    let format = Format::detect(&start)?;

    let metadata = file.metadata().map_err(FileProblem::Io)?;
    if metadata.is_file() {
        file.rewind().map_err(FileProblem::Io)?;
        return format.read(BufReader::new(file), metadata.len());
    }
    // A pipe has no length and cannot seek.
    let mut bytes = start;
    file.read_to_end(&mut bytes).map_err(FileProblem::Io)?;
    format.read(Cursor::new(&bytes), bytes.len() as u64)
}

enum Format {
    Npy,
    Npz,
}

impl Format {
    fn detect(start: &[u8]) -> Result<Self, FileProblem> {
        match start {
            [] => Err(FileProblem::Empty),
            _ if npy::MAGIC.starts_with(start) => Ok(Self::Npy),
            // A zip file opens with its first entry, or with its end record if it has none.
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Self::Npz),
            _ => Err(FileProblem::Foreign),
        }
    }

    fn read(self, reader: impl Read + Seek, length: u64) -> Result<Contents, FileProblem> {
        match self {
            Self::Npy => npy::read(reader, length).map(Contents::Single),
            Self::Npz => npz::read(reader, length).map(Contents::Named),
        }
    }
}

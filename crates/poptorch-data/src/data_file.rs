//! Opening whatever a user gives as data.

use std::path::Path;

use crate::format::Format;
use crate::rows::IN_MEMORY;
use crate::source::Source;
use crate::{Contents, DataError, Images, Rows, Table, TableHints, read};

/// A file or folder of data. What it is shows in its contents, not in its name.
#[derive(Debug)]
#[non_exhaustive]
pub enum DataFile {
    /// An npy, npz, IDX or safetensors file. Arrays of over 64 MiB are streamed.
    Arrays(Contents<Rows>),
    /// CSV, TSV or the like.
    Table(Table),
    /// A folder of images, or one image.
    Images(Images),
}

impl DataFile {
    /// Opens `path`, which may be gzipped or a pipe. The `hints` matter if it is a table.
    pub fn open(path: impl AsRef<Path>, hints: &TableHints) -> Result<Self, DataError> {
        let path = path.as_ref();
        if path.is_dir() {
            return Images::in_folder(path).map(Self::Images);
        }
        let opened = Source::open(path).and_then(|(source, format)| match format {
            Format::Text => Table::open(source, hints).map(Self::Table),
            Format::Image => Ok(Self::Images(Images::lone(source))),
            _ => read::arrays(source, format, IN_MEMORY).map(Self::Arrays),
        });
        opened.map_err(|problem| DataError::reading(path, problem))
    }
}

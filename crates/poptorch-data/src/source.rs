//! An open file that any thread can read at any place.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use flate2::read::MultiGzDecoder;

use crate::format::{Format, SNIFFED_BYTES};
use crate::{DataError, FileProblem};

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// As the user gave it, even if `file` is a temporary copy.
    pub(crate) path: PathBuf,
    pub(crate) length: u64,
    file: Arc<File>,
    modified: Option<SystemTime>,
}

impl Source {
    /// Opens `path` and tells its format. What a pipe or a gzip file holds is first copied to a temporary file.
    pub(crate) fn open(path: &Path) -> Result<(Self, Format), FileProblem> {
        if path.is_dir() {
            return Err(FileProblem::Folder);
        }
        let mut file = File::open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => FileProblem::Missing,
            _ => FileProblem::Io(error),
        })?;
        let (start, format) = sniff(&mut file)?;
        match format {
            Format::Gzip => {
                let mut unpacked = MultiGzDecoder::new(start.chain(file));
                let (start, format) = sniff(&mut unpacked)?;
                Ok((Self::copy_of(path, start.chain(unpacked))?, format))
            }
            _ if file.metadata().map_err(FileProblem::Io)?.is_file() => Ok((Self::of(path, file)?, format)),
            _ => Ok((Self::copy_of(path, start.chain(file))?, format)),
        }
    }

    /// All of `reader`, in a file that has no name.
    pub(crate) fn copy_of(path: &Path, mut reader: impl Read) -> Result<Self, FileProblem> {
        let mut file = tempfile::tempfile().map_err(FileProblem::Temporary)?;
        io::copy(&mut reader, &mut file).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                FileProblem::Temporary(error)
            }
            _ => FileProblem::decoding(error),
        })?;
        Self::of(path, file)
    }

    pub(crate) fn of(path: &Path, file: File) -> Result<Self, FileProblem> {
        let metadata = file.metadata().map_err(FileProblem::Io)?;
        Ok(Self { path: path.into(), length: metadata.len(), modified: metadata.modified().ok(), file: file.into() })
    }

    pub(crate) fn reader(&self) -> BufReader<Cursor<'_>> {
        BufReader::new(Cursor { file: &self.file, position: 0, length: self.length })
    }

    pub(crate) fn read_at(&self, position: u64, bytes: &mut [u8]) -> Result<(), FileProblem> {
        Cursor { file: &self.file, position, length: self.length }.read_exact(bytes).map_err(FileProblem::decoding)
    }

    /// Rows from two versions of a file must not be mixed.
    pub(crate) fn check_unchanged(&self) -> Result<(), FileProblem> {
        let now = self.file.metadata().map_err(FileProblem::Io)?;
        let is_same = now.len() == self.length && now.modified().ok() == self.modified;
        if is_same { Ok(()) } else { Err(FileProblem::Changed) }
    }

    pub(crate) fn blame(&self, problem: FileProblem) -> DataError {
        DataError::reading(&self.path, problem)
    }
}

/// The first bytes, and the format that they show. An endless stream of something else is refused here.
fn sniff(reader: &mut impl Read) -> Result<(io::Cursor<Vec<u8>>, Format), FileProblem> {
    let mut start = Vec::new();
    reader.take(SNIFFED_BYTES).read_to_end(&mut start).map_err(FileProblem::decoding)?;
    let format = Format::detect(&start)?;
    Ok((io::Cursor::new(start), format))
}

/// Has a position of its own, unlike the file.
pub(crate) struct Cursor<'a> {
    file: &'a File,
    position: u64,
    length: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.length {
            return Ok(0);
        }
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::read_at(self.file, bytes, self.position)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_read(self.file, bytes, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

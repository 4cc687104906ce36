//! Files that are read a part at a time, and by several threads at once.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use prost::bytes::Buf;

/// Enough to make system calls cheap, and little to waste after each tensor that is stepped over.
const WINDOW: usize = 16 << 10;

pub(crate) enum Source {
    #[cfg(unix)]
    File(File, usize),
    #[cfg(not(unix))]
    File(std::sync::Mutex<File>, usize),
    /// All that a pipe gave.
    Memory(Vec<u8>),
}

impl Source {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() {
            let length = metadata.len().try_into().map_err(io::Error::other)?;
            #[cfg(not(unix))]
            let file = file.into();
            return Ok(Self::File(file, length));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Self::Memory(bytes))
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::File(_, length) => *length,
            Self::Memory(bytes) => bytes.len(),
        }
    }

    /// Fills `target` with the bytes from `start` on.
    pub(crate) fn read(&self, start: usize, target: &mut [u8]) -> io::Result<()> {
        match self {
            #[cfg(unix)]
            Self::File(file, _) => std::os::unix::fs::FileExt::read_exact_at(file, target, start as u64),
            #[cfg(not(unix))]
            Self::File(file, _) => {
                let mut file = file.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
                io::Seek::seek(&mut *file, io::SeekFrom::Start(start as u64))?;
                file.read_exact(target)
            }
            Self::Memory(bytes) => bytes.get(start..).unwrap_or_default().read_exact(target),
        }
    }
}

/// A source as a decoder sees it. What the decoder steps over is never read.
pub(crate) struct Reader<'a> {
    source: &'a Source,
    /// The bytes from `start` on.
    window: Vec<u8>,
    start: usize,
    position: usize,
    failure: Option<io::Error>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: &'a Source) -> Self {
        let mut reader = Self { source, window: Vec::new(), start: 0, position: 0, failure: None };
        reader.advance(0);
        reader
    }

    /// Fails if any read did, which a decoder cannot be told.
    pub(crate) fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl Buf for Reader<'_> {
    fn remaining(&self) -> usize {
        self.source.len() - self.position
    }

    fn chunk(&self) -> &[u8] {
        &self.window[self.position - self.start..]
    }

    fn advance(&mut self, count: usize) {
        self.position += count;
        if self.position >= self.start + self.window.len() {
            self.start = self.position;
            self.window.resize(self.remaining().min(WINDOW), 0);
            if let Err(error) = self.source.read(self.start, &mut self.window) {
                // No field has the number 0, so decoding soon stops.
                self.window.fill(0);
                self.failure.get_or_insert(error);
            }
        }
    }
}

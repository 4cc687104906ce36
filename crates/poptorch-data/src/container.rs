//! The frame of the project's own files: a magic, a format version, parts with their lengths, and a checksum of all that.

use std::io::Write;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{DataError, write_atomically};

/// One kind of file, in one version of its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Container {
    magic: [u8; 8],
    version: u32,
}

/// Why some bytes are not what a [`Container`] wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ContainerProblem {
    #[error("it is another kind of file")]
    Foreign,
    #[error("it has format version {found}, and this release reads only {known}")]
    Version { found: u32, known: u32 },
    #[error("it is cut short")]
    CutShort,
    #[error("its checksum is wrong")]
    Checksum,
}

impl Container {
    /// Files that begin with `magic` and `version`.
    pub const fn new(magic: [u8; 8], version: u32) -> Self {
        Self { magic, version }
    }

    /// Writes the file whole or not at all.
    pub fn write(&self, path: &Path, parts: &[&[u8]]) -> Result<(), DataError> {
        write_atomically(path, |file| {
            let mut checksum = Sha256::new();
            let mut put = |bytes: &[u8]| {
                checksum.update(bytes);
                file.write_all(bytes)
            };
            put(&self.magic)?;
            put(&self.version.to_le_bytes())?;
            for part in parts {
                put(&(part.len() as u64).to_le_bytes())?;
                put(part)?;
            }
            file.write_all(&checksum.finalize())
        })
    }

    /// The parts of a file that has these `bytes`.
    pub fn split<'a>(&self, bytes: &'a [u8]) -> Result<Vec<&'a [u8]>, ContainerProblem> {
        use ContainerProblem::{Checksum, CutShort, Foreign, Version};
        if !bytes.starts_with(&self.magic) && !self.magic.starts_with(bytes) {
            return Err(Foreign);
        }
        // The version comes first, because a later one may have another kind of checksum.
        let version = bytes.get(self.magic.len()..).and_then(<[u8]>::first_chunk).ok_or(CutShort)?;
        let found = u32::from_le_bytes(*version);
        if found != self.version {
            return Err(Version { found, known: self.version });
        }
        let (summed, checksum) = bytes.split_last_chunk::<32>().ok_or(CutShort)?;
        let (mut rest, mut parts) = (summed.get(self.magic.len() + version.len()..).ok_or(CutShort)?, Vec::new());
        while !rest.is_empty() {
            let (length, after) = rest.split_first_chunk().ok_or(CutShort)?;
            let length = usize::try_from(u64::from_le_bytes(*length)).ok();
            let (part, after) = length.and_then(|length| after.split_at_checked(length)).ok_or(CutShort)?;
            parts.push(part);
            rest = after;
        }
        if Sha256::digest(summed)[..] == checksum[..] { Ok(parts) } else { Err(Checksum) }
    }
}

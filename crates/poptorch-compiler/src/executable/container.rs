//! The bytes of an executable: a magic, a format version, parts with their lengths, and a checksum of all that.

use std::fs;
use std::io::Write;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::ExecutableError;

const MAGIC: &[u8; 8] = b"POPTEXE\0";
const VERSION: u32 = 1;

/// Writes the file whole or not at all.
pub(super) fn write(path: &Path, parts: &[&[u8]]) -> Result<(), ExecutableError> {
    let written = poptorch_data::write_atomically(path, |file| {
        let mut checksum = Sha256::new();
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)
        };
        put(MAGIC)?;
        put(&VERSION.to_le_bytes())?;
        for part in parts {
            put(&(part.len() as u64).to_le_bytes())?;
            put(part)?;
        }
        file.write_all(&checksum.finalize())
    });
    written.map_err(|error| ExecutableError::Write { path: path.into(), problem: error.to_string() })
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, ExecutableError> {
    fs::read(path).map_err(|error| ExecutableError::Read { path: path.into(), problem: error.to_string() })
}

/// The parts of the `bytes` that were read from `path`.
pub(super) fn split<'a>(path: &Path, bytes: &'a [u8]) -> Result<Vec<&'a [u8]>, ExecutableError> {
    let corrupt = |problem: &str| ExecutableError::Corrupt { path: path.into(), problem: problem.into() };
    let cut_short = || corrupt("it is cut short");
    if !bytes.starts_with(MAGIC) && !MAGIC.starts_with(bytes) {
        return Err(ExecutableError::NotAnExecutable { path: path.into() });
    }
    // The version comes first, because a later one may have another kind of checksum.
    let version = bytes.get(MAGIC.len()..).and_then(<[u8]>::first_chunk).ok_or_else(cut_short)?;
    let found = u32::from_le_bytes(*version);
    if found != VERSION {
        return Err(ExecutableError::FormatVersion { path: path.into(), found, known: VERSION });
    }
    let (summed, checksum) = bytes.split_last_chunk::<32>().ok_or_else(cut_short)?;
    let (mut rest, mut parts) = (summed.get(MAGIC.len() + version.len()..).ok_or_else(cut_short)?, Vec::new());
    while !rest.is_empty() {
        let (length, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let length = usize::try_from(u64::from_le_bytes(*length)).ok();
        let (part, after) = length.and_then(|length| after.split_at_checked(length)).ok_or_else(cut_short)?;
        parts.push(part);
        rest = after;
    }
    if Sha256::digest(summed)[..] != checksum[..] {
        return Err(corrupt("its checksum is wrong"));
    }
    Ok(parts)
}

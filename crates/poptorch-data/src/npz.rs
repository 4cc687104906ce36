//! NumPy's format for named arrays: a zip file of `.npy` files.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::io::{Read, Seek, Write};
use std::path::Path;

use poptorch_tensor::Tensor;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{DataError, FileProblem, npy, write_atomically};

const SUFFIX: &str = ".npy";

/// Deflate cannot shrink data by more than this factor.
const MAX_COMPRESSION: u64 = 1032;

/// Writes an uncompressed `.npz` file, whole or not at all.
///
/// Names are only labels: `numpy.load` gives back `/fc/out` or `../x` as it is. The few that it could not give back,
/// such as a name used twice, are errors.
pub fn write_npz(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<(), DataError> {
    let path = path.as_ref();
    let tensors: Vec<_> = tensors.into_iter().collect();
    let mut names = HashSet::new();
    let mut entries = Vec::new();
    for (name, tensor) in &tensors {
        let (name, tensor) = (name.as_ref(), tensor.borrow());
        let header = claim_name(name, &mut names).and_then(|()| npy::header_for(tensor));
        entries.push((name, header.map_err(|problem| DataError::writing(path, problem.in_array(name)))?, tensor));
    }
    write_atomically(path, |file| {
        let mut archive = ZipWriter::new(file);
        // Like NumPy, always leave room for sizes above 4 GiB.
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        for (name, header, tensor) in entries {
            archive.start_file(format!("{name}{SUFFIX}"), options)?;
            archive.write_all(&header)?;
            archive.write_all(tensor.bytes())?;
        }
        archive.finish()?;
        Ok(())
    })
}

fn claim_name<'a>(name: &'a str, taken: &mut HashSet<&'a str>) -> Result<(), FileProblem> {
    let reason = if name.contains('\0') {
        "holds a NUL character, at which NumPy would cut it"
    } else if name.len() + SUFFIX.len() > usize::from(u16::MAX) {
        "is too long for a zip file"
    } else if taken.contains(&*format!("{name}{SUFFIX}"))
        || name.strip_suffix(SUFFIX).is_some_and(|stem| taken.contains(stem))
    {
        "differs from another only by `.npy`, so NumPy would confuse the two"
    } else if !taken.insert(name) {
        "is used twice"
    } else {
        return Ok(());
    };
    Err(FileProblem::UnusableName { reason })
}

/// Reads every array of an archive that is `length` bytes long.
pub(crate) fn read(reader: impl Read + Seek, length: u64) -> Result<Vec<(String, Tensor)>, FileProblem> {
    // Left to guess the offset, zip goes wrong on the end records that Python writes for files of 2 to 4 GiB.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(config, reader).map_err(zip_problem)?;
    let mut tensors = Vec::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(zip_problem)?;
        if entry.is_dir() {
            continue;
        }
        // PyTorch's checkpoints and spreadsheets are zip files too.
        let name = entry.name().map_err(zip_problem)?.strip_suffix(SUFFIX).ok_or(FileProblem::Foreign)?.to_owned();
        let growth = if entry.compression() == CompressionMethod::Stored { 1 } else { MAX_COMPRESSION };
        let (size, most) = (entry.size(), entry.compressed_size().min(length).saturating_mul(growth));
        let tensor = read_entry(&mut entry, size, most).map_err(|problem| problem.in_array(&name))?;
        tensors.push((name, tensor));
    }
    Ok(tensors)
}

fn read_entry(mut entry: impl Read, size: u64, most: u64) -> Result<Tensor, FileProblem> {
    if size > most {
        return Err(FileProblem::damaged("it claims more bytes than the file can hold"));
    }
    let tensor = npy::read(&mut entry, size)?;
    // The checksum is compared only on reaching the entry's end.
    match entry.read(&mut [0]).map_err(FileProblem::decoding)? {
        0 => Ok(tensor),
        _ => Err(FileProblem::damaged("it is longer than it claims")),
    }
}

fn zip_problem(error: ZipError) -> FileProblem {
    match error {
        ZipError::Io(error) => FileProblem::decoding(error),
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            FileProblem::UnsupportedArchive { detail: error.to_string() }
        }
        _ => FileProblem::damaged(error),
    }
}

//! NumPy's format for named arrays: a zip file of `.npy` files.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::Path;

use poptorch_tensor::{DType, Tensor, TensorType};
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::source::Source;
use crate::stored::Layout;
use crate::{DataError, FileProblem, Rows, npy, write_atomically};

const SUFFIX: &str = ".npy";

const OTHER_ARCHIVE: FileProblem = FileProblem::Lookalike {
    found: "a zip archive that is not NumPy's, such as a workbook or a PyTorch checkpoint",
    cure: "unpack it, save a sheet as CSV, or save arrays with `numpy.savez`",
};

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

/// Reads every array of an archive. Those of over `memory` bytes are streamed.
pub(crate) fn read(source: &Source, mut memory: usize) -> Result<Vec<(String, Rows)>, FileProblem> {
    // Left to guess the offset, zip goes wrong on the end records that Python writes for files of 2 to 4 GiB.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(config, source.reader()).map_err(zip_problem)?;
    // Entries that overlap could otherwise claim the same bytes many times.
    let (mut arrays, mut unclaimed) = (Vec::new(), source.length);
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(zip_problem)?;
        if entry.is_dir() {
            continue;
        }
        let name = entry.name().map_err(zip_problem)?.strip_suffix(SUFFIX).ok_or(OTHER_ARCHIVE)?.to_owned();
        let is_stored = entry.compression() == CompressionMethod::Stored;
        let (size, packed) = (entry.size(), entry.compressed_size().min(unclaimed));
        unclaimed -= packed;
        let rows = match size > packed.saturating_mul(if is_stored { 1 } else { MAX_COMPRESSION }) {
            true => Err(FileProblem::damaged("it claims more bytes than the file can hold")),
            false => {
                let place = entry.data_start().filter(|_| is_stored);
                read_entry(&mut entry, size, (source, place), memory)
            }
        };
        let rows = match rows {
            Err(FileProblem::UnsupportedElements { found, cure }) => {
                unusable(source.clone(), name.clone(), found, cure)
            }
            rows => rows.map_err(|problem| problem.in_array(&name))?,
        };
        memory -= rows.in_memory().map_or(0, |tensor| tensor.bytes().len().min(memory));
        arrays.push((name, rows));
    }
    Ok(arrays)
}

/// Stands for an array of text or objects, which is no obstacle unless it is read.
fn unusable(source: Source, name: String, found: &'static str, cure: &'static str) -> Rows {
    Rows::streamed(TensorType::new(DType::U8, [1]), move |_| {
        Err(source.blame(FileProblem::UnsupportedElements { found, cure }.in_array(&name)))
    })
}

/// `place` is where in `source` the entry's `size` bytes are, unless they are compressed.
fn read_entry(
    mut entry: impl Read,
    size: u64,
    (source, place): (&Source, Option<u64>),
    memory: usize,
) -> Result<Rows, FileProblem> {
    let layout = npy::read_layout(&mut entry, size)?;
    let (expected, mut elements) = (size - layout.start, (&mut entry).take(size - layout.start));
    let (rows, found) = match place {
        _ if layout.fits_in(memory) => (layout.read(elements)?.into(), expected),
        Some(place) => {
            let found = io::copy(&mut elements, &mut io::sink()).map_err(FileProblem::decoding)?;
            (Layout { start: place + layout.start, ..layout }.rows_in(source.clone(), memory)?, found)
        }
        None => {
            let copy = Source::copy_of(&source.path, elements)?;
            let found = copy.length;
            (Layout { start: 0, ..layout }.rows_in(copy, memory)?, found)
        }
    };
    // The checksum is compared only on reaching the entry's end.
    match entry.read(&mut [0]).map_err(FileProblem::decoding)? {
        0 if found == expected => Ok(rows),
        0 => Err(FileProblem::Truncated { expected, found }),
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

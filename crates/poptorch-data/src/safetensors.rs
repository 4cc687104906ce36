//! Hugging Face's format for weights: the length of a JSON header, the header, and the tensors' little-endian bytes.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read, Write};
use std::path::Path;

use poptorch_tensor::{DType, Tensor, TensorType};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::source::Source;
use crate::stored::Layout;
use crate::{DataError, FileProblem, Rows, write_atomically};

const ELEMENT_TYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// The bytes that give the header's length. The header is padded to a multiple of them, which aligns the data.
const PREFIX: usize = 8;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// A file's `__metadata__`.
pub(crate) type Notes = BTreeMap<String, String>;

/// Writes a `.safetensors` file, whole or not at all.
pub fn write_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<(), DataError> {
    let (path, given): (_, Vec<_>) = (path.as_ref(), tensors.into_iter().collect());
    let mut tensors: Vec<(&str, &Tensor)> =
        given.iter().map(|(name, tensor)| (name.as_ref(), tensor.borrow())).collect();
    // The format allows no gaps, so only this order keeps every tensor aligned.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let header = header(&tensors).map_err(|problem| DataError::writing(path, problem))?;
    write_atomically(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.iter().try_for_each(|&(_, tensor)| file.write_all(little_endian(tensor.clone()).bytes()))
    })
}

fn header(tensors: &[(&str, &Tensor)]) -> Result<Vec<u8>, FileProblem> {
    let (mut names, mut infos, mut end) = (HashSet::new(), Vec::new(), 0);
    for &(name, tensor) in tensors {
        if name == "__metadata__" || !names.insert(name) {
            let reason = if names.contains(name) { "is used twice" } else { "is reserved by the format" };
            return Err(FileProblem::UnusableName { reason }.in_array(name));
        }
        let dtype = ELEMENT_TYPES.iter().find(|(ours, _)| *ours == tensor.dtype()).expect("every type is listed").1;
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        infos.push((name.to_owned(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets }));
    }
    // Hugging Face's loaders ask whose conventions the layout follows.
    let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let metadata = Metadata::new(Some(notes), infos).map_err(|error| FileProblem::Io(io::Error::other(error)))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|error| FileProblem::Io(error.into()))?;
    header.resize(header.len().next_multiple_of(PREFIX), b' ');
    Ok(header)
}

/// Reads the arrays in the order in which they are stored. Those past the first `memory` bytes are streamed.
pub(crate) fn read(source: &Source, mut memory: usize) -> Result<(Vec<(String, Rows)>, Notes), FileProblem> {
    let (metadata, start) = read_header(source)?;
    let (expected, found) = (metadata.data_len() as u64, source.length - start);
    if found < expected {
        return Err(FileProblem::Truncated { expected, found });
    }
    if found > expected {
        return Err(FileProblem::damaged(format!("{} bytes follow the last tensor", found - expected)));
    }
    let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
    infos.sort_by(|(a, first), (b, second)| (first.data_offsets, a).cmp(&(second.data_offsets, b)));
    let arrays = infos.into_iter().map(|(name, info)| {
        let rows = layout(info, start).and_then(|layout| layout.rows_in(source.clone(), memory));
        let rows = rows.map_err(|problem| problem.in_array(&name))?;
        memory -= rows.in_memory().map_or(0, |tensor| tensor.bytes().len().min(memory));
        Ok((name, rows))
    });
    Ok((arrays.collect::<Result<_, FileProblem>>()?, metadata.metadata().clone().into_iter().flatten().collect()))
}

/// The header, whose offsets the library has checked, and where the data begins.
fn read_header(source: &Source) -> Result<(Metadata, u64), FileProblem> {
    let (mut reader, mut size) = (source.reader(), [0; PREFIX]);
    reader.read_exact(&mut size).map_err(FileProblem::decoding)?;
    let size = u64::from_le_bytes(size);
    if size > LONGEST_HEADER.min(source.length - PREFIX as u64) {
        return Err(FileProblem::damaged(format!("its header claims {size} bytes")));
    }
    Ok((serde_json::from_reader(reader.take(size)).map_err(FileProblem::damaged)?, PREFIX as u64 + size))
}

fn layout(info: &TensorInfo, start: u64) -> Result<Layout, FileProblem> {
    let Some(&(dtype, _)) = ELEMENT_TYPES.iter().find(|(_, theirs)| *theirs == info.dtype) else {
        let found = if info.dtype.bitsize() > 8 { "complex numbers" } else { "floats of 8 bits or fewer" };
        return Err(FileProblem::UnsupportedElements { found, cure: "convert it to 16- or 32-bit floats" });
    };
    let [start, end] = <[usize; 2]>::from(info.data_offsets).map(|offset| start + offset as u64);
    let ty = TensorType::new(dtype, &info.shape[..]);
    Layout { ty, start, is_swapped: cfg!(target_endian = "big"), is_fortran: false }.filling(end)
}

/// Converts to that byte order from the machine's.
fn little_endian(mut tensor: Tensor) -> Tensor {
    if cfg!(target_endian = "big") {
        let size = tensor.dtype().size();
        tensor.bytes_mut().chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    tensor
}

//! Hugging Face's format for weights: the length of a JSON header, the header, and the tensors' little-endian bytes.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, Cursor, ErrorKind, Read, Write};
use std::path::Path;

use poptorch_tensor::{DType, Tensor, TensorType};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{DataError, FileProblem, write_atomically};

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

/// Reads every tensor of a `.safetensors` file, in the order in which they are stored.
pub fn read_safetensors(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>, DataError> {
    let path = path.as_ref();
    read_file(path).map_err(|problem| DataError::Read { path: path.into(), problem })
}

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

fn read_file(path: &Path) -> Result<Vec<(String, Tensor)>, FileProblem> {
    if path.is_dir() {
        return Err(FileProblem::Folder);
    }
    let mut file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => FileProblem::Missing,
        _ => FileProblem::Io(error),
    })?;
    let metadata = file.metadata().map_err(FileProblem::Io)?;
    if metadata.is_file() {
        return read(BufReader::new(file), metadata.len());
    }
    // A pipe has no length.
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(FileProblem::Io)?;
    read(Cursor::new(&bytes), bytes.len() as u64)
}

/// Each tensor goes straight into its own memory, which is taken only once the data is seen to be there.
fn read(mut reader: impl Read, length: u64) -> Result<Vec<(String, Tensor)>, FileProblem> {
    let (metadata, found) = read_header(&mut reader, length)?;
    let expected = metadata.data_len() as u64;
    if found < expected {
        return Err(FileProblem::Truncated { expected, found });
    }
    if found > expected {
        return Err(FileProblem::damaged(format!("{} bytes follow the last tensor", found - expected)));
    }
    let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
    infos.sort_by(|(a, first), (b, second)| (first.data_offsets, a).cmp(&(second.data_offsets, b)));
    let tensors = infos.into_iter().map(|(name, info)| {
        let tensor = read_tensor(&mut reader, info).map_err(|problem| problem.in_array(&name))?;
        Ok((name, tensor))
    });
    tensors.collect()
}

/// The header, whose offsets the library has checked, and the number of bytes that follow it.
fn read_header(reader: &mut impl Read, length: u64) -> Result<(Metadata, u64), FileProblem> {
    let mut bytes = Vec::new();
    reader.take(PREFIX as u64 + 1).read_to_end(&mut bytes).map_err(FileProblem::Io)?;
    let foreign = |cure| Err(FileProblem::NotSafetensors { cure });
    let size = match bytes.split_first_chunk() {
        Some((size, b"{")) => u64::from_le_bytes(*size),
        _ if bytes.is_empty() => return Err(FileProblem::Empty),
        _ if bytes.starts_with(b"version h") => return foreign("it is a Git LFS pointer, so run `git lfs pull`"),
        _ => return foreign("save the weights with `safetensors.torch.save_file`"),
    };
    let rest = (length.saturating_sub(PREFIX as u64)).checked_sub(size).filter(|_| size <= LONGEST_HEADER);
    let rest = rest.ok_or_else(|| FileProblem::damaged(format!("its header claims {size} bytes")))?;
    reader.take(size.saturating_sub(1)).read_to_end(&mut bytes).map_err(FileProblem::Io)?;
    Ok((serde_json::from_slice(&bytes[PREFIX..]).map_err(FileProblem::damaged)?, rest))
}

fn read_tensor(reader: &mut impl Read, info: &TensorInfo) -> Result<Tensor, FileProblem> {
    let Some(&(dtype, _)) = ELEMENT_TYPES.iter().find(|(_, theirs)| *theirs == info.dtype) else {
        let found = if info.dtype.bitsize() > 8 { "complex numbers" } else { "floats of 8 bits or fewer" };
        return Err(FileProblem::UnsupportedElements { found, cure: "convert it to 16- or 32-bit floats" });
    };
    let mut tensor = Tensor::zeros(TensorType::new(dtype, &info.shape[..]))?;
    reader.read_exact(tensor.bytes_mut()).map_err(FileProblem::decoding)?;
    if dtype == DType::Bool {
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(little_endian(tensor))
}

/// Converts to that byte order from the machine's, or back.
fn little_endian(mut tensor: Tensor) -> Tensor {
    if cfg!(target_endian = "big") {
        let size = tensor.dtype().size();
        tensor.bytes_mut().chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    tensor
}

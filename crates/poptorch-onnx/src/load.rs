//! Reading a model: first its structure, and then each large tensor straight into memory of its own.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use poptorch_tensor::{DType, Tensor, TensorType};
use prost::Message;
use prost::bytes::Buf;

use crate::error::{ModelProblem, Result};
use crate::external::{self, EXTERNAL};
use crate::lossless::Lossless;
use crate::proto::{ModelProto, TensorProto, lookup};
use crate::source::{Reader, Source};
use crate::stored::swap_unless_little_endian;
use crate::{limits, sparse};

/// Most of the time goes into touching new memory, which threads share well if each gets this much.
const BYTES_PER_THREAD: usize = 16 << 20;

/// Files that are mistaken for models: how each starts, what it is, and the cure.
const LOOKALIKES: [(&[u8], &str, &str); 6] = [
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", "export the model with `torch.onnx.export`"),
    (b"\x80\x02", "a Python pickle", "export the model with `torch.onnx.export`"),
    (b"\x93NUMPY", "a NumPy array", "give the path of the .onnx file"),
    (b"\x1f\x8b", "a gzip archive", "unpack it first"),
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the model with `git lfs pull`"),
    (b"<!", "a web page", "download the model's raw file"),
];

/// The model at `path`, which no longer depends on any file, and the data files that were read.
pub(crate) fn load(path: &Path) -> Result<(Lossless<ModelProto>, Vec<PathBuf>)> {
    let source = open(path)?;
    let mut model = decode(&source)?;
    let (parts, data_files) = find_parts(&mut model, path, source.len())?;
    let mut contents = read_all(&parts, &source, &data_files)?.into_iter();
    model.visit_tensors(&mut |tensor| {
        match is_elsewhere(tensor).then(|| contents.next()).flatten() {
            Some(Contents::Value(value)) => tensor.set_data(&value),
            Some(Contents::Bytes(bytes)) => {
                (tensor.raw_data, tensor.unread, tensor.data_location) = (Some(bytes.into()), None, None);
                tensor.external_data.clear();
            }
            None => tensor.hold_typed_data(),
        }
        Ok(())
    })?;
    sparse::make_dense(&mut model)?;
    Ok((model, data_files.into_iter().map(|file| file.named).collect()))
}

/// The model at `path` without the data of its large tensors.
pub(crate) fn structure(path: &Path) -> Result<Lossless<ModelProto>> {
    let mut model = decode(&open(path)?)?;
    // Only sparse tensors whose parts are at hand can be made dense, and the others stay as they are.
    let mut dense = model.clone();
    if sparse::make_dense(&mut dense).is_ok() {
        model = dense;
    }
    Ok(model)
}

fn open(path: &Path) -> Result<Source> {
    Source::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ModelProblem::Missing,
        _ if path.is_dir() => ModelProblem::Folder,
        _ => ModelProblem::Io(error),
    })
}

fn decode(source: &Source) -> Result<Lossless<ModelProto>> {
    if source.len() == 0 {
        return Err(ModelProblem::Empty);
    }
    let mut reader = Reader::new(source);
    let lookalike = LOOKALIKES.iter().find(|(start, ..)| reader.chunk().starts_with(start));
    let model = limits::counting(|| Lossless::<ModelProto>::decode(&mut reader))?;
    reader.finish().map_err(ModelProblem::Io)?;
    let detail = match model {
        Err(error) if error.to_string().contains("recursion limit") => {
            return Err(ModelProblem::Limit { what: "levels of nested messages, or about 32 of graphs", most: 100 });
        }
        Err(_) => "it does not parse",
        // A file cut between two fields still parses.
        Ok(model) if model.graph.is_none() => "it holds no graph",
        Ok(model) if model.opset_import.is_empty() => "it names no opset",
        Ok(mut model) => return limits::check_nodes(&mut model).map(|()| model),
    };
    Err(match lookalike {
        Some(&(_, found, cure)) => ModelProblem::Foreign { found, cure },
        None => ModelProblem::Damaged { detail: detail.into() },
    })
}

/// Where one tensor's data is.
struct Part {
    /// A position among the data files, or `None` for the model's own file.
    file: Option<usize>,
    start: usize,
    length: usize,
    /// Absent if no tensor can hold the data, which is an error only if the graph needs it to.
    ty: Option<TensorType>,
}

enum Contents {
    Value(Tensor),
    Bytes(Vec<u8>),
}

fn is_elsewhere(tensor: &TensorProto) -> bool {
    tensor.data_location() == EXTERNAL || tensor.unread.is_some()
}

/// The data that is yet to be read, in the order in which tensors are visited, and the files that hold it.
fn find_parts(model: &mut ModelProto, path: &Path, size: usize) -> Result<(Vec<Part>, Vec<external::DataFile>)> {
    let (mut parts, mut files, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
    model.visit_tensors(&mut |tensor| {
        let (file, range) = match tensor.unread {
            _ if tensor.data_location() == EXTERNAL => {
                let location = lookup(&tensor.external_data, "location").unwrap_or_default();
                let at = *positions.entry(location.to_owned()).or_insert(files.len());
                if at == files.len() {
                    files.push(external::DataFile::find(path, location, tensor.name())?);
                }
                (Some(at), files[at].range_of(tensor)?)
            }
            Some(unread) => (None, size - unread.before_end..size - unread.before_end + unread.length),
            None => return Ok(()),
        };
        let ty = tensor.ty().ok().filter(|ty| ty.bytes().is_ok_and(|bytes| bytes == range.len()));
        parts.push(Part { file, start: range.start, length: range.len(), ty });
        Ok(())
    })?;
    Ok((parts, files))
}

fn read_all(parts: &[Part], model: &Source, files: &[external::DataFile]) -> Result<Vec<Contents>> {
    let (next, results) = (AtomicUsize::new(0), parts.iter().map(|_| OnceLock::new()).collect::<Vec<_>>());
    let work = || {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for at in claimed.take_while(|&at| at < parts.len()) {
            results[at].get_or_init(|| match parts[at].file.map(|file| &files[file]) {
                // A model may have a file for each tensor, which is more than can be open at once.
                Some(file) => file.open().and_then(|data| read(&parts[at], &data)).map_err(|e| file.unreadable(e)),
                None => read(&parts[at], model).map_err(ModelProblem::Io),
            });
        }
    };
    let bytes = parts.iter().fold(0_usize, |sum, part| sum.saturating_add(part.length));
    let threads = (bytes / BYTES_PER_THREAD).min(thread::available_parallelism().map_or(1, NonZeroUsize::get));
    thread::scope(|scope| {
        // The others take the share of a thread that cannot be started.
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn read(part: &Part, source: &Source) -> io::Result<Contents> {
    let Some(ty) = &part.ty else {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(part.length)?;
        bytes.resize(part.length, 0);
        return source.read(part.start, &mut bytes).map(|()| Contents::Bytes(bytes));
    };
    let mut value = Tensor::zeros(ty.clone()).map_err(|_| ErrorKind::OutOfMemory)?;
    source.read(part.start, value.bytes_mut())?;
    swap_unless_little_endian(value.bytes_mut(), ty.dtype);
    if ty.dtype == DType::Bool {
        value.bytes_mut().iter_mut().for_each(|byte| *byte = (*byte != 0).into());
    }
    Ok(Contents::Value(value))
}

//! Writing a model back with new weights.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Write};
use std::path::{Component, Path};

use poptorch_data::{DataError, check_writable, write_atomically};
use poptorch_tensor::{DType, Scalar, Tensor};
use prost::Message;
use prost::encoding::{self, WireType, message};

use crate::error::{ModelProblem, OnnxError, Result};
use crate::external::EXTERNAL;
use crate::lossless::Lossless;
use crate::proto::{GraphProto, ModelProto, TensorProto, entry};
use crate::stored::little_endian;

/// The largest message that other protobuf readers accept.
const PROTOBUF_LIMIT: usize = i32::MAX as usize;

/// Smaller tensors stay in the model, where shape inference can read them.
const SMALLEST_EXTERNAL: usize = 1024;

/// External tensors start on a page, so that readers can map them.
const PAGE: usize = 4096;

pub(crate) fn save<'a>(
    mut model: Lossless<ModelProto>,
    path: &Path,
    data_file: Option<&Path>,
    weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<(), OnnxError> {
    replace_weights(model.main_mut(), weights).map_err(|problem| OnnxError::saving(path, problem))?;
    leave_training_mode(model.main_mut());
    write_to(model, path, data_file)
}

/// Writes the model, with its tensors in `data_file` if that is given.
pub(crate) fn write_to(
    mut model: Lossless<ModelProto>,
    path: &Path,
    data_file: Option<&Path>,
) -> Result<(), OnnxError> {
    let Some(data_file) = data_file else { return write(model, path, PROTOBUF_LIMIT) };
    let location = location_of(data_file, path).map_err(|problem| OnnxError::saving(path, problem))?;
    let data = path.with_file_name(&location);
    check_writable(&data)?;
    let parts = move_out(&mut model, &location).map_err(|problem| OnnxError::saving(path, problem))?;
    // The data may replace that of an older model, so it does only once the new model is written but for its rename.
    Ok(write_atomically(path, |file| {
        encode(model, file).and_then(|()| file.flush())?;
        write_data(&data, &parts).map_err(io::Error::other)
    })?)
}

/// `data_file`, which is absolute or counts from the `model`'s folder, as the model names it.
fn location_of(data_file: &Path, model: &Path) -> Result<String> {
    let folder = std::path::absolute(model).map_err(ModelProblem::Io)?.with_file_name("");
    let relative = data_file.strip_prefix(folder).unwrap_or(data_file);
    let parts = relative.components().filter(|part| *part != Component::CurDir);
    let names = parts.map(|part| if let Component::Normal(name) = part { name.to_str() } else { None });
    let location = names.collect::<Option<Vec<_>>>().map(|names| names.join("/"));
    let is_apart = |location: &String| !location.is_empty() && model.file_name() != Some(location.as_ref());
    location.filter(is_apart).ok_or_else(|| ModelProblem::DataDestination { file: data_file.into() })
}

fn replace_weights<'a>(graph: &mut GraphProto, weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<()> {
    let mut by_name: HashMap<_, _> = graph.initializer.iter_mut().map(|old| (old.name().to_owned(), old)).collect();
    for (name, value) in weights {
        let old = by_name.get_mut(name).ok_or_else(|| ModelProblem::UnknownWeight { name: name.into() })?;
        let expected = old.ty()?;
        if expected.dtype.is_half() && value.dtype() == DType::F32 && expected.shape == *value.shape() {
            let rounded = value.cast(expected.dtype)?;
            let is_finite = |number: Scalar| number.to_f64().is_finite();
            if value.scalars().zip(rounded.scalars()).any(|(wide, narrow)| is_finite(wide) && !is_finite(narrow)) {
                return Err(ModelProblem::WeightRange { name: name.into(), dtype: expected.dtype });
            }
            old.set_data(&rounded);
            continue;
        }
        if expected != *value.ty() {
            let (expected, found) = (expected.into(), value.ty().clone().into());
            return Err(ModelProblem::WeightType { name: name.into(), expected, found });
        }
        old.set_data(value);
    }
    Ok(())
}

/// Makes each batch norm use its running statistics, unless the graph reads its new ones, and each dropout inactive.
pub(crate) fn leave_training_mode(graph: &mut GraphProto) {
    graph.node.iter_mut().flat_map(|node| node.subgraphs_mut()).for_each(leave_training_mode);
    let read: HashSet<_> = graph.reads().map(String::from).collect();
    let mut dropped = HashSet::new();
    for node in graph.node.iter_mut().filter(|node| node.op_type() == "BatchNormalization") {
        if !node.output.is_empty() && !node.output[1..].iter().any(|name| read.contains(name)) {
            dropped.extend(node.output.drain(1..));
            node.attribute.retain(|attribute| attribute.name() != "training_mode" || attribute.i() == 0);
        }
    }
    // Without its third input, a dropout's training mode is off.
    graph.node.iter_mut().filter(|node| node.op_type() == "Dropout").for_each(|node| node.input.truncate(2));
    graph.value_info.retain(|info| !dropped.contains(info.name()));
}

/// Writes one file if it takes no more than `limit` bytes, and else two.
pub(crate) fn write(mut model: Lossless<ModelProto>, path: &Path, limit: usize) -> Result<(), OnnxError> {
    let write_model = |model| write_atomically(path, |file| encode(model, file));
    if model.encoded_len() <= limit {
        return Ok(write_model(model)?);
    }
    check_writable(path)?;
    let location = unused_data_name(path);
    let parts = move_out(&mut model, &location).map_err(|problem| OnnxError::saving(path, problem))?;
    let data = path.with_file_name(location);
    write_data(&data, &parts)?;
    Ok(write_model(model).inspect_err(|_| drop(fs::remove_file(&data)))?)
}

/// Makes the model look for its tensors at `location`. Returns them, each with the padding that goes before it.
fn move_out(model: &mut Lossless<ModelProto>, location: &str) -> Result<Vec<(usize, TensorProto)>> {
    let (mut parts, mut end) = (Vec::new(), 0_usize);
    model.visit_tensors(&mut |tensor| {
        tensor.hold_typed_data();
        let length = raw(tensor).len();
        if length >= SMALLEST_EXTERNAL {
            let start = end.next_multiple_of(PAGE);
            parts.push((start - end, tensor.clone()));
            end = start + length;
            tensor.clear_data();
            tensor.external_data = vec![entry("location", location), entry("offset", start), entry("length", length)];
            tensor.data_location = Some(EXTERNAL);
        }
        Ok(())
    })?;
    Ok(parts)
}

fn write_data(path: &Path, parts: &[(usize, TensorProto)]) -> Result<(), DataError> {
    write_atomically(path, |file| {
        parts.iter().try_for_each(|(gap, tensor)| {
            file.write_all(&[0; PAGE][..*gap]).and_then(|()| file.write_all(&raw(tensor)))
        })
    })
}

fn raw(tensor: &TensorProto) -> Cow<'_, [u8]> {
    tensor.held.as_ref().map_or_else(|| tensor.raw_data.as_deref().unwrap_or_default().into(), little_endian)
}

/// Encodes one initializer at a time, so that there is never a second copy of them all.
fn encode(mut model: Lossless<ModelProto>, file: &mut impl Write) -> io::Result<()> {
    const GRAPH: u32 = 7;
    const INITIALIZER: u32 = 5;
    let mut graph = model.graph.take().unwrap_or_default();
    let mut bytes = model.encode_to_vec();
    encoding::encode_key(GRAPH, WireType::LengthDelimited, &mut bytes);
    encoding::encode_varint(graph.encoded_len() as u64, &mut bytes);
    let initializers = std::mem::take(&mut graph.initializer);
    graph.encode_raw(&mut bytes);
    file.write_all(&bytes)?;
    initializers.iter().try_for_each(|tensor| {
        bytes.clear();
        message::encode(INITIALIZER, tensor, &mut bytes);
        file.write_all(&bytes)
    })
}

/// An existing data file is never replaced: the old model needs it until the new one is in place, and others may too.
fn unused_data_name(model: &Path) -> String {
    let model_name = model.file_name().unwrap_or_default().to_string_lossy();
    let (mut name, mut number) = (format!("{model_name}.data"), 0);
    while fs::symlink_metadata(model.with_file_name(&name)).is_ok() {
        number += 1;
        name = format!("{model_name}.{number}.data");
    }
    name
}

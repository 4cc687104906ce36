//! Tensor data that is kept in files beside the model.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use prost::bytes::Bytes;

use crate::error::{ModelProblem, Result};
use crate::proto::{ModelProto, TensorProto, lookup};

/// The value of `TensorProto.data_location` for data in another file.
pub(crate) const EXTERNAL: i32 = 1;

/// Moves all external data into `model`, which came from `path`, so that it no longer depends on any file.
/// Returns the files that were read.
pub(crate) fn read_into(model: &mut ModelProto, path: &Path) -> Result<Vec<PathBuf>> {
    let mut files = HashMap::new();
    model.visit_tensors(&mut |tensor| {
        if tensor.data_location() != EXTERNAL {
            return Ok(());
        }
        let location = lookup(&tensor.external_data, "location").unwrap_or_default();
        let contents = match files.entry(location.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(read_file(path, location, tensor.name())?),
        };
        tensor.raw_data = Some(part_of(contents, tensor, &path.with_file_name(location))?);
        tensor.external_data.clear();
        tensor.data_location = None;
        Ok(())
    })?;
    Ok(files.keys().map(|location| path.with_file_name(location)).collect())
}

fn read_file(model: &Path, location: &str, tensor: &str) -> Result<Bytes> {
    if location.is_empty() {
        return Err(ModelProblem::invalid(format!("tensor `{tensor}` does not name the file that holds its data")));
    }
    let outside = || ModelProblem::DataOutside { tensor: tensor.into(), location: location.into() };
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let file = model.with_file_name(location);
    let unreadable = |error| ModelProblem::DataUnreadable { file: file.clone(), error };
    let target = fs::canonicalize(&file).map_err(unreadable)?;
    // In a Hugging Face cache the model and its data are both links into another folder.
    let folders =
        [fs::canonicalize(model.with_file_name(".")), fs::canonicalize(model).map(|to| to.with_file_name(""))];
    if !folders.iter().flatten().any(|folder| target.starts_with(folder)) {
        return Err(outside());
    }
    if !target.is_file() {
        return Err(unreadable(io::Error::other("it is not an ordinary file")));
    }
    fs::read(target).map(Bytes::from).map_err(unreadable)
}

fn part_of(contents: &Bytes, tensor: &TensorProto, file: &Path) -> Result<Bytes> {
    let number = |key: &str| {
        let invalid = |text| ModelProblem::invalid(format!("the data of `{}` has the {key} `{text}`", tensor.name()));
        lookup(&tensor.external_data, key).map(|text| text.parse::<usize>().map_err(|_| invalid(text))).transpose()
    };
    let start = number("offset")?.unwrap_or(0);
    let length = number("length")?.or_else(|| tensor.ty().ok()?.bytes().ok());
    let end = length.map_or(contents.len().max(start), |length| start.saturating_add(length));
    if end > contents.len() {
        let (file, tensor) = (file.into(), tensor.name().into());
        return Err(ModelProblem::DataShort { file, tensor, needed: end, found: contents.len() });
    }
    Ok(contents.slice(start..end))
}

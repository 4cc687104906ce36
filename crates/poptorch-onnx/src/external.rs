//! Tensor data that is kept in files beside the model.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use crate::error::{ModelProblem, Result};
use crate::proto::{TensorProto, lookup};
use crate::source::Source;

/// The value of `TensorProto.data_location` for data in another file.
pub(crate) const EXTERNAL: i32 = 1;

/// An ordinary file that a model may read.
pub(crate) struct DataFile {
    /// Its path as the model spells it.
    pub(crate) named: PathBuf,
    /// Its path without links.
    target: PathBuf,
    size: usize,
}

impl DataFile {
    /// The file at `location`, where `tensor` of the `model` says that its data is.
    pub(crate) fn find(model: &Path, location: &str, tensor: &str) -> Result<Self> {
        if location.is_empty() {
            return Err(ModelProblem::invalid(format!("tensor `{tensor}` does not name the file that holds its data")));
        }
        let outside = || ModelProblem::DataOutside { tensor: tensor.into(), location: location.into() };
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let named = model.with_file_name(location);
        let unreadable = |error| ModelProblem::DataUnreadable { file: named.clone(), error };
        let target = fs::canonicalize(&named).map_err(unreadable)?;
        // In a Hugging Face cache the model and its data are both links into another folder.
        let folders =
            [fs::canonicalize(model.with_file_name(".")), fs::canonicalize(model).map(|to| to.with_file_name(""))];
        if !folders.iter().flatten().any(|folder| target.starts_with(folder)) {
            return Err(outside());
        }
        let metadata = fs::metadata(&target).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(unreadable(io::Error::other("it is not an ordinary file")));
        }
        Ok(Self { named, target, size: metadata.len().try_into().unwrap_or(usize::MAX) })
    }

    /// The bytes of the file that `tensor` holds.
    pub(crate) fn range_of(&self, tensor: &TensorProto) -> Result<Range<usize>> {
        let number = |key: &str| {
            let invalid =
                |text| ModelProblem::invalid(format!("the data of `{}` has the {key} `{text}`", tensor.name()));
            let text = lookup(&tensor.external_data, key);
            text.map(|text| text.parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        let start = number("offset")?.unwrap_or(0);
        let length = number("length")?.or_else(|| tensor.ty().ok()?.bytes().ok());
        let end = length.map_or(self.size.max(start), |length| start.saturating_add(length));
        if end > self.size {
            let (file, tensor) = (self.named.clone(), tensor.name().into());
            return Err(ModelProblem::DataShort { file, tensor, needed: end, found: self.size });
        }
        Ok(start..end)
    }

    pub(crate) fn open(&self) -> io::Result<Source> {
        Source::open(&self.target)
    }

    pub(crate) fn unreadable(&self, error: io::Error) -> ModelProblem {
        ModelProblem::DataUnreadable { file: self.named.clone(), error }
    }
}

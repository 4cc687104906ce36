//! A session's weights and buffers as a safetensors file.

use std::path::Path;

use poptorch_data::{DataError, match_tensors, read_weights, write_safetensors};

use crate::{Error, Session};

/// Why weights could not be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WeightsFileError {
    /// The file cannot be read or written, or its tensors are not the model's.
    #[error(transparent)]
    File(#[from] DataError),
    /// The session cannot take new weights.
    #[error(transparent)]
    Session(#[from] Box<Error>),
}

impl Session {
    /// Writes the [weights and buffers](Self::weights) to a `.safetensors` file, whole or not at all.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<(), WeightsFileError> {
        Ok(write_safetensors(path, self.weights().iter())?)
    }

    /// Replaces all the weights and buffers by those of a `.safetensors` file, converted to the model's float types.
    /// Shards, tied names and prefixes are as in [`read_weights`].
    ///
    /// The error lists every name that is missing, unexpected or of another shape. Nothing has changed then.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<(), WeightsFileError> {
        let (path, old) = (path.as_ref(), self.weights());
        let given = read_weights(path, |name| old.get(name).is_some())?;
        let (new, mismatch) = match_tensors(old.iter().map(|(name, old)| (name, old.ty())), given);
        if !mismatch.is_empty() {
            return Err(DataError::Mismatch { path: path.into(), mismatch: mismatch.into() }.into());
        }
        Ok(self.set_weights(&new.into_iter().collect()).map_err(Box::new)?)
    }
}

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};

use poptorch_tensor::Tensor;

use crate::error::{ModelProblem, OnnxError};
use crate::lossless::Lossless;
use crate::proto::ModelProto;
use crate::save;

/// A model that lacks the values of its weights, and can be saved with new ones.
/// [`OnnxModel::without_weights`](crate::OnnxModel::without_weights) makes one.
#[derive(Clone)]
pub struct ModelTemplate {
    proto: Lossless<ModelProto>,
    lacking: Vec<String>,
    data_file: Option<PathBuf>,
}

impl ModelTemplate {
    pub(crate) fn new(mut proto: Lossless<ModelProto>, names: &HashSet<&str>) -> Self {
        let dropped = proto.main_mut().initializer.iter_mut().filter(|tensor| names.contains(tensor.name()));
        let lacking = dropped.map(|tensor| {
            tensor.clear_data();
            tensor.name().to_owned()
        });
        Self { lacking: lacking.collect(), proto, data_file: None }
    }

    /// As [`Export::data_file`](crate::Export::data_file).
    #[must_use]
    pub fn data_file(self, file: Option<&Path>) -> Self {
        Self { data_file: file.map(Into::into), ..self }
    }

    /// As [`OnnxModel::save`](crate::OnnxModel::save), except that `weights` must hold all that the template lacks.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<(), OnnxError> {
        let weights: Vec<_> = weights.into_iter().collect();
        let given: HashSet<_> = weights.iter().map(|&(name, _)| name).collect();
        match self.lacking.iter().find(|name| !given.contains(name.as_str())) {
            Some(name) => Err(OnnxError::saving(path.as_ref(), ModelProblem::MissingWeight { name: name.clone() })),
            None => save::save(self.proto.clone(), path.as_ref(), self.data_file.as_deref(), weights),
        }
    }
}

impl fmt::Debug for ModelTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelTemplate").field("lacking", &self.lacking).finish_non_exhaustive()
    }
}

//! What the parts of an executable are: an index, the metadata, and each graph's text followed by its tensors.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::{ExecutableError, container};
use crate::task::{StepGraphs, Task};
use crate::{DType, Graph, Mode, Options, Shape, TensorType};

const MISSING: &str = "a part is missing";

/// What one program is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Purpose {
    #[serde(with = "ModeName")]
    pub(super) mode: Mode,
    inputs: Vec<(DType, Shape)>,
    pub(super) identity: Identity,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Mode", rename_all = "snake_case")]
enum ModeName {
    Inference,
    InferenceWithUpdates,
    Evaluation,
    Training,
    TrainingWithOutputs,
}

/// The first part, as JSON.
#[derive(Serialize, Deserialize)]
struct Index {
    /// The release that wrote the file.
    release: String,
    /// Each with the number of tensors in each of its graphs.
    programs: Vec<(Purpose, Vec<usize>)>,
}

pub(super) struct Contents {
    pub(super) programs: Vec<(Purpose, StepGraphs)>,
    pub(super) metadata: Vec<u8>,
}

impl Purpose {
    pub(super) fn new(task: &Task, types: &[TensorType], options: &Options) -> Self {
        let inputs = types.iter().map(|ty| (ty.dtype, ty.shape.clone())).collect();
        Self { mode: task.mode, inputs, identity: Identity::of(task, options) }
    }

    pub(super) fn input_types(&self) -> Vec<TensorType> {
        self.inputs.iter().map(|(dtype, shape)| TensorType::new(*dtype, shape)).collect()
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only strings and numbers")
    }
}

pub(super) fn write(path: &Path, programs: &[(Purpose, StepGraphs)], metadata: &[u8]) -> Result<(), ExecutableError> {
    let (mut index, mut outlines) = (Index { release: super::RELEASE.into(), programs: Vec::new() }, Vec::new());
    for (purpose, graphs) in programs {
        let own: Vec<_> = graphs.iter().map(Graph::outline).collect();
        index.programs.push((purpose.clone(), own.iter().map(|(_, tensors)| tensors.len()).collect()));
        outlines.extend(own);
    }
    let index = serde_json::to_vec(&index).expect("it holds only strings and numbers");
    let mut parts = vec![&index[..], metadata];
    for (text, tensors) in &outlines {
        parts.push(text.as_bytes());
        parts.extend(tensors.iter().map(|tensor| tensor.bytes()));
    }
    container::write(path, &parts)
}

pub(super) fn read(path: &Path) -> Result<Contents, ExecutableError> {
    let bytes = container::read(path)?;
    parse(&container::split(path, &bytes)?)
        .map_err(|problem| ExecutableError::Corrupt { path: path.into(), problem: problem.to_string() })
}

pub(super) fn read_metadata(path: &Path) -> Result<Vec<u8>, ExecutableError> {
    let metadata = container::split(path, &container::read(path)?)?.get(1).map(|part| part.to_vec());
    metadata.ok_or_else(|| ExecutableError::Corrupt { path: path.into(), problem: MISSING.into() })
}

fn parse(parts: &[&[u8]]) -> Result<Contents, Box<dyn std::error::Error>> {
    let ([index, metadata], mut rest) = parts.split_first_chunk().ok_or(MISSING)?;
    let mut next_graph = |tensors: usize| -> Result<Graph, Box<dyn std::error::Error>> {
        let text = str::from_utf8(rest.split_off_first().ok_or(MISSING)?)?;
        let graph = Graph::from_outline(text, rest.split_off(..tensors).ok_or(MISSING)?)?;
        graph.verify()?;
        Ok(graph)
    };
    let mut programs = Vec::new();
    for (purpose, tensors) in serde_json::from_slice::<Index>(index)?.programs {
        let mut graphs = tensors.into_iter().map(&mut next_graph);
        let micro_batch = graphs.next().ok_or(MISSING)??;
        programs.push((purpose, StepGraphs { micro_batch, update: graphs.next().transpose()? }));
    }
    Ok(Contents { programs, metadata: metadata.to_vec() })
}

//! Files from which a run goes on, bit for bit, as if it had never stopped.
//!
//! The first part of the file is a JSON [`Header`]. Each tensor that it lists is one more part.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use poptorch_compiler::{Identity, RandomState, Weights};
use poptorch_data::{Container, ContainerProblem, check_writable, write_atomically};
use poptorch_tensor::{DType, Shape, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::facts::{FIRST_WEIGHTS, hash_of};
use crate::score::Mean;
use crate::{Length, Step, TrainError, Trainer};

const FORMAT: Container = Container::new(*b"POPTCKP\0", 1);
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Where and how often a run saves all that it needs to go on. With several ranks, only rank 0 uses the file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Checkpoints {
    path: PathBuf,
    /// Absent if only a run that is stopped saves.
    period: Option<Length>,
    resumes: bool,
}

/// Why a run cannot go on from a checkpoint.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum CheckpointProblem {
    #[error("{0}; check the path and its permissions")]
    Io(io::Error),
    #[error("it is not a checkpoint; give the file that an earlier run's checkpoints went to")]
    Foreign,
    #[error("it has format version {found}, and this release reads only {known}; use the release that wrote it")]
    Version { found: u32, known: u32 },
    #[error("it is damaged ({detail}); restore a copy, or remove it to start afresh")]
    Damaged { detail: String },
    #[error(
        "it is of another run: {what} is {saved} there and {found} here; \
         train as that run did, or choose another file to start afresh"
    )]
    Mismatch { what: String, saved: String, found: String },
}

#[derive(Serialize, Deserialize)]
struct Header {
    release: String,
    identity: Identity,
    /// The hash of the weights that the run was given.
    #[serde(default)]
    first_weights: Option<String>,
    /// With the settings, this gives the position in the data and in the schedule.
    step: u64,
    loss: f64,
    learning_rate: f64,
    epoch_loss: Mean,
    random_state: [u64; 2],
    weights: Vec<Listed>,
    optimizer_state: Vec<Listed>,
}

/// What follows a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Step,
    /// The run has reached its length.
    End,
    /// The run stops short of that.
    Stop,
}

type Listed = (String, DType, Shape);

impl Checkpoints {
    /// Replaces the file at `path` after each epoch, and when a run ends or is stopped.
    ///
    /// A checkpoint that is there and is not resumed is kept, with `.previous` added to its name.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), period: Some(Length::Epochs(1)), resumes: false }
    }

    /// Saves after each `period`, in place of each epoch. With a period of 0, only the end of a run saves.
    pub fn every(self, period: Length) -> Self {
        Self { period: Some(period), ..self }
    }

    /// Saves only if the observer stops the run before its end, or its data can no longer be read.
    pub fn only_when_stopped(self) -> Self {
        Self { period: None, ..self }
    }

    /// Goes on from the file, if there is one. It is refused if the model, the data or a setting is another.
    pub fn resume(self) -> Self {
        Self { resumes: true, ..self }
    }

    /// All but the path, which may differ between machines.
    pub(crate) fn plan(&self) -> String {
        let period = match self.period {
            Some(Length::Epochs(count)) => format!("every {count} epochs"),
            Some(Length::Steps(count)) => format!("every {count} steps"),
            None => "when stopped".into(),
        };
        format!("{period}, {}", if self.resumes { "resuming" } else { "afresh" })
    }
}

impl Trainer {
    /// Finds out now if checkpoints cannot be saved, and resumes if that is asked for.
    pub(crate) fn open_checkpoints(&mut self) -> Result<(), TrainError> {
        let Some(Checkpoints { path, resumes, period }) = self.checkpoints.clone() else { return Ok(()) };
        self.session.random_state()?;
        let refusal = |problem| TrainError::Checkpoint { path: path.clone(), problem: Box::new(problem) };
        let bytes = self.as_first_rank(|| {
            check_writable(&path)?;
            if resumes {
                return read(&path).map_err(refusal);
            }
            if is_occupied(&path)? && period.is_some() {
                tracing::warn!(
                    "this run starts afresh; the checkpoint in `{}` will be kept as `{}`",
                    path.display(),
                    previous(&path).display()
                );
            }
            Ok(None)
        })?;
        bytes.map_or(Ok(()), |bytes| self.restore(bytes).map_err(refusal))
    }

    /// Saves a checkpoint if one is due after the last `step`.
    pub(crate) fn checkpoint(&self, step: Step, epoch_loss: Mean, next: Next) -> Result<(), TrainError> {
        let is_due = |plan: &&Checkpoints| match next {
            Next::Step => plan.period.is_some_and(|period| step.number.is_multiple_of(self.steps_in(period))),
            Next::End => plan.period.is_some(),
            Next::Stop => true,
        };
        let Some(Checkpoints { path, .. }) = self.checkpoints.as_ref().filter(is_due) else { return Ok(()) };
        // A run that has diverged must not replace its last good checkpoint.
        self.check_weights()?;
        self.as_first_rank(|| self.save(path, step, epoch_loss).map(|()| None)).map(drop)
    }

    fn save(&self, path: &Path, step: Step, epoch_loss: Mean) -> Result<(), TrainError> {
        let (weights, state, random) =
            (self.session.weights(), self.session.optimizer_state()?, self.session.random_state()?);
        let list =
            |tensors: &Weights| tensors.iter().map(|(name, x)| (name.into(), x.dtype(), x.shape().clone())).collect();
        let header = Header {
            release: RELEASE.into(),
            identity: self.identity.clone(),
            first_weights: Some(self.first_weights.clone()),
            step: step.number,
            loss: step.loss,
            learning_rate: step.learning_rate,
            epoch_loss,
            random_state: [random.seed, random.step],
            weights: list(&weights),
            optimizer_state: list(&state),
        };
        let header = serde_json::to_vec(&header).expect("it has no map, and nothing that can fail to serialise");
        let tensors = weights.iter().chain(state.iter()).map(|(_, value)| value.bytes());
        let is_first = !self.has_saved.swap(true, Relaxed) && self.resumed.is_none();
        if is_first && is_occupied(path)? {
            let mut old = File::open(path).map_err(|error| occupied(path, error))?;
            write_atomically(previous(path), |file| io::copy(&mut old, file).map(drop))?;
        }
        Ok(FORMAT.write(path, &[&header[..]].into_iter().chain(tensors).collect::<Vec<_>>())?)
    }

    fn restore(&mut self, mut bytes: Vec<u8>) -> Result<(), CheckpointProblem> {
        let parts = FORMAT.split(&bytes).map_err(|problem| match problem {
            ContainerProblem::Foreign => CheckpointProblem::Foreign,
            ContainerProblem::Version { found, known } => CheckpointProblem::Version { found, known },
            _ => damaged(problem),
        })?;
        let mut parts = parts.into_iter();
        let header: Header = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(damaged)?;
        // Another release may import the same model as other ops, or decode the same images to other pixels.
        let is_kept = |(name, _): &(String, String)| header.release == RELEASE || !name.starts_with("the hash of");
        let [saved, found]: [Identity; 2] =
            [&header.identity, &self.identity].map(|facts| facts.clone().into_iter().filter(is_kept).collect());
        if let Some(difference) = saved.difference(&found) {
            let [what, saved, found] = difference.map(String::from);
            return Err(CheckpointProblem::Mismatch { what, saved, found });
        }

        let start_of = |part: &[u8]| part.as_ptr().addr() - bytes.as_ptr().addr();
        let mut places: Vec<_> = parts.map(|part| start_of(part)..start_of(part) + part.len()).collect();
        let listed = header.weights.len() + header.optimizer_state.len();
        if places.len() != listed {
            return Err(damaged(format!("it has {} of {listed} tensors", places.len())));
        }
        // From the end, so that the file's bytes shrink as the tensors grow.
        let mut take = |listed: Vec<Listed>, expected: usize| {
            let mut tensors = Vec::new();
            for ((name, dtype, shape), place) in listed.into_iter().rev().zip(std::iter::from_fn(|| places.pop())) {
                let tensor =
                    Tensor::from_bytes(TensorType::new(dtype, shape), &bytes[place.clone()]).map_err(damaged)?;
                tensors.push((name, tensor));
                bytes.truncate(place.start);
                bytes.shrink_to_fit();
            }
            let tensors: Weights = tensors.into_iter().rev().collect();
            let found = tensors.len();
            if found == expected { Ok(tensors) } else { Err(damaged(format!("it has {found} of {expected} tensors"))) }
        };
        let state = take(header.optimizer_state, self.session.optimizer_state().map_err(damaged)?.len())?;
        let weights = take(header.weights, self.session.weights().len())?;
        // A run may have saved its result over its model.
        let is_other = |saved: &String| *saved != self.first_weights && hash_of(&weights) != self.first_weights;
        if let Some(saved) = header.first_weights.filter(|saved| header.release == RELEASE && is_other(saved)) {
            let (what, found) = (FIRST_WEIGHTS.into(), self.first_weights.clone());
            return Err(CheckpointProblem::Mismatch { what, saved, found });
        }
        let [seed, drawn] = header.random_state;
        self.session.set_weights(&weights).map_err(damaged)?;
        self.session.set_optimizer_state(&state).map_err(damaged)?;
        self.session.set_random_state(RandomState::new(seed, drawn)).map_err(damaged)?;
        let step = Step { number: header.step, loss: header.loss, learning_rate: header.learning_rate };
        (self.steps, self.resumed, self.latest) = (header.step, Some(step), Some((step, header.epoch_loss)));
        tracing::info!(step = header.step, "resumed");
        Ok(())
    }
}

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<Vec<u8>>, CheckpointProblem> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        // A device or a pipe may never end.
        Ok(found) if !found.is_file() => Err(CheckpointProblem::Foreign),
        _ => fs::read(path).map(Some).map_err(CheckpointProblem::Io),
    }
}

/// Whether a checkpoint is at `path` already. Any other file there is an error, as it would be lost.
fn is_occupied(path: &Path) -> Result<bool, TrainError> {
    if !fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() > 0) {
        return Ok(false);
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
    read.map_err(|error| occupied(path, error))?;
    match FORMAT.split(&start) {
        Err(ContainerProblem::Foreign) => Err(occupied(path, "it is not a checkpoint")),
        _ => Ok(true),
    }
}

fn occupied(path: &Path, reason: impl ToString) -> TrainError {
    TrainError::Occupied { path: path.into(), reason: reason.to_string() }
}

fn previous(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".previous");
    name.into()
}

fn damaged(detail: impl ToString) -> CheckpointProblem {
    CheckpointProblem::Damaged { detail: detail.to_string() }
}

//! What the diagnostic options ask of one compilation: dumps, progress and warnings.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use poptorch_passes::Stage;

use crate::{DotCheck, Error, Graph, Mode, Options};

/// The stages in order. Progress counts them, and lowering as one more.
const STAGES: [DotCheck; 6] =
    [DotCheck::Fwd0, DotCheck::Fwd1, DotCheck::Bwd0, DotCheck::PreAlias, DotCheck::MainLoops, DotCheck::Final];

/// Follows one compilation.
pub(crate) struct Diagnostics {
    options: Options,
    /// What the names of its dumps start with.
    stem: String,
    /// The first dump that could not be written.
    failure: OnceLock<Error>,
}

impl Diagnostics {
    /// For the session's compilation of that `number`, counted from 0.
    pub(crate) fn new(options: &Options, mode: Mode, number: usize) -> Self {
        let is_plain = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        let name = program_name(options, mode).replace(|character| !is_plain(character), "_");
        Self { options: options.clone(), stem: format!("{name}_{number}"), failure: OnceLock::new() }
    }

    /// Whether anything is dumped, for which the passes have to run.
    pub(crate) fn dumps(&self) -> bool {
        self.options.scheduler_dump_dir().is_some() || STAGES.iter().any(|&stage| self.options.has_dot_check(stage))
    }

    pub(crate) fn begin(&self, model: &Graph) {
        self.reach(DotCheck::Fwd0, model);
    }

    pub(crate) fn pass(&self, stage: Stage, graph: &Graph) {
        match stage {
            Stage::Specialised => self.reach(DotCheck::Fwd1, graph),
            Stage::Differentiated => self.reach(DotCheck::Bwd0, graph),
            Stage::Simplified => self.reach(DotCheck::PreAlias, graph),
            Stage::Unscheduled => {
                if let Some(folder) = self.options.scheduler_dump_dir() {
                    self.dump(folder, ".txt", graph);
                }
                self.reach(DotCheck::MainLoops, graph);
            }
            Stage::Scheduled => self.reach(DotCheck::Final, graph),
            _ => {}
        }
    }

    /// Fails if a dump could not be written.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn end(&self) {
        self.progress(STAGES.len());
    }

    fn reach(&self, stage: DotCheck, graph: &Graph) {
        if self.options.has_dot_check(stage) {
            let dot = graph.dot().ops(self.options.first_dot_op()..self.options.final_dot_op());
            let dot = if self.options.dot_op_names() { dot.with_labels() } else { dot };
            self.dump(self.options.log_dir(), &format!("_{stage}.dot"), dot);
        }
        self.progress(STAGES.iter().take_while(|&&earlier| earlier != stage).count());
    }

    fn progress(&self, stages: usize) {
        if let Some(callback) = self.options.progress_callback() {
            let total = self.options.progress_total();
            callback((total as u64 * stages as u64 / STAGES.len() as u64) as usize, total);
        }
    }

    fn dump(&self, folder: &Path, ending: &str, text: impl Display) {
        let path = folder.join(format!("{}{ending}", self.stem));
        let written = make_folder(folder).and_then(|()| {
            poptorch_data::write_atomically(&path, |file| write!(file, "{text}")).map_err(|error| error.to_string())
        });
        if let Err(problem) = written {
            self.failure.get_or_init(|| Error::Dump { problem });
        }
    }
}

/// What logs and dumps call a program.
pub(crate) fn program_name(options: &Options, mode: Mode) -> &str {
    options.model_name().unwrap_or(match mode {
        Mode::Inference | Mode::InferenceWithUpdates => "inference",
        Mode::Evaluation => "evaluation",
        Mode::Training | Mode::TrainingWithOutputs => "training",
    })
}

pub(crate) fn make_folder(folder: &Path) -> Result<(), String> {
    fs::create_dir_all(folder).map_err(|error| format!("cannot make the folder `{}`: {error}", folder.display()))
}

/// Logs `message`, unless this process has done so as often as `options` allow.
pub(crate) fn warn(options: &Options, message: String) {
    static COUNTS: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());
    let mut counts = COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    let count = counts.entry(message.clone()).or_default();
    if *count < options.max_repeat_logs() {
        *count += 1;
        drop(counts);
        tracing::warn!("{message}");
    }
}

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt};

use super::Field;
use crate::Options;
use crate::table::row;
use crate::value::Value;

/// A stage of compiling at which the graph can be drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DotCheck {
    /// The model as it was given.
    Fwd0,
    /// The model, fitted to the shapes of its inputs.
    Fwd1,
    /// With its gradients.
    Bwd0,
    /// As primitives, before they are fused.
    PreAlias,
    /// Fused, as the scheduler gets it.
    MainLoops,
    /// Scheduled.
    Final,
}

fields! {
    /// How often a process logs the same warning about options or cached executables.
    "max_repeat_logs" => max_repeat_logs, with_max_repeat_logs: usize;
    /// The position of the first op that is drawn.
    "firstDotOp" => first_dot_op, with_first_dot_op: usize;
    /// The position before which drawing stops.
    "finalDotOp" => final_dot_op, with_final_dot_op: usize;
    /// Whether drawings show the ops' names.
    "dotOpNames" => dot_op_names, with_dot_op_names: bool;
    /// The total that the progress callback counts up to.
    "compilationProgressTotal" => progress_total, with_progress_total: usize;
    /// Whether compiled programs may run. If not, compiling writes its dumps and then ends in an error.
    "compileEngine" => compile_engine, with_compile_engine: bool;
}

impl Options {
    /// The folder for drawings of the graph. Its key is `log_dir`.
    pub fn log_dir(&self) -> &Path {
        Path::new(self.text(row!("log_dir")).unwrap_or("."))
    }

    /// Sets [`log_dir`](Self::log_dir).
    #[must_use]
    pub fn with_log_dir(self, folder: impl AsRef<Path>) -> Self {
        self.with(row!("log_dir"), path(folder.as_ref()))
    }

    /// The program's name in logs and dumps, or `None` for that of its mode. Its key is `model_name`.
    pub fn model_name(&self) -> Option<&str> {
        self.text(row!("model_name"))
    }

    /// Sets [`model_name`](Self::model_name).
    #[must_use]
    pub fn with_model_name(self, name: impl Into<String>) -> Self {
        self.with(row!("model_name"), Value::Text(name.into()))
    }

    /// Whether the graph is drawn at `stage`. Its key is `dotChecks`.
    pub fn has_dot_check(&self, stage: DotCheck) -> bool {
        self.items(row!("dotChecks")).iter().any(|item| item == "ALL" || *item == stage.to_string())
    }

    /// Has the graph drawn at `stage` too.
    #[must_use]
    pub fn with_dot_check(self, stage: DotCheck) -> Self {
        self.with(row!("dotChecks"), Value::Items(vec![stage.to_string()]))
    }

    /// The folder for the graph that the scheduler is given. Its key is `serializedPoprithmsShiftGraphsDir`.
    pub fn scheduler_dump_dir(&self) -> Option<&Path> {
        self.text(row!("serializedPoprithmsShiftGraphsDir")).map(Path::new)
    }

    /// Sets [`scheduler_dump_dir`](Self::scheduler_dump_dir).
    #[must_use]
    pub fn with_scheduler_dump_dir(self, folder: impl AsRef<Path>) -> Self {
        self.with(row!("serializedPoprithmsShiftGraphsDir"), path(folder.as_ref()))
    }

    /// The file for the weights of an ONNX model that is saved. Its key is `saveInitializersToFile`.
    pub fn initializers_file(&self) -> Option<&Path> {
        self.text(row!("saveInitializersToFile")).map(Path::new)
    }

    /// Sets [`initializers_file`](Self::initializers_file).
    #[must_use]
    pub fn with_initializers_file(self, file: impl AsRef<Path>) -> Self {
        self.with(row!("saveInitializersToFile"), path(file.as_ref()))
    }

    /// The folder in which compiled steps are cached, or `None` if they are not.
    ///
    /// Its keys are `enableEngineCaching` and `cachePath`. The first to be set of `POPTORCH_CACHE_DIR`,
    /// `POPXL_CACHE_DIR` and `POPART_CACHE_DIR` gives the defaults of both.
    pub fn cache_dir(&self) -> Option<PathBuf> {
        let folders = ["POPTORCH_CACHE_DIR", "POPXL_CACHE_DIR", "POPART_CACHE_DIR"].into_iter().filter_map(env::var_os);
        let ambient = folders.map(PathBuf::from).find(|folder| !folder.as_os_str().is_empty());
        let is_enabled = Option::read(self, row!("enableEngineCaching")).unwrap_or(ambient.is_some());
        let folder = self.text(row!("cachePath")).map(PathBuf::from).or(ambient);
        is_enabled.then(|| folder.unwrap_or_else(|| "session_cache".into()))
    }

    /// Has compiled steps cached in `folder`.
    #[must_use]
    pub fn with_cache_dir(self, folder: impl AsRef<Path>) -> Self {
        self.with(row!("enableEngineCaching"), Value::Flag(true)).with(row!("cachePath"), path(folder.as_ref()))
    }

    /// What is told, as a program compiles, how much is done out of [`progress_total`](Self::progress_total).
    pub fn progress_callback(&self) -> Option<&(dyn Fn(usize, usize) + Send + Sync)> {
        self.progress.as_ref().map(|progress| &*progress.0)
    }

    /// Sets [`progress_callback`](Self::progress_callback). It has no key, and files do not hold it.
    #[must_use]
    pub fn with_progress_callback(self, callback: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Progress(Arc::new(callback))), ..self }
    }
}

/// A path that is not Unicode becomes a value that [`Options::check`] refuses, never another path.
fn path(path: &Path) -> Value {
    path.to_str().map_or_else(|| Value::Items(vec![path.display().to_string()]), |text| Value::Text(text.into()))
}

impl fmt::Display for DotCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone)]
pub(crate) struct Progress(Arc<dyn Fn(usize, usize) + Send + Sync>);

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Progress")
    }
}

impl PartialEq for Progress {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

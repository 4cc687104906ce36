//! The cache on disk: an executable for each program, named by a hash of all that the program depends on.

use std::path::{Path, PathBuf};

use super::RELEASE;
use super::file::{self, Purpose};
use super::identity::hash;
use super::misfit::misfit;
use crate::diagnostics::{make_folder, warn};
use crate::task::{StepGraphs, Task};
use crate::{Options, TensorType};

/// Where one program is cached, whether or not it is yet. No trouble with the cache is more than a warning.
pub(crate) struct CacheEntry<'a> {
    folder: &'a Path,
    path: PathBuf,
    purpose: Purpose,
    options: &'a Options,
}

impl<'a> CacheEntry<'a> {
    pub(crate) fn new(folder: &'a Path, task: &Task, types: &[TensorType], options: &'a Options) -> Self {
        let purpose = Purpose::new(task, types, options);
        // A cached program would otherwise blame its faults on lines that have since moved.
        let locations = format!("{:?}", Vec::from_iter(task.graph.nodes().filter_map(|(_, node)| node.location())));
        let path = folder.join(hash([RELEASE.as_bytes(), &purpose.to_json(), locations.as_bytes()]) + ".poptorch");
        Self { folder, path, purpose, options }
    }

    pub(crate) fn read(&self, task: &Task) -> Option<StepGraphs> {
        if !self.path.exists() {
            return None;
        }
        let problem = match file::read(&self.path).map(|mut contents| contents.programs.pop()) {
            Ok(Some((purpose, graphs))) if purpose.to_json() == self.purpose.to_json() => {
                let Some(problem) = misfit(task, &purpose.input_types(), &graphs) else {
                    tracing::info!(path = %self.path.display(), "found in the cache");
                    return Some(graphs);
                };
                format!("{} is damaged: {problem}", self.path.display())
            }
            Ok(_) => format!("{} holds another program", self.path.display()),
            Err(error) => error.to_string(),
        };
        warn(self.options, format!("a cached program cannot be used, so it is compiled again: {problem}"));
        None
    }

    pub(crate) fn write(self, graphs: &StepGraphs) {
        let written = make_folder(self.folder).and_then(|()| {
            file::write(&self.path, &[(self.purpose, graphs.clone())], &[]).map_err(|error| error.to_string())
        });
        if let Err(problem) = written {
            warn(self.options, format!("a program is not cached: {problem}"));
        }
    }
}

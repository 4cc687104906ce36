//! Executables: a session's scheduled graphs in a file.

mod cache;
mod container;
mod error;
mod file;
mod identity;
mod misfit;

use std::path::Path;
use std::time::Instant;

pub(crate) use cache::CacheEntry;
pub use error::ExecutableError;
use file::Purpose;
pub use identity::Identity;
use misfit::misfit;

use crate::compiled::Compiled;
use crate::task::{StepGraphs, Task};
use crate::{Error, Graph, Mode, Session};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

impl Session {
    /// Saves the programs that it [keeps](Self::cached_programs), and any `metadata`, whole or not at all.
    ///
    /// The file holds their scheduled graphs: nothing specific to this CPU, and no weights unless they are constant.
    pub fn save_executable(&self, path: impl AsRef<Path>, metadata: &[u8]) -> Result<(), Error> {
        if self.paths.len() > 0 {
            return Err(Error::SizesInExecutable);
        }
        let mut programs = Vec::new();
        for program in self.programs.entries() {
            let (task, types) = (self.task(program.mode).expect("it has been compiled"), &program.input_types);
            // Running the passes again spares every session from keeping its graphs.
            programs.push((Purpose::new(task, types, &self.options), task.step_graphs(&task.pipeline, types)?));
        }
        if programs.is_empty() {
            return Err(ExecutableError::NothingCompiled.into());
        }
        Ok(file::write(path.as_ref(), &programs, metadata)?)
    }

    /// Makes the programs of a saved executable ready to run, with no passes, and returns its metadata.
    ///
    /// It refuses a file that was made for another model, another optimizer or other
    /// [options](crate::Options::program_settings), and then nothing has changed. The values of weights and of variable
    /// attributes may differ. The file is trusted as a program is: its checksum finds only damage.
    pub fn load_executable(&mut self, path: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        let contents = file::read(path.as_ref())?;
        contents.programs.iter().try_for_each(|(purpose, graphs)| self.check(path.as_ref(), purpose, graphs))?;
        self.compilations.check_engine()?;
        contents.programs.iter().try_for_each(|(purpose, graphs)| self.install(purpose, graphs))?;
        Ok(contents.metadata)
    }

    fn check(&self, path: &Path, purpose: &Purpose, graphs: &StepGraphs) -> Result<(), ExecutableError> {
        let mismatch = |[what, saved, found]: [&str; 3]| ExecutableError::Mismatch {
            path: path.into(),
            what: what.into(),
            saved: saved.into(),
            found: found.into(),
        };
        let needed = if purpose.mode.trains() { "an optimizer" } else { "a loss" };
        let task = self.task(purpose.mode).ok_or_else(|| mismatch([needed, "present", "absent"]))?;
        purpose.identity.difference(&Identity::of(task, &self.options)).map(mismatch).map_or(Ok(()), Err)?;
        let problem = misfit(task, &purpose.input_types(), graphs);
        problem.map_or(Ok(()), |problem| Err(ExecutableError::Corrupt { path: path.into(), problem }))
    }

    fn install(&mut self, purpose: &Purpose, graphs: &StepGraphs) -> Result<(), Error> {
        let (start, types) = (Instant::now(), purpose.input_types());
        graphs.iter().flat_map(Graph::states).try_for_each(|(_, state)| self.store.adopt(state))?;
        let task = self.task(purpose.mode).expect("its purpose has been checked");
        let program = Compiled::new(task, types.clone(), graphs, &self.store, &self.device, self.ipu.as_ref(), start)?;
        self.programs.insert(program, |known| known.mode == task.mode && known.input_types == types);
        Ok(())
    }

    pub(crate) fn task(&self, mode: Mode) -> Option<&Task> {
        match mode {
            Mode::Inference => Some(&self.inference),
            Mode::InferenceWithUpdates => Some(self.inference_with_updates.as_ref().unwrap_or(&self.inference)),
            Mode::Evaluation => self.evaluation.as_ref(),
            Mode::Training => self.training.as_ref(),
            Mode::TrainingWithOutputs => self.training_with_outputs.as_ref(),
        }
    }
}

/// The metadata that [`Session::save_executable`] was given. It can say how to build the session that loads the file.
pub fn executable_metadata(path: impl AsRef<Path>) -> Result<Vec<u8>, ExecutableError> {
    file::read_metadata(path.as_ref())
}

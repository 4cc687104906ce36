//! One compilation from start to end: the cache on disk or else the passes, then lowering.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::compiled::Compiled;
use crate::diagnostics::{Diagnostics, program_name, warn};
use crate::executable::CacheEntry;
use crate::task::{StepGraphs, Task};
use crate::{Error, Graph, Options, TensorType};

/// What the compilations of one session share.
#[derive(Debug)]
pub(crate) struct Compilations {
    options: Options,
    /// Settled once, because the environment has a say in it.
    cache_dir: Option<PathBuf>,
    begun: AtomicUsize,
}

impl Compilations {
    /// Logs the warnings that `options` draw.
    pub(crate) fn new(options: &Options) -> Self {
        options.warnings().into_iter().for_each(|warning| warn(options, warning));
        Self { options: options.clone(), cache_dir: options.cache_dir(), begun: 0.into() }
    }

    /// The program that `finish` makes of the graphs of `task` on inputs of these `types`.
    ///
    /// A model whose shapes depend on its data is given `specialised`, and is not cached on disk.
    pub(crate) fn compile(
        &self,
        task: &Task,
        types: Vec<TensorType>,
        specialised: Option<&Graph>,
        finish: impl FnOnce(Vec<TensorType>, &StepGraphs, Instant) -> Result<Compiled, Error>,
    ) -> Result<Compiled, Error> {
        let compiled = self.build(task, types, specialised, finish)?;
        self.check_engine().map(|()| compiled)
    }

    /// As [`compile`](Self::compile), for something that will not be run.
    pub(crate) fn with_graphs<T>(
        &self,
        task: &Task,
        types: Vec<TensorType>,
        finish: impl FnOnce(Vec<TensorType>, &StepGraphs, Instant) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.build(task, types, None, finish)
    }

    fn build<T>(
        &self,
        task: &Task,
        types: Vec<TensorType>,
        specialised: Option<&Graph>,
        finish: impl FnOnce(Vec<TensorType>, &StepGraphs, Instant) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (start, name) = (Instant::now(), program_name(&self.options, task.mode));
        let _span = tracing::info_span!("compile", name, mode = ?task.mode, inputs = ?types).entered();
        if let Some(most) = self.options.micro_batch_size().filter(|_| specialised.is_none()) {
            let rows = task.chunk_types(&types)?.iter().find_map(|(_, ty)| ty.shape.first().copied());
            rows.filter(|&rows| rows > most).map_or(Ok(()), |rows| Err(Error::LargeMicroBatch { rows, most }))?;
        }
        let diagnostics = Arc::new(Diagnostics::new(&self.options, task.mode, self.begun.fetch_add(1, Relaxed)));
        diagnostics.begin(&task.graph);
        let graphs = self.graphs(task, &types, specialised, &diagnostics)?;
        let finished = finish(types, &graphs, start)?;
        diagnostics.end();
        Ok(finished)
    }

    /// Fails if no program may be run.
    pub(crate) fn check_engine(&self) -> Result<(), Error> {
        if self.options.compile_engine() { Ok(()) } else { Err(Error::NoEngine) }
    }

    fn graphs(
        &self,
        task: &Task,
        types: &[TensorType],
        specialised: Option<&Graph>,
        diagnostics: &Arc<Diagnostics>,
    ) -> Result<StepGraphs, Error> {
        let folder = self.cache_dir.as_ref().filter(|_| specialised.is_none());
        let entry = folder.map(|folder| CacheEntry::new(folder, task, types, &self.options));
        if let Some(graphs) = entry.as_ref().filter(|_| !diagnostics.dumps()).and_then(|entry| entry.read(task)) {
            return Ok(graphs);
        }
        let watcher = Arc::clone(diagnostics);
        let pipeline = task.pipeline.clone().watched_by(move |stage, graph| watcher.pass(stage, graph));
        let graphs = match specialised {
            Some(model) => task.graphs_of(&pipeline, model, &[])?,
            None => task.step_graphs(&pipeline, types)?,
        };
        diagnostics.check()?;
        if let Some(entry) = entry {
            entry.write(&graphs);
        }
        Ok(graphs)
    }
}

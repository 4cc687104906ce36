//! A session's graphs, for looking at.

use crate::task::Task;
use crate::{Error, Graph, Mode, Session, StepIo};

impl Session {
    /// The model with the results that `mode` has, and without the values of its weights.
    ///
    /// It answers for [names](Graph::tensor_names) and [types](Graph::ty), and prints as [JSON](Graph::to_json).
    pub fn graph(&self, mode: Mode) -> Result<&Graph, Error> {
        Ok(&self.task_for(mode)?.graph)
    }

    /// The primitives of a step in `mode` on inputs of these types, in the order in which they run, with every tensor
    /// typed. If gradients are accumulated, a second graph holds the update. Nothing runs.
    pub fn step_graphs(&self, mode: Mode, io: &StepIo) -> Result<Vec<Graph>, Error> {
        let task = self.task_for(mode)?;
        task.check_names(io)?;
        Ok(task.step_graphs(&task.pipeline, &task.input_types(io)?)?.iter().cloned().collect())
    }

    pub(crate) fn task_for(&self, mode: Mode) -> Result<&Task, Error> {
        self.task(mode).ok_or(if mode.trains() { Error::NoOptimizer } else { Error::NoLoss })
    }
}

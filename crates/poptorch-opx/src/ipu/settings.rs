//! What a lowering is told besides its graphs.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use poptorch_ir::{Graph, Registry};
use poptorch_options::{ExecutionMode, MeanStrategy, Options, Reduction};

use super::Opx;
use super::spread::Execution;
use crate::LowerError;

/// Choices that change the program but not its results.
#[derive(Clone)]
#[must_use]
pub struct Settings {
    pub(super) available_memory_proportion: f64,
    pub(super) synthetic_data: bool,
    pub(super) alias_checking: bool,
    pub(super) modify_checking: bool,
    pub(super) execution: Execution,
    pub(super) opxs: BTreeMap<String, Arc<dyn Opx>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            available_memory_proportion: 0.6,
            synthetic_data: false,
            alias_checking: false,
            modify_checking: false,
            execution: Execution::default(),
            opxs: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// The share of a tile's memory that one product may use while it runs. The default is 0.6.
    pub fn with_available_memory_proportion(self, available_memory_proportion: f64) -> Self {
        Self { available_memory_proportion, ..self }
    }

    /// Whether inputs and outputs stay on the tiles, so that nothing is streamed.
    pub fn with_synthetic_data(self, synthetic_data: bool) -> Self {
        Self { synthetic_data, ..self }
    }

    /// Whether to refuse an output that overlaps an input without leave.
    pub fn with_alias_checking(self, alias_checking: bool) -> Self {
        Self { alias_checking, ..self }
    }

    /// Whether the simulator stops when an op changes an input without leave.
    pub fn with_modify_checking(self, modify_checking: bool) -> Self {
        Self { modify_checking, ..self }
    }

    /// Follows what `options` say of replicas, phases, tensor locations, IO tiles and each IPU's memory proportion.
    ///
    /// With a `mode`, ops run on the IPUs and in the stages that they name, which must be numbered as the passes leave
    /// them. The first graph is then a micro-batch, and a second is the update that follows.
    pub fn with_execution(self, mode: Option<ExecutionMode>, options: &Options) -> Self {
        let accumulates_means =
            options.reduction() == Reduction::Mean && options.mean_strategy() == MeanStrategy::Running;
        Self { execution: Execution { mode, options: options.clone(), accumulates_means }, ..self }
    }

    /// Lowers a custom op by `opx`. The name is `domain.name:version`, or `domain.name` for every version.
    pub fn with_opx(mut self, name: impl Into<String>, opx: impl Opx + 'static) -> Self {
        self.opxs.insert(name.into(), Arc::new(opx));
        self
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Settings"))
            .field("available_memory_proportion", &self.available_memory_proportion)
            .field("synthetic_data", &self.synthetic_data)
            .field("alias_checking", &self.alias_checking)
            .field("modify_checking", &self.modify_checking)
            .field("execution", &self.execution)
            .field("opxs", &self.opxs.keys())
            .finish()
    }
}

type Schedule<'a, E> = dyn FnMut(&Graph) -> Result<Graph, E> + 'a;

/// What it takes to lower loops, conditionals, host calls and custom ops.
pub struct Calls<'a, E = LowerError> {
    pub(super) registry: Registry,
    pub(super) schedule: Box<Schedule<'a, E>>,
}

impl<'a, E> Calls<'a, E> {
    /// Functions come from `registry`. `schedule` prepares the expanded graph inside a loop or a conditional, and must
    /// keep the names of its inputs and outputs.
    pub fn new(registry: &Registry, schedule: impl FnMut(&Graph) -> Result<Graph, E> + 'a) -> Self {
        Self { registry: registry.clone(), schedule: Box::new(schedule) }
    }
}

impl Default for Calls<'_> {
    /// No functions, and bodies lowered as they stand.
    fn default() -> Self {
        Self::new(&Registry::default(), |body| Ok(body.clone()))
    }
}

impl<E> fmt::Debug for Calls<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calls").field("registry", &self.registry).finish_non_exhaustive()
    }
}

//! Looking at the graph between passes.

use std::fmt;
use std::sync::Arc;

use poptorch_ir::Graph;

/// A point between passes. The variants are in the order in which they are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// The model is fitted to the types of its inputs.
    Specialised,
    /// It has its gradients and updates. Only training gets here.
    Differentiated,
    /// It is made of primitives, none yet fused.
    Simplified,
    /// The scheduler is about to get it.
    Unscheduled,
    /// It is finished.
    Scheduled,
}

type Callback = dyn Fn(Stage, &Graph) + Send + Sync;

/// Whoever is shown the graph at each stage, if anybody.
#[derive(Clone, Default)]
pub(crate) struct Watcher(pub(crate) Option<Arc<Callback>>);

impl Watcher {
    pub(crate) fn show(&self, stage: Stage, graph: &Graph) {
        if let Some(callback) = &self.0 {
            callback(stage, graph);
        }
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Watcher")
    }
}

/// Watching changes no result, so pipelines that differ only in it are equal.
impl PartialEq for Watcher {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

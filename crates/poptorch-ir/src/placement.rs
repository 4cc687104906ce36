//! What a model says about where its ops run, and about what the backward pass may compute again.
//!
//! These are attributes, so they pass from an op to its primitives and gradients, and are saved with the graph.

use crate::{Builder, Graph, GraphError, Node, NodeId, TensorId};

const PLACEMENT: &str = "placement";
const RECOMPUTATION: &str = "recomputation";

/// Where an op runs among several IPUs, and when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Placement {
    /// The IPU, counted within one replica.
    pub ipu: usize,
    /// Its stage in a pipeline. Without one, a stage begins wherever the IPU changes.
    pub stage: Option<usize>,
    /// Its phase in phased execution. Without one, it has that of the op before it.
    pub phase: Option<usize>,
}

impl Placement {
    /// On this IPU.
    pub fn on_ipu(ipu: usize) -> Self {
        Self { ipu, ..Self::default() }
    }

    /// The same, in this stage.
    #[must_use]
    pub fn in_stage(self, stage: usize) -> Self {
        Self { stage: Some(stage), ..self }
    }

    /// The same, in this phase.
    #[must_use]
    pub fn in_phase(self, phase: usize) -> Self {
        Self { phase: Some(phase), ..self }
    }

    fn numbers(self) -> [(&'static str, Option<usize>); 3] {
        [("ipu", Some(self.ipu)), ("stage", self.stage), ("phase", self.phase)]
    }
}

impl Builder {
    /// Places the ops that are added from now on. Those before the first call are on IPU 0. The CPU disregards it.
    pub fn set_placement(&mut self, placement: Placement) {
        for (key, number) in placement.numbers() {
            self.set_or_clear(PLACEMENT, key, number.map(|number| number.to_string()).as_deref());
        }
    }

    /// Runs `build`, whose ops the backward pass runs again rather than keep their results.
    pub fn recomputed<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        let is_nested = self.clear_attribute(RECOMPUTATION, "again").is_ok();
        self.set_attribute(RECOMPUTATION, "again", "true");
        let built = build(self);
        self.set_or_clear(RECOMPUTATION, "again", is_nested.then_some("true"));
        built
    }

    /// Makes `tensor` a checkpoint: automatic recomputation keeps it, with whatever else is alive at that point.
    pub fn recomputation_checkpoint(&mut self, tensor: TensorId) -> Result<(), GraphError> {
        self.check_own(&[tensor])?;
        self.graph.annotate(self.graph.producer(tensor), RECOMPUTATION, "checkpoint", "true");
        Ok(())
    }

    fn set_or_clear(&mut self, attribute: &str, key: &str, value: Option<&str>) {
        match value {
            Some(value) => self.set_attribute(attribute, key, value),
            None => _ = self.clear_attribute(attribute, key),
        }
    }
}

impl Graph {
    /// Gives `node` the parts of `placement` that are present.
    pub fn place(&mut self, node: NodeId, placement: Placement) {
        for (key, number) in placement.numbers() {
            number.into_iter().for_each(|number| self.annotate(node, PLACEMENT, key, &number.to_string()));
        }
    }

    /// Marks `node` as [`Builder::recomputed`] does.
    pub fn mark_recomputed(&mut self, node: NodeId) {
        self.annotate(node, RECOMPUTATION, "again", "true");
    }
}

impl Node {
    /// Where it runs, if it has been placed.
    pub fn placement(&self) -> Option<Placement> {
        let number = |key| self.attribute(PLACEMENT, key)?.parse().ok();
        Some(Placement { ipu: number("ipu")?, stage: number("stage"), phase: number("phase") })
    }

    /// Whether it is marked as [recomputed](Builder::recomputed).
    pub fn is_recomputed(&self) -> bool {
        self.attribute(RECOMPUTATION, "again").is_some()
    }

    /// Whether what it makes is a [checkpoint](Builder::recomputation_checkpoint).
    pub fn is_checkpoint(&self) -> bool {
        self.attribute(RECOMPUTATION, "checkpoint").is_some()
    }
}

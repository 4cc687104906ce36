//! Batch and matmul serialisation: primitives are cut along one axis, and the pieces run one after another.
//!
//! [`batch`] and [`matmuls`] each plan which nodes are cut, by the rules in [`ways`]. [`emit`] carries a plan out.

mod batch;
mod emit;
mod matmuls;
mod plan;
mod ways;

use poptorch_ir::{Graph, GraphError, NodeKind, Op, Serialisation};
use wildmatch::WildMatch;

pub use self::batch::BatchSlices;
use crate::PassError;

/// What a step makes in pieces, to save memory. By default, the matrix products that the model has marked.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Serialiser {
    batch: Option<BatchSlices>,
    layers: Vec<(String, Serialisation)>,
    keeps_matmuls_whole: bool,
}

impl Serialiser {
    /// Cuts each micro-batch into slices.
    pub fn with_batch_slices(self, batch: BatchSlices) -> Self {
        Self { batch: Some(batch), ..self }
    }

    /// Marks the matrix products whose labels match `glob`, whatever marks they have. The longest glob wins.
    pub fn with_matmuls(mut self, glob: &str, serialisation: Serialisation) -> Self {
        self.layers.push((glob.into(), serialisation));
        self.layers.sort_by_key(|(glob, _)| std::cmp::Reverse(glob.len()));
        self
    }

    /// Makes every matrix product whole, marked or not.
    pub fn without_matmuls(self) -> Self {
        Self { keeps_matmuls_whole: true, ..self }
    }

    /// Refuses a glob that matches no matrix product of `model`, nor any op that may be made of some.
    pub fn check(&self, model: &Graph) -> Result<(), GraphError> {
        let may_multiply = |op: &Op| op.is_matmul() || Op::composite_names().any(|name| name == op.name());
        let labels = || {
            let ops = model.nodes().filter(|(_, node)| matches!(node.kind(), NodeKind::Op(op) if may_multiply(op)));
            ops.filter_map(|(_, node)| node.label())
        };
        match self.layers.iter().find(|(glob, _)| !labels().any(|label| WildMatch::new(glob).matches(label))) {
            Some((glob, _)) => Err(GraphError::unknown_name("matrix product", glob, labels())),
            None => Ok(()),
        }
    }

    /// For the body of a loop or a conditional, whose inputs are no batch.
    pub(crate) fn for_body(&self) -> Self {
        Self { batch: None, ..self.clone() }
    }

    /// Settles the marks in a specialised graph of ops.
    pub(crate) fn mark(&self, mut graph: Graph) -> Result<Graph, GraphError> {
        if self.layers.is_empty() && !self.keeps_matmuls_whole {
            return Ok(graph);
        }
        let globs: Vec<_> = self.layers.iter().map(|(glob, mark)| (WildMatch::new(glob), *mark)).collect();
        let mark = |label: &str| globs.iter().find(|(glob, _)| glob.matches(label)).map(|&(_, mark)| Some(mark));
        let marks = graph.nodes().filter_map(|(id, node)| match self.keeps_matmuls_whole {
            true => Some((id, None)),
            false => Some((id, mark(node.label()?)?)),
        });
        marks.collect::<Vec<_>>().into_iter().try_for_each(|(id, mark)| graph.set_serialisation(id, mark))?;
        Ok(graph)
    }

    /// Cuts a graph of primitives that have yet to be fused. No pass that merges common work may follow.
    pub(crate) fn run(&self, mut graph: Graph) -> Result<Graph, PassError> {
        if let Some(batch) = &self.batch {
            graph = emit::cut(&batch.plan(&graph)?)?;
        }
        match matmuls::plan(&graph) {
            Some(plan) => Ok(emit::cut(&plan)?),
            None => Ok(graph),
        }
    }
}

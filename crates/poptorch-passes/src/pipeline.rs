//! The passes, in order.

use poptorch_ir::{Builder, Graph, GraphError};
use poptorch_optim::Optimizer;
use poptorch_tensor::TensorType;

use crate::PassError;
use crate::autodiff::differentiate;
use crate::batch_norm::use_batch_statistics;
use crate::common::merge_common;
use crate::dead::remove_dead;
use crate::defer::defer_updates;
use crate::fold::fold_constants;
use crate::fuse::fuse;
use crate::pool_grad::hoist_over_pool_grads;
use crate::reshapes::sink_reshapes;
use crate::schedule::schedule;
use crate::views::simplify_views;

/// Turns a model into the step that is run for one set of input shapes.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Pipeline {
    optimizer: Option<Optimizer>,
    fuses: bool,
}

/// Runs one pass in a span of its name, and verifies its result in debug builds.
macro_rules! pass {
    ($name:literal, $result:expr) => {{
        let _span = tracing::debug_span!($name).entered();
        verified($name, $result?)?
    }};
}

impl Pipeline {
    /// For a step that gives the graph's outputs, and its loss if it has one, and changes no state.
    pub fn inference() -> Self {
        Self { optimizer: None, fuses: true }
    }

    /// For a step that also updates, by `optimizer`, every weight that the loss depends on.
    pub fn training(optimizer: &Optimizer) -> Self {
        Self { optimizer: Some(optimizer.clone()), fuses: true }
    }

    /// Keeps every primitive apart, which is slower but easier to profile and debug.
    pub fn without_fusion(self) -> Self {
        Self { fuses: false, ..self }
    }

    /// The step for `inputs` of the given types: only inputs, state, constants and primitives, every tensor typed, in
    /// the order in which they are to run.
    ///
    /// Inputs and state that no result needs are left out, and such inputs need not be given. Training adds the
    /// optimizer's state. The values of state are never read.
    ///
    /// A node that makes a state's new value comes after every node that can fault. It also comes after every other
    /// reader of the old value, unless such a reader has to wait for it.
    pub fn run(&self, graph: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, PassError> {
        let _span = tracing::info_span!("passes").entered();
        let step = match &self.optimizer {
            Some(optimizer) => training_step(graph, inputs, optimizer)?,
            None => inference_step(graph, inputs)?,
        };
        self.optimise(step)
    }

    fn optimise(&self, mut graph: Graph) -> Result<Graph, PassError> {
        graph = pass!("expand", graph.expand());
        graph = pass!("remove_dead", remove_dead(&graph));
        graph = pass!("fold_constants", fold_constants(&graph));
        graph = tidy(&graph)?;
        graph = pass!("simplify_views", simplify_views(&graph));
        graph = tidy(&graph)?;
        if self.fuses {
            graph = pass!("hoist_over_pool_grads", hoist_over_pool_grads(&graph));
            graph = pass!("sink_reshapes", sink_reshapes(&graph));
            graph = tidy(&graph)?;
            graph = pass!("fuse", fuse(&graph));
        }
        graph = pass!("defer_updates", defer_updates(&graph));
        Ok(pass!("schedule", schedule(&graph)))
    }
}

fn inference_step(model: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, PassError> {
    let mut graph = model.clone();
    graph.clear_updates();
    graph = pass!("remove_dead", remove_dead(&graph));
    Ok(pass!("specialise", specialise(&graph, model, inputs)))
}

fn training_step(model: &Graph, inputs: &[(&str, TensorType)], optimizer: &Optimizer) -> Result<Graph, PassError> {
    let mut graph = pass!("remove_dead", remove_dead(model));
    graph = pass!("use_batch_statistics", use_batch_statistics(&graph));
    graph = pass!("specialise", specialise(&graph, model, inputs));
    let (graph, gradients) = tracing::debug_span!("differentiate").in_scope(|| differentiate(&graph, Some(optimizer)))?;
    let mut builder = Builder::from(verified("differentiate", graph)?);
    Ok(pass!("optimizer", optimizer.update(&mut builder, &gradients).map(|()| builder.finish())))
}

/// `graph` for the `inputs` that it still has. A name that even the whole `model` lacks is a mistake.
fn specialise(graph: &Graph, model: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, GraphError> {
    let has = |graph: &Graph, name: &str| graph.inputs().any(|(_, input)| input.name == name);
    if let Some((name, _)) = inputs.iter().find(|(name, _)| !has(model, name)) {
        return Err(GraphError::unknown_name("input", name, model.inputs().map(|(_, input)| input.name.as_str())));
    }
    graph.specialise(&inputs.iter().filter(|(name, _)| has(graph, name)).cloned().collect::<Vec<_>>())
}

/// Leaves each value computed once and read only by nodes that matter, for the passes that count a tensor's uses.
fn tidy(graph: &Graph) -> Result<Graph, PassError> {
    let merged = pass!("merge_common", merge_common(graph));
    Ok(pass!("remove_dead", remove_dead(&merged)))
}

fn verified(pass: &'static str, graph: Graph) -> Result<Graph, PassError> {
    if cfg!(debug_assertions) {
        graph.verify().map_err(|problem| PassError::Malformed { pass, problem: problem.into() })?;
    }
    Ok(graph)
}

//! The passes, in order.

use std::sync::Arc;

use poptorch_ir::{Builder, Graph, GraphError, TensorId};
use poptorch_optim::Optimizer;
use poptorch_options::{ExecutionMode, Options, Recomputation};
use poptorch_tensor::TensorType;

use crate::anchors::{outputs_of_kind, return_updated};
use crate::autodiff::differentiate;
use crate::batch_norm::use_batch_statistics;
use crate::common::merge_common;
use crate::dead::remove_dead;
use crate::defer::defer_updates;
use crate::fold::fold_constants;
use crate::fuse::fuse;
use crate::pool_grad::hoist_over_pool_grads;
use crate::precision::Precision;
use crate::recompute::recompute;
use crate::reshapes::sink_reshapes;
use crate::schedule::schedule;
use crate::spread::Spread;
use crate::spread::layers::{self, Layer};
use crate::sums::merge_sums;
use crate::views::simplify_views;
use crate::watch::{Stage, Watcher};
use crate::{Accumulation, Anchored, PassError, Serialiser, checkpoints};

/// Turns a model into the step that is run for one set of input shapes.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Pipeline {
    optimizer: Option<Optimizer>,
    /// Whether a step without an optimizer makes the graph's own updates. One with an optimizer always does.
    keeps_updates: bool,
    fuses: bool,
    precision: Precision,
    serialiser: Serialiser,
    spread: Option<Spread>,
    recomputation: Recomputation,
    watcher: Watcher,
    anchors: Vec<(String, Anchored)>,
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
        let (precision, serialiser, spread, watcher, anchors) = Default::default();
        let recomputation = Recomputation::None;
        Self {
            optimizer: None,
            keeps_updates: false,
            fuses: true,
            precision,
            serialiser,
            spread,
            recomputation,
            watcher,
            anchors,
        }
    }

    /// As [`inference`](Self::inference), but the step makes the updates that the graph itself gives its state.
    pub fn inference_with_updates() -> Self {
        Self { keeps_updates: true, ..Self::inference() }
    }

    /// For a step that also updates, by `optimizer`, every weight that the loss depends on.
    pub fn training(optimizer: &Optimizer) -> Self {
        Self { optimizer: Some(optimizer.clone()), ..Self::inference() }
    }

    /// Keeps every primitive apart, which is slower but easier to profile and debug.
    pub fn without_fusion(self) -> Self {
        Self { fuses: false, ..self }
    }

    /// Sets how the step rounds, and whether it checks its floats.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets what the step makes in pieces.
    pub fn with_serialiser(self, serialiser: Serialiser) -> Self {
        Self { serialiser, ..self }
    }

    /// Places every op on one of the IPUs that `options` give, for execution in `mode`.
    pub fn with_spread(self, mode: ExecutionMode, options: &Options) -> Self {
        Self { spread: Some(Spread::new(mode, options)), ..self }
    }

    /// Sets what a training step computes again, besides the ops that the model marks.
    pub fn with_recomputation(self, recomputation: Recomputation) -> Self {
        Self { recomputation, ..self }
    }

    /// Makes a training step return, as its `output`, what is `anchored` on that output's tensor.
    pub fn with_anchor(mut self, output: impl Into<String>, anchored: Anchored) -> Self {
        self.anchors.push((output.into(), anchored));
        self
    }

    /// Shows `watcher` the graph at each [`Stage`].
    pub fn watched_by(self, watcher: impl Fn(Stage, &Graph) + Send + Sync + 'static) -> Self {
        Self { watcher: Watcher(Some(Arc::new(watcher))), ..self }
    }

    /// The settings of its optimizer and anchors that are compiled into a step, by name.
    pub fn program_settings(&self) -> Vec<(String, String)> {
        let optimizer = self.optimizer.iter().flat_map(Optimizer::program_settings);
        let anchors = self.anchors.iter().map(|(name, anchored)| (format!("anchor `{name}`"), format!("{anchored:?}")));
        let spread = self.spread.iter().map(|spread| ("the spread over IPUs".into(), spread.describe()));
        optimizer.map(|(name, value)| (format!("the optimizer's {name}"), value)).chain(anchors).chain(spread).collect()
    }

    /// For a graph inside one of the step's loops or conditionals: inference, fused and rounded as the step is.
    pub fn for_body(&self) -> Self {
        Self {
            fuses: self.fuses,
            precision: self.precision,
            serialiser: self.serialiser.for_body(),
            ..Self::inference()
        }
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
            Some(optimizer) => {
                let (mut builder, gradients) = self.backward(graph, inputs, optimizer)?;
                let step = pass!("optimizer", optimizer.update(&mut builder, &gradients).map(|()| builder.finish()));
                return_updated(step, &self.anchors)?
            }
            None => self.specialised(graph, inputs)?,
        };
        self.watcher.show(if self.optimizer.is_some() { Stage::Differentiated } else { Stage::Specialised }, &step);
        self.optimise(step)
    }

    /// As [`run`](Self::run), but for training on several micro-batches between updates.
    ///
    /// The first graph is one micro-batch, which adds each weight's gradient to the state `Accum___` and its name. The
    /// second has no inputs; it updates the weights from that state, and zeroes it. A watcher sees only the first.
    pub fn run_accumulating(
        &self,
        graph: &Graph,
        inputs: &[(&str, TensorType)],
        accumulation: Accumulation,
    ) -> Result<(Graph, Graph), PassError> {
        let _span = tracing::info_span!("passes").entered();
        let optimizer = self.optimizer.as_ref().ok_or(PassError::AccumulationInInference)?;
        if let Some((anchor, _)) = outputs_of_kind(graph, &self.anchors, Anchored::Updated).pop() {
            return Err(PassError::UpdatedWhileAccumulating { anchor });
        }
        let (mut builder, gradients) = self.backward(graph, inputs, optimizer)?;
        let update = pass!("optimizer", accumulation.split(&mut builder, &gradients, optimizer));
        let micro_batch = verified("accumulate", builder.finish())?;
        self.watcher.show(Stage::Differentiated, &micro_batch);
        let unwatched = Self { watcher: Watcher::default(), ..self.clone() };
        Ok((self.optimise(micro_batch)?, unwatched.optimise(update)?))
    }

    /// What the step specialises: the parts of `model` that it needs, with dropouts and batch norms in its mode.
    ///
    /// The result, specialised or not, can take the model's place in [`run`](Self::run).
    pub fn forward(&self, model: &Graph) -> Result<Graph, PassError> {
        let mut graph = model.clone();
        graph.set_formulas(self.precision.formulas);
        if self.optimizer.is_none() {
            if !self.keeps_updates {
                graph.clear_updates();
            }
            return Ok(pass!("remove_dead", remove_dead(&graph)));
        }
        graph = pass!("remove_dead", remove_dead(&self.precision.for_training(graph)?));
        Ok(pass!("use_batch_statistics", use_batch_statistics(&graph)))
    }

    /// The layers of `model` for `inputs`, as a placement counts them.
    pub fn layers(&self, model: &Graph, inputs: &[(&str, TensorType)]) -> Result<Vec<Layer>, PassError> {
        let graph = Self { spread: None, ..self.clone() }.specialised(model, inputs)?;
        Ok(layers::list(&graph, self.optimizer.is_some())?)
    }

    /// The forward pass of `model` for `inputs`, computing no more than its results need.
    fn specialised(&self, model: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, PassError> {
        let graph = pass!("specialise", specialise(&self.forward(model)?, model, inputs));
        let graph = self.serialiser.mark(graph)?;
        let narrowed = tracing::debug_span!("narrow").in_scope(|| self.fuses.then(|| graph.narrowed())).transpose()?;
        let mut graph = narrowed.flatten().map_or(Ok(graph), |narrowed| verified("narrow", narrowed))?;
        if let Some(spread) = &self.spread {
            graph = pass!("spread", spread.apply(graph, self.optimizer.is_some()));
        }
        Ok(checkpoints::mark(graph, self.recomputation, self.spread.is_some()))
    }

    /// The forward and backward passes of `model`, and each weight that they reach with its gradient.
    fn backward(
        &self,
        model: &Graph,
        inputs: &[(&str, TensorType)],
        optimizer: &Optimizer,
    ) -> Result<(Builder, Vec<(TensorId, TensorId)>), PassError> {
        let graph = self.specialised(model, inputs)?;
        self.watcher.show(Stage::Specialised, &graph);
        let anchored = outputs_of_kind(&graph, &self.anchors, Anchored::Gradient);
        let span = tracing::debug_span!("differentiate");
        let (graph, gradients) = span.in_scope(|| differentiate(&graph, Some(optimizer), &anchored))?;
        Ok((verified("differentiate", graph)?.into(), gradients))
    }

    fn optimise(&self, mut graph: Graph) -> Result<Graph, PassError> {
        graph = pass!("expand", self.precision.expand(graph));
        graph = pass!("remove_dead", remove_dead(&graph));
        graph = pass!("fold_constants", fold_constants(&graph));
        graph = tidy(&graph)?;
        if self.fuses {
            graph = pass!("merge_sums", merge_sums(graph));
        }
        graph = pass!("simplify_views", simplify_views(&graph));
        graph = tidy(&graph)?;
        graph = pass!("round", self.precision.round(graph));
        self.watcher.show(Stage::Simplified, &graph);
        if self.fuses {
            graph = pass!("hoist_over_pool_grads", hoist_over_pool_grads(&graph));
            graph = pass!("sink_reshapes", sink_reshapes(&graph));
            graph = tidy(&graph)?;
            graph = pass!("recompute", recompute(graph));
        }
        graph = pass!("serialise", self.serialiser.run(graph));
        if self.fuses {
            graph = pass!("fuse", fuse(&graph));
        }
        graph = pass!("defer_updates", defer_updates(&graph));
        if self.optimizer.is_some() {
            graph = pass!("run_again", checkpoints::run_again(graph, self.recomputation));
        }
        self.watcher.show(Stage::Unscheduled, &graph);
        graph = pass!("schedule", schedule(&graph));
        self.watcher.show(Stage::Scheduled, &graph);
        Ok(graph)
    }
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

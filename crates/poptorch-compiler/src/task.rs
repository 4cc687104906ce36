//! What each mode computes, whatever the shapes.

use poptorch_hostio::{Batching, synthetic_input};
use poptorch_ir::Role;
use poptorch_options::{ExecutionMode, MeanStrategy, Reduction, SyntheticData};
use poptorch_passes::{Accumulation, Pipeline};

use crate::anchor::Returns;
use crate::ipu::execution;
use crate::state::Store;
use crate::weights::with_constant_weights;
use crate::{Error, Fusion, Graph, GraphError, Input, Optimizer, Options, Returned, StepIo, Tensor, TensorType};

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Gives the outputs, as [`Session::infer`](crate::Session::infer) does.
    Inference,
    /// Also changes buffers, as [`Session::infer_and_update_into`](crate::Session::infer_and_update_into) does.
    InferenceWithUpdates,
    /// Gives the outputs and the loss, as [`Session::evaluate`](crate::Session::evaluate) does.
    Evaluation,
    /// Gives the loss and updates the weights, as [`Session::train`](crate::Session::train) does.
    Training,
    /// Also gives the outputs and every anchor, as [`Session::train_into`](crate::Session::train_into) does.
    TrainingWithOutputs,
}

impl Mode {
    pub(crate) fn trains(self) -> bool {
        matches!(self, Self::Training | Self::TrainingWithOutputs)
    }

    pub(crate) fn changes_state(self) -> bool {
        self.trains() || self == Self::InferenceWithUpdates
    }
}

/// The model as one mode sees it.
#[derive(Debug)]
pub(crate) struct Task {
    pub(crate) mode: Mode,
    pub(crate) graph: Graph,
    pub(crate) pipeline: Pipeline,
    pub(crate) batching: Batching,
    /// How several IPUs or phases take turns, if there are any.
    pub(crate) execution: Option<ExecutionMode>,
    /// Absent if each micro-batch updates the weights itself, or nothing does.
    pub(crate) accumulation: Option<Accumulation>,
    /// The inputs that the results depend on. Their types decide which program runs.
    pub(crate) inputs: Vec<Input>,
    /// The names of the model's other inputs, which may be given but are not looked at.
    spare_inputs: Vec<String>,
    /// In the model's order.
    pub(crate) outputs: Vec<(String, Source)>,
    /// With its seed.
    synthetic: (SyntheticData, u64),
}

/// Where an output comes from.
#[derive(Debug)]
pub(crate) enum Source {
    Program(Returned),
    /// A constant that is merely returned is no part of the program, and is always one chunk.
    Host(Tensor),
}

/// The scheduled primitives of a step.
#[derive(Clone, Debug)]
pub(crate) struct StepGraphs {
    pub(crate) micro_batch: Graph,
    /// What runs after each device iteration, if gradients are accumulated.
    pub(crate) update: Option<Graph>,
}

/// What every task of a session is made from.
pub(crate) struct Setting<'a> {
    pub(crate) model: &'a Graph,
    pub(crate) returns: &'a Returns,
    pub(crate) optimizer: Option<&'a Optimizer>,
    pub(crate) options: &'a Options,
    pub(crate) store: &'a Store,
    pub(crate) has_tiles: bool,
}

impl Task {
    pub(crate) fn new(mode: Mode, setting: &Setting) -> Result<Self, Error> {
        let Setting { returns, options, .. } = *setting;
        let mut graph = graph_for(mode, setting);
        let accumulated = if mode.trains() { options.gradient_accumulation() } else { 1 };
        let batching = Batching::new(options.device_iterations(), accumulated, options.replication_factor())?;
        let batching = batching.with_input_groups(options.input_group_size(), options.input_grouping())?;
        let batching = batching.among(options.process_id(), options.processes());
        let outputs = sources(mode, &graph, setting, &batching)?;
        graph.retain_outputs(|name| {
            outputs.iter().any(|output| matches!(output, (known, Source::Program(_)) if known == name))
        });

        let mut pipeline = match setting.optimizer {
            Some(optimizer) if mode.trains() => Pipeline::training(optimizer),
            _ if mode.changes_state() => Pipeline::inference_with_updates(),
            _ => Pipeline::inference(),
        };
        let execution = setting.has_tiles.then(|| execution::mode_of(mode, &graph, options, &batching)).flatten();
        pipeline = execution.into_iter().fold(pipeline, |pipeline, mode| pipeline.with_spread(mode, options));
        if mode.trains() {
            pipeline = pipeline.with_recomputation(execution::recomputation(execution, &graph, options));
            let anchored = graph.outputs().filter_map(|(name, _)| Some((name, returns.anchored(name)?)));
            pipeline = anchored.fold(pipeline, |pipeline, (name, anchored)| pipeline.with_anchor(name, anchored));
        } else {
            graph = with_constant_weights(graph, setting.store, options)?;
        }
        let pipeline = if options.fusion() == Fusion::Disabled { pipeline.without_fusion() } else { pipeline };
        let pipeline = pipeline.with_precision(crate::random::precision(options));
        let pipeline = pipeline.with_serialiser(crate::serialise::serialiser(&graph, options));

        let is_needed = graph.ancestors(graph.results());
        let (needed, spare): (Vec<_>, Vec<_>) =
            graph.inputs().partition(|(id, _)| is_needed[graph.producer(*id).index()]);
        Ok(Self {
            mode,
            pipeline,
            batching,
            execution,
            accumulation: accumulation(&batching, options).filter(|_| mode.trains()),
            inputs: needed.into_iter().map(|(_, input)| input.clone()).collect(),
            spare_inputs: spare.into_iter().map(|(_, input)| input.name.clone()).collect(),
            outputs,
            synthetic: (options.synthetic_data(), options.random_seed()),
            graph,
        })
    }

    /// Refuses an input that the model does not have.
    #[inline]
    pub(crate) fn check_names(&self, io: &StepIo) -> Result<(), GraphError> {
        self.check_input_names(io.inputs().map(|(name, _)| name))
    }

    #[inline]
    pub(crate) fn check_input_names<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> Result<(), GraphError> {
        let known = || self.inputs.iter().map(|input| &input.name).chain(&self.spare_inputs).map(String::as_str);
        match names.find(|name| known().all(|known| known != *name)) {
            Some(name) => Err(GraphError::unknown_name("input", name, known())),
            None => Ok(()),
        }
    }

    /// The type in `io`, for the whole step, of each input that is needed.
    pub(crate) fn input_types(&self, io: &StepIo) -> Result<Vec<TensorType>, Error> {
        let ty = |input: &Input| match (io.get(&input.name), input.fixed_type()) {
            (Some(given), _) => Ok(given.ty()),
            (None, Some(fixed)) if self.is_synthetic() => Ok(self.batching.input_type(&fixed)?),
            (None, _) => Err(input.missing().into()),
        };
        self.inputs.iter().map(ty).collect()
    }

    /// The types for whole steps whose micro-batches are like `io`.
    pub(crate) fn step_types_like(&self, io: &StepIo) -> Result<Vec<TensorType>, Error> {
        self.check_names(io)?;
        let given = self.inputs.iter().map(|input| io.get(&input.name).ok_or_else(|| input.missing()));
        given.map(|given| Ok(self.batching.input_type(&given?.ty())?)).collect()
    }

    /// Whether `io` has each input that is needed, with these `types`. It allocates nothing.
    #[inline]
    pub(crate) fn has_types(&self, io: &StepIo, types: &[TensorType]) -> bool {
        self.inputs.iter().zip(types).all(|(input, ty)| match io.get(&input.name) {
            Some(given) => given.has_type(ty),
            None => self.is_synthetic() && input.dims.iter().all(|dim| dim.size().is_some()),
        })
    }

    /// The graphs of a step whose whole inputs have these `types`. `pipeline` is its own, watched or not.
    pub(crate) fn step_graphs(&self, pipeline: &Pipeline, types: &[TensorType]) -> Result<StepGraphs, Error> {
        self.graphs_of(pipeline, &self.graph, &self.chunk_types(types)?)
    }

    /// What one micro-batch gets of each input, if whole inputs have these `types`.
    pub(crate) fn chunk_types(&self, types: &[TensorType]) -> Result<Vec<(&str, TensorType)>, Error> {
        let mut inputs = Vec::with_capacity(types.len());
        for (Input { name, dims, .. }, ty) in self.inputs.iter().zip(types) {
            inputs.push((name.as_str(), self.batching.input_chunk_type(name, ty, dims.len())?));
        }
        Ok(inputs)
    }

    /// The graphs of a step of `model`, which is this task's own or was specialised from it.
    pub(crate) fn graphs_of(
        &self,
        pipeline: &Pipeline,
        model: &Graph,
        inputs: &[(&str, TensorType)],
    ) -> Result<StepGraphs, Error> {
        let Some(accumulation) = self.accumulation else {
            return Ok(StepGraphs { micro_batch: pipeline.run(model, inputs)?, update: None });
        };
        let (micro_batch, update) = pipeline.run_accumulating(model, inputs, accumulation)?;
        Ok(StepGraphs { micro_batch, update: Some(update) })
    }

    /// Refuses a step that would leave replicas with different buffers, unless `options` allow that.
    pub(crate) fn check_buffer_updates(&self, graphs: &StepGraphs, options: &Options) -> Result<(), Error> {
        let mut updated = graphs.micro_batch.updates().filter_map(|(state, _)| graphs.micro_batch.state(state));
        match updated.find(|state| state.role == Role::Buffer) {
            Some(buffer) if self.has_several_input_groups() && options.broadcast_buffers() => {
                Err(Error::BroadcastBuffers { name: buffer.name.clone() })
            }
            _ => Ok(()),
        }
    }

    fn has_several_input_groups(&self) -> bool {
        self.batching.input_groups() > 1 || (self.mode.trains() && self.batching.ranks() > 1)
    }

    /// What every micro-batch reads in place of the caller's input `name`, if data is synthetic.
    pub(crate) fn synthetic_input(&self, name: &str, ty: &TensorType) -> Result<Option<Tensor>, Error> {
        Ok(synthetic_input(self.synthetic.0, self.synthetic.1, name, ty)?)
    }

    pub(crate) fn is_synthetic(&self) -> bool {
        self.synthetic.0 != SyntheticData::Off
    }
}

impl StepGraphs {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Graph> {
        [&self.micro_batch].into_iter().chain(&self.update)
    }
}

/// The model with the results that `mode` has.
fn graph_for(mode: Mode, Setting { model, returns, .. }: &Setting) -> Graph {
    let mut graph = (*model).clone();
    if mode.trains() {
        graph.retain_outputs(|_| mode == Mode::TrainingWithOutputs);
        return graph;
    }
    if !mode.changes_state() {
        graph.clear_updates();
    }
    graph.retain_outputs(|name| returns.anchored(name).is_none());
    if mode != Mode::Evaluation {
        graph.clear_loss();
        // An anchor on the way to the loss must not make inference ask for the labels.
        let outputs = model.outputs().filter(|(name, _)| !returns.is_anchor(name)).map(|(_, tensor)| tensor);
        let (for_outputs, for_loss) = (model.ancestors(outputs), model.ancestors(model.loss()));
        let nodes = model.inputs().map(|(input, _)| model.producer(input).index());
        let labels: Vec<_> = nodes.filter(|&node| for_loss[node] && !for_outputs[node]).collect();
        let needs_labels = |tensor| {
            let needed = model.ancestors([tensor]);
            labels.iter().any(|&node| needed[node])
        };
        let dropped: Vec<_> =
            model.outputs().filter(|&(name, tensor)| returns.is_anchor(name) && needs_labels(tensor)).collect();
        graph.retain_outputs(|name| dropped.iter().all(|(known, _)| *known != name));
    }
    graph
}

fn sources(mode: Mode, graph: &Graph, setting: &Setting, batching: &Batching) -> Result<Vec<(String, Source)>, Error> {
    let Setting { returns, options, .. } = *setting;
    let usual = match options.output_mode() {
        Some(usual) => Returned::new(usual, options.output_return_period()),
        None if mode.trains() => Returned::Final,
        None => Returned::All,
    };
    let source = |(name, tensor): (&str, _)| {
        let returned = returns.mode(name).unwrap_or(usual);
        batching.output_chunks(name, returned)?;
        let constant = graph.constant(tensor).filter(|_| returns.anchored(name).is_none());
        Ok((name.into(), constant.cloned().map_or(Source::Program(returned), Source::Host)))
    };
    graph.outputs().map(source).collect()
}

/// Replicas take turns on one copy of the weights, so their gradients are accumulated like further micro-batches.
fn accumulation(batching: &Batching, options: &Options) -> Option<Accumulation> {
    match (
        batching.accumulation().saturating_mul(batching.global_replicas()),
        options.reduction(),
        options.mean_strategy(),
    ) {
        (1, ..) => None,
        (_, Reduction::Mean, MeanStrategy::Running) => Some(Accumulation::RunningMean),
        (count, Reduction::Mean, _) => Some(Accumulation::Mean(count)),
        _ => Some(Accumulation::Sum),
    }
}

//! What each mode computes, whatever the shapes.

use poptorch_passes::Pipeline;

use crate::{Error, Fusion, Graph, GraphError, Input, Optimizer, Options, StepIo, TensorType};

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Gives the outputs, as [`Session::infer`](crate::Session::infer) does.
    Inference,
    /// Gives the outputs and the loss, as [`Session::evaluate`](crate::Session::evaluate) does.
    Evaluation,
    /// Gives the loss and updates the weights, as [`Session::train`](crate::Session::train) does.
    Training,
}

/// The model as one mode sees it.
#[derive(Debug)]
pub(crate) struct Task {
    pub(crate) mode: Mode,
    graph: Graph,
    pipeline: Pipeline,
    /// The inputs that the results depend on. Their types decide which program runs.
    pub(crate) inputs: Vec<Input>,
    /// The names of the model's other inputs, which may be given but are not looked at.
    spare_inputs: Vec<String>,
}

impl Task {
    pub(crate) fn inference(mut graph: Graph, options: &Options) -> Self {
        graph.clear_loss();
        graph.clear_updates();
        Self::new(Mode::Inference, graph, Pipeline::inference(), options)
    }

    pub(crate) fn evaluation(mut graph: Graph, options: &Options) -> Self {
        graph.clear_updates();
        Self::new(Mode::Evaluation, graph, Pipeline::inference(), options)
    }

    pub(crate) fn training(mut graph: Graph, optimizer: &Optimizer, options: &Options) -> Self {
        graph.retain_outputs(|_| false);
        Self::new(Mode::Training, graph, Pipeline::training(optimizer), options)
    }

    fn new(mode: Mode, graph: Graph, pipeline: Pipeline, options: &Options) -> Self {
        let pipeline = if options.fusion() == Fusion::Disabled { pipeline.without_fusion() } else { pipeline };
        let is_needed = graph.ancestors(graph.results());
        let (needed, spare): (Vec<_>, Vec<_>) =
            graph.inputs().partition(|(id, _)| is_needed[graph.producer(*id).index()]);
        let inputs = needed.into_iter().map(|(_, input)| input.clone()).collect();
        let spare_inputs = spare.into_iter().map(|(_, input)| input.name.clone()).collect();
        Self { mode, graph, pipeline, inputs, spare_inputs }
    }

    /// Refuses an input that the model does not have.
    pub(crate) fn check_names(&self, io: &StepIo) -> Result<(), GraphError> {
        let known = || self.inputs.iter().map(|input| &input.name).chain(&self.spare_inputs).map(String::as_str);
        match io.inputs().find(|(name, _)| known().all(|known| known != *name)) {
            Some((name, _)) => Err(GraphError::unknown_name("input", name, known())),
            None => Ok(()),
        }
    }

    /// The type in `io` of each input that is needed.
    pub(crate) fn input_types(&self, io: &StepIo) -> Result<Vec<TensorType>, GraphError> {
        self.inputs.iter().map(|input| Ok(io.get(&input.name).ok_or_else(|| input.missing())?.ty())).collect()
    }

    /// Whether `io` has each input that is needed, with these `types`. It allocates nothing.
    pub(crate) fn has_types(&self, io: &StepIo, types: &[TensorType]) -> bool {
        self.inputs.iter().zip(types).all(|(input, ty)| {
            io.get(&input.name).is_some_and(|given| given.dtype() == ty.dtype && *given.shape() == *ty.shape)
        })
    }

    /// The scheduled primitives of a step on inputs of these `types`.
    pub(crate) fn step_graph(&self, types: &[TensorType]) -> Result<Graph, Error> {
        let inputs: Vec<_> = self.inputs.iter().map(|input| input.name.as_str()).zip(types.iter().cloned()).collect();
        Ok(self.pipeline.run(&self.graph, &inputs)?)
    }
}

//! Loading a step's graph together with the graphs inside its loops and conditionals.

use poptorch_engine::Executable;
use poptorch_ir::Registry;
use poptorch_passes::Pipeline;
use poptorch_primitive::Function;
use poptorch_program::{Storage, VariableId};

use crate::{Device, Error, Graph};

/// What loading needs besides the graph.
pub(crate) struct Loader<'a> {
    pub(crate) device: &'a Device,
    /// The model's; a step's graph that was read from a file has none.
    pub(crate) registry: &'a Registry,
    pub(crate) pipeline: &'a Pipeline,
}

impl Loader<'_> {
    /// Lowers and loads the scheduled `graph`, and binds its calls.
    pub(crate) fn load(&self, graph: &Graph) -> Result<Executable, Error> {
        let program = tracing::info_span!("lower").in_scope(|| poptorch_opx::lower(graph, self.device.target()))?;
        let mut executable = self.device.load(program)?;
        executable.bind_calls(|call| self.registry.bind(call, |body| self.compile(&body)))?;
        Ok(executable)
    }

    fn compile(&self, body: &Graph) -> Result<Function, Error> {
        let executable = self.load(&schedule_body(self.pipeline, body)?)?;
        let find = |storage: Storage| -> Option<VariableId> {
            executable.program().variables().find(|(_, variable)| variable.storage == storage).map(|(id, _)| id)
        };
        let reads: Vec<_> = body.inputs().map(|(_, input)| find(Storage::Input(input.name.clone()))).collect();
        let writes: Vec<_> = body.outputs().map(|(name, _)| find(Storage::Output(name.into()))).collect();
        Ok(Function::new(move |inputs, outputs| {
            let mut step = executable.step()?;
            for (variable, input) in reads.iter().zip(inputs) {
                variable.map_or(Ok(()), |variable| step.bind(variable, input.bytes()))?;
            }
            for (variable, output) in writes.iter().zip(outputs) {
                variable.map_or(Ok(()), |variable| step.bind_mut(variable, output.bytes_mut()))?;
            }
            Ok(step.run()?)
        }))
    }
}

/// The scheduled primitives of the `body` of a loop or a conditional in a step that `pipeline` made.
pub(crate) fn schedule_body(pipeline: &Pipeline, body: &Graph) -> Result<Graph, Error> {
    let step = pipeline.for_body().run(body, &[])?;
    // A body's own state is all outside it, so this was added for stochastic rounding.
    if step.states().next().is_some() {
        return Err(Error::StochasticRoundingInBody);
    }
    Ok(step)
}

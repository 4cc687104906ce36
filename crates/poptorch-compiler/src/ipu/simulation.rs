//! The simulator in the engine's clothes, so that streams, iterations and state work as they do on the CPU.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use poptorch_engine::Executable;
use poptorch_model::{Counts, Sim, SimError};
use poptorch_primitive::{Call, CallError, Computation, Expr, Function, Layout, Map};
use poptorch_program::ipu::TileProgram;
use poptorch_program::{ComputeSet, Cut, Operand, Partition, Program, ProgramBuilder, Storage, VariableId};

use crate::{DType, Device, EngineError, Error, Graph, LowerError, TensorId, TensorType};

/// One tile program on the simulator. Clones share its tiles.
#[derive(Clone, Debug)]
pub(crate) struct Simulation(Arc<Mutex<Sim>>);

/// A tensor that passes between the session and a routine.
type Port = (Storage, TensorType);

impl Simulation {
    pub(super) fn new(program: TileProgram) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Sim::new(Arc::new(program))?))))
    }

    /// An executable with the inputs, outputs and state of `graph`, which runs the `routine` that was made from it.
    ///
    /// The session owns the state, so that goes onto the tiles before each run, and comes back after it.
    pub(crate) fn load(&self, routine: usize, graph: &Graph, device: &Device) -> Result<Executable, Error> {
        let (reads, writes) = ports(graph);
        let mut executable = device.load(host_program(&reads, &writes)?)?;
        let program = Arc::clone(self.lock().program());
        let find = |(storage, _): &Port| -> Vec<VariableId> {
            program.variables().filter(|(_, variable)| variable.storage == *storage).map(|(id, _)| id).collect()
        };
        let (reads, writes): (Vec<_>, Vec<_>) = (reads.iter().map(find).collect(), writes.iter().map(find).collect());
        let simulation = self.clone();
        let run = Function::new(move |inputs, outputs| {
            let mut sim = simulation.lock();
            for (variables, input) in reads.iter().zip(inputs) {
                variables.iter().try_for_each(|&variable| sim.write(variable, *input))?;
            }
            sim.run(routine).map_err(as_on_the_cpu)?;
            for (variables, output) in writes.iter().zip(outputs) {
                // Only the first routine has outputs or a loss, and there is one variable for each state.
                let variable = variables.first().expect("lowering keeps every result");
                output.bytes_mut().copy_from_slice(sim.read(*variable)?.bytes());
            }
            Ok(())
        });
        executable.bind_calls(|_| Ok::<_, Error>(run.clone()))?;
        Ok(executable)
    }

    pub(crate) fn reset_counts(&self) {
        self.lock().reset_counts();
    }

    pub(super) fn counts(&self) -> Counts {
        self.lock().counts()
    }

    fn lock(&self) -> MutexGuard<'_, Sim> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a step of `graph` reads, and what it writes.
fn ports(graph: &Graph) -> (Vec<Port>, Vec<Port>) {
    let port = |storage, tensor: TensorId| (storage, graph.ty(tensor).expect("it has been lowered").clone());
    let inputs = graph.inputs().map(|(tensor, input)| port(Storage::Input(input.name.clone()), tensor));
    let state = |tensor| port(Storage::State(graph.state(tensor).expect("it is state").name.clone()), tensor);
    let outputs = graph.outputs().map(|(name, tensor)| port(Storage::Output(name.into()), tensor));
    let results = outputs.chain(graph.loss().map(|loss| port(Storage::Loss, loss)));
    (
        inputs.chain(graph.states().map(|(tensor, _)| state(tensor))).collect(),
        results.chain(graph.updates().map(|(tensor, _)| state(tensor))).collect(),
    )
}

/// One call, whose results are then copied to their places, so that a fault leaves the state as it was.
fn host_program(reads: &[Port], writes: &[Port]) -> Result<Program, LowerError> {
    let mut program = ProgramBuilder::default();
    let mut declare = |storage: &Storage, ty: &TensorType| {
        Operand::new(program.variable(storage.clone(), ty.clone()), Layout::row_major(&ty.shape))
    };
    let inputs: Vec<_> = reads.iter().map(|(storage, ty)| declare(storage, ty)).collect();
    let place = |port: &Port| match reads.iter().position(|read| read == port) {
        Some(at) => inputs[at].clone(),
        None => declare(&port.0, &port.1),
    };
    let places: Vec<_> = writes.iter().map(place).collect();
    // A call needs a result, and a step may have none.
    let types: Vec<_> = writes.iter().map(|(_, ty)| ty.clone()).chain([TensorType::new(DType::U8, [0])]).collect();
    let results: Vec<_> = types.iter().map(|ty| declare(&Storage::Scratch, ty)).collect();

    let call = Computation::new(Call::new("", "", &types).into(), reads.iter().map(|(_, ty)| ty.clone()).collect())?;
    program.push(ComputeSet::new("simulator", call, [inputs, results.clone()].concat(), Partition::new([])));
    for ((result, place), ty) in results.into_iter().zip(places).zip(types) {
        let whole = Partition::new(ty.shape.iter().map(|&size| Cut::whole(size)));
        let copy = Computation::new(Map::new(&ty.shape, Expr::identity(ty.dtype)).into(), vec![ty])?;
        program.push(ComputeSet::new("results", copy, vec![result, place], whole));
    }
    Ok(program.finish()?)
}

/// A mistake has the same variant on every device.
fn as_on_the_cpu(error: SimError) -> CallError {
    match error {
        SimError::Fault { label, fault } => EngineError::Fault { label, fault }.into(),
        SimError::Call { label, name, problem } => EngineError::Call { label, name, problem }.into(),
        other => EngineError::Call { label: "sim".into(), name: "sim".into(), problem: other.to_string() }.into(),
    }
}

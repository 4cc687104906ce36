//! The simulator in the engine's clothes, so that streams, iterations and state work as they do on the CPU.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use poptorch_engine::Executable;
use poptorch_hostio::Batching;
use poptorch_model::{Counts, Sim, SimError};
use poptorch_primitive::{Call, CallError, Computation, Expr, Function, Layout, Map};
use poptorch_program::ipu::{Action, TileProgram};
use poptorch_program::{ComputeSet, Cut, Operand, Partition, Program, ProgramBuilder, Storage};
use poptorch_tensor::TensorView;

use super::execution::round_length;
use super::rounds::Rounds;
use super::tiles::{Port, Tiles};
use crate::{
    DType, Device, EngineError, Error, Graph, LowerError, MeanStrategy, Mode, Options, Reduction, Tensor, TensorId,
    TensorType,
};

/// One tile program on the simulator. Clones share its tiles.
#[derive(Clone, Debug)]
pub(crate) struct Simulation {
    program: Arc<TileProgram>,
    mode: Mode,
    /// Whether micro-batches run in [`Rounds`], and not each by itself.
    has_rounds: bool,
    accumulates_means: bool,
    machine: Arc<Mutex<(Tiles, Rounds)>>,
    in_step: Arc<Mutex<()>>,
}

impl Simulation {
    pub(super) fn new(program: TileProgram, mode: Mode, options: &Options) -> Result<Self, Error> {
        let has_collectives = program.moments().iter().any(|step| matches!(step.action, Action::Collective { .. }));
        let (has_rounds, program) = (has_collectives || !program.stages().is_empty(), Arc::new(program));
        let replicas =
            (0..if has_rounds { options.replication_factor() } else { 1 }).map(|_| Sim::new(Arc::clone(&program)));
        let machine = Arc::new(Mutex::new((Tiles::new(replicas.collect::<Result<_, _>>()?), Rounds::default())));
        let accumulates_means =
            options.reduction() == Reduction::Mean && options.mean_strategy() == MeanStrategy::Running;
        Ok(Self { program, mode, has_rounds, accumulates_means, machine, in_step: Arc::default() })
    }

    /// An executable with the inputs, outputs and state of `graph`, which runs what was made of that: the micro-batch,
    /// or else the update.
    ///
    /// The session owns the state, so that goes onto the tiles before each run, and comes back after it.
    pub(crate) fn load(&self, is_update: bool, graph: &Graph, device: &Device) -> Result<Executable, Error> {
        let (ports, simulation) = (self.ports(is_update, graph), self.clone());
        let mut executable = device.load(host_program(&ports[0], &ports[1])?)?;
        let run = Function::new(move |inputs, outputs| {
            let results = simulation.run(is_update, &ports, inputs).map_err(as_on_the_cpu)?;
            outputs
                .iter_mut()
                .zip(results)
                .for_each(|(output, result)| output.bytes_mut().copy_from_slice(result.bytes()));
            Ok(())
        });
        executable.bind_calls(|_| Ok::<_, Error>(run.clone()))?;
        Ok(executable)
    }

    /// Keeps other threads' steps off the tiles while it is held.
    pub(crate) fn reserve(&self) -> MutexGuard<'_, ()> {
        self.in_step.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a step of `batching`'s micro-batches, and its counts.
    pub(crate) fn begin(&self, batching: &Batching) {
        let (tiles, rounds) = &mut *self.lock();
        tiles.replicas.iter_mut().for_each(Sim::reset_counts);
        tiles.forget();
        *rounds = Rounds::new(*batching, round_length(self.mode, batching));
    }

    /// Shows it all the chunks of an input, which it may need before the engine comes to them.
    pub(crate) fn preview_input(&self, name: &str, chunks: &[u8]) {
        if self.has_rounds {
            self.lock().1.inputs.insert(name.into(), chunks.into());
        }
    }

    /// The same for a buffer of which the `first` replica and each of the `others` has its own.
    pub(crate) fn preview_buffer(&self, name: &str, first: &[u8], others: &[u8]) {
        if self.has_rounds && !first.is_empty() {
            let all = std::iter::once(first).chain(others.chunks(first.len()));
            self.lock().1.buffers.insert(name.into(), all.map(Vec::from).collect());
        }
    }

    /// The exchange of all the replicas, and each tile's peak in any of them.
    pub(super) fn counts(&self) -> Counts {
        let all = self.lock().0.replicas.iter().map(Sim::counts).reduce(|mut all, other| {
            all.exchange_bytes += other.exchange_bytes;
            all.data_bytes.iter_mut().zip(other.data_bytes).for_each(|(peak, other)| *peak = other.max(*peak));
            all
        });
        all.unwrap_or_default()
    }

    fn run(&self, is_update: bool, ports: &[Vec<Port>; 2], given: &[TensorView]) -> Result<Vec<Tensor>, SimError> {
        let (tiles, rounds) = &mut *self.lock();
        if self.has_rounds && !is_update {
            return rounds.next(tiles, ports, given);
        }
        let distinct = rounds.batching.replicas().min(tiles.replicas.len());
        ports[0].iter().zip(given).try_for_each(|(port, value)| tiles.share_out(port, value.bytes(), distinct))?;
        let routine = if is_update { self.program.routines().len() - 1 } else { 0 };
        Sim::together(&mut tiles.replicas, |_, sim| sim.run(routine))?;
        ports[1].iter().map(|port| tiles.collect(port, 1)).collect()
    }

    /// What a step of `graph` reads, and what it writes.
    fn ports(&self, is_update: bool, graph: &Graph) -> [Vec<Port>; 2] {
        let port = |storage, tensor| Port::new(storage, graph.ty(tensor).expect("it has been lowered"), &self.program);
        let state = |tensor: TensorId| {
            let is_tally = !is_update && graph.updates().any(|(written, _)| written == tensor);
            Port::of_state(graph.state(tensor).expect("it is state"), is_tally, self.accumulates_means, &self.program)
        };
        let inputs = graph.inputs().map(|(tensor, input)| port(Storage::Input(input.name.clone()), tensor));
        let outputs = graph.outputs().map(|(name, tensor)| port(Storage::Output(name.into()), tensor));
        let results = outputs.chain(graph.loss().map(|loss| port(Storage::Loss, loss)));
        [
            inputs.chain(graph.states().map(|(tensor, _)| state(tensor))).collect(),
            results.chain(graph.updates().map(|(tensor, _)| state(tensor))).collect(),
        ]
    }

    fn lock(&self) -> MutexGuard<'_, (Tiles, Rounds)> {
        self.machine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One call, whose results are then copied to their places, so that a fault leaves the state as it was.
fn host_program(reads: &[Port], writes: &[Port]) -> Result<Program, LowerError> {
    let mut program = ProgramBuilder::default();
    let mut declare = |storage: &Storage, ty: &TensorType| {
        Operand::new(program.variable(storage.clone(), ty.clone()), Layout::row_major(&ty.shape))
    };
    let inputs: Vec<_> = reads.iter().map(|port| declare(&port.storage, &port.ty)).collect();
    let place = |port: &Port| match reads.iter().position(|read| read.storage == port.storage) {
        Some(at) => inputs[at].clone(),
        None => declare(&port.storage, &port.ty),
    };
    let places: Vec<_> = writes.iter().map(place).collect();
    // A call needs a result, and a step may have none.
    let types: Vec<_> = writes.iter().map(|port| port.ty.clone()).chain([TensorType::new(DType::U8, [0])]).collect();
    let results: Vec<_> = types.iter().map(|ty| declare(&Storage::Scratch, ty)).collect();

    let call = Computation::new(Call::new("", "", &types).into(), reads.iter().map(|port| port.ty.clone()).collect())?;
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

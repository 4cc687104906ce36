//! The programs of one step, and how a session's tensors are bound to them.

use std::time::Instant;

use poptorch_engine::{Combined, Executable, Iterations};
use poptorch_hostio::Batching;
use poptorch_ir::{RANDOM_STATE, REPLICA_NUMBER, Role};
use poptorch_passes::Accumulation;
use poptorch_program::{ComputeSet, Storage, VariableId};

use crate::calls::Loader;
use crate::ipu::{IpuLowering, Simulation};
use crate::random::Randomness;
use crate::state::Store;
use crate::task::{Source, StepGraphs, Task};
use crate::{Destination, Device, Error, Mode, Outputs, Prepared, Returned, StepIo, Tensor, TensorType};

/// What runs for one mode and one set of input types.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub(crate) mode: Mode,
    /// For the whole step.
    pub(crate) input_types: Vec<TensorType>,
    pub(crate) cost: Prepared,
    micro_batch: Executable,
    update: Option<Executable>,
    /// What the two executables run, if the device is the simulator.
    pub(crate) simulation: Option<Simulation>,
    pub(crate) batching: Batching,
    inputs: Vec<Feed>,
    /// In the order of those of `cost`.
    outputs: Vec<Drain>,
    /// By position in the store.
    states: Vec<StateUse>,
    random_state: Variables,
    replica_number: Option<VariableId>,
    /// The positions in the store of the gradients' accumulators.
    pub(crate) accumulators: Vec<usize>,
    /// The buffers that a micro-batch writes, if each replica has its own.
    replicated: Vec<(usize, VariableId)>,
}

/// One state's variable in the micro-batch and in the update, where they use it.
type Variables = [Option<VariableId>; 2];

type NamedType = (String, TensorType);

#[derive(Debug)]
enum Feed {
    Caller(VariableId, String),
    Synthetic(VariableId, Tensor),
}

#[derive(Debug)]
enum Drain {
    Program(VariableId, Returned),
    Host(Tensor),
}

#[derive(Clone, Copy, Debug, Default)]
struct StateUse {
    variables: Variables,
    is_written: bool,
    /// Present if ranks combine it before each update.
    combined: Option<Combined>,
}

impl Compiled {
    /// Lowers and loads `graphs`, all of whose state is in `store`. Compiling began at `start`.
    pub(crate) fn new(
        task: &Task,
        input_types: Vec<TensorType>,
        graphs: &StepGraphs,
        store: &Store,
        device: &Device,
        ipu: Option<&IpuLowering>,
        start: Instant,
    ) -> Result<Self, Error> {
        let loader = Loader { device, registry: task.graph.registry(), pipeline: &task.pipeline };
        let simulation = ipu.map_or(Ok(None), |ipu| ipu.admit(task, graphs))?;
        let load = |is_update, graph| match &simulation {
            Some(simulation) => simulation.load(is_update, graph, device),
            None => loader.load(graph),
        };
        let micro_batch = load(false, &graphs.micro_batch)?;
        let update = graphs.update.as_ref().map(|graph| load(true, graph)).transpose()?;
        let position = |name: &str| store.position(name).expect("a step's state is adopted before it is lowered");
        let (mut inputs, mut random_state, mut replica_number) = (Vec::new(), Variables::default(), None);
        let (mut states, mut peak_bytes) = (vec![StateUse::default(); store.values().count()], 0_usize);
        for (which, executable) in [&micro_batch].into_iter().chain(&update).enumerate() {
            peak_bytes = peak_bytes.saturating_add(executable.peak_bytes());
            for ((variable, description), is_written) in
                executable.program().variables().zip(executable.program().writes())
            {
                match &description.storage {
                    Storage::Input(name) => inputs.push(match task.synthetic_input(name, &description.ty)? {
                        Some(value) => Feed::Synthetic(variable, value),
                        None => Feed::Caller(variable, name.clone()),
                    }),
                    Storage::State(name) if name == RANDOM_STATE => random_state[which] = Some(variable),
                    Storage::State(name) if name == REPLICA_NUMBER => replica_number = Some(variable),
                    Storage::State(name) => {
                        let state = &mut states[position(name)];
                        if state.variables[0].is_some() {
                            peak_bytes -= description.ty.bytes()?;
                        }
                        (state.variables[which], state.is_written) = (Some(variable), state.is_written || is_written);
                    }
                    _ => {}
                }
            }
        }

        let kept = || graphs.micro_batch.states().map(|(_, state)| state);
        let accumulators =
            kept().filter(|state| Accumulation::owns(state)).map(|state| position(&state.name)).collect();
        if let Some(accumulation) = task.accumulation.filter(|_| task.batching.ranks() > 1) {
            for state in kept().filter(|state| state.role == Role::Optimizer) {
                let combined = crate::ranks::combination(&state.name, Accumulation::owns(state), accumulation);
                states[position(&state.name)].combined = combined;
            }
        }
        let buffers = kept().filter(|state| state.role == Role::Buffer && task.batching.replicas() > 1);
        let written = buffers.map(|state| position(&state.name)).filter(|&at| states[at].is_written);
        let replicated = written.filter_map(|at| Some((at, states[at].variables[0]?))).collect();
        let (outputs, output_types) = drains(task, &micro_batch)?.into_iter().unzip();
        let cost = Prepared { compile_time: start.elapsed(), peak_bytes, outputs: output_types };
        let compiled = Self {
            mode: task.mode,
            input_types,
            cost,
            micro_batch,
            update,
            simulation,
            batching: task.batching,
            inputs,
            outputs,
            states,
            random_state,
            replica_number,
            accumulators,
            replicated,
        };
        tracing::info!(sets = compiled.sets().count(), peak_bytes, ?compiled.cost.compile_time, "compiled");
        Ok(compiled)
    }

    /// The micro-batch's compute sets, then the update's.
    pub(crate) fn sets(&self) -> impl Iterator<Item = &ComputeSet> {
        [&self.micro_batch].into_iter().chain(&self.update).flat_map(|executable| executable.program().sets())
    }

    /// The micro-batch's program, then the update's, each with the number of times that a step runs it.
    pub(crate) fn programs(&self) -> impl Iterator<Item = (&poptorch_program::Program, usize)> {
        let update = self.update.iter().map(|update| (update.program(), self.batching.iterations()));
        [(self.micro_batch.program(), self.batching.micro_batches())].into_iter().chain(update)
    }

    /// The positions in the store of the buffers that each replica updates for itself.
    pub(crate) fn replicated_buffers(&self) -> impl Iterator<Item = usize> {
        self.replicated.iter().map(|&(position, _)| position)
    }

    /// The first replica's first chunk of each of a whole step's `outputs`.
    pub(crate) fn first_chunks(&self, outputs: &Outputs) -> Result<Outputs, Error> {
        let first = |((name, whole), drain): ((&str, &Tensor), &Drain)| {
            let Drain::Program(variable, _) = drain else { return Ok((name.to_owned(), whole.clone())) };
            let ty = &self.micro_batch.program().variable(*variable).ty;
            Ok((name.to_owned(), Tensor::from_bytes(ty.clone(), &whole.bytes()[..ty.bytes()?])?))
        };
        outputs.iter().zip(&self.outputs).map(first).collect()
    }

    /// Begins a step of `batching`'s micro-batches, to which nothing is bound yet.
    #[inline]
    pub(crate) fn begin<'a>(&'a self, batching: &'a Batching) -> Result<Iterations<'a>, Error> {
        self.simulation.iter().for_each(|simulation| simulation.begin(batching));
        let update = self.update.as_ref().map(Executable::step).transpose()?;
        Ok(Iterations::new(self.micro_batch.step()?, update, batching))
    }

    /// Binds the inputs and outputs, and, once those are accepted, draws the step's place among the random numbers.
    #[inline]
    pub(crate) fn connect<'a>(
        &'a self,
        step: &mut Iterations<'a>,
        io: &StepIo<'a>,
        carried: &'a [(String, Tensor)],
        outputs: Option<&'a mut impl Destination>,
        randomness: &Randomness,
    ) -> Result<(), Error> {
        step.set_interrupt(io.interrupt());
        for feed in &self.inputs {
            match feed {
                Feed::Caller(variable, name) => {
                    let earlier = || carried.iter().find(|(known, _)| known == name).map(|(_, value)| value.bytes());
                    let bytes = io.get(name).map(|given| given.bytes()).or_else(earlier);
                    let bytes = bytes.expect("the program was chosen by its inputs");
                    self.simulation.iter().for_each(|simulation| simulation.preview_input(name, bytes));
                    step.feed(*variable, bytes)?;
                }
                Feed::Synthetic(variable, value) => step.bind([Some(*variable), None], value.bytes())?,
            }
        }
        if let Some(outputs) = outputs {
            for (at, buffer) in outputs.lend(&self.cost.outputs)? {
                match &self.outputs[at] {
                    Drain::Program(variable, returned) => step.drain(*variable, buffer, *returned)?,
                    Drain::Host(value) => buffer.copy_from_slice(value.bytes()),
                }
            }
        }
        if self.random_state != [None; 2] {
            step.bind_counter(self.random_state, randomness.take(step.batching().global_micro_batches()))?;
        }
        Ok(self.replica_number.map_or(Ok(()), |variable| step.bind_replica_number(variable))?)
    }

    /// Binds the state of a step that only reads it.
    #[inline]
    pub(crate) fn read_state<'a>(&self, step: &mut Iterations<'a>, store: &'a Store) -> Result<(), Error> {
        for (used, value) in self.states.iter().zip(store.values()).filter(|(used, _)| used.variables[0].is_some()) {
            step.bind(used.variables, value.bytes())?;
        }
        step.use_packs(store.packs());
        Ok(())
    }

    /// Binds the state of a step that updates it.
    #[inline]
    pub(crate) fn write_state<'a>(&self, step: &mut Iterations<'a>, store: &'a mut Store) -> Result<(), Error> {
        if !self.mode.trains() && self.states.iter().all(|used| !used.is_written) {
            return self.read_state(step, store);
        }
        self.replicated_buffers().try_for_each(|position| store.replicate(position, self.batching.replicas()))?;
        let (values, mut copies) = store.values_and_copies_mut();
        for (at, (used, value)) in self.states.iter().zip(values).enumerate() {
            match self.replicated.iter().find(|(position, _)| *position == at) {
                Some(&(_, variable)) => {
                    let others = copies.find(|(position, _)| *position == at).expect("it has just been replicated").1;
                    if let (Some(simulation), Storage::State(name)) =
                        (&self.simulation, &self.micro_batch.program().variable(variable).storage)
                    {
                        simulation.preview_buffer(name, value.bytes(), others.bytes());
                    }
                    step.bind_replicas(variable, value.bytes_mut(), others.bytes_mut())?;
                }
                None if used.is_written => match (used.variables, used.combined) {
                    ([Some(a), Some(b)], Some(combined)) => step.bind_shared([a, b], value.bytes_mut(), combined)?,
                    _ => step.bind_mut(used.variables, value.bytes_mut())?,
                },
                // Borrowing it mutably would copy a frozen weight that the caller still shares.
                None => step.bind(used.variables, value.bytes())?,
            }
        }
        Ok(())
    }

    /// Forgets the gradients of a device iteration that did not reach its update.
    #[cold]
    pub(crate) fn discard_gradients(&self, store: &mut Store) {
        let accumulators = store.values_mut().enumerate().filter(|(at, _)| self.accumulators.contains(at));
        accumulators.for_each(|(_, value)| value.bytes_mut().fill(0));
    }
}

/// Each output of `task`, with its name and its type for the whole step.
fn drains(task: &Task, executable: &Executable) -> Result<Vec<(Drain, NamedType)>, Error> {
    let drain = |(name, source): &(String, Source)| match source {
        Source::Host(value) => Ok((Drain::Host(value.clone()), (name.clone(), value.ty().clone()))),
        Source::Program(returned) => {
            let mut variables = executable.program().variables();
            let found = variables.find(|(_, known)| matches!(&known.storage, Storage::Output(known) if known == name));
            let (variable, description) = found.expect("passes and lowering keep every output");
            let ty = task.batching.output_type(name, &description.ty, *returned)?;
            Ok((Drain::Program(variable, *returned), (name.clone(), ty)))
        }
    };
    task.outputs.iter().map(drain).collect()
}

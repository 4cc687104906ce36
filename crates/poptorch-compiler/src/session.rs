use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Instant;

use poptorch_engine::Iterations;
use poptorch_hostio::Batching;
use poptorch_opx::ipu::Settings;

use crate::anchor::Returns;
use crate::cache::Cache;
use crate::compilation::Compilations;
use crate::compiled::Compiled;
use crate::ipu::IpuLowering;
use crate::random::Randomness;
use crate::ranks::{self, Ranks};
use crate::segments::{Finder, Path, Ready};
use crate::state::Store;
use crate::task::{Setting, StepGraphs, Task};
use crate::{
    Destination, Device, EngineError, Error, Evaluation, Graph, Mode, OpProfile, Optimizer, Options, Outputs, Prepared,
    StepIo, TensorType,
};

/// A model on a device, with its weights and optimizer state. A [`Compiler`](crate::Compiler) makes one.
///
/// The first step in a [`Mode`] on inputs of some shapes compiles a program for them, and later steps reuse it. All
/// programs share the one copy of the weights. Any number of threads can infer and evaluate at once.
///
/// If shapes depend on the data, a step runs as several static segments, and then it does allocate.
///
/// A step must be given each input that its results depend on. The model's other inputs, such as the labels in
/// inference, may be given or left out.
///
/// With [device iterations](Options::device_iterations), [accumulation](Options::gradient_accumulation) or replicas,
/// one step runs several micro-batches, each on its own rows of the inputs.
#[derive(Debug)]
pub struct Session {
    pub(crate) options: Options,
    pub(crate) optimizer: Option<Optimizer>,
    /// Known once a training step has been compiled.
    pub(crate) loss_type: Option<crate::DType>,
    pub(crate) device: Device,
    /// Absent on the CPU.
    pub(crate) ipu: Option<IpuLowering>,
    pub(crate) store: Store,
    pub(crate) inference: Task,
    /// Absent if the model updates nothing, as `inference` then serves.
    pub(crate) inference_with_updates: Option<Task>,
    pub(crate) evaluation: Option<Task>,
    pub(crate) training: Option<Task>,
    pub(crate) training_with_outputs: Option<Task>,
    /// A program that reads the state `RANDOM_STATE` binds it as its counter, to what `take` gives.
    pub(crate) randomness: Randomness,
    pub(crate) programs: Cache<Compiled>,
    /// What takes the place of programs where shapes depend on the data.
    pub(crate) paths: Cache<Path>,
    pub(crate) compilations: Compilations,
    pub(crate) ranks: Ranks,
}

impl Session {
    pub(crate) fn new(
        mut graph: Graph,
        returns: &Returns,
        optimizer: Option<Optimizer>,
        options: Options,
        lowering: Settings,
    ) -> Result<Self, Error> {
        let mut store = Store::new(options.max_packed_megabytes().saturating_mul(1 << 20));
        graph.take_state().iter().try_for_each(|state| store.adopt(state))?;
        let optimizer =
            optimizer.map(|optimizer| crate::optimizer::configure(optimizer, &graph, &options)).transpose()?;
        optimizer.iter().try_for_each(|optimizer| crate::optimizer::write_hyperparameters(&mut store, optimizer))?;
        let device = Device::open(&options)?;
        let has_tiles = device.ipu_target().is_some();
        let setting = Setting {
            model: &graph,
            returns,
            optimizer: optimizer.as_ref(),
            options: &options,
            store: &store,
            has_tiles,
        };
        let task_if = |has_it: bool, mode| has_it.then(|| Task::new(mode, &setting)).transpose();
        Ok(Self {
            inference: Task::new(Mode::Inference, &setting)?,
            inference_with_updates: task_if(graph.updates().len() > 0, Mode::InferenceWithUpdates)?,
            evaluation: task_if(graph.loss().is_some(), Mode::Evaluation)?,
            training: task_if(optimizer.is_some(), Mode::Training)?,
            training_with_outputs: task_if(optimizer.is_some(), Mode::TrainingWithOutputs)?,
            ipu: IpuLowering::new(&device, &options, lowering, optimizer.is_some()),
            device,
            store,
            randomness: Randomness::new(options.random_seed()),
            programs: Cache::new(options.max_cached_programs()),
            paths: Cache::new(options.max_cached_programs()),
            compilations: Compilations::new(&options),
            optimizer,
            loss_type: None,
            ranks: Ranks::default(),
            options,
        })
    }

    /// Updates the weights once in each device iteration, and returns the mean of the micro-batches' losses, each taken
    /// before its update. It computes none of the model's outputs.
    ///
    /// Once its program is compiled, it allocates nothing. Inputs that do not fit are refused before anything runs. A
    /// micro-batch that faults, as on a label out of range, changes nothing, and the gradients accumulated for its
    /// update are dropped; earlier updates stand, and so does what earlier micro-batches did to buffers.
    ///
    /// With several [ranks](crate::Compiler::collectives), the loss is the mean over all, and all fail if one does.
    pub fn train(&mut self, io: &StepIo) -> Result<f64, Error> {
        self.train_in(Mode::Training, io, None::<&mut Outputs>)
    }

    /// As [`train`](Self::train), and also gives the outputs and anchors, as [`infer_into`](Self::infer_into)
    /// does. Unless an output mode says otherwise, they are those of the last micro-batch.
    pub fn train_into(&mut self, io: &StepIo, outputs: &mut impl Destination) -> Result<f64, Error> {
        self.train_in(Mode::TrainingWithOutputs, io, Some(outputs))
    }

    #[inline]
    fn train_in(&mut self, mode: Mode, io: &StepIo, outputs: Option<&mut impl Destination>) -> Result<f64, Error> {
        self.together(mode, |session| {
            let ready = session.training_program(mode, io, Share::WholeStep)?;
            let loss = session.write(&ready, &ready.program.batching, io, outputs, |step| step.run(io.timestamps()));
            loss?.ok_or(Error::NoLoss)
        })
    }

    /// Computes the model's outputs.
    pub fn infer(&self, io: &StepIo) -> Result<Outputs, Error> {
        let mut outputs = Outputs::new();
        self.infer_into(io, &mut outputs)?;
        Ok(outputs)
    }

    /// As [`infer`](Self::infer), but allocates nothing if `outputs` is the caller's own
    /// [`OutputBuffers`](crate::OutputBuffers), or [`Outputs`] from an earlier step on inputs of these shapes.
    ///
    /// After a fault, what `outputs` holds is unspecified.
    pub fn infer_into(&self, io: &StepIo, outputs: &mut impl Destination) -> Result<(), Error> {
        let ready = self.reading_program(Mode::Inference, io, Share::WholeStep)?;
        self.read(&ready, &ready.program.batching, io, outputs, |step| step.run(io.timestamps())).map(drop)
    }

    /// As [`infer_into`](Self::infer_into), and each micro-batch also makes the model's own
    /// [updates](crate::Builder::update), as of a counter. Dropouts and batch norms stay as in inference.
    pub fn infer_and_update_into(&mut self, io: &StepIo, outputs: &mut impl Destination) -> Result<(), Error> {
        if self.inference_with_updates.is_none() {
            return self.infer_into(io, outputs);
        }
        let ready = self.reading_program(Mode::InferenceWithUpdates, io, Share::WholeStep)?;
        self.write(&ready, &ready.program.batching, io, Some(outputs), |step| step.run(io.timestamps())).map(drop)
    }

    /// Computes the model's outputs and its loss as in inference, changing no state. This is the step for validation.
    pub fn evaluate(&self, io: &StepIo) -> Result<Evaluation, Error> {
        let mut outputs = Outputs::new();
        Ok(Evaluation { loss: self.evaluate_into(io, &mut outputs)?, outputs })
    }

    /// As [`evaluate`](Self::evaluate), but gives the outputs as [`infer_into`](Self::infer_into) does. Returns the
    /// mean of the micro-batches' losses.
    pub fn evaluate_into(&self, io: &StepIo, outputs: &mut impl Destination) -> Result<f64, Error> {
        let ready = self.reading_program(Mode::Evaluation, io, Share::WholeStep)?;
        self.read(&ready, &ready.program.batching, io, outputs, |step| step.run(io.timestamps()))?.ok_or(Error::NoLoss)
    }

    /// Compiles the program for inputs of these types, unless it is cached, and tells its cost. Nothing runs.
    ///
    /// If shapes depend on the data, the segments before the last do run. They change nothing, and count as compiling.
    pub fn prepare(&mut self, mode: Mode, io: &StepIo) -> Result<Prepared, Error> {
        let (start, random_state) = (Instant::now(), self.randomness.state());
        let ready = self.program(mode, io);
        self.randomness = random_state.into();
        let Ready { program, peak_bytes, .. } = ready?;
        let mut cost = program.cost.clone();
        if peak_bytes > 0 {
            (cost.peak_bytes, cost.compile_time) =
                (cost.peak_bytes.max(peak_bytes), cost.compile_time.max(start.elapsed()));
        }
        Ok(cost)
    }

    /// Runs one real step, which in training updates the weights, and returns its ops in order with their times.
    ///
    /// Each time is the total over the micro-batches. The ops of an update that follows accumulation come last. If
    /// shapes depend on the data, the time of the segments before the last is given first, as one op.
    pub fn profile(&mut self, mode: Mode, io: &StepIo) -> Result<Vec<OpProfile>, Error> {
        self.together(mode, |session| session.time_ops(mode, io))
    }

    fn time_ops(&mut self, mode: Mode, io: &StepIo) -> Result<Vec<OpProfile>, Error> {
        let (ready, outputs) = (self.program(mode, io)?, &mut Outputs::new());
        let earlier = ready.time.map(OpProfile::of_segments);
        let times = match mode.changes_state() {
            true => {
                self.write(&ready, &ready.program.batching, io, Some(outputs), |step| step.run_timed(io.timestamps()))?
            }
            false => self.read(&ready, &ready.program.batching, io, outputs, |step| step.run_timed(io.timestamps()))?,
        };
        let ops = ready.program.programs().flat_map(|(program, runs)| OpProfile::untimed(program, runs));
        Ok(earlier.into_iter().chain(ops.zip(times).map(|(op, time)| OpProfile { time, ..op })).collect())
    }

    /// The options that it was built with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of compiled programs that it keeps, which [`Options::max_cached_programs`] bounds.
    ///
    /// All the segments of one step count as one. Such steps have a bound of their own, of the same size.
    pub fn cached_programs(&self) -> usize {
        self.programs.len() + self.paths.len()
    }

    /// Binds a step that only reads the state, and has `run` run it.
    #[inline]
    pub(crate) fn read<T>(
        &self,
        Ready { program, carried, randomness, .. }: &Ready,
        batching: &Batching,
        io: &StepIo,
        outputs: &mut impl Destination,
        run: impl FnOnce(Iterations) -> Result<T, EngineError>,
    ) -> Result<T, Error> {
        self.device.ensure_ready()?;
        let _alone = program.simulation.as_ref().map(|simulation| simulation.reserve());
        let mut step = program.begin(batching)?;
        program.connect(&mut step, io, carried, Some(outputs), randomness.as_ref().unwrap_or(&self.randomness))?;
        program.read_state(&mut step, &self.store)?;
        Ok(run(step)?)
    }

    /// Binds a step that updates the state, and has `run` run it.
    #[inline]
    pub(crate) fn write<T>(
        &mut self,
        Ready { program, carried, randomness, .. }: &Ready,
        batching: &Batching,
        io: &StepIo,
        outputs: Option<&mut impl Destination>,
        run: impl FnOnce(Iterations) -> Result<T, EngineError>,
    ) -> Result<T, Error> {
        self.device.ensure_ready()?;
        let mut step = program.begin(batching)?;
        program.connect(&mut step, io, carried, outputs, randomness.as_ref().unwrap_or(&self.randomness))?;
        program.write_state(&mut step, &mut self.store)?;
        if let (edited, Some(exchange)) = (self.ranks.edited(), &mut self.ranks.exchange) {
            step.exchange_through(exchange, ranks::variable_settings(self.optimizer.as_ref()) ^ edited);
        }
        // A host callback may panic, and the session outlives that if the caller catches it.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run(step)));
        if !matches!(outcome, Ok(Ok(_))) {
            program.discard_gradients(&mut self.store);
        }
        Ok(outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?)
    }

    /// The program for a step on `io`, after any segments that come before it.
    pub(crate) fn program(&mut self, mode: Mode, io: &StepIo) -> Result<Ready, Error> {
        if mode.trains() {
            self.training_program(mode, io, Share::WholeStep)
        } else {
            self.reading_program(mode, io, Share::WholeStep)
        }
    }

    /// The program for inference or evaluation. No lock is held while it compiles, so other threads' steps go on.
    pub(crate) fn reading_program(&self, mode: Mode, io: &StepIo, share: Share) -> Result<Ready, Error> {
        let task = self.task(mode).ok_or(Error::NoLoss)?;
        if let Some(program) = share.cached(&self.programs, task, io)? {
            return Ok(program.into());
        }
        let (types, batching) = share.of(task, io)?;
        let Self { ref paths, ref device, ref options, ref randomness, .. } = *self;
        let finder = Finder { task, paths, device, options, randomness, batching: &batching };
        let sources = Sources { finder, programs: &self.programs, compilations: &self.compilations };
        sources.ready(&self.store, io, types, |store, types, graphs, start| {
            task.check_buffer_updates(graphs, options)?;
            Compiled::new(task, types, graphs, store, &self.device, self.ipu.as_ref(), start)
        })
    }

    /// The program for training. The first to be compiled brings the optimizer's state into being.
    pub(crate) fn training_program(&mut self, mode: Mode, io: &StepIo, share: Share) -> Result<Ready, Error> {
        let task = if mode == Mode::Training { &self.training } else { &self.training_with_outputs };
        let task = task.as_ref().ok_or(Error::NoOptimizer)?;
        if let Some(program) = share.cached(&self.programs, task, io)? {
            return Ok(program.into());
        }
        let (types, batching) = share.of(task, io)?;
        let Self { ref paths, ref device, ref options, ref randomness, .. } = *self;
        let finder = Finder { task, paths, device, options, randomness, batching: &batching };
        let sources = Sources { finder, programs: &self.programs, compilations: &self.compilations };
        sources.ready(&mut self.store, io, types, |store, types, graphs, start| {
            task.check_buffer_updates(graphs, options)?;
            // The graphs may be stored ones, which were checked against another value of a variable scale.
            self.loss_type = graphs.iter().find_map(|graph| Some(graph.ty(graph.loss()?)?.dtype));
            self.optimizer
                .as_ref()
                .zip(self.loss_type)
                .map_or(Ok(()), |(optimizer, loss)| optimizer.check_loss_scale(loss))?;
            graphs.iter().flat_map(Graph::states).try_for_each(|(_, state)| store.adopt(state))?;
            Compiled::new(task, types, graphs, store, device, self.ipu.as_ref(), start)
        })
    }
}

/// How much of a step some inputs are for.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    WholeStep,
    MicroBatch { replica: usize },
}

impl Share {
    /// The cached program for `task` on `io`, if its shapes follow from those of the inputs. It allocates nothing.
    #[inline]
    fn cached(&self, programs: &Cache<Compiled>, task: &Task, io: &StepIo) -> Result<Option<Arc<Compiled>>, Error> {
        let Self::WholeStep = self else { return Ok(None) };
        task.check_names(io)?;
        Ok(programs.get(|program| program.mode == task.mode && task.has_types(io, &program.input_types)))
    }

    /// The types of a whole step's inputs, and how this share of them is batched.
    fn of(&self, task: &Task, io: &StepIo) -> Result<(Vec<TensorType>, Batching), Error> {
        Ok(match *self {
            Self::WholeStep => (task.input_types(io)?, task.batching),
            Self::MicroBatch { replica } => (task.step_types_like(io)?, task.batching.alone_on(replica)),
        })
    }
}

/// Where programs come from.
struct Sources<'a> {
    finder: Finder<'a>,
    programs: &'a Cache<Compiled>,
    compilations: &'a Compilations,
}

impl Sources<'_> {
    /// The program for a step whose whole inputs have these `types`. `finish` makes a new one of its graphs.
    fn ready<S: Deref<Target = Store>>(
        &self,
        mut store: S,
        io: &StepIo,
        types: Vec<TensorType>,
        mut finish: impl FnMut(&mut S, Vec<TensorType>, &StepGraphs, Instant) -> Result<Compiled, Error>,
    ) -> Result<Ready, Error> {
        let Finder { task, paths, device, .. } = self.finder;
        let mut compile = |store: &mut S, specialised: Option<&Graph>| {
            let finish = |types, graphs: &StepGraphs, start| finish(store, types, graphs, start);
            self.compilations.compile(task, types.clone(), specialised, finish)
        };
        let is_wanted = |program: &Compiled| program.mode == task.mode && program.input_types == types;
        if let Some(program) = self.programs.get(is_wanted) {
            return Ok(program.into());
        }
        if paths.get(|path| path.is_for(task.mode, &types)).is_none() {
            match compile(&mut store, None) {
                Err(Error::Graph(error)) if error.needs_data() && device.ipu_target().is_none() => {}
                program => return Ok(self.programs.insert(program?, is_wanted).into()),
            }
        }
        self.compilations.check_engine()?;
        device.ensure_ready()?;
        let found = self.finder.find(&store, io, &types)?;
        self.finder.finish(found, &types, |graph| compile(&mut store, Some(graph)))
    }
}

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
    pub(crate) evaluation: Option<Task>,
    pub(crate) training: Option<Task>,
    pub(crate) training_with_outputs: Option<Task>,
    /// A program that reads the state `RANDOM_STATE` binds it as its counter, to what `take` gives.
    pub(crate) randomness: Randomness,
    pub(crate) programs: Cache<Compiled>,
    pub(crate) compilations: Compilations,
}

impl Session {
    pub(crate) fn new(
        mut graph: Graph,
        returns: &Returns,
        optimizer: Option<Optimizer>,
        options: Options,
        lowering: Settings,
    ) -> Result<Self, Error> {
        let mut store = Store::default();
        graph.take_state().iter().try_for_each(|state| store.adopt(state))?;
        let optimizer =
            optimizer.map(|optimizer| crate::optimizer::configure(optimizer, &graph, &options)).transpose()?;
        optimizer.iter().try_for_each(|optimizer| crate::optimizer::write_hyperparameters(&mut store, optimizer))?;
        let setting =
            Setting { model: &graph, returns, optimizer: optimizer.as_ref(), options: &options, store: &store };
        let task_if = |has_it: bool, mode| has_it.then(|| Task::new(mode, &setting)).transpose();
        let device = Device::open(&options)?;
        Ok(Self {
            inference: Task::new(Mode::Inference, &setting)?,
            evaluation: task_if(graph.loss().is_some(), Mode::Evaluation)?,
            training: task_if(optimizer.is_some(), Mode::Training)?,
            training_with_outputs: task_if(optimizer.is_some(), Mode::TrainingWithOutputs)?,
            ipu: IpuLowering::new(&device, &options, lowering)?,
            device,
            store,
            randomness: Randomness::new(options.random_seed()),
            programs: Cache::new(options.max_cached_programs()),
            compilations: Compilations::new(&options),
            optimizer,
            loss_type: None,
            options,
        })
    }

    /// Updates the weights once in each device iteration, and returns the mean of the micro-batches' losses, each taken
    /// before its update. It computes none of the model's outputs.
    ///
    /// Once its program is compiled, it allocates nothing. Inputs that do not fit are refused before anything runs. A
    /// micro-batch that faults, as on a label out of range, changes nothing, and the gradients accumulated for its
    /// update are dropped; earlier updates stand, and so does what earlier micro-batches did to buffers.
    pub fn train(&mut self, io: &StepIo) -> Result<f64, Error> {
        let program = self.training_program(Mode::Training, io)?;
        self.write(&program, &program.batching, io, None::<&mut Outputs>, |step| step.run(io.timestamps()))?
            .ok_or(Error::NoLoss)
    }

    /// As [`train`](Self::train), and also gives the outputs and anchors, as [`infer_into`](Self::infer_into)
    /// does. Unless an output mode says otherwise, they are those of the last micro-batch.
    pub fn train_into(&mut self, io: &StepIo, outputs: &mut impl Destination) -> Result<f64, Error> {
        let program = self.training_program(Mode::TrainingWithOutputs, io)?;
        self.write(&program, &program.batching, io, Some(outputs), |step| step.run(io.timestamps()))?
            .ok_or(Error::NoLoss)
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
        let program = self.reading_program(Mode::Inference, io)?;
        self.read(&program, io, outputs, |step| step.run(io.timestamps())).map(drop)
    }

    /// Computes the model's outputs and its loss as in inference, changing no state. This is the step for validation.
    pub fn evaluate(&self, io: &StepIo) -> Result<Evaluation, Error> {
        let mut outputs = Outputs::new();
        Ok(Evaluation { loss: self.evaluate_into(io, &mut outputs)?, outputs })
    }

    /// As [`evaluate`](Self::evaluate), but gives the outputs as [`infer_into`](Self::infer_into) does. Returns the
    /// mean of the micro-batches' losses.
    pub fn evaluate_into(&self, io: &StepIo, outputs: &mut impl Destination) -> Result<f64, Error> {
        let program = self.reading_program(Mode::Evaluation, io)?;
        self.read(&program, io, outputs, |step| step.run(io.timestamps()))?.ok_or(Error::NoLoss)
    }

    /// Compiles the program for inputs of these types, unless it is cached, and tells its cost. Nothing runs.
    pub fn prepare(&mut self, mode: Mode, io: &StepIo) -> Result<Prepared, Error> {
        Ok(self.program(mode, io)?.cost.clone())
    }

    /// Runs one real step, which in training updates the weights, and returns its ops in order with their times.
    ///
    /// Each time is the total over the micro-batches. The ops of an update that follows accumulation come last.
    pub fn profile(&mut self, mode: Mode, io: &StepIo) -> Result<Vec<OpProfile>, Error> {
        let (program, outputs) = (self.program(mode, io)?, &mut Outputs::new());
        let times = match mode.trains() {
            true => {
                self.write(&program, &program.batching, io, Some(outputs), |step| step.run_timed(io.timestamps()))?
            }
            false => self.read(&program, io, outputs, |step| step.run_timed(io.timestamps()))?,
        };
        Ok(program.sets().zip(times).map(|(set, time)| OpProfile::new(set, time)).collect())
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
    pub fn cached_programs(&self) -> usize {
        self.programs.len()
    }

    /// Binds a step that only reads the state, and has `run` run it.
    #[inline]
    fn read<T>(
        &self,
        program: &Compiled,
        io: &StepIo,
        outputs: &mut impl Destination,
        run: impl FnOnce(Iterations) -> Result<T, EngineError>,
    ) -> Result<T, Error> {
        self.device.ensure_ready()?;
        let mut step = program.begin(&program.batching)?;
        program.connect(&mut step, io, Some(outputs), &self.randomness)?;
        program.read_state(&mut step, &self.store)?;
        Ok(run(step)?)
    }

    /// Binds a step that updates the state, and has `run` run it.
    #[inline]
    pub(crate) fn write<T>(
        &mut self,
        program: &Compiled,
        batching: &Batching,
        io: &StepIo,
        outputs: Option<&mut impl Destination>,
        run: impl FnOnce(Iterations) -> Result<T, EngineError>,
    ) -> Result<T, Error> {
        self.device.ensure_ready()?;
        let mut step = program.begin(batching)?;
        program.connect(&mut step, io, outputs, &self.randomness)?;
        program.write_state(&mut step, &mut self.store)?;
        // A host callback may panic, and the session outlives that if the caller catches it.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run(step)));
        if !matches!(outcome, Ok(Ok(_))) {
            program.discard_gradients(&mut self.store);
        }
        Ok(outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?)
    }

    pub(crate) fn program(&mut self, mode: Mode, io: &StepIo) -> Result<Arc<Compiled>, Error> {
        if mode.trains() { self.training_program(mode, io) } else { self.reading_program(mode, io) }
    }

    /// The program for inference or evaluation. No lock is held while it compiles, so other threads' steps go on.
    fn reading_program(&self, mode: Mode, io: &StepIo) -> Result<Arc<Compiled>, Error> {
        let task =
            if mode == Mode::Inference { &self.inference } else { self.evaluation.as_ref().ok_or(Error::NoLoss)? };
        cached(&self.programs, &self.compilations, task, io, |types, graphs, start| {
            Compiled::new(task, types, graphs, &self.store, &self.device, self.ipu.as_ref(), start)
        })
    }

    /// The program for training. The first to be compiled brings the optimizer's state into being.
    fn training_program(&mut self, mode: Mode, io: &StepIo) -> Result<Arc<Compiled>, Error> {
        let task = if mode == Mode::Training { &self.training } else { &self.training_with_outputs };
        let task = task.as_ref().ok_or(Error::NoOptimizer)?;
        cached(&self.programs, &self.compilations, task, io, |types, graphs, start| {
            task.check_buffer_updates(graphs, &self.options)?;
            // The graphs may be stored ones, which were checked against another value of a variable scale.
            self.loss_type = graphs.iter().find_map(|graph| Some(graph.ty(graph.loss()?)?.dtype));
            self.optimizer
                .as_ref()
                .zip(self.loss_type)
                .map_or(Ok(()), |(optimizer, loss)| optimizer.check_loss_scale(loss))?;
            graphs.iter().flat_map(Graph::states).try_for_each(|(_, state)| self.store.adopt(state))?;
            Compiled::new(task, types, graphs, &self.store, &self.device, self.ipu.as_ref(), start)
        })
    }
}

/// The cached program for `task` on `io`, or else the one that `finish` makes of the step's graphs.
fn cached(
    programs: &Cache<Compiled>,
    compilations: &Compilations,
    task: &Task,
    io: &StepIo,
    finish: impl FnOnce(Vec<TensorType>, &StepGraphs, Instant) -> Result<Compiled, Error>,
) -> Result<Arc<Compiled>, Error> {
    task.check_names(io)?;
    let is_wanted = |program: &Compiled| program.mode == task.mode && task.has_types(io, &program.input_types);
    if let Some(program) = programs.get(is_wanted) {
        return Ok(program);
    }
    Ok(programs.insert(compilations.compile(task, task.input_types(io)?, finish)?, is_wanted))
}

use std::sync::Arc;
use std::time::Instant;

use crate::cache::Cache;
use crate::compiled::{Compiled, LossBuffer};
use crate::state::Store;
use crate::task::Task;
use crate::{
    Device, Error, Evaluation, Graph, Mode, OpProfile, Optimizer, Options, Outputs, Prepared, StepIo, Tensor,
    TensorType, Weights,
};

/// A model on a device, with its weights and optimizer state. A [`Compiler`](crate::Compiler) makes one.
///
/// The first step in a [`Mode`] on inputs of some shapes compiles a program for them, and later steps reuse it. All
/// programs share the one copy of the weights. Any number of threads can infer and evaluate at once.
///
/// A step must be given each input that its results depend on. The model's other inputs, such as the labels in
/// inference, may be given or left out.
#[derive(Debug)]
pub struct Session {
    pub(crate) options: Options,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) device: Device,
    pub(crate) store: Store,
    pub(crate) inference: Task,
    pub(crate) evaluation: Option<Task>,
    pub(crate) training: Option<Task>,
    pub(crate) programs: Cache<Compiled>,
}

impl Session {
    pub(crate) fn new(mut graph: Graph, optimizer: Option<Optimizer>, options: Options) -> Result<Self, Error> {
        let mut store = Store::default();
        graph.take_state().iter().try_for_each(|state| store.adopt(state))?;
        let optimizer = optimizer.map(|optimizer| crate::optimizer::configure(optimizer, &graph, &options)).transpose()?;
        optimizer.iter().flat_map(Optimizer::hyperparameters).try_for_each(|state| store.adopt(&state))?;
        Ok(Self {
            device: Device::open(&options)?,
            store,
            training: optimizer.as_ref().map(|optimizer| Task::training(graph.clone(), optimizer, &options)),
            evaluation: graph.loss().map(|_| Task::evaluation(graph.clone(), &options)),
            inference: Task::inference(graph, &options),
            programs: Cache::new(options.max_cached_programs()),
            optimizer,
            options,
        })
    }

    /// Updates the weights once, and returns the loss that they had before. It computes none of the model's outputs.
    ///
    /// Once its program is compiled, it allocates nothing. After an error no state has changed.
    pub fn train(&mut self, io: &StepIo) -> Result<f64, Error> {
        let (program, mut loss) = (self.training_program(io)?, LossBuffer::default());
        program.training_step(io, &mut self.store, &mut loss)?.run()?;
        program.loss(&loss)
    }

    /// Computes the model's outputs.
    pub fn infer(&self, io: &StepIo) -> Result<Outputs, Error> {
        let mut outputs = Outputs::new();
        self.infer_into(io, &mut outputs)?;
        Ok(outputs)
    }

    /// As [`infer`](Self::infer), but allocates nothing if `outputs` is from an earlier step on inputs of these shapes.
    ///
    /// After an error, what `outputs` holds is unspecified.
    pub fn infer_into(&self, io: &StepIo, outputs: &mut Outputs) -> Result<(), Error> {
        let program = self.reading_program(Mode::Inference, io)?;
        Ok(program.reading_step(io, &self.store, outputs, &mut LossBuffer::default())?.run()?)
    }

    /// Computes the model's outputs and its loss as in inference, changing no state. This is the step for validation.
    pub fn evaluate(&self, io: &StepIo) -> Result<Evaluation, Error> {
        let program = self.reading_program(Mode::Evaluation, io)?;
        let (mut outputs, mut loss) = (Outputs::new(), LossBuffer::default());
        program.reading_step(io, &self.store, &mut outputs, &mut loss)?.run()?;
        Ok(Evaluation { loss: program.loss(&loss)?, outputs })
    }

    /// Compiles the program for inputs of these types, unless it is cached, and tells its cost. Nothing runs.
    pub fn prepare(&mut self, mode: Mode, io: &StepIo) -> Result<Prepared, Error> {
        let program = if mode == Mode::Training { self.training_program(io) } else { self.reading_program(mode, io) };
        Ok(program?.cost.clone())
    }

    /// Runs one real step, which in training updates the weights, and returns its ops in order with their times.
    pub fn profile(&mut self, mode: Mode, io: &StepIo) -> Result<Vec<OpProfile>, Error> {
        let (mut outputs, mut loss) = (Outputs::new(), LossBuffer::default());
        let program;
        let step = if mode == Mode::Training {
            program = self.training_program(io)?;
            program.training_step(io, &mut self.store, &mut loss)?
        } else {
            program = self.reading_program(mode, io)?;
            program.reading_step(io, &self.store, &mut outputs, &mut loss)?
        };
        let sets = program.executable.program().sets().iter();
        Ok(sets.zip(step.run_timed()?).map(|(set, time)| OpProfile::new(set, time)).collect())
    }

    /// The weights and buffers as they are now, in the model's order.
    ///
    /// They are not copied unless they are still held when the next training step changes them.
    pub fn weights(&self) -> Weights {
        self.store.weights().map(|(name, value)| (name, value.clone())).collect()
    }

    /// The weight or buffer called `name`.
    pub fn weight(&self, name: &str) -> Result<&Tensor, Error> {
        Ok(self.store.weight(name)?)
    }

    /// Replaces the weights and buffers that `weights` names, and keeps the others and the optimizer's state.
    ///
    /// Nothing is compiled again. After an error nothing has changed.
    pub fn set_weights(&mut self, weights: &Weights) -> Result<(), Error> {
        self.store.set_weights(weights)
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

    /// The program for inference or evaluation. No lock is held while it compiles, so other threads' steps go on.
    fn reading_program(&self, mode: Mode, io: &StepIo) -> Result<Arc<Compiled>, Error> {
        let task =
            if mode == Mode::Inference { &self.inference } else { self.evaluation.as_ref().ok_or(Error::NoLoss)? };
        cached(&self.programs, task, io, |types, graph, start| {
            Compiled::new(mode, types, graph, &self.store, &self.device, start)
        })
    }

    /// The program for training. The first to be compiled brings the optimizer's state into being.
    fn training_program(&mut self, io: &StepIo) -> Result<Arc<Compiled>, Error> {
        let task = self.training.as_ref().ok_or(Error::NoOptimizer)?;
        cached(&self.programs, task, io, |types, graph, start| {
            graph.states().try_for_each(|(_, state)| self.store.adopt(state))?;
            Compiled::new(Mode::Training, types, graph, &self.store, &self.device, start)
        })
    }
}

/// The cached program for `task` on `io`, or else the one that `finish` makes of the step's graph.
fn cached(
    programs: &Cache<Compiled>,
    task: &Task,
    io: &StepIo,
    finish: impl FnOnce(Vec<TensorType>, &Graph, Instant) -> Result<Compiled, Error>,
) -> Result<Arc<Compiled>, Error> {
    task.check_names(io)?;
    let is_wanted = |program: &Compiled| program.mode == task.mode && task.has_types(io, &program.input_types);
    if let Some(program) = programs.get(is_wanted) {
        return Ok(program);
    }
    let (start, types) = (Instant::now(), task.input_types(io)?);
    let _span = tracing::info_span!("compile", mode = ?task.mode, inputs = ?types).entered();
    let graph = task.step_graph(&types)?;
    Ok(programs.insert(finish(types, &graph, start)?, is_wanted))
}

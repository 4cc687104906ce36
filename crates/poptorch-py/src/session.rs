//! A session, as an executor drives it.

mod names;
mod reports;
mod step;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Instant;

use poptorch_compiler::{
    Compiler, DeviceKind, EngineError, Error, Mode, RandomState, Returned, StepIo, TensorType, Timestamps, Transfer,
    Weights,
};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use self::step::Ports;
use crate::builder::Graph;
use crate::collectives::Group;
use crate::error::{OrRaise, error, guarded};
use crate::host::HostTensor;
use crate::optimizer::Optimizer;
use crate::options::Options;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Session>()?;
    module.add_function(wrap_pyfunction!(executable_metadata, module)?)
}

/// An anchor's output, the name of its tensor, and the name and period of its output mode if it has its own.
type Anchor = (String, String, Option<(String, usize)>);

/// One captured graph, compiled for one set of input types. The executor lets one thread use it at a time.
#[pyclass(frozen, module = "poptorch._core")]
struct Session {
    session: Mutex<poptorch_compiler::Session>,
    mode: Mode,
    ports: Ports,
    timestamps: Timestamps,
    created: Instant,
}

#[pymethods]
impl Session {
    /// Takes over `graph`, and compiles it for tensors like `inputs` unless the `executable` in a file will do.
    ///
    /// The outputs in `changed_inputs` are new values of inputs: each micro-batch's is returned, in its own type.
    /// The reports on its tiles go into `profile_dir`, even if it does not fit.
    #[new]
    #[pyo3(signature = (graph, options, optimizer, inputs, changed_inputs, anchors, executable, group, profile_dir = None))]
    #[allow(clippy::too_many_arguments, reason = "Python gives them")]
    fn new(
        mut graph: PyRefMut<'_, Graph>,
        options: &Options,
        optimizer: Option<&Optimizer>,
        inputs: Vec<HostTensor<'_>>,
        changed_inputs: Vec<String>,
        anchors: Vec<Anchor>,
        executable: Option<PathBuf>,
        group: Option<Bound<'_, PyAny>>,
        profile_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let group = group.map(Group::new).transpose()?;
        let (py, graph) = (graph.py(), std::mem::take(&mut graph.0));
        let names: Vec<_> = graph.inputs().map(|(_, input)| input.name.clone()).collect();
        let mut io = StepIo::new();
        for (name, input) in names.iter().zip(&inputs) {
            io.set(name, input.buffer()?);
        }
        let mode = if optimizer.is_some() { Mode::TrainingWithOutputs } else { Mode::InferenceWithUpdates };
        let build = || {
            let anchored: Vec<_> = anchors.iter().map(|(_, tensor, _)| names::anchor(&graph, tensor)).collect();
            let mut compiler = Compiler::new(graph).options(options.0.clone());
            compiler = optimizer.into_iter().fold(compiler, |compiler, given| compiler.optimizer(given.0.clone()));
            compiler = group.into_iter().fold(compiler, |compiler, group| compiler.collectives(Arc::new(group)));
            compiler = changed_inputs.iter().fold(compiler, |compiler, name| compiler.output_mode(name, Returned::All));
            for ((name, _, returned), anchor) in anchors.iter().zip(anchored) {
                compiler = compiler.anchor(name, anchor);
                if let Some((mode, period)) = returned {
                    compiler = compiler.output_mode(name, returned_as(mode, *period)?);
                }
            }
            let mut session = compiler.build().map_err(raise)?;
            executable.iter().try_for_each(|path| session.load_executable(path).map(drop)).map_err(raise)?;
            let prepared = session.prepare(mode, &io);
            if let (Some(folder), Ok(_) | Err(Error::DoesNotFit { .. })) = (&profile_dir, &prepared) {
                reports::write(&session, mode, &io, folder)?;
            }
            let outputs = prepared.map_err(raise)?.outputs;
            Ok((session, outputs))
        };
        let (session, outputs) = py.detach(|| guarded(build))?;
        let ports = Ports::new(io.inputs().map(|(name, given)| (name.into(), given.ty())), outputs, &changed_inputs);
        Ok(Self { session: session.into(), mode, ports, timestamps: Timestamps::new(), created: Instant::now() })
    }

    /// Runs one step, and returns its outputs in the graph's order, then its anchors. It returns `None`, and nothing
    /// has run, unless `inputs` are plain, contiguous tensors of the types that it was compiled for.
    fn run<'py>(&self, inputs: &Bound<'py, pyo3::types::PyTuple>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        guarded(|| self.ports.run(&mut *self.lock()?, self.mode, &self.timestamps, inputs))
    }

    /// Refuses ranks that differ, in these `facts` too, and then takes the state of rank 0.
    fn join_ranks(&self, py: Python<'_>, facts: Vec<(String, String)>) -> PyResult<()> {
        py.detach(|| self.with(|session| session.join_ranks(facts).map_err(raise)))
    }

    /// Runs one step, and gives each op's layer, primitive, operands and seconds. It is for profiling by hand.
    fn time_ops(&self, inputs: Vec<HostTensor<'_>>) -> PyResult<Vec<(String, &'static str, String, f64)>> {
        let mut io = StepIo::new();
        for ((name, _), input) in self.ports.inputs().zip(&inputs) {
            io.set(name, input.buffer()?);
        }
        let list = |types: &[TensorType]| types.iter().map(TensorType::to_string).collect::<Vec<_>>().join(" ");
        let ops = self.with(|session| session.profile(self.mode, &io).map_err(raise))?.into_iter().map(|op| {
            (op.label, op.primitive, format!("{} -> {}", list(&op.inputs), list(&op.outputs)), op.time.as_secs_f64())
        });
        Ok(ops.collect())
    }

    /// Copies each weight or buffer into the tensor of its name.
    fn read_weights(&self, tensors: HashMap<String, HostTensor<'_>>) -> PyResult<()> {
        self.with(|session| {
            for (name, mut tensor) in tensors {
                let (value, mut buffer) = (session.weight(&name).map_err(raise)?, tensor.buffer_mut()?);
                buffer.as_buffer().check_type(&name, value.ty()).or_raise()?;
                buffer.bytes_mut().copy_from_slice(value.bytes());
            }
            Ok(())
        })
    }

    fn write_weights(&self, tensors: HashMap<String, HostTensor<'_>>) -> PyResult<()> {
        self.with(|session| session.set_weights(&copies(tensors)?).map_err(raise))
    }

    fn set_optimizer(&self, optimizer: &Optimizer) -> PyResult<()> {
        self.with(|session| session.set_optimizer(optimizer.0.clone()).map_err(raise))
    }

    fn optimizer_state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let state = PyDict::new(py);
        for (name, value) in self.with(|session| session.optimizer_state().map_err(raise))? {
            state.set_item(name, HostTensor::copy_of(py, &value)?.into_object())?;
        }
        Ok(state)
    }

    fn set_optimizer_state(&self, state: HashMap<String, HostTensor<'_>>) -> PyResult<()> {
        self.with(|session| session.set_optimizer_state(&copies(state)?).map_err(raise))
    }

    fn random_state(&self) -> PyResult<(u64, u64)> {
        self.with(|session| session.random_state().map(|state| (state.seed, state.step)).map_err(raise))
    }

    fn set_random_state(&self, seed: u64, step: u64) -> PyResult<()> {
        self.with(|session| session.set_random_state(RandomState::new(seed, step)).map_err(raise))
    }

    /// Moves the state of `other` here. Nothing but this may be asked of `other` until it has taken the state back.
    fn take_over_from(&self, other: &Self) -> PyResult<()> {
        self.with(|session| session.take_over_from(&mut *other.lock()?).map_err(raise))
    }

    fn is_offline(&self) -> PyResult<bool> {
        self.with(|session| Ok(session.device().kind() == DeviceKind::OfflineIpu))
    }

    fn is_attached(&self) -> PyResult<bool> {
        self.with(|session| Ok(session.is_attached_to_device()))
    }

    fn attach(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.with(|session| session.attach_to_device().map_err(raise)))
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.with(|session| session.detach_from_device().map_err(raise)))
    }

    /// The buffers that the option `updatableNamedBuffers` lists.
    fn named_buffers(&self) -> PyResult<Vec<String>> {
        self.with(|session| Ok(session.options().updatable_named_buffers().to_vec()))
    }

    /// The names that an anchor may give.
    fn tensor_names(&self) -> PyResult<Vec<String>> {
        self.with(|session| Ok(names::all(session.graph(self.mode).map_err(raise)?, session.optimizer().is_some())))
    }

    /// The seconds since its making at which the last step asked for and had each chunk of each input, then output.
    fn times(&self) -> [Vec<Vec<f64>>; 4] {
        let seconds = |transfer, name: &str| {
            self.timestamps.get(transfer, name).into_iter().map(|time| (time - self.created).as_secs_f64()).collect()
        };
        let inputs = |transfer| self.ports.inputs().map(|(name, _)| seconds(transfer, name)).collect();
        let outputs = |transfer| self.ports.output_names().map(|name| seconds(transfer, name)).collect();
        [
            inputs(Transfer::InputRequested),
            inputs(Transfer::InputComplete),
            outputs(Transfer::OutputRequested),
            outputs(Transfer::OutputComplete),
        ]
    }

    /// The estimated cycles of one step and the report on them, or `None` if the device has no tiles.
    fn ipu_profile(&self, py: Python<'_>) -> PyResult<Option<(u64, String)>> {
        let inputs: Vec<(&str, TensorType)> = self.ports.inputs().map(|(name, ty)| (name, ty.clone())).collect();
        py.detach(|| {
            self.with(|session| match session.ipu_profile(self.mode, &inputs) {
                Err(Error::NoTiles) => Ok(None),
                profile => {
                    let profile = profile.map_err(raise)?;
                    // The profile of pipelined inference has all the device iterations.
                    let is_whole = profile.pipeline().is_some() && session.optimizer().is_none();
                    let runs = if is_whole { 1 } else { session.options().device_iterations() as u64 };
                    Ok(Some((profile.cycles().saturating_mul(runs), profile.to_string())))
                }
            })
        })
    }

    /// The text of the step's primitives, in the order in which they run.
    fn schedule(&self, inputs: Vec<HostTensor<'_>>) -> PyResult<String> {
        let mut io = StepIo::new();
        for ((name, _), input) in self.ports.inputs().zip(&inputs) {
            io.set(name, input.buffer()?);
        }
        let graphs = self.with(|session| session.step_graphs(self.mode, &io).map_err(raise))?;
        Ok(graphs.iter().map(|graph| graph.outline().0).collect::<Vec<_>>().join("\n"))
    }

    /// Writes the forward pass and the weights as ONNX.
    fn export(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| {
            self.with(|session| {
                let (graph, weights) = (session.graph(Mode::Inference).map_err(raise)?, session.weights());
                let is_kept = |name: &str| graph.states().any(|(_, state)| state.name == name);
                let kept = weights.iter().filter(|(name, _)| is_kept(name));
                poptorch_onnx::Export::new(graph)
                    .weights(kept)
                    .data_file(session.options().initializers_file())
                    .save(path)
                    .or_raise()
            })
        })
    }

    /// Writes the executable and `metadata`, whole or not at all.
    fn save(&self, py: Python<'_>, path: PathBuf, metadata: &[u8]) -> PyResult<()> {
        py.detach(|| self.with(|session| session.save_executable(path, metadata).map_err(raise)))
    }
}

impl Session {
    fn with<T>(&self, work: impl FnOnce(&mut poptorch_compiler::Session) -> PyResult<T>) -> PyResult<T> {
        guarded(|| work(&mut *self.lock()?))
    }

    /// The executor's own lock makes other threads wait, so whoever holds this one is further up the same stack.
    fn lock(&self) -> PyResult<MutexGuard<'_, poptorch_compiler::Session>> {
        match self.session.try_lock() {
            Ok(session) => Ok(session),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => Err(error("an executor cannot be used by a function that it is running")),
        }
    }
}

/// The metadata that `Session.save` was given.
#[pyfunction]
fn executable_metadata(py: Python<'_>, path: PathBuf) -> PyResult<Vec<u8>> {
    py.detach(|| guarded(|| poptorch_compiler::executable_metadata(path).map_err(|problem| raise(problem.into()))))
}

fn returned_as(mode: &str, period: usize) -> PyResult<Returned> {
    match mode {
        "All" => Ok(Returned::All),
        "EveryN" => Ok(Returned::Every(period)),
        "Final" => Ok(Returned::Final),
        "Sum" => Ok(Returned::Sum),
        _ => Err(error(format!("there is no output mode called {mode}"))),
    }
}

fn copies(tensors: HashMap<String, HostTensor<'_>>) -> PyResult<Weights> {
    tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.to_tensor()?))).collect()
}

/// The exception, and the words, that PopTorch's users know for `problem`.
fn raise(problem: Error) -> PyErr {
    use poptorch_compiler::ExecutableError::{FormatVersion, Mismatch, NotAnExecutable};
    match problem {
        Error::Engine(EngineError::Interrupted) => PyKeyboardInterrupt::new_err(()),
        Error::BroadcastBuffers { name } => error(format!(
            "poptorch does not support broadcasting buffers, and the model changes `{name}`; \
             call `broadcastBuffers(False)` on the options to let each replica keep its own"
        )),
        Error::Executable(problem @ FormatVersion { .. }) => {
            pyo3::exceptions::PyAssertionError::new_err(format!("version mismatch: {problem}"))
        }
        Error::Executable(problem @ Mismatch { .. }) => {
            crate::error::Error::new_err((problem.to_string(), "executable_mismatch"))
        }
        Error::Executable(NotAnExecutable { path }) => error(format!(
            "{} is not an executable; give a file that `save` or `compileAndExport` wrote",
            path.display()
        )),
        other => error(other),
    }
}

//! One program, and how a session's tensors are bound to it.

use std::time::Instant;

use poptorch_engine::{Executable, Step};
use poptorch_program::{Storage, VariableId};

use crate::state::Store;
use crate::{Device, Error, Graph, Mode, Outputs, Prepared, StepIo, Tensor, TensorType};

/// The program for one mode and one set of input types.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub(crate) mode: Mode,
    pub(crate) input_types: Vec<TensorType>,
    pub(crate) executable: Executable,
    pub(crate) cost: Prepared,
    inputs: Vec<(String, VariableId)>,
    /// In the model's order.
    outputs: Vec<(String, VariableId)>,
    loss: Option<VariableId>,
    /// By position in the store; absent for what this program does not use.
    states: Vec<Option<StateUse>>,
}

#[derive(Clone, Copy, Debug)]
struct StateUse {
    variable: VariableId,
    is_written: bool,
}

/// Room for one float of any type.
#[derive(Default)]
#[repr(align(8))]
pub(crate) struct LossBuffer([u8; 8]);

impl Compiled {
    /// Lowers and loads `graph`, all of whose state is in `store`. Compiling began at `start`.
    pub(crate) fn new(
        mode: Mode,
        input_types: Vec<TensorType>,
        graph: &Graph,
        store: &Store,
        device: &Device,
        start: Instant,
    ) -> Result<Self, Error> {
        let program = tracing::info_span!("lower").in_scope(|| poptorch_opx::lower(graph, device.target()))?;
        let (mut inputs, mut outputs, mut loss) = (Vec::new(), Vec::new(), None);
        let mut states = vec![None; store.values().count()];
        for ((variable, description), is_written) in program.variables().zip(program.writes()) {
            match &description.storage {
                Storage::Input(name) => inputs.push((name.clone(), variable)),
                Storage::Output(name) => outputs.push((name.clone(), variable)),
                Storage::Loss => loss = Some(variable),
                Storage::State(name) => {
                    let position = store.position(name).expect("a step's state is adopted before it is lowered");
                    states[position] = Some(StateUse { variable, is_written });
                }
                _ => {}
            }
        }
        outputs.sort_by_cached_key(|(name, _)| graph.outputs().position(|(known, _)| known == name));
        let executable = device.load(program)?;
        let cost = Prepared { compile_time: start.elapsed(), peak_bytes: executable.peak_bytes() };
        tracing::info!(sets = executable.program().sets().len(), cost.peak_bytes, ?cost.compile_time, "compiled");
        Ok(Self { mode, input_types, executable, cost, inputs, outputs, loss, states })
    }

    /// A step that only reads the state. `outputs` keeps those of its tensors that already have the right types.
    pub(crate) fn reading_step<'a>(
        &'a self,
        io: &StepIo<'a>,
        store: &'a Store,
        outputs: &'a mut Outputs,
        loss: &'a mut LossBuffer,
    ) -> Result<Step<'a>, Error> {
        let mut step = self.step(io, loss)?;
        for (used, value) in self.states.iter().zip(store.values()) {
            used.map_or(Ok(()), |used| step.bind(used.variable, value.bytes()))?;
        }
        let wanted = || self.outputs.iter().map(|(name, variable)| (name.as_str(), self.ty(*variable)));
        if !outputs.iter().map(|(name, value)| (name, value.ty())).eq(wanted()) {
            let fresh = wanted().map(|(name, ty)| Tensor::zeros(ty.clone()).map(|value| (name, value)));
            *outputs = fresh.collect::<Result<_, _>>()?;
        }
        for ((_, variable), (_, value)) in self.outputs.iter().zip(outputs.iter_mut()) {
            step.bind_mut(*variable, value.bytes_mut())?;
        }
        Ok(step)
    }

    /// A step that updates the state, and has no outputs.
    pub(crate) fn training_step<'a>(
        &'a self,
        io: &StepIo<'a>,
        store: &'a mut Store,
        loss: &'a mut LossBuffer,
    ) -> Result<Step<'a>, Error> {
        let mut step = self.step(io, loss)?;
        for (used, value) in self.states.iter().zip(store.values_mut()) {
            match *used {
                Some(StateUse { variable, is_written: true }) => step.bind_mut(variable, value.bytes_mut())?,
                // Borrowing it mutably would copy a frozen weight that the caller still shares.
                Some(StateUse { variable, .. }) => step.bind(variable, value.bytes())?,
                None => {}
            }
        }
        Ok(step)
    }

    /// The loss that a step left in `buffer`.
    pub(crate) fn loss(&self, buffer: &LossBuffer) -> Result<f64, Error> {
        let dtype = self.ty(self.loss.ok_or(Error::NoLoss)?).dtype;
        Ok(dtype.read(&buffer.0[..dtype.size()]).to_f64())
    }

    fn step<'a>(&'a self, io: &StepIo<'a>, loss: &'a mut LossBuffer) -> Result<Step<'a>, Error> {
        let mut step = self.executable.step()?;
        for (name, variable) in &self.inputs {
            step.bind(*variable, io.get(name).expect("the program was chosen by its inputs").bytes())?;
        }
        if let Some(variable) = self.loss {
            step.bind_mut(variable, &mut loss.0[..self.ty(variable).dtype.size()])?;
        }
        Ok(step)
    }

    fn ty(&self, variable: VariableId) -> &TensorType {
        &self.executable.program().variable(variable).ty
    }
}

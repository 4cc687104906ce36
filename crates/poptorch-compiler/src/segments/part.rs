//! The segments before a step's last, and running them on one micro-batch.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use poptorch_engine::Executable;
use poptorch_hostio::{Batching, Turn};
use poptorch_ir::{RANDOM_STATE, REPLICA_NUMBER, Segment};
use poptorch_program::{Storage, VariableId};

use crate::calls::Loader;
use crate::random::Randomness;
use crate::state::Store;
use crate::task::Task;
use crate::{Error, Graph, GraphError, StepIo, Tensor, TensorType};

/// A graph's text and its tensors. Graphs with equal outlines can share a program.
pub(super) type Outline = (String, Vec<Tensor>);

/// A compiled segment. It changes no state.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) outline: Outline,
    executable: Executable,
    /// In the order of the graph's inputs.
    inputs: Vec<Option<VariableId>>,
    outputs: Vec<(VariableId, TensorType)>,
    states: Vec<(VariableId, String)>,
}

impl Part {
    pub(super) fn new(graph: &Graph, outline: Outline, loader: &Loader) -> Result<Self, Error> {
        let executable = loader.load(&loader.pipeline.for_body().run(graph, &[])?)?;
        let (mut inputs, mut outputs, mut states) = (HashMap::new(), HashMap::new(), Vec::new());
        for (id, variable) in executable.program().variables() {
            match &variable.storage {
                Storage::Input(name) => _ = inputs.insert(name.as_str(), id),
                Storage::Output(name) => _ = outputs.insert(name.as_str(), (id, variable.ty.clone())),
                Storage::State(name) => states.push((id, name.clone())),
                _ => {}
            }
        }
        let inputs = graph.inputs().map(|(_, input)| inputs.get(input.name.as_str()).copied()).collect();
        let output = |(name, _)| outputs.remove(name).expect("passes and lowering keep every output");
        let outputs = graph.outputs().map(output).collect();
        Ok(Self { outline, executable, inputs, outputs, states })
    }

    /// The names of the weights and buffers that it reads.
    pub(super) fn states(&self) -> impl Iterator<Item = &str> {
        self.states.iter().map(|(_, name)| name.as_str()).filter(|&name| name != RANDOM_STATE)
    }

    pub(super) fn peak_bytes(&self) -> usize {
        self.executable.peak_bytes()
    }
}

/// One value that a step needs before it can go on, and the work that gives it.
#[derive(Debug)]
pub(super) struct Stop {
    /// Absent if the value is an input, or has been computed already.
    pub(super) part: Option<Arc<Part>>,
    takes: Vec<String>,
    gives: Vec<String>,
    spent: Vec<String>,
    wanted: String,
}

impl Stop {
    pub(super) fn new(part: Option<Arc<Part>>, segment: Segment, wanted: String) -> Self {
        Self { part, takes: segment.takes, gives: segment.gives, spent: segment.spent, wanted }
    }
}

/// What all the micro-batches of one step read.
pub(super) struct Data<'a> {
    pub(super) task: &'a Task,
    pub(super) io: &'a StepIo<'a>,
    /// The type of one micro-batch's chunk of each input.
    pub(super) chunks: &'a [(&'a str, TensorType)],
    pub(super) store: &'a Store,
    pub(super) batching: &'a Batching,
    pub(super) randomness: &'a Randomness,
    /// The step's place among the random numbers, once a segment has needed it.
    pub(super) drawn: OnceCell<[u64; 2]>,
}

/// One micro-batch on its way through the segments.
pub(super) struct Walk<'a> {
    data: &'a Data<'a>,
    turn: Turn,
    values: HashMap<String, Tensor>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(data: &'a Data<'a>, turn: Turn) -> Self {
        Self { data, turn, values: HashMap::new() }
    }

    /// Does the work of `stop`, and gives the value that it wants.
    pub(super) fn pass(&mut self, stop: &Stop) -> Result<Tensor, Error> {
        if let Some(part) = &stop.part {
            let inputs = stop.takes.iter().map(|name| self.value(name)).collect::<Result<Vec<_>, _>>()?;
            let outputs = self.run(part, &inputs)?;
            self.values.extend(stop.gives.iter().cloned().zip(outputs));
        }
        stop.spent.iter().for_each(|name| drop(self.values.remove(name)));
        self.value(&stop.wanted)
    }

    /// What a segment has given, or else this micro-batch's chunk of an input.
    pub(super) fn value(&mut self, name: &str) -> Result<Tensor, Error> {
        if let Some(value) = self.values.get(name) {
            return Ok(value.clone());
        }
        let Data { task, io, chunks, batching, .. } = self.data;
        let unknown = || GraphError::unknown_name("input", name, chunks.iter().map(|(name, _)| *name));
        let (_, ty) = chunks.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?;
        let (value, size) = (task.synthetic_input(name, ty)?, ty.bytes()?);
        let value = match value {
            Some(value) => value,
            None => {
                let start = batching.input_chunk(self.turn) * size;
                Tensor::from_bytes(ty.clone(), &io.get(name).ok_or_else(unknown)?.bytes()[start..][..size])?
            }
        };
        self.values.insert(name.into(), value.clone());
        Ok(value)
    }

    fn run(&self, part: &Part, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let Data { batching, randomness, store, drawn, .. } = self.data;
        let replica = Tensor::new([], &[batching.global_replica(self.turn.replica) as i64])?;
        let counter = part.states.iter().any(|(_, name)| name == RANDOM_STATE).then(|| {
            let [seed, step] = *drawn.get_or_init(|| randomness.take(batching.global_micro_batches()));
            Tensor::new([2], &[seed, step.wrapping_add(batching.global_micro_batch(self.turn))])
        });
        let counter = counter.transpose()?;
        let mut outputs =
            part.outputs.iter().map(|(_, ty)| Tensor::zeros(ty.clone())).collect::<Result<Vec<_>, _>>()?;
        let mut step = part.executable.step()?;
        for (variable, input) in part.inputs.iter().zip(inputs) {
            variable.map_or(Ok(()), |variable| step.bind(variable, input.bytes()))?;
        }
        for (variable, name) in &part.states {
            let value = match name.as_str() {
                RANDOM_STATE => counter.as_ref(),
                REPLICA_NUMBER => Some(&replica),
                _ => store.get(name),
            };
            step.bind(*variable, value.expect("the session has all of the model's state").bytes())?;
        }
        for ((variable, _), output) in part.outputs.iter().zip(&mut outputs) {
            step.bind_mut(*variable, output.bytes_mut())?;
        }
        step.run()?;
        Ok(outputs)
    }
}

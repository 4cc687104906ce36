//! Specialising a graph whose shapes depend on its data.
//!
//! When an op asks for the value of a tensor that is no constant, the part of the graph that computes it is cut off as
//! a [`Segment`]. Whoever has the data runs that, the value is *pinned*, and specialisation goes on.

mod cut;

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use poptorch_tensor::{Tensor, TensorType};

pub(crate) use self::cut::Cutter;
use crate::node::Tensors;
use crate::{Builder, Graph, GraphError, OpError, TensorId};

/// As much as a program's first thread usually has.
const STACK_BYTES: usize = 8 << 20;

/// A static part of a step. Values pass between segments by name: a model's input by its own, others by made-up ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// What it computes, specialised. Segments that do the same work have equal graphs.
    pub graph: Graph,
    /// The value that each of the graph's inputs takes, in order.
    pub takes: Vec<String>,
    /// The value that each of the graph's outputs gives, in order. If there are none, there is nothing to run.
    pub gives: Vec<String>,
    /// The values that no later segment takes.
    pub spent: Vec<String>,
}

/// A graph that has been specialised to the values that shape it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segmented {
    /// The whole step, from the model's inputs on. It holds only for data that pins the same values.
    pub whole: Graph,
    /// What the earlier segments have left to do. Its graph has the model's results.
    pub last: Segment,
}

impl Graph {
    /// As [`specialise`](Self::specialise), where any tensor may shape an op.
    ///
    /// Each time that a value is needed, `run` is given the next segment and the name of that value, which it returns
    /// once it has run the segment. The same inputs and answers always lead to the same segments.
    pub fn specialise_in_segments<E: From<GraphError>>(
        &self,
        inputs: &[(&str, TensorType)],
        mut run: impl FnMut(Segment, String) -> Result<Tensor, E>,
    ) -> Result<Segmented, E> {
        let ((questions, asked), (answer, answers)) = (channel(), channel());
        let pins = Pins { questions, answers: answers.into(), values: HashMap::new(), cutter: Cutter::default() };
        // The thread is a coroutine: it lets a rule wait for a value, however deep in loops and branches it is.
        thread::scope(|scope| {
            let (asked, answer): (Receiver<(Segment, String)>, _) = (asked, answer);
            let specialising = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                let (whole, pins) = self.specialise_with(inputs, Some(pins.into()))?;
                let last = pins.expect("they are handed back").cutter.last(&whole);
                Ok::<_, GraphError>(Segmented { whole, last })
            });
            let specialising = specialising.map_err(|error| GraphError::Op {
                op: "specialising".into(),
                problem: OpError::Refused { problem: format!("no thread can be started: {error}") }.into(),
            })?;
            for (segment, wanted) in asked {
                _ = answer.send(run(segment, wanted)?);
            }
            Ok(specialising.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?)
        })
    }

    /// This graph for `given` inputs and state, as [`evaluate`](Self::evaluate) takes them. Whatever shapes an op is
    /// computed from them, by plain loops.
    pub fn specialise_to(&self, given: &[(&str, Tensor)]) -> Result<Self, GraphError> {
        let types = self.types_of(given)?;
        match self.specialise(&types) {
            Err(error) if error.needs_data() => {}
            outcome => return outcome,
        }
        let mut values: HashMap<_, _> = given.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        let states: HashSet<_> = self.states().map(|(_, state)| state.name.as_str()).collect();
        let segmented = self.specialise_in_segments(&types, |segment, wanted| {
            let missing = |name: &str| GraphError::MissingInput { name: name.into(), expected: "data".into() };
            let mut taken: Vec<_> = given.iter().filter(|(name, _)| states.contains(name)).cloned().collect();
            for ((_, input), name) in segment.graph.inputs().zip(&segment.takes) {
                taken.push((&input.name, values.get(name).ok_or_else(|| missing(name))?.clone()));
            }
            let results = segment.graph.run_by_plain_loops(&taken)?.outputs;
            values.extend(segment.gives.iter().cloned().zip(results.into_iter().map(|(_, value)| value)));
            segment.spent.iter().for_each(|name| drop(values.remove(name)));
            values.get(&wanted).cloned().ok_or_else(|| missing(&wanted))
        });
        Ok(segmented?.whole)
    }
}

impl GraphError {
    /// Whether the graph could be specialised if its data were known, as [`Graph::specialise_in_segments`] does.
    pub fn needs_data(&self) -> bool {
        matches!(self, Self::Op { problem, .. } if matches!(**problem, OpError::NotConstant { .. }))
    }
}

/// The specialising side of [`Graph::specialise_in_segments`].
#[derive(Debug)]
pub(crate) struct Pins {
    questions: Sender<(Segment, String)>,
    answers: Mutex<Receiver<Tensor>>,
    values: HashMap<TensorId, Tensor>,
    pub(crate) cutter: Cutter,
}

impl Builder {
    /// The value of `x`, if it is a constant or can be pinned. A segment that is cut for it also computes `others`.
    pub(crate) fn pin(&mut self, what: &'static str, x: TensorId, others: &[TensorId]) -> Result<Tensor, OpError> {
        if let Some(value) = self.graph.constant(x) {
            return Ok(value.clone());
        }
        let floor = self.body_start.unwrap_or(usize::MAX);
        let pins = self.pins.as_mut().filter(|_| x.index() < floor).ok_or(OpError::NotConstant { what })?;
        if let Some(value) = pins.values.get(&x) {
            return Ok(value.clone());
        }
        let refusal = |problem: &str| OpError::Refused { problem: format!("its {what} {problem}") };
        let (segment, wanted) = pins.cutter.cut(&self.graph, x, others, floor);
        if segment.graph.effects().next().is_some() {
            return Err(refusal("depends on a host call, which would be made twice; give that value as an input"));
        }
        let answers = pins.answers.get_mut().unwrap_or_else(PoisonError::into_inner);
        let value = pins.questions.send((segment, wanted)).ok().and_then(|()| answers.recv().ok());
        let value = value.filter(|value| Some(value.ty()) == self.graph.ty(x));
        let value = value.ok_or_else(|| refusal("was not given in the type that the graph has for it"))?;
        pins.values.insert(x, value.clone());
        Ok(value)
    }

    /// `inputs`, with constants for those that are pinned, so that what follows from them folds. Floats stay, as they
    /// may have gradients.
    pub(crate) fn with_pinned(&mut self, inputs: &[TensorId]) -> Tensors {
        let replace = |&x: &TensorId| {
            let value = self.pins.as_ref().and_then(|pins| pins.values.get(&x));
            value.filter(|value| !value.dtype().is_float()).cloned().map_or(x, |value| self.constant(value))
        };
        inputs.iter().map(replace).collect()
    }

    /// Notes that ops which are yet to be added will read `tensors`, until they are [released](Self::release).
    pub(crate) fn hold(&mut self, tensors: impl IntoIterator<Item = TensorId>) {
        if let Some(pins) = self.pins.as_mut().filter(|_| self.body_start.is_none()) {
            tensors.into_iter().for_each(|tensor| pins.cutter.hold(tensor));
        }
    }

    pub(crate) fn release(&mut self, tensors: impl IntoIterator<Item = TensorId>) {
        if let Some(pins) = self.pins.as_mut().filter(|_| self.body_start.is_none()) {
            tensors.into_iter().for_each(|tensor| pins.cutter.release(tensor));
        }
    }

    /// Notes that of the tensors so far, only those that are held will be read again.
    pub(crate) fn begin_op(&mut self) {
        if let Some(pins) = self.pins.as_mut().filter(|_| self.body_start.is_none()) {
            pins.cutter.op_start = self.graph.tensor_count();
        }
    }
}

impl Graph {
    /// For each tensor, how many nodes and results read it.
    pub(crate) fn read_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.tensor_count()];
        let reads = self.nodes().flat_map(|(_, node)| node.inputs().iter().copied()).chain(self.results());
        reads.for_each(|tensor| counts[tensor.index()] += 1);
        counts
    }
}

//! From a [`Call`] to the function that runs it.

use std::sync::{Mutex, PoisonError};

use poptorch_primitive::{Call, CallError, Function};
use poptorch_tensor::{Tensor, TensorType, TensorView, TensorViewMut};
use smallvec::SmallVec;

use super::control::Looping;
use super::{Attributes, Callee};
use crate::{Graph, GraphError, OpError, Registry, TensorId};

/// A call with no more operands than this allocates nothing.
type Few<T> = SmallVec<[T; 16]>;

const MISFIT: &str = "its operands are not those that it was made for";

impl Registry {
    /// The function that runs `call`.
    ///
    /// `compile` is given each graph inside a loop or a conditional, which is specialised and has this registry. The
    /// function that it returns takes all of that graph's inputs and fills all of its outputs, in the graph's order.
    pub fn bind<E: From<GraphError>>(
        &self,
        call: &Call,
        mut compile: impl FnMut(Graph) -> Result<Function, E>,
    ) -> Result<Function, E> {
        let mut repeat = |trips, carried, looping, body: Graph| {
            let results = body.outputs().filter_map(|(_, result)| body.ty(result).cloned()).collect();
            let repeat = Repeat { trips, carried, looping, results, body: compile(body)?, idle: Mutex::default() };
            Ok::<_, E>(Function::new(move |inputs, outputs| repeat.run(inputs, outputs)))
        };
        if let Ok(Callee::Scan { trips, carried, looping, body }) = serde_json::from_str(&call.callee) {
            return repeat(trips, carried, looping, self.nested(&body)?);
        }
        Ok(match self.resolve(call)? {
            Called::Host(function) | Called::Custom { function, .. } => function,
            Called::Loop { trips, carried, body } => repeat(trips, carried, Looping::Counted, *body)?,
            Called::If { results, then, otherwise } => {
                let (then, otherwise) = (compile(*then)?, compile(*otherwise)?);
                Function::new(move |inputs, outputs| {
                    let (condition, captures) = inputs.split_first().ok_or(MISFIT)?;
                    let taken = if condition.bytes() == [0] { &otherwise } else { &then };
                    taken.call(captures, outputs.get_mut(..results).ok_or(MISFIT)?)
                })
            }
        })
    }

    /// What `call` stands for, for a backend that lowers loops and conditionals itself.
    pub fn resolve(&self, call: &Call) -> Result<Called, GraphError> {
        let blame = |problem: OpError| GraphError::Op { op: call.name.clone(), problem: problem.into() };
        let nested = |text: &str| self.nested(text).map(Box::new);
        let unreadable = |error: serde_json::Error| blame(crate::error::invalid("callee", error.to_string()));
        Ok(match serde_json::from_str(&call.callee).map_err(unreadable)? {
            Callee::Host { function } => {
                let function = self.function(&function).map_err(blame)?.clone();
                Called::Host(Function::new(move |inputs, outputs| {
                    let (_token, inputs) = inputs.split_last().ok_or(MISFIT)?;
                    let (_token, outputs) = outputs.split_last_mut().ok_or(MISFIT)?;
                    clear(outputs);
                    function.call(inputs, outputs)
                }))
            }
            Callee::Custom { op } => {
                let (definition, attributes) = (self.op(&op).map_err(blame)?.1.clone(), op.attributes.clone());
                let function = Function::new(move |inputs, outputs| {
                    clear(outputs);
                    definition.run(inputs, outputs, &op.attributes)
                });
                Called::Custom { function, attributes }
            }
            Callee::Routine { routine } => {
                Called::Custom { function: routine.function(), attributes: Attributes::default() }
            }
            Callee::Loop { trips, carried, body } => Called::Loop { trips, carried, body: nested(&body)? },
            Callee::If { results, then, otherwise } => {
                Called::If { results, then: nested(&then)?, otherwise: nested(&otherwise)? }
            }
            Callee::Scan { .. } => {
                let problem = "a long loop that stacks its results or ends on a condition runs only on the CPU".into();
                return Err(blame(OpError::Refused { problem }));
            }
        })
    }

    fn nested(&self, text: &str) -> Result<Graph, GraphError> {
        let mut graph: Graph = text.parse()?;
        graph.registry = self.clone();
        Ok(graph)
    }
}

/// What a [`Call`] stands for. The graphs inside are specialised and expanded.
///
/// A call with effects has one more output than its graphs give, which is empty and keeps the effects in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Called {
    /// A function of all the call's operands that must run on the host.
    Host(Function),
    /// A custom op, or a built-in one that is plain code.
    Custom {
        /// What it computes from all the call's operands.
        function: Function,
        /// Its settings.
        attributes: Attributes,
    },
    /// A counted loop.
    Loop {
        /// How often the body runs.
        trips: u64,
        /// How many of the call's first inputs the body's outputs replace after each trip.
        carried: usize,
        /// Its inputs are the trip's number and then the call's.
        body: Box<Graph>,
    },
    /// A conditional on the call's first input. Each branch takes the others.
    If {
        /// The number of outputs of either branch.
        results: usize,
        /// What runs if the condition is true.
        then: Box<Graph>,
        /// What runs if it is false.
        otherwise: Box<Graph>,
    },
}

/// What a user's function leaves unwritten must not depend on what the memory held before.
fn clear(outputs: &mut [TensorViewMut]) {
    outputs.iter_mut().for_each(|output| output.bytes_mut().fill(0));
}

struct Repeat {
    trips: u64,
    carried: usize,
    looping: Looping,
    /// The types of what the body gives: what is carried, then what is stacked.
    results: Vec<TensorType>,
    body: Function,
    /// Room for what is carried, before and after a trip: one pair for each step that has run beside the others.
    idle: Mutex<Vec<[Vec<Tensor>; 2]>>,
}

impl Repeat {
    fn run(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<(), CallError> {
        let (initial, captures) = inputs.split_at_checked(self.carried).ok_or(MISFIT)?;
        let fresh = || self.results.iter().cloned().map(Tensor::zeros).collect::<Result<Vec<_>, _>>();
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let [mut before, mut after] = match idle {
            Some(pair) => pair,
            None => [fresh()?, fresh()?],
        };
        before.iter_mut().zip(initial).try_for_each(|(to, from)| copy(from.bytes(), to.bytes_mut()))?;
        for trip in 0..self.trips {
            if self.looping == Looping::While && before.first().ok_or(MISFIT)?.bytes() == [0] {
                break;
            }
            let number = [trip.cast_signed()];
            let number = TensorView::new(&[], &number)?;
            let carried = before.iter().take(self.carried).map(Tensor::view);
            let views = [number].into_iter().chain(carried).chain(captures.iter().copied());
            (self
                .body
                .call(&views.collect::<Few<_>>(), &mut after.iter_mut().map(Tensor::view_mut).collect::<Few<_>>()))
            .map_err(|problem| format!("in trip {trip}, {problem}"))?;
            for (stack, part) in outputs.iter_mut().zip(&after).skip(self.carried) {
                let place = stack.bytes_mut().chunks_exact_mut(part.bytes().len().max(1)).nth(trip as usize);
                copy(part.bytes(), place.unwrap_or_default())?;
            }
            std::mem::swap(&mut before, &mut after);
        }
        let mut last = outputs.iter_mut().zip(&before).take(self.carried);
        last.try_for_each(|(to, from)| copy(from.bytes(), to.bytes_mut()))?;
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push([before, after]);
        Ok(())
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> Result<(), &'static str> {
    (from.len() == to.len()).then(|| to.copy_from_slice(from)).ok_or(MISFIT)
}

impl Graph {
    /// Runs `call` on `inputs`, and the graphs inside it by plain loops.
    pub(crate) fn interpret_call(
        &self,
        call: &Call,
        inputs: &[Tensor],
        outputs: &[TensorId],
    ) -> Result<Vec<Tensor>, OpError> {
        let types = outputs.iter().filter_map(|&output| self.ty(output).cloned());
        let mut outputs = types.map(Tensor::zeros).collect::<Result<Vec<_>, _>>()?;
        let failure = |problem: String| OpError::Failed { name: call.name.clone(), problem };
        let function = self.registry.bind(call, |graph| Ok(graph.into_function())).map_err(|error| match error {
            GraphError::Op { problem, .. } => *problem,
            other => failure(other.to_string()),
        })?;
        let inputs: Vec<_> = inputs.iter().map(Tensor::view).collect();
        (function.call(&inputs, &mut outputs.iter_mut().map(Tensor::view_mut).collect::<Vec<_>>()))
            .map_err(|problem| failure(problem.to_string()))?;
        Ok(outputs)
    }

    fn into_function(self) -> Function {
        Function::new(move |inputs, outputs| {
            let given = self.inputs().zip(inputs).map(|((_, input), x)| x.to_tensor().map(|x| (&*input.name, x)));
            let results = self.evaluate(&given.collect::<Result<Vec<_>, _>>()?)?.outputs;
            Ok(outputs.iter_mut().zip(results).try_for_each(|(to, (_, from))| copy(from.bytes(), to.bytes_mut()))?)
        })
    }
}

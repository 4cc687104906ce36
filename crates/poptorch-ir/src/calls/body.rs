//! The ops inside a loop, a branch or a recorded gradient.
//!
//! A body is built on the outer graph, so that it can use any tensor there, and is then cut out of it. Its inputs,
//! state and constants stay outside, and reach it as operands.

use std::collections::HashMap;
use std::sync::Arc;

use poptorch_primitive::{Primitive, Term};
use poptorch_tensor::{DType, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::emit::Emitter;
use crate::error::invalid;
use crate::ops::Kind;
use crate::origin::Origin;
use crate::{Builder, Graph, GraphError, Input, NodeKind, Op, OpError, Registry, TensorId};

/// A constant operand up to this size becomes a constant inside the body, where it can shape ops.
pub(crate) const INLINED_ELEMENTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Body {
    steps: Vec<Step>,
    results: Vec<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    random_state: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    work: Work,
    inputs: Vec<Value>,
    #[serde(default, skip_serializing_if = "Origin::is_empty")]
    origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Work {
    Op(Kind),
    Primitive(Primitive),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Value {
    /// One of the arguments, or of the captured tensors, which follow them.
    Given(usize),
    /// One of the steps' outputs, counted over all steps.
    Made(usize),
}

impl Builder {
    /// The body that `build` makes from `arguments` of these types. It adds to `captures` the outer tensors it reads.
    pub(super) fn nest(
        &mut self,
        arguments: Vec<Option<TensorType>>,
        captures: &mut Vec<TensorId>,
        build: impl FnOnce(&mut Self, &[TensorId]) -> Result<Vec<TensorId>, GraphError>,
    ) -> Result<Body, GraphError> {
        let (first_node, first_tensor) = (self.graph.nodes().len(), self.graph.tensor_count());
        let outer = (self.graph.outputs.len(), self.graph.updates.len(), self.graph.loss);
        let stand_in = || NodeKind::Input(Input { name: "argument".into(), dtype: DType::Bool, dims: Vec::new() });
        let arguments: Vec<_> =
            arguments.into_iter().map(|ty| self.graph.push(stand_in(), &[], [ty], None)[0]).collect();
        let outermost = self.body_start;
        self.body_start.get_or_insert(first_tensor);
        let results = build(self, &arguments).and_then(|results| self.check_own(&results).map(|()| results));
        self.body_start = outermost;
        let leaks = self.graph.restore_results(outer);
        let (nodes, types) = self.graph.split_off(first_node);
        self.constants.iter_mut().for_each(|constants| constants.retain(|_, id| id.index() < first_tensor));

        let mut values: HashMap<_, _> = arguments.iter().copied().zip((0..).map(Value::Given)).collect();
        let mut capture = |tensor: TensorId| {
            if !captures.contains(&tensor) {
                captures.push(tensor);
            }
            Value::Given(arguments.len() + captures.iter().take_while(|&&known| known != tensor).count())
        };
        let (mut steps, mut made) = (Vec::new(), (0..).map(Value::Made));
        for node in nodes.into_iter().skip(arguments.len()) {
            let work = match node.kind {
                NodeKind::Op(op) => Work::Op(op.0),
                NodeKind::Primitive(primitive) => Work::Primitive(primitive),
                source => {
                    let ty = types[node.outputs[0].index() - first_tensor].clone();
                    let hoisted = match source {
                        NodeKind::Constant(value) => self.constant(value),
                        source => self.graph.push(source, &[], [ty], None)[0],
                    };
                    values.insert(node.outputs[0], capture(hoisted));
                    continue;
                }
            };
            let inputs = node.inputs.iter().map(|x| values.get(x).copied().unwrap_or_else(|| capture(*x))).collect();
            values.extend(node.outputs.iter().copied().zip(&mut made));
            steps.push(Step { work, inputs, origin: node.origin.as_deref().cloned().unwrap_or_default() });
        }
        let results = results?.iter().map(|x| values.get(x).copied().unwrap_or_else(|| capture(*x))).collect();
        if leaks { Err(GraphError::ResultInBody) } else { Ok(Body { steps, results, random_state: None }) }
    }
}

impl Graph {
    /// Goes back to so many outputs and updates, and to this loss. Returns whether that changed anything.
    fn restore_results(&mut self, (outputs, updates, loss): (usize, usize, Option<TensorId>)) -> bool {
        let has_changed = (self.outputs.len(), self.updates.len(), self.loss) != (outputs, updates, loss);
        self.outputs.truncate(outputs);
        self.updates.drain(updates..).for_each(|(state, _)| self.tensors[state.index()].is_updated = false);
        self.loss = loss;
        has_changed
    }
}

impl Body {
    pub(super) fn ops(&self) -> impl Iterator<Item = &Kind> {
        self.steps.iter().filter_map(|step| if let Work::Op(op) = &step.work { Some(op) } else { None })
    }

    pub(super) fn ops_mut(&mut self) -> impl Iterator<Item = &mut Kind> {
        self.steps.iter_mut().filter_map(|step| if let Work::Op(op) = &mut step.work { Some(op) } else { None })
    }

    /// Makes each trip of a loop draw other random numbers, by mixing its number, the first argument, into the seed
    /// in the random state, which is given as number `state`.
    pub(super) fn reseed(&mut self, state: usize) {
        self.random_state = Some(state);
    }

    pub(super) fn result_count(&self) -> usize {
        self.results.len()
    }

    pub(super) fn has_effects(&self) -> bool {
        self.ops().any(Kind::has_effects)
    }

    /// The body as a graph of primitives, with an input for each of `arguments` and `captures`, and the types of its
    /// results. Messages call it `part`.
    pub(super) fn expand(
        &self,
        cx: &Emitter,
        part: &'static str,
        arguments: &[TensorType],
        captures: &[TensorId],
    ) -> Result<(Graph, Vec<TensorType>), OpError> {
        let small = |&x: &TensorId| cx.value(x).filter(|value| value.shape().elements() <= INLINED_ELEMENTS);
        let types: Vec<_> = arguments.iter().chain(captures.iter().map(|&x| cx.ty(x))).collect();
        let constants: Vec<_> = arguments.iter().map(|_| None).chain(captures.iter().map(small)).collect();
        // Folding a constant can fault, which must wait until the body really runs, if it ever does.
        let graph = self.replay(cx.registry(), &types, &constants).or_else(|error| match error {
            GraphError::Op { ref problem, .. } if problem.is_fault() => {
                self.replay(cx.registry(), &types, &[]).map_err(|_| error)
            }
            other => Err(other),
        });
        let graph = graph.map_err(|error| match error {
            // These may pass once the outer graph is specialised, or has its registry, and so must keep their type.
            GraphError::Op { problem, .. }
                if matches!(*problem, OpError::NotConstant { .. } | OpError::Unregistered { .. }) =>
            {
                *problem
            }
            other => OpError::Nested { part, problem: other.into() },
        })?;
        let results = graph.outputs().filter_map(|(_, result)| graph.ty(result).cloned()).collect();
        Ok((graph, results))
    }

    fn replay(
        &self,
        registry: &Registry,
        types: &[&TensorType],
        constants: &[Option<&Tensor>],
    ) -> Result<Graph, GraphError> {
        self.as_graph(registry, types, constants)?.specialise(&[])?.expand()
    }

    /// The body as it was built, with an input for each of `types`, in whose place any of `constants` is read.
    pub(super) fn as_graph(
        &self,
        registry: &Registry,
        types: &[&TensorType],
        constants: &[Option<&Tensor>],
    ) -> Result<Graph, GraphError> {
        let (mut g, mut given) = (Builder::new(), Vec::new());
        g.graph.registry = registry.clone();
        for (number, ty) in types.iter().enumerate() {
            let input = g.input(&format!("argument{number}"), ty.dtype, ty.shape.iter().copied())?;
            given.push(constants.get(number).copied().flatten().map_or(input, |value| g.constant(value.clone())));
        }
        if let Some(state) = self.random_state {
            let operands = find(&g, &[Value::Given(state), Value::Given(0)], &given, &[])?;
            given[state] = mix(&mut g, operands[0], operands[1])?;
        }
        for (number, result) in self.add_to(&mut g, &given)?.into_iter().enumerate() {
            g.output(&format!("result{number}"), result)?;
        }
        Ok(g.finish())
    }

    /// Adds its steps to `g`, on the arguments and captures that are `given`, and gives its results.
    pub(super) fn add_to(&self, g: &mut Builder, given: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
        let mut made = Vec::new();
        for Step { work, inputs, origin } in &self.steps {
            let inputs = find(g, inputs, given, &made)?;
            g.origin = Some(Arc::new(origin.clone()));
            made.extend(match work {
                Work::Op(op) => g.apply_many(Op(op.clone()), &inputs)?.to_vec(),
                Work::Primitive(primitive) => g.primitive(primitive.clone(), &inputs)?,
            });
        }
        find(g, &self.results, given, &made)
    }
}

/// Changes only the seed, and in a way that tells an outer loop's trip from an inner one's.
pub(crate) fn mix(g: &mut Builder, state: TensorId, trip: TensorId) -> Result<TensorId, GraphError> {
    let scale = g.constant(Tensor::new([2], &[0x2545_f491_4f6c_dd1d_u64, 1])?);
    let stride = g.constant(Tensor::new([2], &[0x1e37_79b9_7f4a_7c15_u64, 0])?);
    let [state_term, trip_term, scale_term, stride_term] = std::array::from_fn(Term::arg);
    let mixed = state_term * scale_term + (trip_term.cast(DType::U64) + 1.0) * stride_term;
    Ok(g.map(&[state, trip, scale, stride], &[mixed])?[0])
}

fn find(g: &Builder, values: &[Value], given: &[TensorId], made: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
    let found = values.iter().map(|value| match *value {
        Value::Given(number) => given.get(number).copied(),
        Value::Made(number) => made.get(number).copied(),
    });
    found.collect::<Option<_>>().ok_or_else(|| g.blame("a step", given, invalid("inputs", "one does not exist")))
}

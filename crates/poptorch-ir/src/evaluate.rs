//! Running a graph by the primitives' plain loops: slow, and the yardstick for everything fast.

use poptorch_primitive::Primitive;
use poptorch_tensor::{Tensor, TensorType};

use crate::{Graph, GraphError, NodeId, NodeKind, OpError, Rewriter, TensorId};

/// What one step of a graph gives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The outputs, by name.
    pub outputs: Vec<(String, Tensor)>,
    /// The loss, if the graph has one.
    pub loss: Option<Tensor>,
    /// The new value of each state tensor that is updated, by name.
    pub updates: Vec<(String, Tensor)>,
}

impl Graph {
    /// Runs one step by plain loops. `given` holds every input, and any state that is not to have its first value.
    ///
    /// Host functions and custom ops are called as in a session.
    pub fn evaluate(&self, given: &[(&str, Tensor)]) -> Result<Evaluation, GraphError> {
        if let Some((_, input)) = self.inputs().find(|(_, input)| given.iter().all(|(name, _)| *name != input.name)) {
            return Err(input.missing());
        }
        self.specialise_to(given)?.run_by_plain_loops(given)
    }

    /// The types of the inputs among `given`, which may also hold state.
    pub(crate) fn types_of<'a>(&self, given: &[(&'a str, Tensor)]) -> Result<Vec<(&'a str, TensorType)>, GraphError> {
        let mut types = Vec::new();
        for (name, value) in given {
            match self.states().find(|(_, state)| state.name == *name) {
                Some((_, state)) if state.ty == *value.ty() => {}
                Some((id, _)) => {
                    return Err(GraphError::Update { state: self.describe(id), value: value.ty().to_string() });
                }
                None => types.push((*name, value.ty().clone())),
            }
        }
        Ok(types)
    }

    /// One step of a graph that is specialised.
    pub(crate) fn run_by_plain_loops(&self, given: &[(&str, Tensor)]) -> Result<Evaluation, GraphError> {
        let graph = self.expand()?;
        let values = graph.interpret(&graph.results().collect::<Vec<_>>(), given).map_err(|(id, problem)| {
            let node = graph.node(id);
            graph.blame(node.kind().name(), node.origin.as_deref(), node.inputs(), problem)
        })?;
        let mut values = values.into_iter();
        let updated = graph.updates().filter_map(|(state, _)| graph.name(state)).map(String::from);
        Ok(Evaluation {
            outputs: graph.outputs().map(|(name, _)| name.into()).zip(&mut values).collect(),
            loss: graph.loss().and_then(|_| values.next()),
            updates: updated.zip(values).collect(),
        })
    }

    /// This graph, which must be specialised, with each op replaced by its primitives.
    pub fn expand(&self) -> Result<Self, GraphError> {
        let mut rewriter = Rewriter::new(self);
        self.nodes().try_for_each(|(node, _)| rewriter.expand(node))?;
        rewriter.finish()
    }

    /// The values of `wanted` in a graph of primitives, or the node at fault. `given` has every input that they need.
    pub(crate) fn interpret(
        &self,
        wanted: &[TensorId],
        given: &[(&str, Tensor)],
    ) -> Result<Vec<Tensor>, (NodeId, OpError)> {
        let (needed, mut values) = (self.ancestors(wanted.iter().copied()), vec![None::<Tensor>; self.tensor_count()]);
        let find = |name: &str| given.iter().find(|(known, _)| *known == name).map(|(_, value)| value.clone());
        let read = |values: &[Option<Tensor>], tensors: &[TensorId]| -> Vec<Tensor> {
            tensors.iter().map(|tensor| values[tensor.index()].clone().expect("producers run first")).collect()
        };
        for (id, node) in self.nodes().filter(|(id, _)| needed[id.index()]) {
            let outputs = match node.kind() {
                NodeKind::Input(input) => Ok(find(&input.name).into_iter().collect()),
                NodeKind::State(state) => {
                    find(&state.name).map_or_else(|| state.value(), Ok).map(|value| vec![value]).map_err(Into::into)
                }
                NodeKind::Constant(value) => Ok(vec![value.clone()]),
                NodeKind::Primitive(Primitive::Call(call)) => {
                    self.interpret_call(call, &read(&values, node.inputs()), node.outputs())
                }
                NodeKind::Primitive(primitive) => primitive.evaluate(&read(&values, node.inputs())).map_err(Into::into),
                NodeKind::Op(_) => Err(OpError::OpenShape),
            };
            for (output, value) in node.outputs().iter().zip(outputs.map_err(|problem| (id, problem))?) {
                values[output.index()] = Some(value);
            }
        }
        Ok(read(&values, wanted))
    }
}

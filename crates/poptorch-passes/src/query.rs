//! Questions that several passes ask of a specialised graph.

use poptorch_ir::{Graph, TensorId};
use poptorch_primitive::{Primitive, View};
use poptorch_tensor::TensorType;

pub(crate) fn ty(graph: &Graph, tensor: TensorId) -> &TensorType {
    graph.ty(tensor).expect("every tensor of a specialised graph has a type")
}

/// The primitive that makes `tensor`, with its operands.
pub(crate) fn made_by(graph: &Graph, tensor: TensorId) -> Option<(&Primitive, &[TensorId])> {
    let node = graph.node(graph.producer(tensor));
    Some((node.primitive()?, node.inputs()))
}

/// The view that makes `tensor`, with its operand.
pub(crate) fn view_of(graph: &Graph, tensor: TensorId) -> Option<(&View, TensorId)> {
    match made_by(graph, tensor)? {
        (Primitive::View(view), &[operand]) => Some((view, operand)),
        _ => None,
    }
}

/// `tensor`, then what it is a view of, and so on.
pub(crate) fn view_chain(graph: &Graph, tensor: TensorId) -> impl Iterator<Item = TensorId> {
    std::iter::successors(Some(tensor), |&tensor| view_of(graph, tensor).map(|(_, operand)| operand))
}

/// The tensor that holds the elements of `tensor`.
pub(crate) fn storage(graph: &Graph, tensor: TensorId) -> TensorId {
    view_chain(graph, tensor).last().unwrap_or(tensor)
}

/// For each tensor, how often it is an operand or a result of the step.
pub(crate) fn use_counts(graph: &Graph) -> Vec<usize> {
    let mut counts = vec![0; graph.tensor_count()];
    let operands = graph.nodes().flat_map(|(_, node)| node.inputs()).copied();
    operands.chain(graph.results()).for_each(|tensor| counts[tensor.index()] += 1);
    counts
}

/// For each node, whether it makes the elements of a state's new value.
pub(crate) fn state_writers(graph: &Graph) -> Vec<bool> {
    let mut writes = vec![false; graph.nodes().len()];
    for writer in graph.updates().map(|(_, value)| graph.producer(storage(graph, value))) {
        writes[writer.index()] = graph.node(writer).primitive().is_some();
    }
    writes
}

/// For each node, whether it belongs to the forward pass; `None` unless the graph has a loss and updates state.
pub(crate) fn forward_nodes(graph: &Graph) -> Option<Vec<bool>> {
    let loss = graph.loss().filter(|_| graph.updates().len() > 0)?;
    Some(graph.ancestors(graph.outputs().map(|(_, output)| output).chain([loss])))
}

//! When each tensor's memory is last read.

use poptorch_ir::Graph;
use poptorch_primitive::Primitive;

/// The position of a read that comes after every node.
const AFTER_THE_STEP: usize = usize::MAX;

/// For each tensor, the position of the last node that reads it or any view of it.
pub(crate) fn last_reads(graph: &Graph) -> Vec<usize> {
    let mut last = vec![0; graph.tensor_count()];
    graph.results().for_each(|result| last[result.index()] = AFTER_THE_STEP);
    for (id, node) in graph.nodes().rev() {
        let is_view = matches!(node.primitive(), Some(Primitive::View(_)));
        let until = if is_view { last[node.outputs()[0].index()].max(id.index()) } else { id.index() };
        node.inputs().iter().for_each(|input| last[input.index()] = last[input.index()].max(until));
    }
    last
}

/// The position of the last node that can stop a step, before which no state may change.
pub(crate) fn last_fault(graph: &Graph) -> Option<usize> {
    graph.faulting_nodes().last().map(|id| id.index())
}

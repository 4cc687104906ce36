//! Questions about the graph so far, for the checks on blocks, hints and slices.

use poptorch_ir::{Node, NodeKind};
use pyo3::prelude::*;

use super::wrapped;
use crate::builder::{Builder, Id};
use crate::error::guarded;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(node_count, module)?)?;
    module.add_function(wrap_pyfunction!(ops_from, module)?)?;
    module.add_function(wrap_pyfunction!(read_count, module)?)?;
    module.add_function(wrap_pyfunction!(producer, module)?)
}

#[pyfunction]
fn node_count(builder: &Builder) -> usize {
    builder.0.graph().nodes().len()
}

/// The name and the provenance of each op from node number `first` on.
#[pyfunction]
fn ops_from(builder: &Builder, first: usize) -> Vec<(&'static str, String)> {
    let ops = builder.0.graph().nodes().skip(first).filter(|(_, node)| is_op(node));
    ops.map(|(_, node)| (node.kind().name(), node.provenance().unwrap_or_default().into())).collect()
}

/// How many ops read `x`.
#[pyfunction]
fn read_count(builder: &Builder, x: Id) -> usize {
    builder.0.graph().nodes().filter(|(_, node)| node.inputs().contains(&x.0)).count()
}

/// If an op made `x`: its name, a text that is equal for the same output of an equal op, and its operands.
#[pyfunction]
fn producer(builder: &Builder, x: Id) -> PyResult<Option<(&'static str, String, Vec<Id>)>> {
    guarded(|| {
        let graph = builder.0.graph();
        let node = graph.node(graph.producer(x.0));
        let text = || format!("{:?} {:?}", node.kind(), node.outputs().iter().position(|&output| output == x.0));
        Ok(is_op(node).then(|| (node.kind().name(), text(), wrapped(node.inputs().to_vec()))))
    })
}

fn is_op(node: &Node) -> bool {
    matches!(node.kind(), NodeKind::Op(_) | NodeKind::Primitive(_))
}

//! Which nodes can stop a step.

use std::collections::HashSet;

use poptorch_primitive::Primitive;

use crate::{Graph, NodeId};

impl Graph {
    /// The primitives that can be the first to fault, in order. If none of them does, no other will.
    ///
    /// A gather's gradient is not among them, as the gather has checked the same indices.
    pub fn faulting_nodes(&self) -> impl Iterator<Item = NodeId> + '_ {
        let mut checked = HashSet::new();
        self.nodes().filter_map(move |(id, node)| {
            let can_fault = match node.primitive()? {
                Primitive::Gather(gather) => {
                    // A gather of no elements looks at no index.
                    let [table, result] = [node.inputs()[0], node.outputs()[0]].map(|tensor| self.ty(tensor));
                    let table = table.filter(|_| result.is_some_and(|result| result.shape.elements() > 0));
                    checked.extend(table.map(|table| (node.inputs()[1], table.shape[gather.axis])));
                    true
                }
                Primitive::ScatterAdd(scatter) => !checked.contains(&(node.inputs()[1], scatter.size)),
                other => other.can_fault(),
            };
            can_fault.then_some(id)
        })
    }
}

//! The names by which a user anchors tensors.

use std::collections::{BTreeSet, HashMap};

use poptorch_compiler::{Anchor, Graph, TensorId};
use poptorch_ir::Role;

const GRADIENT: &str = "Gradient___";
const UPDATED: &str = "UpdatedVar___";

/// Every name that [`anchor`] takes, but for the gradients of tensors other than weights.
pub(super) fn all(graph: &Graph, is_training: bool) -> Vec<String> {
    let mut names: BTreeSet<_> = graph.tensor_names().map(String::from).collect();
    names.extend(computed(graph).map(|(name, _)| name));
    for (_, state) in graph.states().filter(|(_, state)| is_training && state.role == Role::Weight) {
        names.extend([GRADIENT, UPDATED].map(|prefix| format!("{prefix}{}", state.name)));
    }
    names.into_iter().collect()
}

pub(super) fn anchor(graph: &Graph, name: &str) -> Anchor {
    let of_gradient = name.strip_prefix(GRADIENT);
    match computed(graph).find(|(known, _)| known == of_gradient.unwrap_or(name)) {
        Some((_, tensor)) if of_gradient.is_some() => Anchor::Gradient(tensor),
        Some((_, tensor)) => Anchor::Value(tensor),
        None => name.into(),
    }
}

/// The results of ops, each named for its layer, its op, and how many such came before it, as in `fc1/relu:0`.
fn computed(graph: &Graph) -> impl Iterator<Item = (String, TensorId)> {
    let mut counts = HashMap::new();
    let ops = graph.nodes().map(|(_, node)| node).filter(|node| !node.inputs().is_empty());
    ops.flat_map(|node| node.outputs().iter().map(move |&tensor| (node, tensor))).map(move |(node, tensor)| {
        let (label, op) = (node.label(), node.kind().name());
        let count = counts.entry((label, op)).and_modify(|count| *count += 1).or_insert(0_usize);
        (label.map_or_else(|| format!("{op}:{count}"), |label| format!("{label}/{op}:{count}")), tensor)
    })
}

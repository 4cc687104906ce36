//! Arithmetic that has the formula of a batch norm, and may or may not be one.

use std::collections::BTreeSet;

use poptorch_ir::{Graph, Rewriter, Role, State};

use crate::error::Result;
use crate::weights::Weights;

/// The means and variances whose part in training had to be guessed.
#[derive(Default)]
pub(crate) struct Statistics {
    /// Those that now belong to a batch norm, which updates them.
    pub(crate) updated: BTreeSet<String>,
    /// Those that stay in their arithmetic, and keep their values.
    pub(crate) fixed: BTreeSet<String>,
}

/// Fuses the layers that are spelt out, but no batch norm where the exporter's records show plain arithmetic.
pub(crate) fn fuse(mut graph: Graph, weights: &Weights) -> Result<(Graph, Statistics)> {
    let found = graph.spelt_out_statistics();
    if !weights.are_recorded {
        graph.freeze(|name| found.contains(name));
    }
    let buffers = graph.states().filter(|(_, state)| state.role == Role::Buffer && found.contains(&state.name));
    let plain = buffers.filter(|&(id, state)| {
        weights.are_recorded && !weights.is_counted(&state.name) && graph.updates().all(|(updated, _)| updated != id)
    });
    let plain: BTreeSet<_> = plain.map(|(_, state)| state.name.clone()).collect();
    // Only buffers are taken for a batch norm's statistics.
    let mut fused = if plain.is_empty() { graph.fuse_layers()? } else { thawed(&graph, &plain)?.fuse_layers()? };
    fused.freeze(|name| plain.contains(name));

    let mut statistics = Statistics::default();
    for (id, state) in fused.states().filter(|(_, state)| found.contains(&state.name) && !plain.contains(&state.name)) {
        if fused.consumers(id).any(|reader| fused.node(reader).kind().name() == "batch_norm") {
            statistics.updated.insert(state.name.clone());
        } else if state.role == Role::Buffer {
            statistics.fixed.insert(state.name.clone());
        }
    }
    Ok((fused, statistics))
}

/// `graph` with weights in place of the buffers that `names` lists.
fn thawed(graph: &Graph, names: &BTreeSet<String>) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        match graph.state(node.outputs()[0]).filter(|state| names.contains(&state.name)) {
            Some(state) => {
                let weight = rewriter.builder_for(id).state(State::new(&state.name, Role::Weight, state.value()?))?;
                rewriter.replace(id, &[weight]);
            }
            None => rewriter.copy(id),
        }
    }
    Ok(rewriter.finish()?)
}

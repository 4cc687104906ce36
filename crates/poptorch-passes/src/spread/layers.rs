//! A model as a list of layers, which is what a placement counts and what a split keeps whole.
//!
//! A layer begins at each op that is the first to apply a matrix of weights, a filter or a table to the data, and
//! where one is applied again after several other layers, as a language model's head does with its embedding.

use std::collections::HashMap;

use poptorch_ir::{Graph, GraphError, NodeId, NodeKind, TensorId};
use poptorch_primitive::{Primitive, Product};

use super::balance::Load;
use super::work;
use crate::query::ty;

/// A smaller constant is no weight.
const LEAST_CONSTANT_ELEMENTS: usize = 1024;
/// The multiply-accumulates of the matrix unit that take as long as one element on the vector unit.
const ELEMENT_COST: f64 = 16.0;
/// Those of one tile that take as long as one byte on a link.
const LINK_BYTE_COST: f64 = 0.15;
/// Training keeps a gradient and up to two moments beside each weight.
const COPIES_IN_TRAINING: f64 = 4.0;
/// The share of a map's results that is kept for the backward pass. The rest is fused away.
const KEPT_OF_MAPS: f64 = 0.25;
/// A weight that comes back after so many layers begins one of its own.
const RETURN_GAP: usize = 3;
/// The layers that a message names at each end of the list.
const NAMED: usize = 3;

/// One of a model's layers, with a rough idea of what it asks of an IPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// That of the op which begins it, or else of its weights.
    pub name: String,
    /// Its work, in a unit that only compares it with the others.
    pub time: f64,
    /// Its weights, and in training their state and a micro-batch's activations.
    pub bytes: f64,
}

/// The layers of a specialised forward pass.
pub(crate) fn list(graph: &Graph, trains: bool) -> Result<Vec<Layer>, GraphError> {
    let layers = Layers::of(graph);
    let loads = layers.loads(graph, trains, 0)?;
    Ok(layers
        .names
        .into_iter()
        .zip(loads)
        .map(|(name, Load { time, bytes, .. })| Layer { name, time, bytes })
        .collect())
}

pub(super) struct Layers {
    /// For a source, that of its first reader.
    by_node: Vec<usize>,
    names: Vec<String>,
}

impl Layers {
    pub(super) fn of(graph: &Graph) -> Self {
        let needed_at = first_needs(graph);
        // The matrix of weights, if any, from which each tensor that does not depend on the data is made.
        let mut matrices: Vec<Option<TensorId>> = vec![None; graph.tensor_count()];
        let (mut by_position, mut names, mut last_used) = (Vec::new(), Vec::new(), HashMap::new());
        for (id, node) in graph.nodes() {
            let mut read = node.inputs().iter().filter_map(|input| matrices[input.index()]);
            if needed_at[id.index()] > id.index() {
                let matrix = read.next().or(Some(node.outputs()[0]).filter(|&it| is_matrix_of_weights(graph, it)));
                node.outputs().iter().for_each(|output| matrices[output.index()] = matrix);
            } else {
                let is_new = |it: &TensorId| last_used.get(it).is_none_or(|&then| names.len() >= then + RETURN_GAP);
                let new = read.clone().find(is_new);
                names.extend(new.map(|it| node.label().or(graph.name(it)).unwrap_or(node.kind().name()).to_owned()));
                last_used.extend(read.map(|it| (it, names.len())));
            }
            by_position.push(names.len().saturating_sub(1));
        }
        if names.is_empty() {
            names.push("the whole model".into());
        }
        Self { by_node: needed_at.into_iter().map(|at| by_position[at]).collect(), names }
    }

    pub(super) fn count(&self) -> usize {
        self.names.len()
    }

    pub(super) fn of_node(&self, node: NodeId) -> usize {
        self.by_node[node.index()]
    }

    pub(super) fn names(&self) -> String {
        let mut names: Vec<_> = self.names.iter().map(|name| format!("`{name}`")).collect();
        if names.len() > 2 * NAMED {
            names.splice(NAMED..names.len() - NAMED, ["...".into()]);
        }
        names.join(", ")
    }

    /// What each layer asks of an IPU of so many `tiles`, roughly.
    pub(super) fn loads(&self, graph: &Graph, trains: bool, tiles: usize) -> Result<Vec<Load>, GraphError> {
        let (mut loads, mut numbered) = (vec![Load::default(); self.count()], graph.clone());
        for (id, node) in graph.nodes() {
            let layer = self.of_node(id);
            for &tensor in node.outputs() {
                let bytes = ty(graph, tensor).bytes().unwrap_or(usize::MAX) as f64;
                if is_weight(graph, tensor) {
                    loads[layer].bytes += if trains { COPIES_IN_TRAINING * bytes } else { bytes };
                } else if !node.inputs().is_empty() {
                    let last = graph.consumers(tensor).map(|reader| self.of_node(reader)).max().unwrap_or(layer);
                    loads
                        .iter_mut()
                        .take(last + 1)
                        .skip(layer + 1)
                        .for_each(|it| it.entry += LINK_BYTE_COST * tiles as f64 * bytes);
                }
            }
        }
        work(graph).for_each(|(id, _)| numbered.annotate(id, "split", "layer", &self.of_node(id).to_string()));
        let expanded = numbered.expand()?;
        for (_, node) in expanded.nodes() {
            let layer = node.attribute("split", "layer").and_then(|layer| layer.parse::<usize>().ok());
            let (Some(load), Some(primitive)) = (layer.map(|layer| &mut loads[layer]), node.primitive()) else {
                continue;
            };
            let (result, operand) =
                (ty(&expanded, node.outputs()[0]), |at: usize| &ty(&expanded, node.inputs()[at]).shape);
            let elements = result.shape.elements() as f64;
            load.time += match primitive {
                Primitive::View(_) => continue,
                Primitive::Contraction(it) if it.product == Product::Matmul => {
                    elements * operand(0)[operand(0).rank() - 1] as f64
                }
                Primitive::Contraction(_) => elements * operand(1)[1..].iter().product::<usize>() as f64,
                Primitive::Reduce(_) => ELEMENT_COST * operand(0).elements() as f64,
                _ => ELEMENT_COST * elements,
            };
            if trains {
                let kept = if matches!(primitive, Primitive::Map(_)) { KEPT_OF_MAPS } else { 1.0 };
                load.bytes += kept * elements * result.dtype.size() as f64;
            }
        }
        Ok(loads)
    }
}

/// For each node, the position of the first node that applies it to the data: its own, if it depends on an input.
pub(super) fn first_needs(graph: &Graph) -> Vec<usize> {
    let mut has_data: Vec<bool> = Vec::with_capacity(graph.nodes().len());
    for (_, node) in graph.nodes() {
        let follows_input = node.inputs().iter().any(|&input| has_data[graph.producer(input).index()]);
        has_data.push(follows_input || matches!(node.kind(), NodeKind::Input(_)));
    }
    let mut needs: Vec<_> = (0..has_data.len()).collect();
    for (id, node) in graph.nodes().rev().filter(|(id, _)| !has_data[id.index()]) {
        let readers = node.outputs().iter().flat_map(|&output| graph.consumers(output));
        needs[id.index()] = readers.map(|reader| needs[reader.index()]).min().unwrap_or(id.index());
    }
    needs
}

fn is_matrix_of_weights(graph: &Graph, tensor: TensorId) -> bool {
    is_weight(graph, tensor) && ty(graph, tensor).shape.iter().filter(|&&it| it > 1).count() > 1
}

fn is_weight(graph: &Graph, tensor: TensorId) -> bool {
    graph.state(tensor).is_some()
        || graph.constant(tensor).is_some_and(|it| it.shape().elements() >= LEAST_CONSTANT_ELEMENTS)
}

//! Putting together again the layers that an exporter took apart.

mod attention;
mod batch_norm;
mod gelu;
mod norm;
mod rank;
mod reader;
mod softmax;

use std::collections::{BTreeSet, HashMap, HashSet};

use self::reader::Reader;
use crate::{Builder, Graph, GraphError, NodeId, NodeKind, Rewriter, TensorId};

type Built = Result<TensorId, GraphError>;

/// Each finds its layer by the tensor that the layer gives. Where two fit, the first wins.
const LAYERS: [fn(&Reader, TensorId) -> Option<Layer>; 6] =
    [attention::find, batch_norm::find, norm::find_layer_norm, norm::find_rms_norm, gelu::find, softmax::find];

/// A layer that was found spelt out.
struct Layer {
    operands: Vec<TensorId>,
    /// Its first intermediate values, from which the others follow.
    inner: Vec<TensorId>,
    build: Box<Build>,
}

/// Adds a layer as one op, given what its operands became.
type Build = dyn Fn(&mut Builder, &[TensorId]) -> Built;

impl Graph {
    /// This graph with one op for each layer norm, RMS norm, GELU, softmax, attention and batch norm that is spelt out
    /// in arithmetic. Results differ only by rounding, but for a batch norm's in a training step, which uses the
    /// batch's statistics like any other.
    ///
    /// A layer is left as it is if anything else reads its intermediate values, or if its constants are not those of
    /// the formula. A batch norm's statistics must be buffers, and its scale and bias weights.
    ///
    /// ```
    /// # use poptorch_ir::{Builder, Dim, ReducedAxes};
    /// # use poptorch_tensor::DType;
    /// let mut g = Builder::new();
    /// let x = g.input("x", DType::F32, [Dim::open("n")])?;
    /// let greatest = g.reduce_max(x, [0], ReducedAxes::Keep)?;
    /// let terms = g.sub(x, greatest).and_then(|shifted| g.exp(shifted))?;
    /// let y = g.reduce_sum(terms, [0], ReducedAxes::Keep).and_then(|total| g.div(terms, total))?;
    /// g.output("y", y)?;
    /// let fused = g.finish().fuse_layers()?;
    /// assert!(fused.nodes().map(|(_, node)| node.kind().name()).eq(["input", "softmax"]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn fuse_layers(&self) -> Result<Self, GraphError> {
        let (reader, results) = (Reader::new(self), self.results().collect::<HashSet<_>>());
        let was_needed = self.ancestors(results.iter().copied());
        let (mut layers, mut is_needed) = (HashMap::new(), vec![false; was_needed.len()]);
        results.iter().for_each(|&result| is_needed[self.producer(result).index()] = true);
        // From the end, so that a whole layer is met before the smaller ones inside it.
        for (id, node) in self.nodes().rev() {
            if !is_needed[id.index()] {
                continue;
            }
            let mut found = LAYERS.iter().filter_map(|find| find(&reader, node.outputs[0]));
            let layer = found.find(|layer| layer.is_closed(self, id, &was_needed, &results));
            let operands = layer.as_ref().map_or(&node.inputs[..], |layer| &layer.operands);
            operands.iter().for_each(|&operand| is_needed[self.producer(operand).index()] = true);
            layers.extend(layer.map(|layer| (id, layer)));
        }

        let (mut rewriter, mut is_kept) = (Rewriter::new(self), is_needed);
        for (id, node) in self.nodes() {
            // What no result ever needed stays if it can, since it may yet be asked for by name.
            let is_spare =
                !was_needed[id.index()] && node.inputs.iter().all(|&input| is_kept[self.producer(input).index()]);
            let is_kept = &mut is_kept[id.index()];
            *is_kept |= is_spare || matches!(node.kind, NodeKind::Input(_) | NodeKind::State(_));
            if let Some(layer) = layers.get(&id) {
                let operands: Vec<_> = layer.operands.iter().map(|&operand| rewriter.get(operand)).collect();
                let output = (layer.build)(rewriter.builder_for(id), &operands)?;
                rewriter.replace(id, &[output]);
            } else if *is_kept {
                rewriter.copy(id);
            }
        }
        rewriter.finish()
    }

    /// The names of the state that serves as the mean or the variance of a batch norm that is spelt out in arithmetic.
    /// Where a file does not say what is trained, [`freeze`](Self::freeze) these.
    pub fn spelt_out_statistics(&self) -> BTreeSet<String> {
        let reader = Reader::new(self);
        let found = self.nodes().filter_map(|(_, node)| batch_norm::statistics(&reader, node.outputs[0]));
        found.flatten().filter_map(|tensor| Some(self.state(tensor)?.name.clone())).collect()
    }
}

impl Layer {
    fn new(
        operands: impl IntoIterator<Item = TensorId>,
        inner: impl IntoIterator<Item = TensorId>,
        build: impl Fn(&mut Builder, &[TensorId]) -> Built + 'static,
    ) -> Self {
        Self { operands: operands.into_iter().collect(), inner: inner.into_iter().collect(), build: Box::new(build) }
    }

    /// Whether all that follows from its intermediate values leads only to its `last` node.
    fn is_closed(&self, graph: &Graph, last: NodeId, is_needed: &[bool], results: &HashSet<TensorId>) -> bool {
        let (mut waiting, mut seen) = (self.inner.clone(), HashSet::from([last]));
        while let Some(tensor) = waiting.pop() {
            if results.contains(&tensor) || self.operands.contains(&tensor) {
                return false;
            }
            for reader in graph.consumers(tensor).filter(|&reader| is_needed[reader.index()] && seen.insert(reader)) {
                if reader > last {
                    return false;
                }
                waiting.extend(graph.node(reader).outputs());
            }
        }
        true
    }
}

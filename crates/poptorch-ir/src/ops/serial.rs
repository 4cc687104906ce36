//! Marks on an op that has been added: the pieces in which a product is made, and the memory that it may use.

use petgraph::graph::NodeIndex;
use poptorch_primitive::SerialisationMode;
use serde::{Deserialize, Serialize};

use super::Kind;
use crate::error::invalid;
use crate::{Builder, Graph, GraphError, Node, NodeId, NodeKind, Op, TensorId};

/// The attribute that lowering for an IPU reads.
const AVAILABLE_MEMORY: &str = "available_memory";
/// A mark looks back through at most this many views, casts and biases for the op that it is meant for.
const MOST_STEPS: usize = 8;

/// How a matrix product is made in pieces, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Serialisation {
    pub(super) mode: SerialisationMode,
    pub(super) factor: usize,
    pub(super) keep_precision: bool,
}

impl Serialisation {
    /// `factor` pieces along the size that `mode` names, which it must divide. Below 2 the product stays whole.
    pub fn new(mode: SerialisationMode, factor: usize) -> Self {
        Self { mode, factor, keep_precision: false }
    }

    /// Adds up the pieces of a product of 16-bit floats in `f32`, and rounds once. Otherwise each sum is rounded.
    pub fn keep_precision(self) -> Self {
        Self { keep_precision: true, ..self }
    }
}

impl Builder {
    /// Has the [`matmul`](Self::matmul), [`gemm`](Self::gemm) or [`linear`](Self::linear) that made `y` computed in
    /// pieces, and its gradients too. The ops that read a piece follow it, so that `y` is never stored whole.
    pub fn serialise_matmul(&mut self, y: TensorId, serialisation: Serialisation) -> Result<(), GraphError> {
        self.check_own(&[y])?;
        if self.graph.constant(y).is_some() {
            // A product of constants may have been folded already.
            return Ok(());
        }
        let Some(product) = self.graph.maker(y, Op::is_matmul) else {
            let problem = invalid("operand", "no matrix product made it; give the result of one");
            return Err(self.blame("serialise_matmul", &[y], problem));
        };
        self.graph.set_serialisation(product, Some(serialisation))
    }

    /// Gives the product, convolution or indexing op that made `y`, and its gradients, this `proportion` of an IPU
    /// tile's memory for temporary values, in place of the option `available_memory_proportion`.
    pub fn set_available_memory(&mut self, y: TensorId, proportion: f64) -> Result<(), GraphError> {
        self.check_own(&[y])?;
        if !(0.0..=1.0).contains(&proportion) {
            let problem = invalid("proportion", format!("{proportion} must be from 0 to 1"));
            return Err(self.blame("set_available_memory", &[y], problem));
        }
        let node = self.graph.maker(y, |op| !op.only_hands_on()).unwrap_or(self.graph.producer(y));
        self.graph.set_available_memory(node, proportion);
        Ok(())
    }
}

impl Graph {
    /// Has the matrix product `node` made in pieces, or with `None` whole. Any other node is left alone.
    pub fn set_serialisation(&mut self, node: NodeId, serialisation: Option<Serialisation>) -> Result<(), GraphError> {
        let Node { kind: NodeKind::Op(old), inputs, origin, .. } = self.node(node) else { return Ok(()) };
        let mut op = old.clone();
        match &mut op.0 {
            Kind::Matmul(matmul) => matmul.manner.serialisation = serialisation.filter(|it| it.factor > 1),
            Kind::Gemm(gemm) => gemm.manner.serialisation = serialisation.filter(|it| it.factor > 1),
            _ => {}
        }
        if op != *old {
            op.infer(self, inputs).map_err(|problem| self.blame(op.title(), origin.as_deref(), inputs, problem))?;
            self.nodes[NodeIndex::new(node.index())].kind = NodeKind::Op(op);
        }
        Ok(())
    }

    /// Gives `proportion` to each matrix product, from the node number `first` on, that has none.
    pub(super) fn suggest_available_memory(&mut self, first: usize, proportion: f64) {
        let lacks_it = |node: &Node| node.attribute(AVAILABLE_MEMORY, "proportion").is_none();
        let is_product = |node: &Node| matches!(node.kind(), NodeKind::Op(op) if op.is_matmul());
        let lacking = self.nodes().skip(first).filter(|(_, node)| is_product(node) && lacks_it(node));
        let lacking: Vec<_> = lacking.map(|(id, _)| id).collect();
        lacking.into_iter().for_each(|id| self.set_available_memory(id, proportion));
    }

    fn set_available_memory(&mut self, node: NodeId, proportion: f64) {
        self.annotate(node, AVAILABLE_MEMORY, "proportion", &proportion.to_string());
    }

    /// The nearest `wanted` op from which only ops that hand a result on lead to `y`.
    fn maker(&self, y: TensorId, wanted: impl Fn(&Op) -> bool) -> Option<NodeId> {
        let mut nearest = vec![self.producer(y)];
        for _ in 0..MOST_STEPS {
            let mut next = Vec::new();
            for id in nearest {
                match self.node(id) {
                    Node { kind: NodeKind::Op(op), .. } if wanted(op) => return Some(id),
                    Node { kind: NodeKind::Op(op), inputs, .. } if op.only_hands_on() => {
                        let data = if matches!(op.0, Kind::Elementwise(_)) { inputs } else { &inputs[..1] };
                        next.extend(data.iter().map(|&input| self.producer(input)));
                    }
                    _ => {}
                }
            }
            nearest = next;
        }
        None
    }
}

impl Op {
    /// Whether this is a [`matmul`](Builder::matmul) or a [`gemm`](Builder::gemm).
    pub fn is_matmul(&self) -> bool {
        matches!(self.0, Kind::Matmul(_) | Kind::Gemm(_))
    }

    /// Whether it can be what a layer does after its real work: a view, a cast, a scale or a bias.
    fn only_hands_on(&self) -> bool {
        let views = ["reshape", "transpose", "flatten", "squeeze", "unsqueeze", "detach"];
        views.contains(&self.name()) || ["cast", "add", "mul"].contains(&self.name())
    }
}

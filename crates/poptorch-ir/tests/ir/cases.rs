//! The cases that `fixtures/make.py` writes: each op at many settings, with what PyTorch makes of it.

use poptorch_ir::{Graph, Node, NodeId, NodeKind};
use poptorch_tensor::Tensor;

pub(crate) struct Case {
    pub(crate) text: &'static str,
    pub(crate) graph: Graph,
    /// Whether finite differences mean nothing here, and the case holds PyTorch's gradients instead.
    pub(crate) is_kink: bool,
}

pub(crate) fn cases() -> impl Iterator<Item = Case> {
    include_str!("fixtures/ops.txt").split("\n\n").map(|case| {
        let text = case.trim_start_matches("kink");
        Case { text, graph: text.parse().unwrap_or_else(|error| panic!("{error}\n{text}")), is_kink: text != case }
    })
}

impl Case {
    /// The one op.
    pub(crate) fn op(&self) -> (NodeId, &Node) {
        self.graph.nodes().find(|(_, node)| matches!(node.kind(), NodeKind::Op(_))).unwrap()
    }

    pub(crate) fn constant(&self, name: &str) -> Option<&Tensor> {
        let mut tensors = self.graph.nodes().map(|(_, node)| node.outputs()[0]);
        self.graph.constant(tensors.find(|&tensor| self.graph.name(tensor) == Some(name))?)
    }

    /// The graph with the op's results as its outputs.
    pub(crate) fn with_outputs(&self) -> Graph {
        let outputs: String = (0..self.op().1.outputs().len()).map(|at| format!("\noutput y{at} %y{at}")).collect();
        format!("{}{outputs}", self.text).parse().unwrap()
    }

    pub(crate) fn assert_close(&self, what: &str, found: &Tensor, expected: &Tensor, tolerance: f64) {
        assert_eq!(found.ty(), expected.ty(), "{what}\n{}", self.text);
        for (a, b) in floats(found).into_iter().zip(floats(expected)) {
            let agrees = (a - b).abs() <= tolerance * b.abs().max(1.0) || (a.is_nan() && b.is_nan());
            assert!(agrees, "{what} has {a} for {b}: {found:?} is not {expected:?}\n{}", self.text);
        }
    }
}

pub(crate) fn floats(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|value| value.to_f64()).collect()
}

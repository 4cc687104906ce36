//! Which nodes are cut, and how.

use poptorch_ir::{Graph, Node, NodeId, TensorId};

use super::ways::{Cut, Way};
use crate::query::{storage, ty};

/// Any plan gives the right results: where two nodes disagree about a tensor, it is joined and cut again.
pub(super) struct Plan<'a> {
    pub(super) graph: &'a Graph,
    /// For each node; `None` if it stays whole.
    pub(super) ways: Vec<Option<Way>>,
    /// The keys of the attribute `placement` across whose changes no piece may pass.
    joined_at: &'a [String],
    /// Whether this is the plan for the products' marks, which its pieces then no longer have.
    pub(super) honours_marks: bool,
}

impl<'a> Plan<'a> {
    pub(super) fn new(graph: &'a Graph, joined_at: &'a [String]) -> Self {
        Self { graph, ways: vec![None; graph.nodes().len()], joined_at, honours_marks: false }
    }

    /// The pieces in which `tensor` is made.
    pub(super) fn made_in(&self, tensor: TensorId) -> Option<Cut> {
        self.ways[self.graph.producer(tensor).index()].as_ref()?.output()
    }

    /// Whether each piece of `reader` takes its operand number `input` straight from the same piece of its producer.
    pub(super) fn is_handed_on(&self, reader: NodeId, input: usize) -> bool {
        let (node, way) = (self.graph.node(reader), self.ways[reader.index()].as_ref());
        let (tensor, wanted) = (node.inputs()[input], way.and_then(|way| way.inputs[input]));
        let producer = self.graph.node(self.graph.producer(tensor));
        let tags = |key: &str| producer.attribute("placement", key).zip(node.attribute("placement", key));
        let changes = |key: &String| tags(key).is_some_and(|(from, to)| from != to);
        wanted.is_some() && wanted == self.made_in(tensor) && !self.joined_at.iter().any(changes)
    }

    /// The way in which `node` follows the largest of its operands for which there is an `offer` of pieces.
    pub(super) fn following(&self, node: &Node, offer: impl Fn(TensorId) -> Option<Cut>) -> Option<Way> {
        let offered = node
            .inputs()
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(number, &input)| Some((Way::reading(self.graph, node, number, offer(input)?)?, input)));
        offered.max_by_key(|&(_, input)| self.stored_elements(input)).map(|(way, _)| way)
    }

    /// The elements that are stored for the operands which `way` cuts, weights aside.
    pub(super) fn cut_elements(&self, node: &Node, way: &Way) -> usize {
        let cut = node.inputs().iter().zip(&way.inputs).filter(|(_, cut)| cut.is_some());
        let passing = cut.filter(|&(&input, _)| self.graph.state(storage(self.graph, input)).is_none());
        passing.map(|(&input, _)| self.stored_elements(input)).sum()
    }

    /// Also cuts each whole node whose readers all want the same pieces, such as a dropout's random numbers, if it is
    /// `allowed`. Nodes are visited last first.
    pub(super) fn spread_backwards(&mut self, mut allowed: impl FnMut(&Self, NodeId, &Way) -> bool) {
        let graph = self.graph;
        // `Some(None)` once a tensor is wanted whole, or in two ways.
        let mut wanted: Vec<Option<Option<Cut>>> = vec![None; graph.tensor_count()];
        graph.results().for_each(|result| wanted[result.index()] = Some(None));
        for (id, node) in graph.nodes().rev() {
            let mut wishes = node.outputs().iter().filter_map(|output| wanted[output.index()]);
            let agreed = wishes.next().flatten().filter(|&first| wishes.all(|other| other == Some(first)));
            if let (None, Some(cut)) = (&self.ways[id.index()], agreed) {
                self.ways[id.index()] = Way::making(graph, node, cut).filter(|way| allowed(self, id, way));
            }
            for (number, input) in node.inputs().iter().enumerate() {
                let wish = self.ways[id.index()].as_ref().and_then(|way| way.inputs[number]);
                let known = &mut wanted[input.index()];
                *known = Some(wish.filter(|_| known.is_none_or(|known| known == wish)));
            }
        }
    }

    fn stored_elements(&self, tensor: TensorId) -> usize {
        let [own, stored] = [tensor, storage(self.graph, tensor)].map(|it| ty(self.graph, it).shape.elements());
        own.min(stored)
    }
}

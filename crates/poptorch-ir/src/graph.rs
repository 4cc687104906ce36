use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed};
use poptorch_tensor::{Tensor, TensorType};

use crate::node::Tensors;
use crate::{GraphError, Input, Node, NodeKind, OpError, Role, State};

/// A value in one [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorId(u32);

/// A node in one [`Graph`]. Ids are ordered as the nodes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl TensorId {
    /// A number below [`Graph::tensor_count`], for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl NodeId {
    /// The node's position among [`Graph::nodes`], for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TensorInfo {
    pub(crate) producer: NodeId,
    pub(crate) ty: Option<TensorType>,
    pub(crate) name: Option<Arc<str>>,
    pub(crate) is_updated: bool,
}

/// A model: nodes in an order in which they can run, named outputs, an optional loss, and updates to its state.
///
/// It prints as a text form, which [`str::parse`] reads back. Methods that take an id panic if it is out of range,
/// as one from another graph may be.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// An edge runs from a tensor's producer to each of its uses.
    nodes: DiGraph<Node, TensorId>,
    pub(crate) tensors: Vec<TensorInfo>,
    pub(crate) outputs: Vec<(String, TensorId)>,
    pub(crate) loss: Option<TensorId>,
    pub(crate) updates: Vec<(TensorId, TensorId)>,
}

impl Graph {
    /// Every node, producers before their consumers.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator {
        self.nodes.raw_nodes().iter().enumerate().map(|(at, node)| (NodeId(at as u32), &node.weight))
    }

    /// One node.
    pub fn node(&self, node: NodeId) -> &Node {
        &self.nodes[NodeIndex::new(node.index())]
    }

    /// The number of tensors.
    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    /// A tensor's type, unless it depends on an open dimension or on shape arithmetic that is yet to be folded.
    pub fn ty(&self, tensor: TensorId) -> Option<&TensorType> {
        self.tensors[tensor.index()].ty.as_ref()
    }

    /// A tensor's name, if it has one.
    pub fn name(&self, tensor: TensorId) -> Option<&str> {
        self.tensors[tensor.index()].name.as_deref()
    }

    /// The node that makes `tensor`.
    pub fn producer(&self, tensor: TensorId) -> NodeId {
        self.tensors[tensor.index()].producer
    }

    /// The nodes that read `tensor`, once for each use, in no particular order.
    pub fn consumers(&self, tensor: TensorId) -> impl Iterator<Item = NodeId> + '_ {
        let edges = self.nodes.edges(NodeIndex::new(self.producer(tensor).index()));
        edges.filter(move |edge| *edge.weight() == tensor).map(|edge| NodeId(edge.target().index() as u32))
    }

    /// The value of `tensor`, if it is a constant.
    pub fn constant(&self, tensor: TensorId) -> Option<&Tensor> {
        match self.node(self.producer(tensor)).kind() {
            NodeKind::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// The description of `tensor`, if it is state.
    pub fn state(&self, tensor: TensorId) -> Option<&State> {
        match self.node(self.producer(tensor)).kind() {
            NodeKind::State(state) => Some(state),
            _ => None,
        }
    }

    /// The inputs, in the order in which they were declared.
    pub fn inputs(&self) -> impl Iterator<Item = (TensorId, &Input)> {
        self.nodes().filter_map(|(_, node)| match &node.kind {
            NodeKind::Input(input) => Some((node.outputs[0], input)),
            _ => None,
        })
    }

    /// The weights, buffers and optimizer state, in the order in which they were declared.
    pub fn states(&self) -> impl Iterator<Item = (TensorId, &State)> {
        self.nodes().filter_map(|(_, node)| match &node.kind {
            NodeKind::State(state) => Some((node.outputs[0], state)),
            _ => None,
        })
    }

    /// The outputs with their names.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, TensorId)> {
        self.outputs.iter().map(|(name, tensor)| (name.as_str(), *tensor))
    }

    /// What training minimises.
    pub fn loss(&self) -> Option<TensorId> {
        self.loss
    }

    /// Each state tensor that a step changes, with the value that it has afterwards.
    pub fn updates(&self) -> impl ExactSizeIterator<Item = (TensorId, TensorId)> + '_ {
        self.updates.iter().copied()
    }

    /// The tensors that leave a step: the outputs, the loss and the new values of state.
    pub fn results(&self) -> impl Iterator<Item = TensorId> + '_ {
        self.outputs().map(|(_, tensor)| tensor).chain(self.loss).chain(self.updates().map(|(_, value)| value))
    }

    /// For each node, whether any of `tensors` depends on it.
    pub fn ancestors(&self, tensors: impl IntoIterator<Item = TensorId>) -> Vec<bool> {
        let backwards = Reversed(&self.nodes);
        let mut search = Dfs::empty(backwards);
        search.stack.extend(tensors.into_iter().map(|tensor| NodeIndex::new(self.producer(tensor).index())));
        let mut reached = vec![false; self.nodes.node_count()];
        while let Some(node) = search.next(backwards) {
            reached[node.index()] = true;
        }
        reached
    }

    /// Drops the outputs whose names `keep` refuses.
    pub fn retain_outputs(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.outputs.retain(|(name, _)| keep(name));
    }

    /// Forgets which tensor is the loss.
    pub fn clear_loss(&mut self) {
        self.loss = None;
    }

    /// Forgets every update, so that a step changes no state.
    pub fn clear_updates(&mut self) {
        self.updates.clear();
        self.tensors.iter_mut().for_each(|tensor| tensor.is_updated = false);
    }

    /// Turns the weights whose names `matches` accepts into buffers, which are not trained. Returns how many it did.
    pub fn freeze(&mut self, mut matches: impl FnMut(&str) -> bool) -> usize {
        let weights = self.states_mut().filter(|state| state.role == Role::Weight && matches(&state.name));
        weights.map(|state| state.role = Role::Buffer).count()
    }

    /// Moves the first values of all state out of the graph, so that whoever trains them holds the only copy.
    pub fn take_state(&mut self) -> Vec<State> {
        self.states_mut().map(|state| State { initial: state.initial.take(), ..state.clone() }).collect()
    }

    /// A tensor as messages name it, such as `` `x` f32[2,3] ``.
    pub fn describe(&self, tensor: TensorId) -> String {
        let (name, ty) =
            (self.name(tensor).map(|name| format!("`{name}`")), self.ty(tensor).map(TensorType::to_string));
        let words: Vec<_> = name.into_iter().chain(ty).collect();
        if words.is_empty() { "a tensor of open shape".into() } else { words.join(" ") }
    }

    fn states_mut(&mut self) -> impl Iterator<Item = &mut State> {
        self.nodes.node_weights_mut().filter_map(|node| match &mut node.kind {
            NodeKind::State(state) => Some(state),
            _ => None,
        })
    }

    /// Appends a node, unchecked, with one output for each of `types`.
    pub(crate) fn push(
        &mut self,
        kind: NodeKind,
        inputs: &[TensorId],
        types: impl IntoIterator<Item = Option<TensorType>>,
        label: Option<Arc<str>>,
    ) -> Tensors {
        let (producer, first) = (NodeId(self.nodes.node_count() as u32), self.tensors.len() as u32);
        let name = match &kind {
            NodeKind::Input(Input { name, .. }) | NodeKind::State(State { name, .. }) => Some(name.as_str().into()),
            _ => None,
        };
        self.tensors.extend(types.into_iter().map(|ty| TensorInfo {
            producer,
            ty,
            name: name.clone(),
            is_updated: false,
        }));
        let outputs: Tensors = (first..self.tensors.len() as u32).map(TensorId).collect();
        let node = self.nodes.add_node(Node { kind, inputs: inputs.into(), outputs: outputs.clone(), label });
        for &input in inputs {
            self.nodes.add_edge(NodeIndex::new(self.producer(input).index()), node, input);
        }
        outputs
    }

    /// `problem`, as met by the op `name` of layer `label` on `inputs`.
    pub(crate) fn blame(&self, name: &str, label: Option<&str>, inputs: &[TensorId], problem: OpError) -> GraphError {
        let layer = label.map_or_else(String::new, |label| format!(" `{label}`"));
        let operands: Vec<_> = inputs.iter().map(|&input| self.describe(input)).collect();
        GraphError::Op { op: format!("{name}{layer} of {}", operands.join(", ")), problem: problem.into() }
    }
}

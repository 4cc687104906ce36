use std::collections::BTreeSet;
use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed};
use poptorch_tensor::{Tensor, TensorType};

use crate::node::Tensors;
use crate::origin::Origin;
use crate::{GraphError, Input, Node, NodeKind, OpError, Registry, Role, State};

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
    pub(crate) nodes: DiGraph<Node, TensorId>,
    pub(crate) tensors: Vec<TensorInfo>,
    pub(crate) outputs: Vec<(String, TensorId)>,
    pub(crate) loss: Option<TensorId>,
    pub(crate) updates: Vec<(TensorId, TensorId)>,
    pub(crate) registry: Registry,
    pub(crate) is_for_training: bool,
    /// Whether axes of one name may differ in size.
    pub(crate) has_loose_dimensions: bool,
    pub(crate) formulas: crate::Formulas,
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

    /// Every name that [`tensor`](Self::tensor) knows, sorted: those of inputs, state, outputs and named tensors.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.named_tensors().map(|(name, _)| name).collect::<BTreeSet<_>>().into_iter()
    }

    /// The tensor called `name`. An input or state goes before an output of that name, and that before any other.
    pub fn tensor(&self, name: &str) -> Result<TensorId, GraphError> {
        let found = self.named_tensors().find(|(known, _)| *known == name).map(|(_, tensor)| tensor);
        found.ok_or_else(|| GraphError::unknown_name("tensor", name, self.tensor_names()))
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

    /// The tensors that leave a step: the outputs, the loss and the new values of state. Last comes an empty tensor
    /// for each node that calls the host, which stands for its effects.
    pub fn results(&self) -> impl Iterator<Item = TensorId> + '_ {
        let (outputs, updated) = (self.outputs().map(|(_, tensor)| tensor), self.updates().map(|(_, value)| value));
        outputs.chain(self.loss).chain(updated).chain(self.effects())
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

    /// Tells the ops that are put together when it is specialised that they are part of a training step.
    pub fn set_for_training(&mut self) {
        self.is_for_training = true;
    }

    /// Whether it has been [set for training](Self::set_for_training).
    pub fn is_for_training(&self) -> bool {
        self.is_for_training
    }

    /// Lets the inputs' axes of one [name](crate::Dim::Open) differ in size, as long as every op accepts that.
    pub fn loosen_dimensions(&mut self) {
        self.has_loose_dimensions = true;
    }

    /// An empty graph with this one's registry and settings.
    pub(crate) fn successor(&self) -> Self {
        let Self { is_for_training, has_loose_dimensions, formulas, .. } = *self;
        Self { registry: self.registry.clone(), is_for_training, has_loose_dimensions, formulas, ..Self::default() }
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

    /// Gives each node the label that `label` makes for it, if it makes one.
    pub fn relabel(&mut self, mut label: impl FnMut(&Node) -> Option<String>) {
        for node in self.nodes.node_weights_mut() {
            if let Some(label) = label(node) {
                Arc::make_mut(node.origin.get_or_insert_default()).label = Some(label);
            }
        }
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

    fn named_tensors(&self) -> impl Iterator<Item = (&str, TensorId)> {
        let named = |tensor| Some((self.name(tensor)?, tensor));
        let sources = self.inputs().map(|(id, _)| id).chain(self.states().map(|(id, _)| id));
        let all = (0..self.tensors.len() as u32).map(TensorId);
        sources.filter_map(named).chain(self.outputs()).chain(all.filter_map(named))
    }

    /// Removes the nodes from position `first` on, and returns them with the types of their tensors.
    pub(crate) fn split_off(&mut self, first: usize) -> (Vec<Node>, Vec<Option<TensorType>>) {
        // Removing the last node moves no other.
        let positions = (first..self.nodes.node_count()).rev();
        let mut nodes: Vec<_> = positions.filter_map(|at| self.nodes.remove_node(NodeIndex::new(at))).collect();
        nodes.reverse();
        let kept = self.tensors.partition_point(|tensor| tensor.producer.index() < first);
        (nodes, self.tensors.drain(kept..).map(|tensor| tensor.ty).collect())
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
        origin: Option<Arc<Origin>>,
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
        let node = self.nodes.add_node(Node { kind, inputs: inputs.into(), outputs: outputs.clone(), origin });
        for &input in inputs {
            self.nodes.add_edge(NodeIndex::new(self.producer(input).index()), node, input);
        }
        outputs
    }

    /// `problem`, as met by the op `name` from `origin` on `inputs`.
    pub(crate) fn blame(
        &self,
        name: &str,
        origin: Option<&Origin>,
        inputs: &[TensorId],
        problem: OpError,
    ) -> GraphError {
        let layer = origin.and_then(Origin::describe).map_or_else(String::new, |label| format!(" `{label}`"));
        let operands: Vec<_> = inputs.iter().map(|&input| self.describe(input)).collect();
        let of = if operands.is_empty() { "" } else { " of " };
        GraphError::Op { op: format!("{name}{layer}{of}{}", operands.join(", ")), problem: problem.into() }
    }
}

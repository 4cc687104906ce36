//! Where a segment ends, and what it hands on.
//!
//! A tensor that was computed but not kept is simply computed again, so a wrong guess here costs only time. A cut takes
//! time in proportion to its segment, and not to the graph so far.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Segment;
use crate::{Graph, Input, NodeId, NodeKind, TensorId};

/// Integers and booleans of up to this many elements may well shape a later op, so they join the segment at hand.
const SHAPING_ELEMENTS: usize = 16;

/// What an unfinished op has made is kept if it is no larger than this, or than what the op has read.
const SMALL_ELEMENTS: usize = 1 << 16;

/// Ops that cost nothing where they are read, and so are repeated rather than stored.
const VIEWS: [&str; 7] = ["expand", "fill", "flatten", "reshape", "squeeze", "transpose", "unsqueeze"];

#[derive(Debug, Default)]
pub(crate) struct Cutter {
    /// For each tensor, how many reads are still to be added to the graph.
    holds: Vec<usize>,
    /// The tensors that came to be held since the last cut.
    recent: Vec<TensorId>,
    /// The first tensor of the op that is being added, which may read any of its own.
    pub(crate) op_start: usize,
    computed: HashSet<NodeId>,
    /// The tensors that earlier segments have given, and that are not spent.
    kept: HashSet<TensorId>,
}

impl Cutter {
    pub(super) fn hold(&mut self, tensor: TensorId) {
        if self.holds.len() <= tensor.index() {
            self.holds.resize(tensor.index() + 1, 0);
        }
        if self.holds[tensor.index()] == 0 {
            self.recent.push(tensor);
        }
        self.holds[tensor.index()] += 1;
    }

    pub(super) fn release(&mut self, tensor: TensorId) {
        self.holds.get_mut(tensor.index()).into_iter().for_each(|count| *count = count.saturating_sub(1));
    }

    /// The segment that gives `wanted` and `others`, and the name of the first. Tensors from `floor` on are in a body.
    pub(super) fn cut(
        &mut self,
        graph: &Graph,
        wanted: TensorId,
        others: &[TensorId],
        floor: usize,
    ) -> (Segment, String) {
        let mut roots = BTreeSet::new();
        if !self.kept.contains(&wanted) && input_of(graph, wanted).is_none() {
            let recent = std::mem::take(&mut self.recent).into_iter();
            let may_shape =
                |&x: &TensorId| self.is_held(x) && elements(graph, x) <= SHAPING_ELEMENTS && !is_float(graph, x);
            let extras = recent.filter(may_shape).chain(others.iter().copied());
            roots.extend(extras.filter(|&x| x.index() < floor && !self.kept.contains(&x) && !is_source(graph, x)));
            roots.insert(wanted);
        }
        let nodes = self.needed(graph, roots.iter().copied());
        let (mut segment, copies, taken) = self.copy(graph, &nodes);
        self.computed.extend(&nodes);

        let reads = nodes.iter().flat_map(|&node| graph.node(node).inputs());
        let before_op = reads.filter(|x| x.index() < self.op_start).map(|&x| elements(graph, x));
        let limit = before_op.fold(SMALL_ELEMENTS, usize::max);
        let made = nodes.iter().filter(|&&node| !is_view(graph, node)).flat_map(|&node| graph.node(node).outputs());
        let is_new = |x: &TensorId| !is_source(graph, *x) && !self.kept.contains(x);
        roots.extend(made.copied().filter(is_new).filter(|&x| self.is_read_later(graph, x, limit)));
        for (number, &root) in roots.iter().enumerate() {
            segment.graph.outputs.push((format!("result{number}"), copies[&root]));
            segment.gives.push(value_name(graph, root));
        }
        self.kept.extend(roots);
        for x in taken {
            if !self.is_read_later(graph, x, usize::MAX) {
                self.kept.remove(&x);
                segment.spent.push(value_name(graph, x));
            }
        }
        (segment, value_name(graph, wanted))
    }

    /// The segment that gives the results of the finished `graph`.
    pub(super) fn last(&self, graph: &Graph) -> Segment {
        let nodes = self.needed(graph, graph.results().chain(graph.updates().map(|(state, _)| state)));
        let (mut segment, mut copies, _) = self.copy(graph, &nodes);
        for result in graph.results() {
            self.take(graph, result, &mut segment, &mut copies);
        }
        segment.graph.outputs = graph.outputs().map(|(name, tensor)| (name.into(), copies[&tensor])).collect();
        segment.gives = graph.outputs().map(|(name, _)| name.into()).collect();
        segment.graph.loss = graph.loss().map(|loss| copies[&loss]);
        for (state, value) in graph.updates() {
            let Some(&state) = copies.get(&state) else { continue };
            segment.graph.tensors[state.index()].is_updated = true;
            segment.graph.updates.push((state, copies[&value]));
        }
        segment
    }

    /// The nodes between what is kept and `roots`, in order.
    fn needed(&self, graph: &Graph, roots: impl Iterator<Item = TensorId>) -> BTreeSet<NodeId> {
        let (mut nodes, mut stack): (_, Vec<_>) = (BTreeSet::new(), roots.collect());
        while let Some(x) = stack.pop() {
            if !self.is_taken(graph, x) && nodes.insert(graph.producer(x)) {
                stack.extend(graph.node(graph.producer(x)).inputs());
            }
        }
        nodes
    }

    /// A segment of `nodes` with no results yet, what each tensor is in it, and the kept tensors that it takes.
    fn copy(&self, graph: &Graph, nodes: &BTreeSet<NodeId>) -> (Segment, HashMap<TensorId, TensorId>, Vec<TensorId>) {
        let mut segment = Segment { graph: graph.successor(), takes: Vec::new(), gives: Vec::new(), spent: Vec::new() };
        let (mut copies, mut taken) = (HashMap::new(), Vec::new());
        for node in nodes.iter().map(|&node| graph.node(node)) {
            taken.extend(node.inputs().iter().filter(|&&x| self.take(graph, x, &mut segment, &mut copies)));
            let inputs: Vec<_> = node.inputs().iter().map(|x| copies[x]).collect();
            let types = node.outputs().iter().map(|&output| graph.ty(output).cloned());
            let outputs = segment.graph.push(node.kind.clone(), &inputs, types, node.origin.clone());
            if let NodeKind::Input(input) = node.kind() {
                segment.takes.push(input.name.clone());
            }
            for (&old, new) in node.outputs().iter().zip(outputs) {
                segment.graph.tensors[new.index()].name.clone_from(&graph.tensors[old.index()].name);
                copies.entry(old).or_insert(new);
            }
        }
        (segment, copies, taken)
    }

    /// Gives `segment` an input for `x`, unless it has the tensor already. Returns whether it did.
    fn take(
        &self,
        graph: &Graph,
        x: TensorId,
        segment: &mut Segment,
        copies: &mut HashMap<TensorId, TensorId>,
    ) -> bool {
        let Some(ty) = graph.ty(x).filter(|_| !copies.contains_key(&x)) else { return false };
        let input = Input::of_type(&format!("poptorch.taken{}", segment.takes.len()), ty);
        copies.insert(x, segment.graph.push(NodeKind::Input(input), &[], [Some(ty.clone())], None)[0]);
        segment.takes.push(value_name(graph, x));
        true
    }

    /// State is read where it lies, even if a segment has given its value.
    fn is_taken(&self, graph: &Graph, x: TensorId) -> bool {
        self.kept.contains(&x) && !is_source(graph, x)
    }

    fn is_held(&self, x: TensorId) -> bool {
        self.holds.get(x.index()).is_some_and(|&count| count > 0)
    }

    fn is_read_later(&self, graph: &Graph, x: TensorId, limit: usize) -> bool {
        let through_view = |node| {
            let view = graph.node(node).outputs()[0];
            is_view(graph, node) && !self.kept.contains(&view) && self.is_read_later(graph, view, limit)
        };
        self.is_held(x)
            || (x.index() >= self.op_start && elements(graph, x) <= limit)
            || graph.consumers(x).any(|node| !self.computed.contains(&node) || through_view(node))
    }
}

fn value_name(graph: &Graph, x: TensorId) -> String {
    input_of(graph, x).map_or_else(|| format!("poptorch.value{}", x.index()), |input| input.name.clone())
}

fn input_of(graph: &Graph, x: TensorId) -> Option<&Input> {
    if let NodeKind::Input(input) = graph.node(graph.producer(x)).kind() { Some(input) } else { None }
}

fn is_source(graph: &Graph, x: TensorId) -> bool {
    !matches!(graph.node(graph.producer(x)).kind(), NodeKind::Op(_) | NodeKind::Primitive(_))
}

fn is_view(graph: &Graph, node: NodeId) -> bool {
    VIEWS.contains(&graph.node(node).kind().name())
}

fn is_float(graph: &Graph, x: TensorId) -> bool {
    graph.ty(x).is_some_and(|ty| ty.dtype.is_float())
}

fn elements(graph: &Graph, x: TensorId) -> usize {
    graph.ty(x).map_or(0, |ty| ty.shape.elements())
}

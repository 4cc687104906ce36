//! Which nodes run as one. The groups always form a graph without cycles.

use poptorch_ir::{Graph, NodeId, TensorId};
use poptorch_primitive::Primitive;

use super::combine::{Fused, combine, expr_of};
use crate::checkpoints::section;
use crate::order::{Firmness, Precedence};
use crate::query::{forward_nodes, state_writers, use_counts, view_of};
use crate::recompute::LEAST_ELEMENTS;

/// The search for a cycle gives up, and assumes one, after this many edges. That keeps fusion linear, and groups so
/// far apart are usually a forward op and its gradient, which cannot join anyway.
const SEARCHED_EDGES: usize = 128;

pub(super) struct Groups<'a> {
    graph: &'a Graph,
    uses: Vec<usize>,
    writes_state: Vec<bool>,
    /// Absent outside training.
    is_forward: Option<Vec<bool>>,
    /// For each node so far, the position of its group.
    group_of: Vec<usize>,
    /// A group that has joined another is left empty.
    groups: Vec<Group>,
}

#[derive(Default)]
struct Group {
    /// In the graph's order.
    members: Vec<NodeId>,
    /// The nodes so far, outside the group, that read what it makes.
    readers: Vec<NodeId>,
    /// What the members become, if there are several.
    fused: Option<Fused>,
}

impl<'a> Groups<'a> {
    pub(super) fn new(graph: &'a Graph) -> Self {
        let (uses, writes_state) = (use_counts(graph), state_writers(graph));
        Self { graph, uses, writes_state, is_forward: forward_nodes(graph), group_of: Vec::new(), groups: Vec::new() }
    }

    /// Gives the next node a group of its own.
    pub(super) fn add(&mut self, node: NodeId) {
        for &input in self.graph.node(node).inputs() {
            self.groups[self.group_of[self.graph.producer(input).index()]].readers.push(node);
        }
        self.group_of.push(self.groups.len());
        self.groups.push(Group { members: vec![node], ..Group::default() });
    }

    /// Joins the group of `producer` to that of its `consumer`, if that is possible and worth it.
    pub(super) fn try_join(&mut self, producer: NodeId, consumer: NodeId) {
        let (from, to) = (self.group_of[producer.index()], self.group_of[consumer.index()]);
        let is_elementwise = matches!(self.primitive(producer), Some(Primitive::Map(_) | Primitive::Contraction(_)));
        if from == to || !is_elementwise || self.is_vectorised(producer) != self.is_vectorised(consumer) {
            return;
        }
        // What the backward pass computes from a kept tensor would otherwise have to be kept too.
        if self.is_forward(producer) && self.is_large_and_late(consumer) {
            return;
        }
        if !self.may_lead_indirectly(from, to) {
            self.join(from, to);
        }
    }

    /// Joins to the group of a large map in the backward pass those of the lone maps before it that read the same kept
    /// tensor, as an activation and its gradient do, which then share their work.
    pub(super) fn try_join_siblings(&mut self, node: NodeId) {
        let graph = self.graph;
        let is_stored = |&input: &TensorId| view_of(graph, input).is_none() && self.is_forward(graph.producer(input));
        let kept =
            graph.node(node).inputs().iter().copied().filter(|input| self.is_large_and_late(node) && is_stored(input));
        let siblings: Vec<_> = kept.flat_map(|input| graph.consumers(input).filter(|&other| other < node)).collect();
        for sibling in siblings {
            let (from, to) = (self.group_of[sibling.index()], self.group_of[node.index()]);
            let are_alike = [sibling, node].iter().all(|&it| self.is_large_and_late(it) && self.is_vectorised(it));
            let is_lone = from != to && self.groups[from].members.len() == 1;
            if are_alike && is_lone && !self.may_lead_indirectly(from, to) && !self.may_lead_indirectly(to, from) {
                self.join(from, to);
            }
        }
    }

    fn is_forward(&self, node: NodeId) -> bool {
        self.is_forward.as_ref().is_none_or(|is_forward| is_forward[node.index()])
    }

    fn is_large_and_late(&self, node: NodeId) -> bool {
        let is_large =
            matches!(self.primitive(node), Some(Primitive::Map(map)) if map.shape.elements() >= LEAST_ELEMENTS);
        is_large && !self.is_forward(node)
    }

    fn join(&mut self, from: usize, to: usize) {
        let mut members = [&self.groups[from].members[..], &self.groups[to].members].concat();
        members.sort_unstable();
        let mut sections = members.iter().filter_map(|&member| section(self.graph.node(member)));
        if sections.next().is_some_and(|first| sections.any(|other| other != first)) {
            return;
        }
        let Some(fused) = combine(self.graph, &members, &self.uses) else { return };
        if self.would_write_state_early(&members, &fused) {
            return;
        }
        members.iter().for_each(|member| self.group_of[member.index()] = to);
        let mut readers = std::mem::take(&mut self.groups[from]).readers;
        readers.append(&mut self.groups[to].readers);
        readers.retain(|reader| self.group_of[reader.index()] != to);
        self.groups[to] = Group { members, readers, fused: Some(fused) };
    }

    /// The groups in an order in which they can run, each as the node that gives it its label, and what replaces it.
    pub(super) fn into_order(mut self) -> Vec<(NodeId, Option<Fused>)> {
        let mut precedence = Precedence::new(self.groups.len());
        for (at, group) in self.groups.iter().enumerate() {
            for reader in &group.readers {
                precedence.add(at, self.group_of[reader.index()], Firmness::Required);
            }
        }
        let leaders: Vec<_> = self.groups.iter().map(|group| self.leader(group)).collect();
        let order = precedence.order(|at| leaders[at]);
        order.into_iter().filter_map(|at| Some((leaders[at]?, self.groups[at].fused.take()))).collect()
    }

    /// The contraction or the reduction if there is one, else the first member.
    fn leader(&self, group: &Group) -> Option<NodeId> {
        let is_not_map = |member: &&NodeId| !matches!(self.primitive(**member), Some(Primitive::Map(_)));
        group.members.iter().find(is_not_map).or(group.members.first()).copied()
    }

    fn primitive(&self, node: NodeId) -> Option<&'a Primitive> {
        self.graph.node(node).primitive()
    }

    /// One value that does not fit the vector path would send a whole group down the slow one.
    fn is_vectorised(&self, node: NodeId) -> bool {
        self.primitive(node).and_then(expr_of).is_some_and(|expr| expr.fits_f32_lanes())
    }

    /// Whether a path may lead from one group to the other through a third, which joining them would make a cycle.
    fn may_lead_indirectly(&self, from: usize, to: usize) -> bool {
        let (mut reached, mut next, mut edges) = (vec![from], 0, 0);
        while let Some(&group) = reached.get(next) {
            for follower in self.groups[group].readers.iter().map(|reader| self.group_of[reader.index()]) {
                edges += 1;
                if edges > SEARCHED_EDGES || (follower == to && group != from) {
                    return true;
                }
                if follower != to && !reached.contains(&follower) {
                    reached.push(follower);
                }
            }
            next += 1;
        }
        false
    }

    /// Whether the group writes state and other nodes wait for it. It might then have to run before the old value's
    /// last reader, which costs a copy of the state.
    fn would_write_state_early(&self, members: &[NodeId], fused: &Fused) -> bool {
        let is_outside = |reader: NodeId| members.binary_search(&reader).is_err();
        members.iter().any(|member| self.writes_state[member.index()])
            && fused.outputs.iter().any(|&output| self.graph.consumers(output).any(is_outside))
    }
}

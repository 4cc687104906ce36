//! Which part each node of a scheduled graph goes to.
//!
//! The forward stages come first, then their gradients in reverse, then whatever had to wait for all of those.

use std::collections::{BTreeMap, HashMap};

use poptorch_ir::{Graph, Node, NodeId, Role, TensorId};
use poptorch_options::{ExecutionMode, Liveness};
use poptorch_primitive::Primitive;
use poptorch_tensor::DType;

use super::Execution;
use crate::LowerError;
use crate::ipu::view::is_cast;

/// A tensor stays on chip for the phases up to this far ahead.
pub(in crate::ipu) const NEAR_PHASES: usize = 2;

/// The place and the time of one part.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slot {
    pub(super) ipu: usize,
    pub(super) phase: Option<usize>,
    pub(super) is_backward: bool,
}

pub(super) struct Slots {
    /// None is without nodes, unless it is the only one.
    pub(super) slots: Vec<Slot>,
    /// `None` for what each part makes for itself: sources, fills, views and widened copies.
    pub(super) of_nodes: Vec<Option<usize>>,
    /// For each of the graph's updates, the slot that writes the state.
    pub(super) of_updates: Vec<usize>,
}

impl Slots {
    /// `readers` has the IPU that first reads each state, and gains those that this graph is the first to read.
    pub(super) fn assign(
        graph: &Graph,
        execution: &Execution,
        is_update: bool,
        readers: &mut HashMap<String, usize>,
    ) -> Result<Self, LowerError> {
        let mut assigner = Assigner::new(graph, execution, is_update);
        if assigner.slots.len() == 1 {
            let (slots, of_nodes, of_updates) = (assigner.slots, Vec::new(), Vec::new());
            readers.extend(graph.states().map(|(_, state)| (state.name.clone(), slots[0].ipu)).filter(|_| !is_update));
            return Ok(Self { slots, of_nodes, of_updates });
        }
        let work = || graph.nodes().filter(|(_, node)| !is_copied(node));
        work().for_each(|(id, node)| assigner.place(id, node, readers));
        let Assigner { slots, mut of_nodes, is_pipelined, .. } = assigner;

        // What nothing has placed runs just before its first reader.
        let mut spans: HashMap<TensorId, (usize, usize)> = HashMap::new();
        for (id, node) in work().rev() {
            let needed = node.outputs().iter().filter_map(|output| Some(spans.get(output)?.0)).min();
            let slot = *of_nodes[id.index()].get_or_insert(needed.unwrap_or(slots.len() - 1));
            for &input in node.inputs() {
                let (first, last) = spans.entry(root(graph, input)).or_insert((slot, slot));
                (*first, *last) = (slot.min(*first), slot.max(*last));
            }
        }
        let mut of_updates = Vec::new();
        for (state, value) in graph.updates() {
            let made = of_nodes[graph.producer(root(graph, value)).index()];
            let (first, last) = spans.get(&state).copied().unzip();
            // Later stages get the old value of a buffer from a stash, as the next micro-batch needs the new one.
            let is_stashed = is_pipelined && graph.state(state).is_some_and(|it| it.role == Role::Buffer);
            let written = made.filter(|_| is_stashed).or(made.max(last)).unwrap_or(slots.len() - 1);
            if let Some(read) = first.filter(|&first| is_pipelined && first < written) {
                return Err(LowerError::StateAcrossStages { state: graph.describe(state), read, written });
            }
            of_updates.push(written);
        }
        Ok(Self { slots, of_nodes, of_updates }.without_empty())
    }

    fn without_empty(mut self) -> Self {
        let mut used: Vec<_> = self.of_nodes.iter().flatten().chain(&self.of_updates).copied().collect();
        used.sort_unstable();
        used.dedup();
        let numbers = self.of_nodes.iter_mut().flatten().chain(&mut self.of_updates);
        numbers.for_each(|slot| *slot = used.partition_point(|known| known < slot));
        self.slots =
            if used.is_empty() { vec![self.slots[0]] } else { used.iter().map(|&at| self.slots[at]).collect() };
        self
    }
}

/// Whether every part that needs what `node` makes has a copy of the node.
pub(super) fn is_copied(node: &Node) -> bool {
    match node.primitive() {
        None | Some(Primitive::View(_)) => true,
        Some(Primitive::Map(_)) if node.inputs().is_empty() => node.outputs().len() == 1,
        Some(Primitive::Map(map)) => {
            is_cast(&map.expr)
                && matches!(map.expr.args(), [DType::F16 | DType::BF16])
                && map.expr.output_types().eq([DType::F32])
        }
        Some(_) => false,
    }
}

/// The source or the result of real work from which copied nodes make `tensor`.
pub(super) fn root(graph: &Graph, mut tensor: TensorId) -> TensorId {
    loop {
        match graph.node(graph.producer(tensor)) {
            node if is_copied(node) && !node.inputs().is_empty() => tensor = node.inputs()[0],
            _ => return tensor,
        }
    }
}

struct Assigner<'a> {
    graph: &'a Graph,
    slots: Vec<Slot>,
    of_nodes: Vec<Option<usize>>,
    /// For each stage that nodes name, its slots in the forward and the backward pass. Empty in an update.
    stages: BTreeMap<usize, [usize; 2]>,
    follows_placements: bool,
    is_pipelined: bool,
    is_forward: Vec<bool>,
}

impl<'a> Assigner<'a> {
    fn new(graph: &'a Graph, execution: &Execution, is_update: bool) -> Self {
        let is_trained = |state| graph.state(state).is_some_and(|state| state.role != Role::Buffer);
        let trained: Vec<_> = graph.updates().filter(|&(state, _)| is_trained(state)).map(|(_, value)| value).collect();
        let (follows_placements, is_pipelined) = (execution.mode.is_some(), execution.is_pipelined() && !is_update);
        let (slots, stages) = if is_update {
            let ipus = if follows_placements { execution.options.num_ipus() } else { 1 };
            ((0..ipus).map(|ipu| Slot { ipu, ..Slot::default() }).collect(), BTreeMap::new())
        } else {
            stage_slots(graph, execution, !trained.is_empty())
        };
        let early = graph.results().filter(|result| slots.len() > 1 && !trained.contains(result));
        let (is_forward, of_nodes) = (graph.ancestors(early), vec![None; graph.nodes().len()]);
        Self { graph, slots, of_nodes, stages, follows_placements, is_pipelined, is_forward }
    }

    fn place(&mut self, id: NodeId, node: &Node, readers: &mut HashMap<String, usize>) {
        let graph = self.graph;
        let roots: Vec<_> = node.inputs().iter().map(|&input| root(graph, input)).collect();
        let elements = |tensor: TensorId| graph.ty(tensor).map_or(0, |ty| ty.shape.elements());
        let made = roots.iter().filter_map(|&it| Some((elements(it), self.of_nodes[graph.producer(it).index()]?)));
        let (ready, largest) = (made.clone().map(|(_, slot)| slot).max().unwrap_or(0), made.max());
        let states = roots.iter().filter_map(|&it| graph.state(it)).filter(|state| super::class_of(state).is_some());

        let stage = if self.follows_placements { node.placement().and_then(|it| it.stage) } else { Some(0) };
        let own = stage.and_then(|stage| self.stages.get(&stage)).and_then(|&[forward, backward]| {
            [forward, backward].into_iter().skip(usize::from(!self.is_forward[id.index()])).find(|&slot| ready <= slot)
        });
        let slot = own.or_else(|| match states.clone().find_map(|state| readers.get(&state.name)) {
            Some(&ipu) => Some(self.next_on(ipu, ready.max(self.stages.len().saturating_sub(1)))),
            None => largest.map(|(_, slot)| self.next_on(self.slots[slot].ipu, ready)),
        });
        self.of_nodes[id.index()] = slot;
        for (state, slot) in states.filter_map(|state| Some((state, slot?))) {
            readers.entry(state.name.clone()).or_insert(self.slots[slot].ipu);
        }
    }

    /// The first slot from `ready` on that is on `ipu`. A pipeline gains no stages for that.
    fn next_on(&mut self, ipu: usize, ready: usize) -> usize {
        match (ready..self.slots.len()).find(|&slot| self.slots[slot].ipu == ipu) {
            Some(slot) => slot,
            None if self.is_pipelined => ready,
            None => {
                let last = self.slots[self.slots.len() - 1];
                self.slots.push(Slot { ipu, phase: last.phase.map(|phase| phase + 1), ..last });
                self.slots.len() - 1
            }
        }
    }
}

/// The slots of a micro-batch, and the two that each stage has.
fn stage_slots(graph: &Graph, execution: &Execution, trains: bool) -> (Vec<Slot>, BTreeMap<usize, [usize; 2]>) {
    let (options, is_phased) = (&execution.options, execution.mode == Some(ExecutionMode::Phased));
    // Gaps between the phases' numbers send tensors off chip.
    let (spacing, after_last) = match options.liveness() {
        Liveness::AlwaysLive => (1, 1 + usize::from(options.separate_backward_phase())),
        Liveness::OffChipAfterFwdNoOverlap => (2, 4),
        Liveness::OffChipAfterEachPhase => (4, 4),
        _ => (1, 4),
    };
    let work = graph.nodes().filter(|(_, node)| execution.mode.is_some() && !is_copied(node));
    let named = work.filter_map(|(_, node)| node.placement()).filter_map(|placement| {
        let phase = is_phased.then(|| placement.phase.unwrap_or(0).saturating_mul(spacing).min(usize::MAX / 4));
        Some((placement.stage?, Slot { ipu: placement.ipu, phase, is_backward: false }))
    });
    let mut forward: BTreeMap<_, _> = named.collect();
    if forward.is_empty() {
        forward.insert(0, Slot::default());
    }
    let mut slots: Vec<_> = forward.values().copied().collect();
    if !trains {
        return (slots, forward.into_keys().enumerate().map(|(slot, stage)| (stage, [slot; 2])).collect());
    }
    let phases = slots.iter().filter_map(|slot| slot.phase).max().unwrap_or(0) + after_last;
    let shares_last = if is_phased { after_last == 1 } else { execution.is_pipelined() || !execution.parts_passes() };
    let backward = forward.values().rev().skip(usize::from(shares_last));
    slots.extend(backward.map(|slot| Slot {
        phase: slot.phase.map(|own| 2 * phases - 2 - own),
        is_backward: true,
        ..*slot
    }));
    let stages = forward.into_keys().enumerate().map(|(slot, stage)| (stage, [slot, slots.len() - 1 - slot])).collect();
    (slots, stages)
}

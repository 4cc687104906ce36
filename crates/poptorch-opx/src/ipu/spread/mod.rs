//! Cuts a step's graphs into parts, each of which runs on one IPU without a break, and says where tensors wait between
//! them.

mod cut;
mod locations;
mod shards;
mod slots;

use std::borrow::Cow;
use std::collections::HashMap;

use poptorch_ir::{Graph, State};
use poptorch_options::{ExecutionMode, Options, TensorClass, UpdateSchedule};

pub(super) use self::locations::{Keeping, class_of};
pub(super) use self::shards::collective_of;
pub(super) use self::slots::NEAR_PHASES;
use self::slots::{Slot, Slots};
use super::ops;
use crate::LowerError;

/// How a step is executed, where that is more than one IPU working through its graphs.
#[derive(Clone, Debug, Default)]
pub(super) struct Execution {
    /// Absent if the ops' placements are to be disregarded.
    pub(super) mode: Option<ExecutionMode>,
    pub(super) options: Options,
    /// Whether an accumulator holds the mean of its gradients, and not their sum.
    pub(super) accumulates_means: bool,
}

/// All the parts of a program, in order.
pub(super) struct Plan {
    pub(super) parts: Vec<Part>,
    /// By the name that a link has as an output of one part and an input of others.
    pub(super) links: HashMap<String, Link>,
    /// The IPU of each state that some part writes. Each IPU has its own copy of any other.
    homes: HashMap<String, usize>,
}

pub(super) struct Part {
    pub(super) name: String,
    pub(super) routine: usize,
    pub(super) ipu: usize,
    /// Its number among the phases, in phased execution.
    pub(super) phase: Option<usize>,
    pub(super) is_stage: bool,
    /// Whether it starts only once all the IPUs are done with the parts before it.
    pub(super) waits: bool,
}

/// A tensor that later parts read.
pub(super) struct Link {
    /// What reports call it.
    pub(super) name: String,
    /// The micro-batches whose values wait at once.
    pub(super) depth: usize,
    pub(super) keeping: Keeping,
}

impl Plan {
    /// The plan, and the graph of each part. The first of the `routines` is a micro-batch, and a second is its update.
    pub(super) fn new<'a>(
        routines: &[(&str, &'a Graph)],
        execution: &Execution,
    ) -> Result<(Self, Vec<Cow<'a, Graph>>), LowerError> {
        let (mut plan, mut graphs) =
            (Self { parts: Vec::new(), links: HashMap::new(), homes: HashMap::new() }, Vec::new());
        // Where each state is first read, which is where its update belongs.
        let mut readers = HashMap::new();
        for (routine, &(name, graph)) in routines.iter().enumerate() {
            let is_update = routine > 0;
            let mut graph = ops::separate(graph)?;
            if is_update && let Some(replicated) = shards::replicate_update(&graph, execution, &readers)? {
                graph = Cow::Owned(replicated);
            }
            let slots = Slots::assign(&graph, execution, is_update, &mut readers)?;
            let is_stage = execution.is_pipelined() && !is_update && slots.slots.len() > 1;
            let pieces = match slots.slots.len() {
                1 => vec![graph],
                _ => cut::cut(&graph, &slots, execution, is_stage, &mut plan.links)?
                    .into_iter()
                    .map(Cow::Owned)
                    .collect(),
            };
            for (number, (piece, slot)) in pieces.into_iter().zip(&slots.slots).enumerate() {
                let gathered = if is_update { None } else { shards::gather_shards(&piece, execution)? };
                let piece = gathered.map_or(piece, Cow::Owned);
                for state in piece.updates().filter_map(|(state, _)| piece.state(state)) {
                    plan.homes.entry(state.name.clone()).or_insert(slot.ipu);
                }
                let earlier = number.checked_sub(1).map(|earlier| &slots.slots[earlier]);
                plan.parts.push(Part {
                    name: if is_stage { stage_name(&piece, slot) } else { name.into() },
                    routine,
                    ipu: slot.ipu,
                    phase: slot.phase,
                    is_stage,
                    waits: !is_stage && earlier.is_some_and(|earlier| execution.waits(earlier, slot, is_update)),
                });
                graphs.push(piece);
            }
        }
        Ok((plan, graphs))
    }

    /// The IPU that keeps `state` for a part on `ipu`.
    pub(super) fn home(&self, state: &State, ipu: usize) -> usize {
        self.homes.get(&state.name).copied().unwrap_or(ipu)
    }
}

impl Execution {
    fn is_pipelined(&self) -> bool {
        self.mode == Some(ExecutionMode::Pipelined)
    }

    /// Whether a phase's tensors are fetched while another set of IPUs works on the phase before it.
    pub(super) fn preloads(&self) -> bool {
        self.mode == Some(ExecutionMode::Phased) && self.options.phase_sets().min(self.options.num_ipus()) > 1
    }

    /// Whether the backward pass must be a part of its own, for tensors to leave the tiles in between.
    fn parts_passes(&self) -> bool {
        let [activations, weights] =
            [TensorClass::Activation, TensorClass::Weight].map(|it| self.options.tensor_location(it));
        [activations, weights].iter().any(|it| !it.on_chip || it.io_tiles_to_store)
            || (weights.replicated_tensor_sharding && self.options.replication_factor() > 1)
    }

    fn waits(&self, earlier: &Slot, slot: &Slot, is_update: bool) -> bool {
        if is_update {
            let alone = self.options.unoverlapped_ipus();
            self.options.update_schedule() == UpdateSchedule::Serial
                || alone.contains(&earlier.ipu)
                || alone.contains(&slot.ipu)
        } else {
            slot.phase.is_none() || slot.phase != earlier.phase
        }
    }
}

fn stage_name(graph: &Graph, slot: &Slot) -> String {
    let first = graph.nodes().filter(|(_, node)| !slots::is_copied(node)).find_map(|(_, node)| node.label());
    let pass = if slot.is_backward { "backward" } else { "forward" };
    first.map_or_else(|| pass.into(), |label| format!("{pass} from {label}"))
}

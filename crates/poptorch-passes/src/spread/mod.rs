//! Gives every op of a forward pass its IPU, its stage and, in phased execution, its phase.
//!
//! Afterwards the stages are numbered from 0 without gaps, each is on one IPU, and none reads from a later one.

mod balance;
pub(crate) mod layers;

use poptorch_ir::{Graph, Node, NodeId, NodeKind, Placement};
use poptorch_options::{ExecutionMode, Options, VirtualGraphMode};

use self::layers::Layers;

/// Those of an ipu2. The split only weighs them against a link.
const USUAL_TILES: usize = 1472;

/// Why a model cannot be spread over IPUs as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum PlacementError {
    #[error(
        "the placement has {entries} entries, but the model has {layers} layers ({names}); give one IPU for each layer, \
         or leave the placement out for a balanced split"
    )]
    Entries { entries: usize, layers: usize, names: String },
    #[error("{op} is placed on IPU {ipu}, but a replica has {ipus}, numbered from 0; raise `num_ipus`, or move it")]
    NoSuchIpu { op: String, ipu: usize, ipus: usize },
    #[error("{op} is in phase {phase}, but there are {phases}, numbered from 0; unset `executionPhaseSettings.phases`")]
    NoSuchPhase { op: String, phase: usize, phases: usize },
    #[error(
        "{op} is in phase {phase} on IPU {ipu}, but {sets} sets of IPUs take the phases in turn, so the two numbers must \
         {}; move it to such an IPU, or set `serial_phases_execution`",
        if *.sets == 2 { "both be even or both be odd".into() } else { format!("be equal modulo {}", .sets) }
    )]
    Parity { op: String, phase: usize, ipu: usize, sets: usize },
    #[error(
        "{sets} sets of IPUs take the phases in turn, but there are {ipus} IPUs; \
         give a multiple of {sets}, or set `serial_phases_execution`"
    )]
    UnevenSets { sets: usize, ipus: usize },
    #[error("stage {stage} has ops on IPU {first} and on IPU {second}; give each IPU a stage of its own")]
    StageOnTwoIpus { stage: usize, first: usize, second: usize },
    #[error(
        "{op} is in {unit} {own}, but reads a result of {unit} {later}; number them in the order in which the data \
         flows, with a new one for a return to an earlier IPU, as `AutoStage.AutoIncrement` does in Python"
    )]
    Backwards { op: String, unit: &'static str, own: usize, later: usize },
    #[error("`virtualGraphMode` is Manual, but no op is placed; place them, give a `placement`, or unset it")]
    NothingPlaced,
}

/// The options that decide where ops go.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spread {
    mode: ExecutionMode,
    ipus: usize,
    tiles: usize,
    source: Option<VirtualGraphMode>,
    by_layer: Vec<usize>,
    phases: usize,
    sets: usize,
}

impl Spread {
    pub(crate) fn new(mode: ExecutionMode, options: &Options) -> Self {
        let (ipus, source, by_layer) = (options.num_ipus(), options.virtual_graph_mode(), options.placement());
        let tiles = options.tiles_per_ipu().unwrap_or(USUAL_TILES);
        Self { mode, ipus, tiles, source, by_layer, phases: options.phases(), sets: options.phase_sets().min(ipus) }
    }

    /// Its settings as text that stays the same from release to release.
    pub(crate) fn describe(&self) -> String {
        let Self { mode, ipus, source, by_layer, phases, sets, .. } = self;
        let source = source.map_or_else(String::new, |source| format!(", {source:?}"));
        format!("{mode:?} on {ipus} IPUs{source}, layers {by_layer:?}, {phases} phases in {sets} sets")
    }

    pub(crate) fn apply(&self, mut graph: Graph, trains: bool) -> Result<Graph, crate::PassError> {
        let disregards = matches!(self.source, Some(VirtualGraphMode::Off | VirtualGraphMode::Auto));
        let wishes = if self.by_layer.is_empty() && !disregards && work(&graph).any(|(_, it)| it.placement().is_some())
        {
            own_wishes(&graph)
        } else {
            let layers = Layers::of(&graph);
            let places = self.places_of(&layers, &graph, trains)?;
            work(&graph).map(|(id, _)| (id, places[layers.of_node(id)])).collect()
        };
        wishes.iter().try_for_each(|&(id, wish)| self.check(graph.node(id), wish))?;
        if self.mode == ExecutionMode::Phased && wishes.iter().all(|(_, wish)| wish.phase.unwrap_or(0) == 0) {
            tracing::warn!("the model has one phase, so none take turns; place its ops in several, or unset the mode");
        }
        for (id, placement) in self.in_stages(&graph, wishes)? {
            graph.place(id, placement);
        }
        Ok(graph)
    }

    /// Where each layer goes, in a model whose ops do not say.
    fn places_of(&self, layers: &Layers, graph: &Graph, trains: bool) -> Result<Vec<Placement>, crate::PassError> {
        let (entries, count) = (self.by_layer.len(), layers.count());
        if entries > 0 {
            if entries != count {
                return Err(PlacementError::Entries { entries, layers: count, names: layers.names() }.into());
            }
            let phases = if self.phases == 0 { count } else { self.phases.min(count) };
            let place = |(layer, &ipu): (usize, _)| Placement::on_ipu(ipu).in_phase(layer * phases / count);
            return Ok(self.by_layer.iter().enumerate().map(place).collect());
        }
        if self.source == Some(VirtualGraphMode::Manual) && self.ipus > 1 {
            return Err(PlacementError::NothingPlaced.into());
        }
        let sets = if self.mode == ExecutionMode::Phased { self.sets } else { 1 };
        if !self.ipus.is_multiple_of(sets) {
            return Err(PlacementError::UnevenSets { sets, ipus: self.ipus }.into());
        }
        let side_by_side = self.ipus / sets;
        let wanted = match (self.mode, self.phases) {
            (ExecutionMode::Phased, 0) => count.max(self.ipus),
            (ExecutionMode::Phased, phases) => phases.saturating_mul(side_by_side),
            _ => self.ipus,
        };
        if wanted > count {
            tracing::warn!("the model has {count} layers, so it is cut into that many parts and not {wanted}");
        }
        let parts = balance::split(&layers.loads(graph, trains, self.tiles)?, wanted.min(count));
        let place = |part: usize| {
            let (phase, within) = (part / side_by_side, part % side_by_side);
            Placement::on_ipu(within * sets + phase % sets).in_phase(phase)
        };
        let places: Vec<_> = parts.into_iter().map(place).collect();
        tracing::info!(placement = ?places.iter().map(|place| place.ipu).collect::<Vec<_>>(), "split the layers");
        Ok(places)
    }

    fn check(&self, node: &Node, Placement { ipu, phase, .. }: Placement) -> Result<(), PlacementError> {
        let (phase, &Self { ipus, phases, sets, .. }) = (phase.unwrap_or(0), self);
        if ipu >= ipus {
            Err(PlacementError::NoSuchIpu { op: describe(node), ipu, ipus })
        } else if self.mode != ExecutionMode::Phased {
            Ok(())
        } else if phases > 0 && phase >= phases {
            Err(PlacementError::NoSuchPhase { op: describe(node), phase, phases })
        } else if phase % sets != ipu % sets {
            Err(PlacementError::Parity { op: describe(node), phase, ipu, sets })
        } else {
            Ok(())
        }
    }

    /// The `wishes` with their final stages: one for each run of ops that share an IPU and a phase.
    fn in_stages(&self, graph: &Graph, mut wishes: Vec<Wish>) -> Result<Vec<Wish>, PlacementError> {
        let is_phased = self.mode == ExecutionMode::Phased;
        let has_stages = self.mode == ExecutionMode::Pipelined && wishes.iter().any(|(_, wish)| wish.stage.is_some());
        let turn =
            |wish: &Placement| if is_phased { wish.phase.or(Some(0)) } else { wish.stage.filter(|_| has_stages) };
        let mut turns = vec![None; graph.nodes().len()];
        for (id, wish) in &wishes {
            let (node, own) = (graph.node(*id), turn(wish));
            let later = node.inputs().iter().map(|&input| turns[graph.producer(input).index()]).max().flatten();
            if let Some(later) = later.filter(|_| later > own) {
                let (unit, own) = (if is_phased { "phase" } else { "stage" }, own.unwrap_or(0));
                return Err(PlacementError::Backwards { op: describe(node), unit, own, later });
            }
            turns[id.index()] = own;
        }
        let needed_at = layers::first_needs(graph);
        wishes.sort_by_key(|(id, wish)| (turn(wish), needed_at[id.index()], *id));

        let (mut stage, mut previous) = (0, None::<Placement>);
        for (_, wish) in &mut wishes {
            if let Some(last) = previous.replace(*wish) {
                if let Some(stage) =
                    turn(wish).filter(|_| has_stages && last.ipu != wish.ipu && turn(&last) == turn(wish))
                {
                    return Err(PlacementError::StageOnTwoIpus { stage, first: last.ipu, second: wish.ipu });
                }
                stage += usize::from(last.ipu != wish.ipu || (is_phased && turn(&last) != turn(wish)));
            }
            let phase = turn(wish).filter(|_| is_phased).unwrap_or(0);
            *wish = Placement::on_ipu(wish.ipu).in_stage(stage).in_phase(phase);
        }
        Ok(wishes)
    }
}

type Wish = (NodeId, Placement);

/// The nodes that compute something.
pub(crate) fn work(graph: &Graph) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
    graph.nodes().filter(|(_, node)| matches!(node.kind(), NodeKind::Op(_) | NodeKind::Primitive(_)))
}

/// What the model says. An op that says nothing, such as a loss that was added later, follows the op before it.
fn own_wishes(graph: &Graph) -> Vec<Wish> {
    let (mut current, mut stages_on_its_own) = (Placement::default(), 0);
    let wishes = work(graph).map(|(id, node)| {
        if let Some(mut own) = node.placement() {
            own.phase = own.phase.or(current.phase);
            stages_on_its_own = own.stage.unwrap_or(stages_on_its_own + usize::from(own.ipu != current.ipu));
            own.stage = own.stage.or(current.stage.map(|_| stages_on_its_own));
            current = own;
        }
        (id, current)
    });
    // Work on weights alone may stand long before the op that it serves, and goes with that.
    let (wishes, needed_at): (Vec<Wish>, _) = (wishes.collect(), layers::first_needs(graph));
    let served = |id: NodeId| wishes[wishes.partition_point(|(other, _)| other.index() < needed_at[id.index()])].1;
    wishes.iter().map(|&(id, _)| (id, served(id))).collect()
}

fn describe(node: &Node) -> String {
    let layer = node.provenance().map_or_else(String::new, |layer| format!(" `{layer}`"));
    format!("the {}{layer}", node.kind().name())
}

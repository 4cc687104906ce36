use super::{COUNT, POSITIVE};
use crate::domain::Domain::{self, Choice, Fields, Flag, List, Map, PerIpu, Real, Set, Text, Whole, Word};
use crate::key::Initial::{self, Auto, Derived, Is};
use crate::key::Support::{Effect, Needless, Setup};
use crate::table::row;
use crate::value::Value;

const LOCATION: Domain = Fields(&[
    ("onChip", Whole(0, 1)),
    ("useReplicatedTensorSharding", Whole(0, 1)),
    ("useIOTilesToLoad", Whole(0, 1)),
    ("useIOTilesToStore", Whole(0, 1)),
    ("minElementsForOffChip", COUNT),
    ("minElementsForReplicatedTensorSharding", COUNT),
]);
const OVERLAP: Domain = Map(&Text, &Word(&["none", "accumulation", "iterations"]));
const EXPLICIT: Initial = Derived("enableExplicitIR", |o| Value::Flag(o.flag(row!("enableExplicitIR"))));

section! { "Placement and program structure";
    "execution_mode": Choice(0, &["Pipelined", "Sharded", "Phased"]),
        Auto("Pipelined; but Sharded if the model is split automatically and a step has one micro-batch"), Setup,
        "How the parts of a model take turns on several IPUs.";
    "enablePipelining": Flag, Auto("what execution_mode says"), Setup,
        "Overlaps the stages of a model on several IPUs.";
    "virtualGraphMode": Choice(0, &["Off", "Manual", "Auto", "ExecutionPhases"]),
        Auto("Manual if the model's ops are placed, else Auto"), Setup,
        "How ops are assigned to IPUs. Off and Auto disregard the model's own placement.";
    "placement": List(&Whole(0, 63)), Is(""), Setup,
        "The IPU of each layer, in order. It takes the place of the model's own placement and of the automatic split.";
    "serial_phases_execution": Flag, Is("false"), Setup,
        "Runs all phases on one set of IPUs, not on two in turn.";
    "separate_backward_phase": Flag, Is("false"), Setup,
        "Starts the backward pass in a phase of its own.";
    "tensors_liveness":
        Choice(0, &["AlwaysLive", "OffChipAfterFwd", "OffChipAfterFwdNoOverlap", "OffChipAfterEachPhase"]),
        Is("AlwaysLive"), Setup,
        "When tensors leave the chip between phases.";
    "executionPhaseSettings.phases": COUNT, Is("0"), Setup,
        "The number of forward phases. 0 stands for those that the model's ops name, or else one for each layer.";
    "executionPhaseSettings.stages": POSITIVE,
        Derived("1 if serial_phases_execution, else 2", |o| Value::Whole(if o.serial_phases() { 1 } else { 2 })), Setup,
        "The sets of IPUs that take phases in turn.";
    "autoRecomputation": Choice(0, &["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]),
        Auto("Pipeline in a pipeline of several IPUs, else None"), Effect,
        "Which activations the backward pass computes again, to save memory.";
    "recomputation_checkpoints": Set(&Text), Is(""), Effect,
        "The names of tensors that are kept, and from which those after them are computed again.";
    "available_memory_proportion": PerIpu(&Real(0.0, 1.0)), Is(""), Setup,
        "For each IPU, the share of tile memory that a planner may use for temporaries. 0 asks for the least.";
    "location_activation": LOCATION, Is(""), Setup,
        "Where activations wait for the backward pass or a later phase.";
    "location_weight": LOCATION, Is(""), Setup,
        "Where weights are kept.";
    "location_optimizer": LOCATION, Is(""), Setup,
        "Where the optimizer's state is kept.";
    "location_accumulator": LOCATION, Is(""), Setup,
        "Where accumulated gradients are kept.";
    "numIOTiles": Whole(0, 192), Is("0"), Setup,
        "The tiles of each IPU that only move data: none, or an even number from 32.";
    "overlapped_inputs": OVERLAP, Is(""), Setup,
        "For inputs by name, the loop within which the IO tiles load them while the other tiles compute.";
    "overlapped_outputs": OVERLAP, Is(""), Setup,
        "For outputs by name, the loop within which the IO tiles store them while the other tiles compute.";
    "enableExplicitIR": Flag, Is("false"), Needless,
        "Sets the next three. PopART has two forms of these things, and there is only one here.";
    "explicitRecomputation": Flag, EXPLICIT, Needless,
        "Shows recomputed ops in the graph.";
    "useHostCopyOps": Flag, EXPLICIT, Needless,
        "Shows transfers in the graph.";
    "enableExplicitMainLoops": Flag, EXPLICIT, Needless,
        "Shows the loops over micro-batches in the graph. It needs useHostCopyOps.";
    "aliasZeroCopy": Flag, Is("false"), Needless,
        "Shares buffers by liveness, as the memory planner always does. It needs explicitRecomputation.";
    "autodiffSettings.stitchStrategy":
        Choice(0, &["RecomputeMinimal", "RecomputeAllNonInputs", "AddFwdOutputs", "SafeAddFwdOutputs"]),
        Is("RecomputeAllNonInputs"), Needless,
        "How a backward subgraph gets forward values. Forward and backward are one graph.";
    "enableFullyConnectedPass": Flag, Is("true"), Needless,
        "Tells the planner which pass a product serves. Products are planned by their shapes.";
}

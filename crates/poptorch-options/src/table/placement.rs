use super::{COUNT, POSITIVE};
use crate::domain::Domain::{self, Choice, Fields, Flag, PerIpu, Real, Whole};
use crate::key::Initial::{self, Derived, Is};
use crate::key::Support::{self, Later, Needless, Setup};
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
const ON_CHIP: Support =
    Later(&["onChip=1", "useReplicatedTensorSharding=0", "useIOTilesToLoad=0", "useIOTilesToStore=0"]);
const EXPLICIT: Initial = Derived("enableExplicitIR", |o| Value::Flag(o.flag(row!("enableExplicitIR"))));

section! { "Placement and program structure";
    "execution_mode": Choice(0, &["Pipelined", "Sharded", "Phased"]), Is("Pipelined"), Later(&["Sharded"]),
        "How the parts of a model take turns on several IPUs.";
    "enablePipelining": Flag, Is("false"), Later(&[]),
        "Overlaps the stages of a model on several IPUs.";
    "virtualGraphMode": Choice(0, &["Off", "Manual", "Auto", "ExecutionPhases"]), Is("Auto"), Later(&["Off"]),
        "How ops are assigned to IPUs.";
    "serial_phases_execution": Flag, Is("false"), Later(&[]),
        "Runs all phases on one set of IPUs, not on two in turn.";
    "separate_backward_phase": Flag, Is("false"), Later(&[]),
        "Starts the backward pass in a phase of its own.";
    "tensors_liveness":
        Choice(0, &["AlwaysLive", "OffChipAfterFwd", "OffChipAfterFwdNoOverlap", "OffChipAfterEachPhase"]),
        Is("AlwaysLive"), Later(&[]),
        "When tensors leave the chip between phases.";
    "executionPhaseSettings.phases": COUNT, Is("0"), Later(&["1"]),
        "The number of forward phases.";
    "executionPhaseSettings.stages": POSITIVE, Is("2"), Later(&["1"]),
        "The sets of IPUs that take phases in turn.";
    "autoRecomputation": Choice(0, &["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]), Is("None"),
        Later(&[]),
        "Which activations the backward pass computes again, to save memory.";
    "available_memory_proportion": PerIpu(&Real(0.0, 1.0)), Is(""), Setup,
        "For each IPU, the share of tile memory that a planner may use for temporaries. 0 asks for the least.";
    "location_activation": LOCATION, Is(""), ON_CHIP,
        "Where activations are kept.";
    "location_weight": LOCATION, Is(""), ON_CHIP,
        "Where weights are kept.";
    "location_optimizer": LOCATION, Is(""), ON_CHIP,
        "Where the optimizer's state is kept.";
    "location_accumulator": LOCATION, Is(""), ON_CHIP,
        "Where accumulated gradients are kept.";
    "numIOTiles": Whole(0, 192), Is("0"), Later(&[]),
        "The tiles of each IPU that only move data: none, or an even number from 32.";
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

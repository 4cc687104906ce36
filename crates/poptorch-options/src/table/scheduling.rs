use super::{ANY_WHOLE, COUNT, POSITIVE};
use crate::domain::Domain::{self, Choice, Flag, List, Real, Word};
use crate::key::Initial::{Auto, Is};
use crate::key::Support::{Needless, Setup};

const ANY_REAL: Domain = Real(f64::NEG_INFINITY, f64::INFINITY);

section! { "Scheduling, outlining and streams";
    "enableOutlining": Flag, Is("true"), Needless,
        "Shares code between repeated runs of ops. All ops already share the same kernels.";
    "enableOutliningCopyCostPruning": Flag, Is("true"), Needless,
        "Counts the copying of arguments against the gain from outlining.";
    "outlineThreshold": ANY_REAL, Is("1.0"), Needless,
        "The least gain for which a run is outlined.";
    "outlineSequenceBreakCost": ANY_REAL, Is("10000.0"), Needless,
        "The penalty for outlining that parts ops which overlap well.";
    "subgraphCopyingStrategy": Choice(0, &["OnEnterAndExit", "JustInTime"]), Is("OnEnterAndExit"), Needless,
        "When the arguments of an outlined run are copied.";
    "mergeVarUpdate": Choice(0, &["None", "All", "AutoLoose", "AutoTight"]), Is("None"), Needless,
        "Merges the updates of several weights. Each update is already a single pass.";
    "mergeVarUpdateMemThreshold": ANY_WHOLE, Is("1000000"), Needless,
        "The most bytes in a merged update.";
    "looseThresholdAtPeak": ANY_WHOLE, Is("8000"), Needless,
        "The bytes by which AutoLoose may raise peak memory.";
    "delayVarUpdates": Flag, Is("true"), Needless,
        "Puts the updates last. The scheduler places them itself.";
    "scheduleNonWeightUpdateGradientConsumersEarly": Flag, Is("false"), Needless,
        "Keeps that delay from holding back other readers of gradients.";
    "decomposeGradSum": Flag, Is("false"), Needless,
        "Adds the parts of a gradient two at a time, as is always done.";
    "kahnTieBreaker": Word(&["greedy", "fifo", "random"]), Is("greedy"), Needless,
        "How PopART's scheduler picks its first order. The scheduler here makes no search.";
    "timeLimitScheduler": Real(0.0, f64::INFINITY), Is("1000000000.0"), Needless,
        "The seconds that the search for a better order may take.";
    "swapLimitScheduler": ANY_WHOLE, Is("1000000000"), Needless,
        "The moves that it may make.";
    "transitiveClosureOptimizationThreshold": ANY_WHOLE, Is("100000"), Needless,
        "The size of graph above which it skips its slowest part.";
    "accumulateOuterFragmentSettings.schedule":
        Choice(0, &["Scheduler", "Serial", "OverlapCycleOptimized", "OverlapMemoryOptimized"]), Is("Serial"),
        Setup,
        "Whether IPUs update their weights one after another, as in Serial, or at the same time.";
    "accumulateOuterFragmentSettings.excludedVirtualGraphs": List(&COUNT), Is(""), Setup,
        "The IPUs whose updates are not overlapped.";
    "replicatedCollectivesSettings.prepareScheduleForMergingCollectives": Flag, Is("false"), Setup,
        "Puts the all-reduces of an IPU's gradients side by side, before its updates.";
    "replicatedCollectivesSettings.mergeAllReduceCollectives": Flag, Is("false"), Setup,
        "Makes them one all-reduce, which saves latency and takes more memory.";
    "enableMergeExchange": Flag, Is("true"), Needless,
        "Merges neighbouring transfers. A step works on host memory, so there are none.";
    "groupHostSync": Flag, Is("false"), Needless,
        "Transfers all inputs first and all outputs last.";
    "rearrangeAnchorsOnHost": Flag, Is("false"), Needless,
        "Lets the host put outputs in order.";
    "rearrangeStreamsOnHost": Flag, Is("false"), Needless,
        "Lets the host put inputs in order.";
    "enablePrefetchDatastreams": Flag, Is("true"), Needless,
        "Transfers inputs before they are needed.";
    "defaultBufferingDepth": POSITIVE, Is("1"), Needless,
        "The length of a stream's queue.";
    "defaultPrefetchBufferingDepth": POSITIVE, Auto("defaultBufferingDepth"), Needless,
        "An old name for it, which draws a warning.";
    "disableGradAccumulationTensorStreams": Flag, Is("false"), Needless,
        "Saves the host's copy of accumulated gradients. There is only one copy.";
    "disableOptimizerStateTensorStreams": Flag, Is("false"), Needless,
        "Saves the host's copy of the optimizer's state. There is only one copy.";
}

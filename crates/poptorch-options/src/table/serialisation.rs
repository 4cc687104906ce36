use super::COUNT;
use crate::domain::Domain::{Choice, Flag};
use crate::key::Initial::Is;
use crate::key::Support::{Later, Needless};

section! { "Serialisation";
    "batchSerializationSettings.factor": COUNT, Is("0"), Later(&["1"]),
        "The slices into which a micro-batch is cut, to save memory.";
    "batchSerializationSettings.transformContext": Choice(0, &["Fwd", "Bwd"]), Is("Fwd"), Later(&[]),
        "Whether it is cut before or after differentiation.";
    "batchSerializationSettings.method": Choice(0, &["UnrollDynamic", "UnrollStatic", "Loop"]), Is("UnrollDynamic"),
        Later(&[]),
        "How the slices are gone through.";
    "batchSerializationSettings.batchSchedule":
        Choice(0, &["Scheduler", "Isomorphic", "OverlapOnIo", "OverlapOnCompute"]), Is("Isomorphic"), Later(&[]),
        "How the slices' ops are ordered.";
    "batchSerializationSettings.concatOnVirtualGraphChange": Flag, Is("true"), Later(&[]),
        "Joins the slices where the IPU changes.";
    "batchSerializationSettings.concatOnExecutionPhaseChange": Flag, Is("true"), Later(&[]),
        "Joins the slices where the phase changes.";
    "batchSerializationSettings.concatOnPipelineStageChange": Flag, Is("true"), Later(&[]),
        "Joins the slices where the stage changes.";
    "enableSerializedMatmuls": Flag, Is("true"), Needless,
        "Honours marks that cut a product into pieces. Products are always cut to fit the caches.";
}

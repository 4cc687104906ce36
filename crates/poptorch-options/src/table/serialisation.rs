use super::COUNT;
use crate::domain::Domain::{self, Checked, Choice, Flag, Map, Text};
use crate::key::Initial::Is;
use crate::key::Support::{Effect, Needless};
use crate::typed::MatmulPieces;

const PIECES: Domain = Checked(
    |text| MatmulPieces::parse(text).is_some(),
    "MODE:FACTOR or MODE:FACTOR:keep_precision, where MODE is input_channels, reducing_dim or output_channels",
);

section! { "Serialisation";
    "batchSerializationSettings.factor": COUNT, Is("0"), Effect,
        "The slices into which a micro-batch is cut, to save memory. It must divide the batch; below 2 is off.";
    "batchSerializationSettings.transformContext": Choice(0, &["Fwd", "Bwd"]), Is("Fwd"), Needless,
        "Whether it is cut before or after differentiation. Both passes are always cut, in one go.";
    "batchSerializationSettings.method": Choice(0, &["UnrollDynamic", "UnrollStatic", "Loop"]), Is("UnrollDynamic"),
        Needless,
        "How the slices are gone through. A slice is a view at a fixed place, and nothing is outlined.";
    "batchSerializationSettings.batchSchedule":
        Choice(0, &["Scheduler", "Isomorphic", "OverlapOnIo", "OverlapOnCompute"]), Is("Isomorphic"), Needless,
        "How the slices' ops are ordered. Every slice takes the same order, and has no transfers of its own.";
    "batchSerializationSettings.concatOnVirtualGraphChange": Flag, Is("true"), Effect,
        "Joins the slices where the IPU changes.";
    "batchSerializationSettings.concatOnExecutionPhaseChange": Flag, Is("true"), Effect,
        "Joins the slices where the phase changes.";
    "batchSerializationSettings.concatOnPipelineStageChange": Flag, Is("true"), Effect,
        "Joins the slices where the stage changes.";
    "serialized_matmuls": Map(&Text, &PIECES), Is(""), Effect,
        "The matrix products that are made in pieces, by their labels or globs, such as fc*=output_channels:4.";
    "enableSerializedMatmuls": Flag, Is("true"), Effect,
        "Honours that option, and the model's own marks that cut a product into pieces.";
}

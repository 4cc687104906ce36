use super::COUNT;
use crate::domain::Domain::{Choice, Flag, IpuVersion, Whole, Word};
use crate::key::Initial::{Auto, Is};
use crate::key::Support::Setup;

section! { "Device";
    "threads": Whole(1, 1024), Auto("the cores that this process may use"), Setup,
        "The threads that share a step. Results do not depend on it.";
    "instruction_set": Word(&["portable", "portable8", "portable16", "avx2", "avx512", "neon"]),
        Auto("the best that this CPU has"), Setup,
        "The vector instructions that kernels use. It can change rounding.";
    "product_precision": Word(&["f32", "bf16"]), Is("f32"), Setup,
        "With `bf16`, matmuls and convolutions round their factors where that is faster. Sums and weights stay `f32`.";
    "max_cached_programs": Whole(1, 65536), Is("16"), Setup,
        "The compiled programs that a session keeps, one for each mode and set of input shapes.";
    "max_packed_megabytes": Whole(0, 16777216), Is("1024"), Setup,
        "The memory for packed copies of weights, which speed inference up from its fourth step. Results do not depend on it.";
    "device": Word(&["cpu", "ipu-model", "sim", "offline-ipu", "ipu"]),
        Auto("what `use_model`, `connection_type`, `ipu_id` and the environment say, else cpu"), Setup,
        "The kind of device.";
    "use_model": Flag, Auto("what `POPTORCH_IPU_MODEL` and `POPTORCH_SMALL_IPU_MODEL` say"), Setup,
        "Runs on the model of an IPU.";
    "ipu_id": COUNT, Auto("any device"), Setup,
        "The IPU device to acquire.";
    "ipu_version": IpuVersion, Auto("that of the hardware or of `POPTORCH_IPU_MODEL_VERSION`, else ipu2"), Setup,
        "The kind of IPU to model, compile for or acquire.";
    "num_ipus": Whole(1, 64), Is("1"), Setup,
        "The IPUs of one replica.";
    "tiles_per_ipu": Whole(1, 16384), Auto("all that the IPU has"), Setup,
        "The tiles of each IPU.";
    "connection_type": Choice(0, &["Always", "OnDemand", "Never"]), Is("Always"), Setup,
        "When the device is attached.";
    "sync_pattern": Choice(0, &["Full", "SinglePipeline", "ReplicaAndLadder"]), Is("Full"), Setup,
        "Which IPUs wait for each other at an exchange with the host. Acquired and offline IPUs take it.";
    "auto_round_num_ipus": Flag, Is("false"), Setup,
        "Lets the number of IPUs to acquire be rounded up to a power of two.";
}

use super::COUNT;
use crate::domain::Domain::{Choice, Flag, Whole, Word};
use crate::key::Initial::{Auto, Is};
use crate::key::Support::{Later, Setup};

section! { "Device";
    "threads": Whole(1, 1024), Auto("the cores that this process may use"), Setup,
        "The threads that share a step. Results do not depend on it.";
    "instruction_set": Word(&["portable", "portable8", "portable16", "avx2", "avx512"]),
        Auto("the best that this CPU has"), Setup,
        "The vector instructions that kernels use. It can change rounding.";
    "max_cached_programs": Whole(1, 65536), Is("16"), Setup,
        "The compiled programs that a session keeps, one for each mode and set of input shapes.";
    "use_model": Flag, Is("false"), Later(&[]),
        "Runs on the model of an IPU.";
    "ipu_id": COUNT, Auto("any device"), Later(&[]),
        "The IPU to acquire.";
    "ipu_version": COUNT, Auto("that of the device"), Later(&[]),
        "The IPU architecture to compile for when none is attached.";
    "connection_type": Choice(0, &["Always", "OnDemand", "Never"]), Is("Always"), Later(&["OnDemand"]),
        "When the device is attached.";
    "sync_pattern": Choice(0, &["Full", "SinglePipeline", "ReplicaAndLadder"]), Is("Full"), Later(&[]),
        "Which IPUs wait for each other at an exchange with the host.";
    "auto_round_num_ipus": Flag, Is("false"), Later(&["true"]),
        "Lets the number of IPUs be rounded up to a power of two.";
}

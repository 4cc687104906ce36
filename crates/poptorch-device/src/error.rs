use poptorch_engine::EngineError;
use poptorch_kernels::KernelError;
use poptorch_options::OptionError;
use poptorch_program::ipu::{IpuTarget, TileError};

use crate::DeviceKind;

/// Why a device could not be made, acquired, attached or detached.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum DeviceError {
    #[error(transparent)]
    Options(#[from] OptionError),
    #[error(transparent)]
    Processor(#[from] KernelError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Target(#[from] TileError),
    #[error("device `{kind}` has no option `{key}`; {}", valid_options(.valid))]
    UnknownOption { kind: DeviceKind, key: String, valid: &'static [&'static str] },
    #[error("device option `{key}` cannot be `{value}`; give {expected}")]
    OptionValue { key: &'static str, value: String, expected: String },
    #[error("the environment variable {name} cannot be `{value}`; give {expected}, or unset it")]
    Variable { name: &'static str, value: String, expected: String },
    #[error("there is no IPU version `{version}`; give one of {}, or ipu:FILE", IpuTarget::NAMES.join(", "))]
    Version { version: String },
    #[error("the IPU description `{path}` cannot be used: {problem}")]
    DescriptionFile { path: String, problem: String },
    #[error("device `{kind}` cannot be used with {setting}; {cure}")]
    Conflict { kind: DeviceKind, setting: &'static str, cure: &'static str },
    #[error("no provider makes a device `{kind}`; register one that does")]
    NoProvider { kind: DeviceKind },
    #[error("a device `ipu` cannot be created, only acquired; acquire one, or create an `ipu-model`")]
    OnlyAcquired,
    #[error(
        "there are no IPUs, as no IPU driver is installed; use the device `cpu`, `ipu-model` (memory and cycles), \
         `sim` (tile by tile) or `offline-ipu` (compile only), or set POPTORCH_SIMULATED_IPUS=N for simulated IPUs"
    )]
    NoDriver,
    #[error("there are IPUs, but no device {wanted}; ask for one of these: {present}")]
    NoMatch { wanted: String, present: String },
    #[error(
        "every device {wanted} is in use ({devices}); detach what holds one, or set POPTORCH_WAIT_FOR_IPU=1 to wait"
    )]
    Busy { wanted: String, devices: String },
    #[error("{device} was still in use after {seconds} s; detach what holds it, or give a longer timeout")]
    Timeout { device: String, seconds: f64 },
    #[error("{ipus} IPUs cannot be used; ask for 1 to {} over all replicas", IpuTarget::MAX_IPUS)]
    IpuCount { ipus: usize },
    #[error(
        "IPUs are acquired in powers of two, so {ipus} would take {rounded}; \
         ask for {rounded}, or set the option `auto_round_num_ipus`"
    )]
    NotPowerOfTwo { ipus: usize, rounded: usize },
    #[error("{needed} IPUs are needed, but `ipu_id` names {device}; name a larger device, or unset `ipu_id`")]
    TooSmall { device: String, needed: usize },
    #[error(
        "an offline IPU only compiles: it cannot attach, detach or run; save the executable and load it elsewhere, \
         or use the device `cpu`, `ipu-model` or `sim` with a `connection_type` other than Never"
    )]
    Offline,
    #[error("the device is already attached; detach it first")]
    AlreadyAttached,
    #[error("the device is already detached; attach it first")]
    AlreadyDetached,
    #[error(
        "device `{kind}` has no hardware cycle counter; unset `instrumentWithHardwareCycleCounter`, and take \
         estimated cycles from `poptorch profile` or `Session::ipu_profile`"
    )]
    NoCycleCounter { kind: DeviceKind },
    /// For a [`Provider`](crate::Provider)'s own failures.
    #[error("{provider}: {problem}")]
    Provider { provider: String, problem: String },
}

fn valid_options(valid: &[&str]) -> String {
    if valid.is_empty() { "it takes none".into() } else { format!("the valid ones are {}", valid.join(", ")) }
}

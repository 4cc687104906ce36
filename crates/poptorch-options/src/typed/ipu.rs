use std::fmt;

use crate::Options;
use crate::table::row;
use crate::value::Value;

choice! {
    /// What a session runs on.
    DeviceKind {
        /// The host's processor.
        Cpu,
        /// The host's processor for numbers, and the model of an IPU for memory and cycles.
        IpuModel,
        /// The simulator, which runs the IPU's program tile by tile.
        Sim,
        /// An IPU to compile for, which cannot run.
        OfflineIpu,
        /// IPUs that are acquired from a provider, and that one holder at a time may attach to.
        Ipu,
    }
}

choice! {
    /// When a device is attached.
    ConnectionType {
        /// As soon as it is chosen.
        Always,
        /// At its first use.
        OnDemand,
        /// Never: programs are only compiled.
        Never,
    }
}

choice! {
    /// Which IPUs wait for each other at an exchange with the host.
    SyncPattern {
        /// All of them.
        Full,
        /// None: each talks to the host alone.
        SinglePipeline,
        /// Those of one group.
        ReplicaAndLadder,
    }
}

fields! {
    /// The kind of device, or `None` for what the other options and the environment say, and else the CPU.
    "device" => device, with_device: DeviceKind as Option<DeviceKind>;
    /// Whether to run on the model of an IPU, or `None` for what the environment says.
    "use_model" => use_model, with_use_model: bool as Option<bool>;
    /// The IPU device to acquire, or `None` for any of the right size.
    "ipu_id" => ipu_id, with_ipu_id: usize as Option<usize>;
    /// The IPUs of one replica.
    "num_ipus" => num_ipus, with_num_ipus: usize;
    /// The tiles of each IPU, or `None` for all that it has.
    "tiles_per_ipu" => tiles_per_ipu, with_tiles_per_ipu: usize as Option<usize>;
    /// When the device is attached.
    "connection_type" => connection_type, with_connection_type: ConnectionType;
    /// Which IPUs wait for each other at an exchange with the host.
    "sync_pattern" => sync_pattern, with_sync_pattern: SyncPattern;
    /// Whether the number of IPUs to acquire may be rounded up to a power of two.
    "auto_round_num_ipus" => auto_round_num_ipus, with_auto_round_num_ipus: bool;
    /// Whether lowering for an IPU looks for ops that alias their inputs undeclared.
    "opxAliasChecking" => opx_alias_checking, with_opx_alias_checking: bool;
    /// Whether lowering for an IPU looks for ops that write to their inputs undeclared.
    "opxModifyChecking" => opx_modify_checking, with_opx_modify_checking: bool;
    /// Whether a hardware cycle counter is asked for. A device without one refuses.
    "instrumentWithHardwareCycleCounter" => cycle_counter, with_cycle_counter: bool;
}

impl Options {
    /// The kind of IPU, if set: `ipu1`, `ipu2`, `ipu21`, `bow` or `ipu:FILE`. Its key is `ipu_version`.
    pub fn ipu_version(&self) -> Option<&str> {
        self.text(row!("ipu_version"))
    }

    /// Sets [`ipu_version`](Self::ipu_version). `1`, `2` and `21` stand for the first three names.
    #[must_use]
    pub fn with_ipu_version(self, version: &str) -> Self {
        let row = row!("ipu_version");
        self.with(row, row.key().parse(version).unwrap_or_else(|_| Value::Text(version.into())))
    }
}

impl DeviceKind {
    /// The name that the option `device` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::IpuModel => "ipu-model",
            Self::Sim => "sim",
            Self::OfflineIpu => "offline-ipu",
            Self::Ipu => "ipu",
        }
    }

    /// The number that PopART gives it.
    pub fn code(self) -> u32 {
        match self {
            Self::IpuModel => 0,
            Self::Cpu => 1,
            Self::Ipu => 2,
            Self::OfflineIpu => 3,
            Self::Sim => 4,
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

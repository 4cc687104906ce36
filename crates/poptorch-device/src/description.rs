use std::fmt;

use poptorch_program::ipu::IpuTarget;

use crate::{DeviceKind, SyncPattern};

/// What a device is. It holds nothing; a [`Handle`](crate::Handle) attaches.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub(crate) kind: DeviceKind,
    pub(crate) id: usize,
    pub(crate) children: Vec<usize>,
    pub(crate) target: Option<IpuTarget>,
    /// The `ipuVersion` that a model was made from.
    pub(crate) model_version: Option<String>,
    pub(crate) is_simulated: bool,
    pub(crate) is_virtual: bool,
    pub(crate) sync_pattern: SyncPattern,
    pub(crate) flags: Vec<(&'static str, bool)>,
}

impl Description {
    /// The host's processor.
    pub fn cpu() -> Self {
        Self {
            kind: DeviceKind::Cpu,
            id: 0,
            children: Vec::new(),
            target: None,
            model_version: None,
            is_simulated: false,
            is_virtual: false,
            sync_pattern: SyncPattern::Full,
            flags: Vec::new(),
        }
    }

    /// A device that the host stands in for, with id 0 and no children.
    pub fn host(kind: DeviceKind, target: IpuTarget) -> Self {
        Self { kind, target: (kind != DeviceKind::Cpu).then_some(target), ..Self::cpu() }
    }

    /// A device to acquire, made of the single IPUs `children`, each like `ipu`. A single IPU is its own child.
    pub fn hardware(id: usize, children: Vec<usize>, ipu: IpuTarget) -> Self {
        let target = ipu.with_ipus(children.len());
        Self { id, children, ..Self::host(DeviceKind::Ipu, target) }
    }

    /// The same, labelled as standing for hardware that is not there.
    #[must_use]
    pub fn simulated(self) -> Self {
        Self { is_simulated: true, ..self }
    }

    /// Its kind.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// The number by which an IPU device is acquired. It is 0 for every other kind.
    pub fn id(&self) -> usize {
        self.id
    }

    /// The ids of an IPU device's single IPUs. Other kinds have none.
    pub fn child_ids(&self) -> &[usize] {
        &self.children
    }

    /// The figures of all its IPUs, or `None` for the CPU.
    pub fn ipu_target(&self) -> Option<&IpuTarget> {
        self.target.as_ref()
    }

    /// The number of its IPUs, which is 0 for the CPU.
    pub fn ipus(&self) -> usize {
        self.target.as_ref().map_or(0, |target| target.ipus)
    }

    /// Whether it stands for hardware that is not there.
    pub fn is_simulated(&self) -> bool {
        self.is_simulated
    }

    /// Whether it shows only some of its hardware's tiles.
    pub fn is_virtual(&self) -> bool {
        self.is_virtual
    }

    /// Which of its IPUs wait for each other at an exchange with the host.
    pub fn sync_pattern(&self) -> SyncPattern {
        self.sync_pattern
    }

    /// Its settings under Poplar's names, for a driver: `syncConfiguration`, `gatewayMode`, `compileIPUCode`.
    pub fn flags(&self) -> Vec<(&'static str, &'static str)> {
        let sync = match self.sync_pattern {
            SyncPattern::SinglePipeline => Some(("syncConfiguration", "ipuAndAll")),
            SyncPattern::ReplicaAndLadder => Some(("syncConfiguration", "intraReplicaAndLadder")),
            _ => None,
        };
        let flags = self.flags.iter().map(|&(name, is_on)| (name, if is_on { "true" } else { "false" }));
        sync.into_iter().chain(flags).collect()
    }

    /// The same hardware with only `tiles` on each IPU, if it has that many.
    pub(crate) fn narrowed(mut self, tiles: usize) -> Option<Self> {
        let target = self.target.as_mut().filter(|target| tiles <= target.tiles_per_ipu)?;
        self.is_virtual |= self.kind == DeviceKind::Ipu && tiles != target.tiles_per_ipu;
        target.tiles_per_ipu = tiles;
        Some(self)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let simulated = if self.is_simulated { "simulated " } else { "" };
        write!(f, "{simulated}{}", self.kind)?;
        if self.kind == DeviceKind::Ipu {
            write!(f, " {}", self.id)?;
        }
        let is_virtual = if self.is_virtual { ", virtual" } else { "" };
        self.target.iter().try_for_each(|target| write!(f, " ({target}{is_virtual})"))
    }
}

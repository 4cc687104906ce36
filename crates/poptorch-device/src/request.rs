//! Which IPU device to acquire, and how.

use std::fmt;
use std::time::Duration;

use poptorch_program::ipu::IpuTarget;

use crate::{ConnectionType, Description, DeviceError, DeviceKind, SyncPattern};

/// What to acquire. Until changed, it attaches at once to the first free match, with all its tiles and full syncs.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Request {
    pub(crate) wanted: Wanted,
    pub(crate) tiles: Option<usize>,
    /// The figures that each of its IPUs must have, whatever their number and tiles.
    pub(crate) like: Option<IpuTarget>,
    pub(crate) sync_pattern: SyncPattern,
    pub(crate) connection: ConnectionType,
    pub(crate) selection: Selection,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wanted {
    Ipus(usize),
    Id(usize),
}

/// The order in which matching devices are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Selection {
    /// As the providers list them.
    First,
    /// Shuffled, the same way each time.
    Random,
}

impl Request {
    /// Any device of this many IPUs, which must be a power of two.
    pub fn ipus(ipus: usize) -> Self {
        Self {
            wanted: Wanted::Ipus(ipus),
            tiles: None,
            like: None,
            sync_pattern: SyncPattern::Full,
            connection: ConnectionType::Always,
            selection: Selection::First,
            timeout: Duration::ZERO,
        }
    }

    /// The device with this id.
    pub fn id(id: usize) -> Self {
        Self { wanted: Wanted::Id(id), ..Self::ipus(1) }
    }

    /// Asks for this many tiles on each IPU, or for all with 0. Fewer than it has make a virtual device.
    pub fn with_tiles(self, tiles: usize) -> Self {
        Self { tiles: (tiles > 0).then_some(tiles), ..self }
    }

    /// Sets which IPUs wait for each other at an exchange with the host.
    pub fn with_sync_pattern(self, sync_pattern: SyncPattern) -> Self {
        Self { sync_pattern, ..self }
    }

    /// Sets when the device is attached. On demand, the first match is chosen whether or not it is free.
    pub fn with_connection_type(self, connection: ConnectionType) -> Self {
        Self { connection, ..self }
    }

    /// Sets the order in which matches are tried.
    pub fn with_selection(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Sets how long [`Handle::attach`](crate::Handle::attach) keeps trying. At first it tries once.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        if self.connection == ConnectionType::Never {
            let (setting, cure) = ("the connection type Never", "use an `offline-ipu` to compile without attaching");
            return Err(DeviceError::Conflict { kind: DeviceKind::Ipu, setting, cure });
        }
        let Wanted::Ipus(ipus) = self.wanted else { return Ok(()) };
        let rounded = round_up_ipus(ipus)?;
        if rounded == ipus { Ok(()) } else { Err(DeviceError::NotPowerOfTwo { ipus, rounded }) }
    }

    /// `device` as this request would have it, if it matches.
    pub(crate) fn fit(&self, device: Description) -> Option<Description> {
        let target = device.ipu_target().filter(|_| device.kind == DeviceKind::Ipu)?;
        let is_like =
            |like: &IpuTarget| like.clone().with_ipus(target.ipus).with_tiles(target.tiles_per_ipu) == *target;
        let is_wanted = [Wanted::Ipus(target.ipus), Wanted::Id(device.id)].contains(&self.wanted);
        let tiles = self.tiles.unwrap_or(target.tiles_per_ipu);
        if !is_wanted || !self.like.as_ref().is_none_or(is_like) {
            return None;
        }
        Description { sync_pattern: self.sync_pattern, ..device }.narrowed(tiles)
    }
}

/// Words that follow "a device".
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.wanted {
            Wanted::Ipus(1) => write!(f, "of 1 IPU")?,
            Wanted::Ipus(ipus) => write!(f, "of {ipus} IPUs")?,
            Wanted::Id(id) => write!(f, "with id {id}")?,
        }
        self.like.iter().try_for_each(|like| write!(f, ", version {}", like.name()))?;
        self.tiles.iter().try_for_each(|tiles| write!(f, ", {tiles} tiles each"))
    }
}

/// The size of the smallest device that has `ipus`: a power of two, up to 64.
pub fn round_up_ipus(ipus: usize) -> Result<usize, DeviceError> {
    (1..=IpuTarget::MAX_IPUS).contains(&ipus).then(|| ipus.next_power_of_two()).ok_or(DeviceError::IpuCount { ipus })
}

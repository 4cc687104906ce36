//! The IPUs that can be modelled, as figures.

use std::fmt;
use std::ops::Range;

use poptorch_tensor::DType;

use super::TileError;

/// A generation of the IPU's architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IpuVersion {
    /// GC2.
    Ipu1,
    /// GC200, and Bow, which differs only in its clock.
    #[default]
    Ipu2,
    /// C600.
    Ipu21,
}

impl IpuVersion {
    /// The name that options and the command use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ipu1 => "ipu1",
            Self::Ipu2 => "ipu2",
            Self::Ipu21 => "ipu21",
        }
    }
}

/// Some IPUs of one kind. Tiles are numbered through all of them, the first IPU's first.
///
/// Any figure may be changed. Those marked as estimates have no published measurement behind them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct IpuTarget {
    /// The architecture, which decides what vertices cost.
    pub version: IpuVersion,
    /// The number of IPUs.
    pub ipus: usize,
    /// The tiles of one IPU.
    pub tiles_per_ipu: usize,
    /// The memory of one tile, for code and data.
    pub bytes_per_tile: usize,
    /// Cycles a second.
    pub clock_hz: u64,
    /// The threads that take turns on a tile.
    pub workers: usize,
    /// What a tile sends, and receives, in one cycle.
    pub exchange_bytes_per_cycle: usize,
    /// The time for the tiles of one IPU to meet. An estimate.
    pub sync_cycles: u64,
    /// The pause between two messages of one tile's exchange. Fitted to measured matmuls.
    pub message_cycles: u64,
    /// What a link between IPUs carries in one direction. An estimate.
    pub link_bytes_per_second: u64,
    /// The time of the smallest transfer between IPUs.
    pub link_latency_ns: u64,
    /// What the link to the host carries in one direction. An estimate.
    pub host_bytes_per_second: u64,
    /// The time of the smallest transfer to or from the host. An estimate.
    pub host_latency_ns: u64,
    /// What an IPU reads from memory off chip, or writes there. An estimate.
    pub off_chip_bytes_per_second: u64,
}

impl IpuTarget {
    /// The names that [`named`](Self::named) knows.
    pub const NAMES: &[&str] = &["ipu1", "ipu2", "ipu21", "bow"];
    /// The most IPUs in one target.
    pub const MAX_IPUS: usize = 64;
    /// The most tiles on one IPU, far more than any has.
    pub const MAX_TILES_PER_IPU: usize = 1 << 14;

    const BOW_CLOCK_HZ: u64 = 1_850_000_000;

    /// One IPU with all its tiles.
    pub fn new(version: IpuVersion) -> Self {
        const GIGA: u64 = 1_000_000_000;
        let (tiles_per_ipu, bytes_per_tile, clock_hz, link_bytes_per_second, host_bytes_per_second) = match version {
            IpuVersion::Ipu1 => (1216, 256 << 10, 1_600_000_000, 32 * GIGA, 8 * GIGA),
            IpuVersion::Ipu2 => (1472, 624 << 10, 1_325_000_000, 32 * GIGA, 25 * GIGA / 2),
            IpuVersion::Ipu21 => (1472, 624 << 10, 1_500_000_000, 64 * GIGA, 16 * GIGA),
        };
        Self {
            version,
            ipus: 1,
            tiles_per_ipu,
            bytes_per_tile,
            clock_hz,
            workers: 6,
            exchange_bytes_per_cycle: 4,
            sync_cycles: 150,
            message_cycles: 16,
            link_bytes_per_second,
            link_latency_ns: 633,
            host_bytes_per_second,
            host_latency_ns: 8810,
            // The others have no streaming memory, and use the host's.
            off_chip_bytes_per_second: if version == IpuVersion::Ipu2 { 20 * GIGA } else { host_bytes_per_second },
        }
    }

    /// One Bow: an ipu2 with a faster clock.
    pub fn bow() -> Self {
        Self { clock_hz: Self::BOW_CLOCK_HZ, ..Self::new(IpuVersion::Ipu2) }
    }

    /// One IPU of a kind in [`NAMES`](Self::NAMES).
    pub fn named(name: &str) -> Option<Self> {
        let versions = [IpuVersion::Ipu1, IpuVersion::Ipu2, IpuVersion::Ipu21];
        versions.into_iter().map(Self::new).chain([Self::bow()]).find(|target| target.name() == name)
    }

    /// The same, with this many IPUs.
    pub fn with_ipus(self, ipus: usize) -> Self {
        Self { ipus, ..self }
    }

    /// The same, with this many tiles on each IPU.
    pub fn with_tiles(self, tiles_per_ipu: usize) -> Self {
        Self { tiles_per_ipu, ..self }
    }

    /// The name of its kind.
    pub fn name(&self) -> &'static str {
        let is_bow = self.version == IpuVersion::Ipu2 && self.clock_hz == Self::BOW_CLOCK_HZ;
        if is_bow { "bow" } else { self.version.name() }
    }

    /// The tiles of all its IPUs.
    pub fn tiles(&self) -> usize {
        self.ipus.saturating_mul(self.tiles_per_ipu)
    }

    /// The tiles of one IPU.
    pub fn tiles_of(&self, ipu: usize) -> Range<usize> {
        ipu * self.tiles_per_ipu..(ipu + 1) * self.tiles_per_ipu
    }

    /// The elements that a worker loads at once.
    pub fn vector_width(&self, dtype: DType) -> usize {
        (8 / dtype.size()).max(1)
    }

    /// Refuses figures that no machine could have.
    pub fn check(&self) -> Result<(), TileError> {
        let ranges = [
            ("IPUs", self.ipus as u64, Self::MAX_IPUS as u64),
            ("tiles per IPU", self.tiles_per_ipu as u64, Self::MAX_TILES_PER_IPU as u64),
            ("bytes per tile", self.bytes_per_tile as u64, 1 << 40),
            ("clock in Hz", self.clock_hz, 1 << 40),
            ("workers", self.workers as u64, 1 << 10),
            ("exchange bytes per cycle", self.exchange_bytes_per_cycle as u64, 1 << 10),
            ("link bytes per second", self.link_bytes_per_second, 1 << 50),
            ("host bytes per second", self.host_bytes_per_second, 1 << 50),
            ("off-chip bytes per second", self.off_chip_bytes_per_second, 1 << 50),
        ];
        match ranges.into_iter().find(|&(_, found, most)| !(1..=most).contains(&found)) {
            Some((figure, found, most)) => Err(TileError::Target { figure, found, most }),
            None => Ok(()),
        }
    }
}

impl Default for IpuTarget {
    fn default() -> Self {
        Self::new(IpuVersion::default())
    }
}

impl fmt::Display for IpuTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.tiles_per_ipu == 1 { "" } else { "s" };
        write!(f, "{} x {}, {} tile{plural}", self.ipus, self.name(), self.tiles_per_ipu)
    }
}

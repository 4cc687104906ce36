//! The rows and the colours of a timeline, which the page and the trace share.

use std::fmt;

use poptorch_model::{Cost, RoutineCost, Span};
use poptorch_program::ipu::Lane;

/// What tiles spend cycles on, in the order in which a step is drawn.
pub(crate) const ACTIVITIES: [&str; 6] = ["sync", "exchange", "host transfer", "off chip", "replicas", "compute"];

pub(crate) fn cycles_by_activity(cost: &Cost) -> [u64; ACTIVITIES.len()] {
    let Cost { sync_cycles, exchange_cycles, host_cycles, off_chip_cycles, collective_cycles, compute_cycles, .. } =
        *cost;
    [sync_cycles, exchange_cycles, host_cycles, off_chip_cycles, collective_cycles, compute_cycles]
}

/// Tiles that do one step at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Track {
    pub(crate) ipu: usize,
    pub(crate) tiles: Tiles,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tiles {
    Compute,
    Io,
    /// IO tiles, as they stream the data of another micro-batch.
    Overlapped,
}

impl Track {
    pub(crate) fn compute(ipu: usize) -> Self {
        Self { ipu, tiles: Tiles::Compute }
    }

    /// Those that `span` keeps busy. A pipeline charges all of a stage to the stage's IPU.
    pub(crate) fn of(routine: &RoutineCost, span: &Span, ipus: usize) -> Vec<Self> {
        let on = |ipu, tiles| Self { ipu: routine.ipu.unwrap_or(ipu), tiles };
        match span.lane {
            lane if lane.is_overlapped() => vec![on(0, Tiles::Overlapped)],
            Lane::Compute(ipu) if ipu < ipus => vec![on(ipu, Tiles::Compute)],
            Lane::Io(ipu) if ipu < ipus => vec![on(ipu, Tiles::Io)],
            Lane::Both(ipu) if ipu < ipus => vec![on(ipu, Tiles::Compute), on(ipu, Tiles::Io)],
            _ => routine.ipu.map_or(0..ipus, |ipu| ipu..ipu + 1).map(Self::compute).collect(),
        }
    }
}

impl Tiles {
    /// What follows the name of the IPU.
    pub(crate) fn suffix(self) -> &'static str {
        match self {
            Self::Compute => "",
            Self::Io => " IO",
            Self::Overlapped => " streams",
        }
    }
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IPU {}{}", self.ipu, self.tiles.suffix())
    }
}

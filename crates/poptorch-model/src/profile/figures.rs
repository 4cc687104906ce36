//! The records that a profile is made of.

use std::ops::Range;
use std::sync::Arc;

use poptorch_program::VariableId;
use poptorch_program::ipu::Lane;
use poptorch_tensor::TensorType;

use super::MemoryKind;

/// The time and the traffic of some steps. A step lasts as long as its slowest tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Cycles in which vertices run.
    pub compute_cycles: u64,
    /// Cycles in which tiles exchange data, on one IPU or between several.
    pub exchange_cycles: u64,
    /// Cycles in which tiles meet before data moves.
    pub sync_cycles: u64,
    /// Cycles in which data is streamed to or from the host.
    pub host_cycles: u64,
    /// Cycles in which data is fetched from memory off chip, or evicted to it.
    pub off_chip_cycles: u64,
    /// Cycles in which replicas combine their tensors.
    pub collective_cycles: u64,
    /// The bytes that vertices get from other tiles or write to them. A multicast counts for each receiver.
    pub exchange_bytes: u64,
    /// The bytes that cross between IPUs. A multicast counts for each IPU that receives it.
    pub link_bytes: u64,
    /// The bytes streamed to and from the host.
    pub host_bytes: u64,
    /// The bytes fetched from memory off chip and evicted to it.
    pub off_chip_bytes: u64,
    /// The bytes that a replica sends to other replicas.
    pub collective_bytes: u64,
    /// The floating-point operations that the ops ask for, however they are cut. A multiply-accumulate is two.
    pub flops: u64,
}

impl Cost {
    /// The cycles of every kind.
    pub fn cycles(&self) -> u64 {
        [self.exchange_cycles, self.sync_cycles, self.host_cycles, self.off_chip_cycles, self.collective_cycles]
            .into_iter()
            .fold(self.compute_cycles, u64::saturating_add)
    }

    /// Its bytes and arithmetic, with the cycles of `time`.
    pub(super) fn in_time(self, time: &Self) -> Self {
        let Self {
            compute_cycles, exchange_cycles, sync_cycles, host_cycles, off_chip_cycles, collective_cycles, ..
        } = *time;
        Self { compute_cycles, exchange_cycles, sync_cycles, host_cycles, off_chip_cycles, collective_cycles, ..self }
    }

    pub(super) fn add(&mut self, other: &Self, runs: u64) {
        for (total, each) in [
            (&mut self.compute_cycles, other.compute_cycles),
            (&mut self.exchange_cycles, other.exchange_cycles),
            (&mut self.sync_cycles, other.sync_cycles),
            (&mut self.host_cycles, other.host_cycles),
            (&mut self.exchange_bytes, other.exchange_bytes),
            (&mut self.link_bytes, other.link_bytes),
            (&mut self.host_bytes, other.host_bytes),
            (&mut self.off_chip_cycles, other.off_chip_cycles),
            (&mut self.collective_cycles, other.collective_cycles),
            (&mut self.off_chip_bytes, other.off_chip_bytes),
            (&mut self.collective_bytes, other.collective_bytes),
            (&mut self.flops, other.flops),
        ] {
            *total = total.saturating_add(each.saturating_mul(runs));
        }
    }
}

/// How the micro-batches pass through the stages of a pipeline.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PipelineCost {
    /// The micro-batches that pass.
    pub micro_batches: u64,
    /// The steps that this takes, with those that fill and drain it.
    pub steps: u64,
    /// The time of those steps, each of which lasts as long as its slowest IPU.
    pub cycles: u64,
    /// The forward stages, then the backward ones.
    pub stages: Vec<StageCost>,
}

/// One stage of a pipeline.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageCost {
    /// What reports call it.
    pub name: String,
    /// Where it runs.
    pub ipu: usize,
    /// Its time on one micro-batch.
    pub cycles: u64,
}

/// A routine's place in time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutineCost {
    /// What reports call it.
    pub name: String,
    /// The IPU that it keeps busy, if it is a stage of a pipeline.
    pub ipu: Option<usize>,
    /// Its steps, among the profile's [moments](super::Profile::moments).
    pub moments: Range<usize>,
    /// The steps of one run that take time.
    pub spans: Vec<Span>,
    /// All its runs, in order.
    pub runs: Vec<Runs>,
}

/// A step within one run of its routine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Which of the profile's [moments](super::Profile::moments) it is.
    pub moment: usize,
    /// The tiles that it keeps busy.
    pub lane: Lane,
    /// The cycles from the start of the run to its own.
    pub start: u64,
    /// Its cost, with that of the steps inside it.
    pub cost: Cost,
}

/// Runs of a routine that start at even intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Runs {
    /// The routine's runs before these, which is the number of the first one's micro-batch.
    pub first: u64,
    /// How many they are.
    pub count: u64,
    /// The cycle at which the first starts.
    pub start: u64,
    /// The cycles from one start to the next.
    pub period: u64,
    /// The cycles that each lasts. The rest of the period goes to other stages, or to waiting for them.
    pub cycles: u64,
}

/// One step of the program, and the memory in use while it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moment {
    /// The layer that it came from.
    pub label: Arc<str>,
    /// The kind of op that it is part of.
    pub op: Arc<str>,
    /// One run of it, without the steps inside it.
    pub cost: Cost,
    /// How often it runs: 0 in the cheaper branch of a conditional.
    pub runs: u64,
    /// Temporaries and operand buffers on all tiles.
    pub temporary_bytes: u64,
    /// The most of those on one tile.
    pub max_tile_temporary_bytes: u64,
}

/// The steps that share a layer and an op.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpCost {
    /// The layer.
    pub label: Arc<str>,
    /// The kind of op.
    pub op: Arc<str>,
    /// All their runs.
    pub cost: Cost,
}

/// A variable that takes memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorMemory {
    /// Which one it is.
    pub variable: VariableId,
    /// Its name.
    pub name: String,
    /// Its element type and shape.
    pub ty: TensorType,
    /// What it counts as.
    pub kind: MemoryKind,
    /// The [moment](super::Profile::moments) at which its life begins, unless it is always alive.
    pub birth: Option<usize>,
    /// Its size.
    pub bytes: u64,
    /// The number of tiles that keep any of it.
    pub tiles: usize,
    /// Its largest share on one tile.
    pub max_tile_bytes: u64,
    /// Its share on the worst tile at that tile's peak: 0 if it is not alive then.
    pub worst_tile_bytes: u64,
}

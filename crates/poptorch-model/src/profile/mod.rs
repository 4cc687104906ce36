//! What a tile program costs, worked out without running it.

mod advice;
mod cache;
mod compute;
mod figures;
mod lattice;
mod ledger;
mod memory;
mod overlaps;
mod owners;
mod parts;
mod report;
mod tally;
#[cfg(test)]
mod tests;
mod text;
mod timeline;
mod traffic;
mod turn;
mod walk;

use poptorch_program::ipu::{IpuTarget, TileProgram};

pub use advice::Advice;
pub use figures::{Cost, Moment, OpCost, PipelineCost, RoutineCost, Runs, Span, StageCost, TensorMemory};
pub use memory::{Memory, MemoryKind};

/// The memory and the cycles of a [`TileProgram`]. It prints as a report.
///
/// Bytes of data and of exchange are exact for the program. Cycles and the size of code are estimates, from the
/// formulas in [`poptorch_program::ipu::cost`]. Figures too large for a `u64` stop at its maximum.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    target: IpuTarget,
    cost: Cost,
    pipeline: Option<PipelineCost>,
    routines: Vec<RoutineCost>,
    off_chip_memory: u64,
    moments: Vec<Moment>,
    ops: Vec<OpCost>,
    tensors: Vec<TensorMemory>,
    tile_memory: Vec<Memory>,
    tile_bytes: Vec<u64>,
    data_bytes: Vec<u64>,
    worst_tile: usize,
    peak_moment: usize,
    traits: advice::Traits,
}

impl Profile {
    /// The profile of one run of each routine.
    pub fn new(program: &TileProgram) -> Self {
        Self::with_runs(program, &vec![1; program.routines().len()])
    }

    /// The profile of `runs[n]` runs of routine `n`. Routines past the end of the list do not run.
    ///
    /// Memory is that of the whole program, whatever runs. The stages of a pipeline all run as often as the first.
    pub fn with_runs(program: &TileProgram, runs: &[usize]) -> Self {
        walk::profile(program, runs)
    }

    /// The IPUs that it is for.
    pub fn target(&self) -> &IpuTarget {
        &self.target
    }

    /// Whether every tile has room for its peak.
    pub fn fits(&self) -> bool {
        self.max_tile_bytes() <= self.target.bytes_per_tile as u64
    }

    /// The number of tiles that lack room.
    pub fn tiles_over(&self) -> usize {
        self.tile_bytes.iter().filter(|&&bytes| bytes > self.target.bytes_per_tile as u64).count()
    }

    /// Cycles by kind, bytes moved and arithmetic, in all. Of work that overlaps, only the longest has its cycles here.
    pub fn cost(&self) -> &Cost {
        &self.cost
    }

    /// Its pipeline, if it has one.
    pub fn pipeline(&self) -> Option<&PipelineCost> {
        self.pipeline.as_ref()
    }

    /// The timeline: when each routine runs, and when each of its steps does within a run.
    pub fn routines(&self) -> &[RoutineCost] {
        &self.routines
    }

    /// The bytes of the variables that are off chip.
    pub fn off_chip_memory(&self) -> u64 {
        self.off_chip_memory
    }

    /// The cycles of every kind.
    pub fn cycles(&self) -> u64 {
        self.cost.cycles()
    }

    /// Those cycles at the target's clock.
    pub fn seconds(&self) -> f64 {
        self.cycles() as f64 / self.target.clock_hz as f64
    }

    /// The arithmetic achieved over the whole time, host transfers included, in TFLOP/s.
    pub fn tflops(&self) -> f64 {
        if self.cycles() == 0 { 0.0 } else { self.cost.flops as f64 / self.seconds() / 1e12 }
    }

    /// See [`Cost::exchange_bytes`].
    pub fn exchange_bytes(&self) -> u64 {
        self.cost.exchange_bytes
    }

    /// Each tile's peak, with code, stacks and gaps.
    pub fn tile_bytes(&self) -> &[u64] {
        &self.tile_bytes
    }

    /// Each tile's peak of variables and operand buffers alone.
    pub fn data_bytes(&self) -> &[u64] {
        &self.data_bytes
    }

    /// What each tile holds at its own peak.
    pub fn tile_memory(&self) -> &[Memory] {
        &self.tile_memory
    }

    /// The sum of [`tile_memory`](Self::tile_memory) over the tiles.
    pub fn memory(&self) -> Memory {
        let mut total = Memory::default();
        self.tile_memory.iter().flat_map(Memory::kinds).for_each(|(kind, bytes)| total.add(kind, bytes));
        total
    }

    /// The first of the tiles with the highest peak.
    pub fn worst_tile(&self) -> usize {
        self.worst_tile
    }

    /// The peak of the worst tile.
    pub fn max_tile_bytes(&self) -> u64 {
        self.tile_bytes[self.worst_tile]
    }

    /// Where among [`moments`](Self::moments) the worst tile first reaches its peak. `None` if there are no steps.
    pub fn peak_moment(&self) -> Option<usize> {
        (!self.moments.is_empty()).then_some(self.peak_moment)
    }

    /// Every step, in the order of [`TileProgram::moments`].
    pub fn moments(&self) -> &[Moment] {
        &self.moments
    }

    /// The ops that cost anything, with the most cycles first.
    pub fn ops(&self) -> &[OpCost] {
        &self.ops
    }

    /// The variables that take memory, with the largest first.
    pub fn tensors(&self) -> &[TensorMemory] {
        &self.tensors
    }

    /// The variables on the worst tile at its peak, with the largest share first.
    pub fn worst_tile_tensors(&self) -> Vec<&TensorMemory> {
        let mut alive: Vec<_> = self.tensors.iter().filter(|tensor| tensor.worst_tile_bytes > 0).collect();
        alive.sort_by_key(|tensor| std::cmp::Reverse(tensor.worst_tile_bytes));
        alive
    }
}

/// The machine for which a program is lowered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The host's processor.
    Cpu(CpuTarget),
}

/// What lowering needs to know of a CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuTarget {
    /// The threads that share a step. They change how work is cut, but never a result.
    pub threads: usize,
    /// The rows and columns of a matrix product that its kernel keeps in registers.
    pub tile: (usize, usize),
    /// The size of one core's second-level cache.
    pub cache_bytes: usize,
}

impl CpuTarget {
    /// A CPU with every figure given. Zeros count as ones.
    pub fn new(threads: usize, tile: (usize, usize), cache_bytes: usize) -> Self {
        Self { threads: threads.max(1), tile: (tile.0.max(1), tile.1.max(1)), cache_bytes }
    }
}

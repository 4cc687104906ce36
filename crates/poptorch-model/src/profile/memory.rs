//! Memory, by what it holds.

use std::ops::Index;

use poptorch_program::Storage;
use poptorch_program::ipu::{Lifetime, TileVariable};

/// Vector loads need their data to start at a multiple of this.
const ALIGNMENT: u64 = 8;

/// What some memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Weights and other state of the model.
    Weights,
    /// State named as PopART names an optimizer's moments, such as `Accl1___weight`.
    OptimizerState,
    /// State named as PopART names accumulated gradients: `Accum___weight`.
    Accumulators,
    /// Constants.
    Constants,
    /// Inputs and outputs that are never streamed.
    ResidentData,
    /// What waits for a later stage of a pipeline.
    Stashes,
    /// Variables that are alive only for a while: activations, gradients, partial sums and streamed data.
    Temporaries,
    /// Copies of operands that are kept on other tiles, for the length of a step.
    Buffers,
    /// The code of vertices.
    VertexCode,
    /// Each vertex's pointers to its operands.
    VertexState,
    /// The code that runs the steps in order.
    ControlCode,
    /// The code that sends and receives, to other tiles and to the host.
    ExchangeCode,
    /// Stacks, and the code that starts a program.
    Stacks,
    /// Gaps that bring each variable and buffer to a multiple of 8 bytes.
    Alignment,
}

impl MemoryKind {
    const ALL: [Self; 14] = [
        Self::Weights,
        Self::OptimizerState,
        Self::Accumulators,
        Self::Constants,
        Self::ResidentData,
        Self::Stashes,
        Self::Temporaries,
        Self::Buffers,
        Self::VertexCode,
        Self::VertexState,
        Self::ControlCode,
        Self::ExchangeCode,
        Self::Stacks,
        Self::Alignment,
    ];

    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::OptimizerState => "optimizer state",
            Self::Accumulators => "gradient accumulators",
            Self::Constants => "constants",
            Self::ResidentData => "resident data",
            Self::Stashes => "stashes",
            Self::Temporaries => "temporaries",
            Self::Buffers => "operand buffers",
            Self::VertexCode => "vertex code",
            Self::VertexState => "vertex state",
            Self::ControlCode => "control code",
            Self::ExchangeCode => "exchange code",
            Self::Stacks => "stacks",
            Self::Alignment => "alignment",
        }
    }

    /// Whether it holds elements of tensors.
    pub fn is_data(self) -> bool {
        self as usize <= Self::Buffers as usize
    }

    pub(super) fn of(variable: &TileVariable, lifetime: &Lifetime) -> Self {
        match &variable.storage {
            _ if *lifetime != Lifetime::Always => Self::Temporaries,
            Storage::State(name) => match name.split_once("___").map(|(prefix, _)| prefix) {
                Some("Accl" | "Accl1" | "Accl2" | "Accl3" | "Steps") => Self::OptimizerState,
                Some("Accum" | "AccumCount") => Self::Accumulators,
                _ => Self::Weights,
            },
            Storage::Constant(_) => Self::Constants,
            Storage::Scratch => Self::Stashes,
            _ => Self::ResidentData,
        }
    }
}

/// Bytes of each [`MemoryKind`], by which it is indexed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory([u64; MemoryKind::ALL.len()]);

impl Memory {
    /// The bytes of every kind.
    pub fn total(&self) -> u64 {
        self.0.into_iter().fold(0, u64::saturating_add)
    }

    /// Each kind with its bytes, data first.
    pub fn kinds(&self) -> impl Iterator<Item = (MemoryKind, u64)> + use<> {
        MemoryKind::ALL.into_iter().zip(self.0)
    }

    pub(super) fn add(&mut self, kind: MemoryKind, bytes: u64) {
        self.0[kind as usize] = self[kind].saturating_add(bytes);
    }
}

impl Index<MemoryKind> for Memory {
    type Output = u64;

    fn index(&self, kind: MemoryKind) -> &u64 {
        &self.0[kind as usize]
    }
}

/// The gap after `bytes` of data.
pub(super) fn padding(bytes: u64) -> u64 {
    bytes.wrapping_neg() % ALIGNMENT
}

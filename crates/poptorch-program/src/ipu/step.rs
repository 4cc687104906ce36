//! The steps of a tile program, and its control flow.

use std::sync::Arc;

use poptorch_primitive::Function;

use super::{Collective, Work};
use crate::{Operand, VariableId};

/// One thing that the tiles of a [`Lane`] do together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The layer that it came from. A profile adds up the steps that share a label and an op.
    pub label: Arc<str>,
    /// The kind of op that it is part of, such as `matmul`.
    pub op: Arc<str>,
    /// What is done.
    pub action: Action,
    /// The arithmetic that it is credited with, if not all that its vertices do. Lowering credits an op's first compute
    /// step with the [whole op's](super::cost::useful_flops), so that masks and partial sums count for nothing.
    pub flops: Option<u64>,
    /// The tiles that it keeps busy. It counts only for the steps of a routine itself, and changes no result.
    pub lane: Lane,
}

/// The tiles that a step keeps busy. It starts once they are free and its operands are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// The compute tiles of every IPU.
    #[default]
    All,
    /// The compute tiles of one IPU.
    Compute(usize),
    /// The IO tiles of one IPU.
    Io(usize),
    /// Both kinds of tile of one IPU.
    Both(usize),
    /// IO tiles, while the micro-batch before or after is computed. Its variables are alive in the whole routine.
    BetweenMicroBatches,
    /// The same, and also from one device iteration to the next.
    BetweenIterations,
}

impl Lane {
    /// Whether it runs beside another run of its routine.
    pub fn is_overlapped(self) -> bool {
        matches!(self, Self::BetweenMicroBatches | Self::BetweenIterations)
    }
}

/// What a [`Step`] does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Action {
    /// An exchange of what the vertices read, the vertices, and an exchange of what they wrote for other tiles.
    Compute(Vec<Work>),
    /// Streams these inputs from the host. An input that is never streamed stays on the tiles, as state does.
    Load(Vec<VariableId>),
    /// Streams these outputs to the host. An output that is never streamed stays on the tiles.
    Store(Vec<VariableId>),
    /// Streams operands to the host, runs a function there, and streams its results back.
    Host {
        /// What the host runs, on row-major tensors.
        function: Function,
        /// What it reads.
        inputs: Vec<Operand>,
        /// What it fills.
        outputs: Vec<Operand>,
    },
    /// Reads a variable that is off chip.
    Fetch {
        /// What is read.
        from: VariableId,
        /// Where it goes, of the same type.
        to: Operand,
    },
    /// Writes a variable that is off chip.
    Evict {
        /// What is read.
        from: Operand,
        /// Where it goes, of the same type.
        to: VariableId,
    },
    /// Combines each input with that of the other replicas, which run the same step.
    Collective {
        /// How.
        collective: Collective,
        /// What this replica gives.
        inputs: Vec<Operand>,
        /// What it gets, one for each input.
        outputs: Vec<Operand>,
    },
    /// Runs the same steps again and again.
    Repeat {
        /// The number of trips.
        count: usize,
        /// The steps of one trip.
        body: Vec<Step>,
    },
    /// A loop over slices, written out trip by trip. Only the first trip's code takes memory.
    Serial(Vec<Vec<Step>>),
    /// Runs one of two lists of steps. The model charges for the costlier.
    If {
        /// One `bool`, which goes to every tile outside the exchanges that are counted.
        condition: Operand,
        /// What runs if it is true.
        then: Vec<Step>,
        /// What runs if it is false.
        otherwise: Vec<Step>,
    },
    /// Runs steps, and stops the simulator if they change these operands. The check itself costs nothing.
    Unchanged {
        /// What must keep its bits, each with its name for the message.
        operands: Vec<(String, Operand)>,
        /// The steps that are watched.
        body: Vec<Step>,
    },
}

impl Step {
    /// A step of the `op` in the layer `label`.
    pub fn new(label: impl Into<Arc<str>>, op: impl Into<Arc<str>>, action: Action) -> Self {
        Self { label: label.into(), op: op.into(), action, flops: None, lane: Lane::All }
    }

    /// It and the steps inside it, each before those inside it.
    pub fn with_inner(&self) -> Vec<&Self> {
        let inner = self.action.bodies().into_iter().flatten().flat_map(Self::with_inner);
        std::iter::once(self).chain(inner).collect()
    }

    /// A step in which these vertices run together.
    pub fn compute(label: impl Into<Arc<str>>, works: impl IntoIterator<Item = impl Into<Work>>) -> Self {
        Self::new(label, "vertices", Action::Compute(works.into_iter().map(Into::into).collect()))
    }
}

impl Action {
    /// The lists of steps inside it, in order.
    pub fn bodies(&self) -> Vec<&[Step]> {
        match self {
            Self::Repeat { body, .. } | Self::Unchanged { body, .. } => vec![body],
            Self::Serial(trips) => trips.iter().map(Vec::as_slice).collect(),
            Self::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The variables that it reads, and those that it writes, without the steps inside it.
    pub fn variables(&self) -> [Vec<VariableId>; 2] {
        fn of<'a>(operands: impl IntoIterator<Item = &'a Operand>) -> Vec<VariableId> {
            operands.into_iter().map(|operand| operand.variable).collect()
        }
        match self {
            Self::Compute(works) => [of(works.iter().flat_map(Work::inputs)), of(works.iter().flat_map(Work::outputs))],
            Self::Load(variables) => [Vec::new(), variables.clone()],
            Self::Store(variables) => [variables.clone(), Vec::new()],
            Self::Host { inputs, outputs, .. } | Self::Collective { inputs, outputs, .. } => [of(inputs), of(outputs)],
            Self::Fetch { from, to } => [vec![*from], of([to])],
            Self::Evict { from, to } => [of([from]), vec![*to]],
            Self::If { condition, .. } => [of([condition]), Vec::new()],
            Self::Unchanged { operands, .. } => [of(operands.iter().map(|(_, operand)| operand)), Vec::new()],
            Self::Repeat { .. } | Self::Serial(_) => Default::default(),
        }
    }
}

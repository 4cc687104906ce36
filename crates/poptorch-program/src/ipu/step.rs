//! The steps of a tile program, and its control flow.

use std::sync::Arc;

use poptorch_primitive::Function;

use super::Work;
use crate::{Operand, VariableId};

/// One thing that all tiles do together.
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
        Self { label: label.into(), op: op.into(), action, flops: None }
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
            Self::Compute(_) | Self::Load(_) | Self::Store(_) | Self::Host { .. } => Vec::new(),
        }
    }
}

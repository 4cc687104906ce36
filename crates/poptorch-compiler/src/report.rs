//! What a session tells about its work.

use std::time::Duration;

use poptorch_program::ComputeSet;

use crate::{Outputs, TensorType};

/// What [`Session::evaluate`](crate::Session::evaluate) gives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The model's loss on the batch; over several micro-batches, the mean of theirs.
    pub loss: f64,
    /// The model's outputs.
    pub outputs: Outputs,
}

/// The cost of one compiled program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prepared {
    /// How long it took to compile, from the model's graph to bound kernels.
    pub compile_time: Duration,
    /// All the memory that one step uses: weights, optimizer state, constants, scratch, and one micro-batch's inputs
    /// and outputs.
    pub peak_bytes: usize,
    /// The name and type of each output, with the chunks of all its micro-batches joined.
    pub outputs: Vec<(String, TensorType)>,
}

/// One pass over data in a step: a primitive, with whatever was fused into it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpProfile {
    /// The layer that it came from.
    pub label: String,
    /// The kind of work, such as `matmul`.
    pub primitive: &'static str,
    /// The types of what it reads.
    pub inputs: Vec<TensorType>,
    /// The types of what it writes.
    pub outputs: Vec<TensorType>,
    /// The number of pieces into which it is cut for the threads.
    pub blocks: usize,
    /// The time from its start to the end of its last piece.
    pub time: Duration,
}

impl OpProfile {
    pub(crate) fn of_segments(time: Duration) -> Self {
        let (label, inputs, outputs) = ("before the last segment".into(), Vec::new(), Vec::new());
        Self { label, primitive: "segments", inputs, outputs, blocks: 1, time }
    }

    pub(crate) fn new(set: &ComputeSet, time: Duration) -> Self {
        let computation = set.computation();
        Self {
            label: set.label().into(),
            primitive: computation.primitive().name(),
            inputs: computation.inputs().to_vec(),
            outputs: computation.outputs().to_vec(),
            blocks: set.blocks(),
            time,
        }
    }
}

//! What a session tells about its work.

use std::collections::HashSet;
use std::time::Duration;

use poptorch_primitive::Primitive;
use poptorch_program::ipu::cost::useful_flops;
use poptorch_program::{ComputeSet, Operand, Program, VariableId};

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
    /// The floating-point operations that it asks for in the whole step. A multiply-accumulate is two.
    pub flops: u64,
    /// The bytes that it has to read and write in the whole step. What a chain hands on in the cache does not count.
    pub bytes: u64,
    /// How often the step runs it.
    pub runs: usize,
    /// The time from its start to the end of its last piece.
    pub time: Duration,
}

impl OpProfile {
    pub(crate) fn of_segments(time: Duration) -> Self {
        let (label, inputs, outputs) = ("before the last segment".into(), Vec::new(), Vec::new());
        Self { label, primitive: "segments", inputs, outputs, blocks: 1, flops: 0, bytes: 0, runs: 1, time }
    }

    /// The ops of a `program` that a step `runs` so many times.
    pub(crate) fn untimed(program: &Program, runs: usize) -> impl Iterator<Item = Self> {
        let locals = program.chains().flat_map(|(_, chain)| chain.locals().map(|(variable, _)| variable));
        let locals: HashSet<_> = locals.collect();
        program.sets().iter().map(move |set| Self::new(set, bytes_moved(program, set, &locals), runs))
    }

    fn new(set: &ComputeSet, bytes: u64, runs: usize) -> Self {
        let computation = set.computation();
        Self {
            label: set.label().into(),
            primitive: computation.primitive().name(),
            inputs: computation.inputs().to_vec(),
            outputs: computation.outputs().to_vec(),
            blocks: set.blocks(),
            flops: useful_flops(computation).saturating_mul(runs as u64),
            bytes: bytes.saturating_mul(runs as u64),
            runs,
            time: Duration::ZERO,
        }
    }
}

fn bytes_moved(program: &Program, set: &ComputeSet, locals: &HashSet<VariableId>) -> u64 {
    let distinct = |operand: &Operand| {
        let axes = operand.layout.shape().iter().zip(operand.layout.strides());
        let viewed = axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
        viewed.fold(1, usize::saturating_mul).min(program.variable(operand.variable).ty.shape.elements())
    };
    // A gather reads only what it picks.
    let most = match set.computation().primitive() {
        Primitive::Gather(_) | Primitive::GatherElements(_) => set.outputs().iter().map(distinct).sum(),
        _ => usize::MAX,
    };
    let stored = set.operands().iter().filter(|operand| !locals.contains(&operand.variable));
    stored.map(|it| (distinct(it).min(most) * program.variable(it.variable).ty.dtype.size()) as u64).sum()
}

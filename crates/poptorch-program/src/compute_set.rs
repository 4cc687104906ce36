use poptorch_primitive::{AxisKind, Computation, Layout, Region};
use poptorch_tensor::Shape;

use crate::{Cut, Partition, VariableId};

/// A tensor that a compute set reads or writes: a view of a variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operand {
    /// Where the elements are stored.
    pub variable: VariableId,
    /// Where each lies in the variable.
    pub layout: Layout,
}

impl Operand {
    /// The elements of `variable` that `layout` picks.
    pub fn new(variable: VariableId, layout: Layout) -> Self {
        Self { variable, layout }
    }
}

/// One computation, cut into blocks that do not depend on each other.
///
/// If the partition cuts reduced axes, the one output holds [`partials`](Self::partials) results one after another,
/// for a later set to combine.
#[derive(Clone, Debug, PartialEq)]
pub struct ComputeSet {
    label: String,
    computation: Computation,
    operands: Vec<Operand>,
    partition: Partition,
}

/// One piece of a [`ComputeSet`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its part of the iteration space.
    pub region: Region,
    /// The number of elements to add to every position in the outputs, which selects the block's partial result.
    pub output_shift: usize,
}

impl ComputeSet {
    /// A set whose `operands` are the inputs, then the outputs. It is checked when the program is finished.
    pub fn new(
        label: impl Into<String>,
        computation: Computation,
        operands: Vec<Operand>,
        partition: Partition,
    ) -> Self {
        Self { label: label.into(), computation, operands, partition }
    }

    /// The layer that it came from, for messages and profiles.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The work to be done.
    pub fn computation(&self) -> &Computation {
        &self.computation
    }

    /// The inputs, then the outputs.
    pub fn operands(&self) -> &[Operand] {
        &self.operands
    }

    /// The operands that are read.
    pub fn inputs(&self) -> &[Operand] {
        &self.operands[..self.computation.inputs().len()]
    }

    /// The operands that are written.
    pub fn outputs(&self) -> &[Operand] {
        &self.operands[self.computation.inputs().len()..]
    }

    /// How the iteration space is cut.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.partition.blocks()
    }

    /// A shape that no block exceeds.
    pub fn largest_block(&self) -> Shape {
        self.partition.cuts().iter().map(Cut::longest).collect()
    }

    /// The number of partial results: 1 unless a reduced axis is cut.
    pub fn partials(&self) -> usize {
        let cuts = self.partition.cuts().iter().zip(self.computation.space());
        cuts.filter(|(_, axis)| axis.kind == AxisKind::Reduced).map(|(cut, _)| cut.parts()).product()
    }

    /// Block `number`, which must be below [`blocks`](Self::blocks).
    pub fn block(&self, number: usize) -> Block {
        let (mut partial, mut weight) = (0, 1);
        let region = self.partition.block(number, |axis, part| {
            if self.computation.space()[axis].kind == AxisKind::Reduced {
                partial += part * weight;
                weight *= self.partition.cuts()[axis].parts();
            }
        });
        Block { region, output_shift: partial * self.computation.outputs().first().map_or(0, |ty| ty.shape.elements()) }
    }
}

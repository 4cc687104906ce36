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
    /// The blocks, if they are not the partition's.
    overlapping: Option<Vec<Region>>,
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
        Self { label: label.into(), computation, operands, partition, overlapping: None }
    }

    /// The same work in these `blocks`, which may overlap, as each computes all that one block of a later set reads.
    ///
    /// It must be in a [`Chain`](crate::Chain), outside which nothing uses its outputs.
    pub fn overlapping(self, blocks: Vec<Region>) -> Self {
        let whole = Partition::new(self.computation.space().iter().map(|axis| Cut::whole(axis.size)));
        Self { partition: whole, overlapping: Some(blocks), ..self }
    }

    pub(crate) fn overlapping_blocks(&self) -> Option<&[Region]> {
        self.overlapping.as_deref()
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
        self.overlapping.as_ref().map_or_else(|| self.partition.blocks(), Vec::len)
    }

    /// A shape that no block exceeds.
    pub fn largest_block(&self) -> Shape {
        let longest = |(axis, cut): (usize, &Cut)| match &self.overlapping {
            Some(blocks) => blocks.iter().map(|block| block[axis].len()).max().unwrap_or(0),
            None => cut.longest(),
        };
        self.partition.cuts().iter().enumerate().map(longest).collect()
    }

    /// The number of partial results: 1 unless a reduced axis is cut.
    pub fn partials(&self) -> usize {
        let cuts = self.partition.cuts().iter().zip(self.computation.space());
        cuts.filter(|(_, axis)| axis.kind == AxisKind::Reduced).map(|(cut, _)| cut.parts()).product()
    }

    /// Block `number`, which must be below [`blocks`](Self::blocks).
    pub fn block(&self, number: usize) -> Block {
        if let Some(blocks) = &self.overlapping {
            return Block { region: blocks[number].clone(), output_shift: 0 };
        }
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

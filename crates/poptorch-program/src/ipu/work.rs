//! What tiles do in one compute step.

use poptorch_primitive::{AxisKind, Computation, Function, Region};

use super::Grid;
use crate::Operand;

/// Vertices that run in one [compute step](super::Action::Compute).
///
/// A vertex touches only its own tile's memory. An operand whose elements are all on that tile is used where it is.
/// Any other gets a buffer there for the length of the step, with room for its distinct elements: an input's is filled
/// by the exchange before the step, and an output's emptied by the one after. Every vertex sees the values from before
/// the step.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "nearly all work is of the larger kind")]
pub enum Work {
    /// One vertex for each block of a primitive.
    Blocks(Blocks),
    /// One vertex of the user's own.
    Vertex(Vertex),
}

/// A primitive, cut into blocks that belong to tiles.
///
/// If reduced axes are cut, the one output holds a partial result for each choice of their parts, in row-major order,
/// each as many elements further on as the output has. A contraction's epilogue is applied to each.
///
/// An `f32` operand may be kept in a 16-bit variable: the vertex widens it as it loads, and rounds it as it stores.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Blocks {
    /// The work to be done.
    pub computation: Computation,
    /// The inputs, then the outputs.
    pub operands: Vec<Operand>,
    /// How the iteration space is cut. Positions in no block are not computed.
    pub grid: Grid,
    /// The kind of vertex, which changes what it costs but not what it gives.
    pub method: Method,
}

/// The kind of vertex that runs a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// Loops on the vector unit.
    #[default]
    Vector,
    /// An identity map that the exchange itself does: its input arrives in the output, and needs no buffer.
    Copy,
    /// A product on the matrix unit, which holds the right operand and streams the left one through.
    Amp,
    /// The same, with the operands' roles swapped.
    AmpSwapped,
}

impl Blocks {
    /// `computation` on `operands`, cut by `grid`, on the vector unit.
    pub fn new(computation: Computation, operands: Vec<Operand>, grid: Grid) -> Self {
        Self { computation, operands, grid, method: Method::default() }
    }

    /// The same, run by another kind of vertex.
    pub fn with_method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// The operands that are read.
    pub fn inputs(&self) -> &[Operand] {
        &self.operands[..self.computation.inputs().len().min(self.operands.len())]
    }

    /// The operands that are written.
    pub fn outputs(&self) -> &[Operand] {
        &self.operands[self.inputs().len()..]
    }

    /// The number of partial results: 1 unless a reduced axis is cut.
    pub fn partials(&self) -> usize {
        let splits = self.grid.splits().iter().zip(self.computation.space());
        splits.filter(|(_, axis)| axis.kind == AxisKind::Reduced).map(|(split, _)| split.count()).product()
    }

    /// The number of elements to add to every position in the output of the grid's block `number`.
    pub fn output_shift(&self, mut number: usize) -> usize {
        let (mut partial, mut weight) = (0, 1);
        for (split, axis) in self.grid.splits().iter().zip(self.computation.space()).rev() {
            if axis.kind == AxisKind::Reduced {
                partial += number % split.count() * weight;
                weight *= split.count();
            }
            number /= split.count();
        }
        partial * self.computation.outputs()[0].shape.elements()
    }

    /// The part of an operand that `block` touches, with each broadcast axis cut down to one position.
    pub fn distinct_region(&self, operand: usize, block: &Region) -> Region {
        let mut region = self.computation.region(operand, block);
        for (positions, &stride) in region.iter_mut().zip(self.operands[operand].layout.strides()) {
            if stride == 0 {
                *positions = 0..positions.len().min(1);
            }
        }
        region
    }
}

/// A function on one tile. It gets its fields as row-major tensors, in the order in which they were connected.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vertex {
    /// The name of its code. Vertices of one name on one tile share that code.
    pub name: String,
    /// What it computes.
    pub function: Function,
    /// Where it runs.
    pub tile: usize,
    /// The fields that it reads, by name. A list is a run of fields of one name.
    pub inputs: Vec<(String, Operand)>,
    /// The fields that it fills.
    pub outputs: Vec<(String, Operand)>,
    /// Its author's estimate of the time that it takes.
    pub cycles: u64,
}

impl Vertex {
    /// A vertex with no fields yet, estimated at one cycle.
    pub fn new(name: impl Into<String>, function: Function, tile: usize) -> Self {
        Self { name: name.into(), function, tile, inputs: Vec::new(), outputs: Vec::new(), cycles: 1 }
    }

    /// Connects a field that it reads.
    pub fn input(mut self, field: impl Into<String>, operand: Operand) -> Self {
        self.inputs.push((field.into(), operand));
        self
    }

    /// Connects a field that it fills.
    pub fn output(mut self, field: impl Into<String>, operand: Operand) -> Self {
        self.outputs.push((field.into(), operand));
        self
    }

    /// The same, estimated at this many cycles.
    pub fn with_cycles(self, cycles: u64) -> Self {
        Self { cycles, ..self }
    }
}

impl Work {
    /// The operands that it reads.
    pub fn inputs(&self) -> Vec<&Operand> {
        match self {
            Self::Blocks(blocks) => blocks.inputs().iter().collect(),
            Self::Vertex(vertex) => vertex.inputs.iter().map(|(_, operand)| operand).collect(),
        }
    }

    /// The operands that it writes.
    pub fn outputs(&self) -> Vec<&Operand> {
        match self {
            Self::Blocks(blocks) => blocks.outputs().iter().collect(),
            Self::Vertex(vertex) => vertex.outputs.iter().map(|(_, operand)| operand).collect(),
        }
    }
}

impl From<Blocks> for Work {
    fn from(blocks: Blocks) -> Self {
        Self::Blocks(blocks)
    }
}

impl From<Vertex> for Work {
    fn from(vertex: Vertex) -> Self {
        Self::Vertex(vertex)
    }
}

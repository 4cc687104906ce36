//! The program in the making: its variables, and the copies and fills that every op may need.

use std::cell::Cell;

use poptorch_primitive::{Computation, Expr, Layout, Map, PrimitiveError, Term, View};
use poptorch_program::ipu::{
    Action, Blocks, Grid, Mapping, Method, Split, Step, TileProgramBuilder, TileVariable, Work,
};
use poptorch_program::{Cut, Operand, Storage};
use poptorch_tensor::{DType, Scalar, TensorType};

#[derive(Debug)]
pub(super) struct Emitter {
    pub(super) program: TileProgramBuilder,
    /// The steps so far of the innermost list that is being written.
    pub(super) steps: Vec<Step>,
    /// The tile after the last of the latest linear mapping.
    next_tile: Cell<usize>,
}

impl Emitter {
    pub(super) fn new(program: TileProgramBuilder) -> Self {
        Self { program, steps: Vec::new(), next_tile: Cell::new(0) }
    }

    pub(super) fn variable(&self, operand: &Operand) -> &TileVariable {
        self.program.draft().variable(operand.variable)
    }

    /// The shape of `operand`, with its variable's element type.
    pub(super) fn ty(&self, operand: &Operand) -> TensorType {
        TensorType::new(self.variable(operand).ty.dtype, operand.layout.shape())
    }

    pub(super) fn next_linear(&self, ty: &TensorType) -> Mapping {
        let target = self.program.draft().target();
        let mapping = Mapping::linear(ty, target, self.next_tile.get());
        let used: usize = mapping.pieces().iter().map(Grid::count).sum();
        self.next_tile.set((self.next_tile.get() + used) % target.tiles_per_ipu);
        mapping
    }

    /// The mapping under which a dense tensor has each element where `operand` has it.
    pub(super) fn mapping_of(&self, operand: &Operand) -> Option<Mapping> {
        let variable = self.variable(operand);
        if is_whole(&operand.layout, &variable.ty) {
            return Some(variable.mapping.clone());
        }
        variable.mapping.seen_through(&operand.layout).map(Mapping::new)
    }

    /// A mapping for a copy of `operand`. That of a broadcast would pile the copies on a few tiles.
    pub(super) fn mapping_like(&self, operand: &Operand) -> Mapping {
        let own = operand.layout.is_injective().then(|| self.mapping_of(operand)).flatten();
        own.unwrap_or_else(|| self.next_linear(&self.ty(operand)))
    }

    pub(super) fn scratch_like(&mut self, name: impl Into<String>, operand: &Operand) -> Operand {
        let (ty, mapping) = (self.ty(operand), self.mapping_like(operand));
        self.program.variable(name, Storage::Scratch, ty, mapping)
    }

    /// Emits a compute step, unless there is no work.
    pub(super) fn compute(&mut self, label: &str, op: &str, work: Vec<Work>) {
        if !work.is_empty() {
            self.steps.push(Step::new(label, op, Action::Compute(work)));
        }
    }

    /// Work that copies, on the tiles that keep `to`. Floats of two types are converted.
    pub(super) fn copy(&self, from: &Operand, to: &Operand) -> Result<Vec<Work>, PrimitiveError> {
        let (source, destination) = (self.variable(from).ty.dtype, self.variable(to).ty.dtype);
        let (dtype, method) = if source == destination { (source, Method::Copy) } else { (DType::F32, Method::Vector) };
        self.map(&Expr::identity(dtype), &[from, to], method)
    }

    /// Work that fills `to` with zeros.
    pub(super) fn zero(&self, to: &Operand) -> Result<Vec<Work>, PrimitiveError> {
        let zero = Expr::new(&[], &[Term::constant(self.variable(to).ty.dtype, Scalar::Int(0))])?;
        self.map(&zero, &[to], Method::Vector)
    }

    /// Work that runs `expr` where the last of `operands`, its output, is kept.
    pub(super) fn map(&self, expr: &Expr, operands: &[&Operand], method: Method) -> Result<Vec<Work>, PrimitiveError> {
        let output = operands[operands.len() - 1];
        let shape = output.layout.shape();
        let types = expr.args().iter().zip(operands).map(|(&dtype, x)| TensorType::new(dtype, x.layout.shape()));
        Computation::new(Map::new(shape, expr.clone()).into(), types.collect())?;
        if shape.contains(&0) {
            return Ok(Vec::new());
        }
        let blocks = |grid: &Grid| {
            let shape = grid.shape();
            let reshaped =
                |x: &&Operand| Some(Operand::new(x.variable, View::Reshape(shape.clone()).apply(&x.layout)?));
            let operands = operands.iter().map(reshaped).collect::<Option<_>>()?;
            let types = expr.args().iter().map(|&dtype| TensorType::new(dtype, &shape)).collect();
            let computation = Computation::new(Map::new(&shape, expr.clone()).into(), types).ok()?;
            Some(Blocks::new(computation, operands, grid.clone()).with_method(method).into())
        };
        let on = |grids: &[Grid]| grids.iter().map(blocks).collect::<Option<Vec<Work>>>();
        let work = (self.mapping_of(output).and_then(|mapping| on(mapping.pieces())))
            .or_else(|| on(&self.variable(output).mapping.seen_through(&output.layout)?))
            .or_else(|| on(&[self.spread(shape)]));
        Ok(work.expect("operands of one shape fit a grid of that shape"))
    }

    /// `shape` cut over the first IPU, outer axes first.
    fn spread(&self, shape: &[usize]) -> Grid {
        let tiles = self.program.draft().target().tiles_of(0);
        let mut left = tiles.len();
        let splits = shape.iter().map(|&size| {
            let cut = Cut::new(size, left, 1);
            left /= cut.parts();
            Split::even(cut, left)
        });
        Grid::new(splits, tiles.clone())
    }
}

/// Whether `layout` is all of a variable of type `ty`, in order, under any shape.
pub(super) fn is_whole(layout: &Layout, ty: &TensorType) -> bool {
    layout.shape().elements() == ty.shape.elements() && layout.is_equivalent(&Layout::row_major(layout.shape()))
}

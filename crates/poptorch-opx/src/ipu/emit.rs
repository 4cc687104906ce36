//! The program in the making: its variables, and the copies and fills that every op may need.

use std::cell::Cell;
use std::ops::Range;

use poptorch_primitive::{Computation, Expr, Layout, Map, PrimitiveError, Term, View};
use poptorch_program::ipu::{
    Action, Blocks, Grid, IpuTarget, Mapping, Method, Split, Step, TileProgramBuilder, TileVariable, Work,
};
use poptorch_program::{Cut, Operand, Storage};
use poptorch_tensor::{DType, Scalar, TensorType};

use crate::LowerError;

#[derive(Debug)]
pub(super) struct Emitter {
    pub(super) program: TileProgramBuilder,
    /// The steps so far of the innermost list that is being written.
    pub(super) steps: Vec<Step>,
    /// The IPU that is being laid out or worked on.
    pub(super) ipu: usize,
    io_tiles: usize,
    /// For each IPU, the tile after the last of the latest linear mapping, and the same among its IO tiles.
    next_tiles: Vec<[Cell<usize>; 2]>,
}

impl Emitter {
    pub(super) fn new(program: TileProgramBuilder, io_tiles: usize) -> Self {
        let next_tiles = vec![Default::default(); IpuTarget::MAX_IPUS];
        Self { program, steps: Vec::new(), ipu: 0, io_tiles, next_tiles }
    }

    pub(super) fn variable(&self, operand: &Operand) -> &TileVariable {
        self.program.draft().variable(operand.variable)
    }

    /// The shape of `operand`, with its variable's element type.
    pub(super) fn ty(&self, operand: &Operand) -> TensorType {
        TensorType::new(self.variable(operand).ty.dtype, operand.layout.shape())
    }

    pub(super) fn next_linear(&self, ty: &TensorType) -> Mapping {
        self.next_on(self.compute_tiles(self.ipu), &self.next_tiles[self.ipu % IpuTarget::MAX_IPUS][0], ty)
    }

    /// A linear mapping for the tensor `name` on the IO tiles of `ipu`.
    pub(super) fn next_on_io_tiles(&self, ipu: usize, name: &str, ty: &TensorType) -> Result<Mapping, LowerError> {
        let first = self.compute_tiles(ipu).end;
        let mapping = || self.next_on(first..first + self.io_tiles, &self.next_tiles[ipu % IpuTarget::MAX_IPUS][1], ty);
        (self.io_tiles > 0).then(mapping).ok_or_else(|| LowerError::NoIoTiles { tensor: name.into() })
    }

    fn next_on(&self, tiles: Range<usize>, next: &Cell<usize>, ty: &TensorType) -> Mapping {
        let mapping = Mapping::linear_on(ty, self.program.draft().target(), tiles.clone(), next.get());
        let used: usize = mapping.pieces().iter().map(Grid::count).sum();
        next.set((next.get() + used) % tiles.len());
        mapping
    }

    fn compute_tiles(&self, ipu: usize) -> Range<usize> {
        let all = self.program.draft().target().tiles_of(ipu);
        all.start..all.end - self.io_tiles
    }

    pub(super) fn is_on_compute_tiles(&self, operand: &Operand, ipu: usize) -> bool {
        self.variable(operand)
            .mapping
            .pieces()
            .iter()
            .all(|piece| self.compute_tiles(ipu).contains(&piece.tiles().start))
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

    /// `shape` cut over the present IPU, outer axes first.
    fn spread(&self, shape: &[usize]) -> Grid {
        let tiles = self.compute_tiles(self.ipu);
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

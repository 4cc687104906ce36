mod accounts;
mod enumerated;
mod report;

use poptorch_primitive::{Computation, Expr, Map, Term};
use poptorch_program::ipu::{Action, Blocks, Grid, IpuTarget, Step, TileProgram, TileProgramBuilder};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{DType, TensorType};

/// A program of `f32` vectors, each on one tile.
struct Vectors(TileProgramBuilder);

impl Vectors {
    fn new(target: IpuTarget) -> Self {
        Self(TileProgramBuilder::new(target).unwrap())
    }

    fn vector(&mut self, name: &str, storage: Storage, length: usize, tile: usize) -> Operand {
        self.0.variable(name, storage, TensorType::new(DType::F32, [length]), Grid::on_tile(&[length], tile).into())
    }

    fn state(&mut self, name: &str, length: usize, tile: usize) -> Operand {
        self.vector(name, Storage::State(name.into()), length, tile)
    }

    fn finish(mut self, steps: Vec<Step>) -> TileProgram {
        self.0.routine("main", steps);
        self.0.finish().unwrap()
    }
}

/// `to = from * from`, on `tile`.
fn square(label: &str, from: &Operand, to: &Operand, tile: usize) -> Step {
    let expr = Expr::new(&[DType::F32], &[Term::arg(0) * Term::arg(0)]).unwrap();
    Step::new(label, "square", Action::Compute(vec![map(expr, from, to, tile).into()]))
}

fn map(expr: Expr, from: &Operand, to: &Operand, tile: usize) -> Blocks {
    let shape = from.layout.shape();
    let computation = Computation::new(Map::new(shape, expr).into(), vec![TensorType::new(DType::F32, shape)]);
    Blocks::new(computation.unwrap(), vec![from.clone(), to.clone()], Grid::on_tile(shape, tile))
}

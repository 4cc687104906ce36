//! The simulator on programs built by hand. Each count is worked out in its test, and is also the profile's.

mod blocks;
mod control;
mod errors;
mod vertices;

use std::sync::Arc;

use poptorch_model::{Profile, Sim};
use poptorch_program::ipu::{Blocks, Grid, IpuTarget, Split, Step, TileProgramBuilder};
use poptorch_program::primitive::{Computation, Expr, Map, Primitive, Term};
use poptorch_program::tensor::{DType, Tensor, TensorType};
use poptorch_program::{Cut, Operand, Storage};

fn builder(tiles: usize) -> TileProgramBuilder {
    TileProgramBuilder::new(IpuTarget::default().with_tiles(tiles)).unwrap()
}

fn floats(shape: &[usize]) -> TensorType {
    TensorType::new(DType::F32, shape)
}

/// `shape` cut into so many `parts` along each axis, on neighbouring tiles in row-major order.
fn grid(shape: &[usize], parts: &[usize]) -> Grid {
    let split = |axis: usize| Split::even(Cut::new(shape[axis], parts[axis], 1), parts[axis + 1..].iter().product());
    Grid::new((0..shape.len()).map(split), 0..parts.iter().product())
}

/// A variable of `f32` that is laid out as `grid`.
fn declare(program: &mut TileProgramBuilder, name: &str, storage: fn(String) -> Storage, grid: Grid) -> Operand {
    program.variable(name, storage(name.into()), floats(&grid.shape()), grid.into())
}

fn scratch(_: String) -> Storage {
    Storage::Scratch
}

/// `primitive` on operands of `f32`, of which the last is the output.
fn blocks(primitive: impl Into<Primitive>, operands: &[&Operand], grid: Grid) -> Blocks {
    let inputs = operands[..operands.len() - 1].iter().map(|input| floats(input.shape())).collect();
    Blocks::new(Computation::new(primitive.into(), inputs).unwrap(), operands.iter().copied().cloned().collect(), grid)
}

fn map(result: Term, operands: &[&Operand], grid: Grid) -> Step {
    let expr = Expr::new(&vec![DType::F32; operands.len() - 1], &[result]).unwrap();
    Step::compute("map", [blocks(Map::new(grid.shape(), expr), operands, grid)])
}

fn load(mut program: TileProgramBuilder, steps: Vec<Step>) -> Sim {
    program.routine("main", steps);
    Sim::new(Arc::new(program.finish().unwrap())).unwrap()
}

fn write(sim: &mut Sim, variable: &Operand, values: &[f32]) {
    sim.write(variable.variable, &Tensor::new(variable.shape(), values).unwrap()).unwrap();
}

fn read(sim: &Sim, variable: &Operand) -> Vec<f32> {
    sim.read(variable.variable).unwrap().cast(DType::F32).unwrap().values().unwrap().to_vec()
}

#[track_caller]
fn assert_counts(sim: &Sim, exchange_bytes: u64, data_bytes: &[u64]) {
    let (counts, profile) = (sim.counts(), Profile::new(sim.program()));
    assert_eq!((counts.exchange_bytes, &counts.data_bytes[..]), (exchange_bytes, data_bytes), "the simulator");
    assert_eq!((profile.exchange_bytes(), profile.data_bytes()), (exchange_bytes, data_bytes), "the profile");
}

#[test]
fn it_can_move_between_threads() {
    let mut program = builder(1);
    let w = declare(&mut program, "w", Storage::State, grid(&[1], &[1]));
    let mut sim = load(program, vec![map(Term::arg(0) + 1.0, &[&w, &w], grid(&[1], &[1]))]);
    write(&mut sim, &w, &[1.0]);
    let sim = std::thread::spawn(move || sim.run(0).map(|()| sim)).join().unwrap().unwrap();
    assert_eq!(read(&sim, &w), [2.0]);
}

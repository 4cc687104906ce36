//! Tile programs that are built by hand: their mappings, their checks and their text.

mod helpers;
mod placement;
mod text;
mod verify;

use std::fmt::Debug;

use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, IpuTarget, TileError, TileProgramBuilder};
use poptorch_program::primitive::{Computation, Expr, Map};
use poptorch_program::tensor::{DType, TensorType};

fn builder() -> TileProgramBuilder {
    TileProgramBuilder::new(IpuTarget::default().with_tiles(4)).unwrap()
}

fn floats(shape: &[usize]) -> TensorType {
    TensorType::new(DType::F32, shape)
}

/// Copies `f32` by a map on tile 0.
fn identity(from: &Operand, to: &Operand) -> Blocks {
    let map = Map::new(from.shape(), Expr::identity(DType::F32));
    let computation = Computation::new(map.into(), vec![floats(from.shape())]).unwrap();
    Blocks::new(computation, vec![from.clone(), to.clone()], Grid::on_tile(from.shape(), 0))
}

#[track_caller]
fn assert_says<T: Debug>(result: Result<T, TileError>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

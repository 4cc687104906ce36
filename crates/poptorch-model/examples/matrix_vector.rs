//! A matrix-vector product with vertices of its own: built by hand, simulated, checked and profiled.
//!
//! The tiles form a grid. Each keeps one block of the matrix and multiplies it by its part of the vector, and the
//! first tile of each row of the grid adds up that row's partial sums.

use std::error::Error;
use std::sync::Arc;

use poptorch_model::{Profile, Sim};
use poptorch_program::ipu::helpers::create_tile_mapping;
use poptorch_program::ipu::{Action, Codelet, Field, IpuTarget, Step, TileError, TileProgram, TileProgramBuilder};
use poptorch_program::tensor::{DType, Tensor, TensorType};
use poptorch_program::{Storage, VariableId};

const ROWS: usize = 96;
const COLUMNS: usize = 256;
const GRID_ROWS: usize = 4;
const GRID_COLUMNS: usize = 4;
const TILES: usize = GRID_ROWS * GRID_COLUMNS;
const HEIGHT: usize = ROWS / GRID_ROWS;
const WIDTH: usize = COLUMNS / GRID_COLUMNS;

fn main() -> Result<(), Box<dyn Error>> {
    let (program, [matrix_id, x_id, y_id]) = build()?;
    let matrix: Vec<_> = (0..ROWS * COLUMNS).map(|at| (at % 11) as f32 - 5.0).collect();
    let x: Vec<_> = (0..COLUMNS).map(|at| (at % 7) as f32).collect();

    let mut sim = Sim::new(Arc::new(program))?;
    sim.write(matrix_id, &Tensor::new([ROWS, COLUMNS], &matrix)?)?;
    sim.write(x_id, &Tensor::new([COLUMNS], &x)?)?;
    sim.run(0)?;

    let mut expected = [0.0; ROWS];
    for (at, weight) in matrix.iter().enumerate() {
        expected[at / COLUMNS] += weight * x[at % COLUMNS];
    }
    assert_eq!(sim.read(y_id)?.values::<f32>()?, expected);

    // Each part of `x` goes to the grid's other rows, and each partial sum to the first column.
    let exchanged = 4 * ((GRID_ROWS - 1) * COLUMNS + (GRID_COLUMNS - 1) * ROWS) as u64;
    let profile = Profile::new(sim.program());
    assert_eq!((sim.counts().exchange_bytes, profile.exchange_bytes()), (exchanged, exchanged));
    assert_eq!(sim.counts().data_bytes, profile.data_bytes());
    println!("{profile}");
    Ok(())
}

/// The program, and its matrix, vector and result.
fn build() -> Result<(TileProgram, [VariableId; 3]), TileError> {
    let multiply = Codelet::new("multiply", |fields| {
        let (block, x) = (fields.input::<f32>("block")?, fields.input::<f32>("x")?);
        for (sum, row) in fields.output::<f32>("sums")?.iter_mut().zip(block.chunks(x.len())) {
            *sum = row.iter().zip(x).map(|(weight, x)| weight * x).sum();
        }
        Ok(())
    });
    let add_up = Codelet::new("add_up", |fields| {
        let parts = fields.input_list::<f32>("parts")?;
        for (row, total) in fields.output::<f32>("totals")?.iter_mut().enumerate() {
            *total = parts.iter().map(|part| part[row]).sum();
        }
        Ok(())
    });

    let floats = |shape: &[usize]| TensorType::new(DType::F32, shape);
    let mut program = TileProgramBuilder::new(IpuTarget::default().with_tiles(TILES))?;
    let matrix = program.unmapped("matrix", Storage::State("matrix".into()), floats(&[ROWS, COLUMNS]));
    let x = program.unmapped("x", Storage::Input("x".into()), floats(&[COLUMNS]));
    let partials = program.unmapped("partials", Storage::Scratch, floats(&[GRID_COLUMNS, ROWS]));
    let y = program.unmapped("y", Storage::Output("y".into()), floats(&[ROWS]));
    program.map_intervals(&x, &create_tile_mapping(COLUMNS, GRID_COLUMNS, TILES, 0)?)?;

    let (mut products, mut totals) = (Vec::new(), Vec::new());
    for grid_row in 0..GRID_ROWS {
        let (rows, mut parts) = (grid_row * HEIGHT..(grid_row + 1) * HEIGHT, Vec::new());
        for grid_column in 0..GRID_COLUMNS {
            let (columns, tile) =
                (grid_column * WIDTH..(grid_column + 1) * WIDTH, grid_row * GRID_COLUMNS + grid_column);
            let block = matrix.slice(0, rows.clone())?.slice(1, columns.clone())?;
            let sums = partials.at(0, grid_column)?.slice(0, rows.clone())?;
            program.map_to_tile(&block, tile)?;
            program.map_to_tile(&sums, tile)?;
            parts.push(sums.clone());
            let fields =
                [Field::input("block", block), Field::input("x", x.slice(0, columns)?), Field::output("sums", sums)];
            products.push(multiply.connect(tile, fields)?.with_cycles((HEIGHT * WIDTH) as u64));
        }
        let (tile, result) = (program.tile_of(&parts[0])?, y.slice(0, rows)?);
        program.map_to_tile(&result, tile)?;
        let fields = [Field::input_list("parts", parts), Field::output("totals", result)];
        totals.push(add_up.connect(tile, fields)?.with_cycles((HEIGHT * GRID_COLUMNS) as u64));
    }

    let steps = vec![
        Step::new("x", "load", Action::Load(vec![x.variable])),
        Step::compute("multiply", products),
        Step::compute("add up", totals),
        Step::new("y", "store", Action::Store(vec![y.variable])),
    ];
    program.routine("main", steps);
    Ok((program.finish()?, [matrix.variable, x.variable, y.variable]))
}

#[test]
fn it_agrees_with_a_plain_loop_and_with_its_profile() {
    main().unwrap();
}

//! Primitives, cut into blocks.

use poptorch_program::Storage::{Input, Output, State};
use poptorch_program::ipu::{Grid, Step};
use poptorch_program::primitive::{Contraction, Conv, Expr, Product, Reduce, Reduction, Span, Term, View, Window};
use poptorch_program::tensor::{DType, Tensor, TensorType};

use crate::{assert_counts, blocks, builder, declare, grid, load, map, read, scratch, write};

#[test]
fn only_what_lies_on_another_tile_is_exchanged() {
    // `x` and `y` each have 16 bytes on tiles 0 and 1.
    for (case, work, exchanged, peaks) in [
        ("where the data is", grid(&[8], &[2]), 0, [32, 32, 0]),
        ("half is here", Grid::on_tile(&[8], 0), 16 + 16, [32 + 64, 32, 0]),
        ("nothing is here", Grid::on_tile(&[8], 2), 32 + 32, [32, 32, 64]),
        ("swapped", grid(&[8], &[2]).rotated(1), 32 + 32, [32 + 32, 32 + 32, 0]),
    ] {
        println!("{case}");
        let mut program = builder(3);
        let x = declare(&mut program, "x", Input, grid(&[8], &[2]));
        let y = declare(&mut program, "y", Output, grid(&[8], &[2]));
        let mut sim = load(program, vec![map(Term::arg(0) * 2.0, &[&x, &y], work)]);
        write(&mut sim, &x, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        sim.run(0).unwrap();
        assert_eq!(read(&sim, &y), [2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0, 16.0]);
        assert_counts(&sim, exchanged, &peaks);
    }
}

#[test]
fn a_broadcast_element_travels_once_to_each_vertex() {
    let mut program = builder(2);
    let bias = declare(&mut program, "bias", Input, Grid::on_tile(&[2], 0));
    let y = declare(&mut program, "y", Output, grid(&[4, 2], &[2, 1]));
    let repeated = bias.view(&View::Broadcast([4, 2].into())).unwrap();
    let mut sim = load(program, vec![map(Term::arg(0) + 1.0, &[&repeated, &y], grid(&[4, 2], &[2, 1]))]);
    write(&mut sim, &bias, &[1.0, 2.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [2.0, 3.0].repeat(4));
    assert_counts(&sim, 8, &[8 + 16, 16 + 8]);
}

#[test]
fn a_copy_needs_no_buffer() {
    let mut program = builder(2);
    let x = declare(&mut program, "x", Input, grid(&[2, 4], &[2, 1]));
    let y = declare(&mut program, "y", Output, grid(&[4, 2], &[2, 1]));
    let transpose = program.copy("transpose", &x.view(&View::Transpose(vec![1, 0])).unwrap(), &y).unwrap();
    let mut sim = load(program, vec![transpose]);
    write(&mut sim, &x, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]);
    // The elements 2, 3, 4 and 5 change tiles.
    assert_counts(&sim, 16, &[32, 32]);
}

#[test]
fn every_vertex_sees_the_values_from_before_the_step() {
    let mut program = builder(2);
    let w = declare(&mut program, "w", State, grid(&[4], &[2]));
    let reversed = w.view(&View::Slice(vec![Span::new(3, 4, -1)])).unwrap();
    let mut sim = load(program, vec![map(Term::arg(0) * 10.0, &[&reversed, &w], grid(&[4], &[2]))]);
    write(&mut sim, &w, &[1.0, 2.0, 3.0, 4.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &w), [40.0, 30.0, 20.0, 10.0]);
    assert_counts(&sim, 16, &[16, 16]);
}

#[test]
fn a_cut_sum_gives_partial_results_each_through_the_epilogue() {
    let mut program = builder(2);
    let a = declare(&mut program, "a", Input, grid(&[1, 4], &[1, 2]));
    let b = declare(&mut program, "b", Input, grid(&[4, 2], &[2, 1]));
    let partials = declare(&mut program, "partials", scratch, grid(&[2, 2], &[2, 1]));
    let y = declare(&mut program, "y", Output, Grid::on_tile(&[1, 2], 0));
    let plus_100 = Contraction::new(Product::Matmul, Expr::new(&[DType::F32], &[Term::arg(0) + 100.0]).unwrap());
    let product = blocks(plus_100, &[&a, &b, &partials.slice(0, 0..1).unwrap()], grid(&[1, 2, 4], &[1, 1, 2]));
    let sum = Reduce::new(Reduction::Sum, &[0], Expr::identity(DType::F32));
    let sum = blocks(sum, &[&partials, &y], Grid::on_tile(&[2, 2], 0));
    let mut sim = load(program, vec![Step::compute("product", [product]), Step::compute("sum", [sum])]);
    write(&mut sim, &a, &[1.0, 2.0, 3.0, 4.0]);
    write(&mut sim, &b, &[1.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 2.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [210.0, 210.0]);
    // Each tile has 8 + 16 + 8 bytes. Tile 0 also has `y`, and a buffer for all the partial sums.
    assert_counts(&sim, 8, &[32 + 8 + 16, 32]);
}

#[test]
fn a_convolution_fetches_its_halo() {
    let mut program = builder(2);
    let halves = || grid(&[1, 1, 6], &[1, 1, 2]);
    let x = declare(&mut program, "x", Input, halves());
    let filter = declare(&mut program, "filter", Input, Grid::on_tile(&[1, 1, 3], 0));
    let y = declare(&mut program, "y", Output, halves());
    let window = Window::new(3, 1, 1, (1, 1));
    let conv = Contraction::new(Product::Conv(Conv::new(vec![window], 1)), Expr::identity(DType::F32));
    let mut sim = load(program, vec![Step::compute("conv", [blocks(conv, &[&x, &filter, &y], halves())])]);
    write(&mut sim, &x, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    write(&mut sim, &filter, &[100.0, 10.0, 1.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [12.0, 123.0, 234.0, 345.0, 456.0, 560.0]);
    // One element of `x` goes each way into a buffer of four, and the filter goes to tile 1.
    assert_counts(&sim, 4 + 4 + 12, &[36 + 16, 24 + 16 + 12]);
}

#[test]
fn halves_travel_as_halves_and_are_rounded_once() {
    // The sums are exact in `f32`. The first two are ties, and the third lies just above one.
    for (dtype, top) in [(DType::F16, 2048.0), (DType::BF16, 256.0)] {
        let (mut program, ty) = (builder(2), TensorType::new(dtype, [3]));
        let x = program.variable("x", Input("x".into()), ty.clone(), Grid::on_tile(&[3], 0).into());
        let y = program.variable("y", Output("y".into()), ty, Grid::on_tile(&[3], 0).into());
        let mut sim = load(program, vec![map(Term::arg(0) + top + 1.0, &[&x, &y], Grid::on_tile(&[3], 1))]);
        sim.write(x.variable, &Tensor::new([3], &[0.0, 2.0, 0.000_244_140_63_f32]).unwrap().cast(dtype).unwrap())
            .unwrap();
        sim.run(0).unwrap();
        assert_eq!(read(&sim, &y), [0.0, 4.0, 2.0].map(|above| top as f32 + above), "{dtype}");
        assert_counts(&sim, 12, &[12, 12]);
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn subnormals_count_as_zero_as_on_the_cpu() {
    let mut program = builder(1);
    let w = declare(&mut program, "w", State, grid(&[2], &[1]));
    let mut sim = load(program, vec![map(Term::arg(0) * 0.25, &[&w, &w], grid(&[2], &[1]))]);
    write(&mut sim, &w, &[f32::MIN_POSITIVE, 4.0 * f32::MIN_POSITIVE]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &w), [0.0, f32::MIN_POSITIVE]);
    assert!(std::hint::black_box(f32::MIN_POSITIVE) / 4.0 > 0.0, "the thread's own mode is back");
}

#[test]
fn a_program_that_does_not_fit_still_runs() {
    let (mut program, whole) = (builder(1), || grid(&[200_000], &[1]));
    let w = declare(&mut program, "w", State, whole());
    let mut sim = load(program, vec![map(Term::arg(0) + 1.0, &[&w, &w], whole())]);
    assert!(!poptorch_model::Profile::new(sim.program()).fits());
    write(&mut sim, &w, &vec![1.0; 200_000]);
    sim.run(0).unwrap();
    assert!(read(&sim, &w).iter().all(|&value| value == 2.0));
    assert_counts(&sim, 0, &[800_000]);
}

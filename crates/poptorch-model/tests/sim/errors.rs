//! What stops a simulation.

use std::sync::Arc;

use poptorch_model::{Sim, SimError};
use poptorch_program::Storage::{Input, Output, State};
use poptorch_program::ipu::{Action, Blocks, Codelet, Grid, Split, Step};
use poptorch_program::primitive::{Computation, Fault, Gather, Term};
use poptorch_program::tensor::{DType, Tensor, TensorType};

use crate::{builder, declare, floats, grid, load, map, read, scratch, write};

#[test]
fn a_fault_names_its_step_and_leaves_the_simulator_fit_to_run() {
    let (mut program, index_type) = (builder(2), TensorType::new(DType::I32, [1]));
    let table = declare(&mut program, "table", State, grid(&[2], &[2]));
    let index = program.variable("index", Input("index".into()), index_type.clone(), grid(&[1], &[1]).into());
    let y = declare(&mut program, "y", Output, grid(&[1], &[1]));
    let gather = Computation::new(Gather::new(0).into(), vec![floats(&[2]), index_type]).unwrap();
    let gather = Blocks::new(gather, vec![table.clone(), index.clone(), y.clone()], grid(&[1], &[1]));
    let steps = vec![Step::new("index", "load", Action::Load(vec![index.variable])), Step::compute("embed", [gather])];
    let mut sim = load(program, steps);
    write(&mut sim, &table, &[5.0, 6.0]);
    sim.write(index.variable, &Tensor::new([1], &[2_i32]).unwrap()).unwrap();
    assert_eq!(sim.run(0), Err(SimError::Fault { label: "embed".into(), fault: Fault::Index { index: 2, size: 2 } }));
    sim.write(index.variable, &Tensor::new([1], &[1_i32]).unwrap()).unwrap();
    sim.run(0).unwrap();
    assert_eq!((read(&sim, &y), sim.counts().data_bytes), (vec![6.0], vec![12 + 8, 4]));
}

#[test]
fn a_vertex_can_report_a_primitives_fault() {
    let vertex = Codelet::new("divide", |_| Err(Fault::DivisionByZero.into())).connect(0, []).unwrap();
    let fault = SimError::Fault { label: "layer".into(), fault: Fault::DivisionByZero };
    assert_eq!(load(builder(1), vec![Step::compute("layer", [vertex])]).run(0), Err(fault));
}

#[test]
fn one_element_that_was_never_written_is_found() {
    for (case, tile) in [("in place", 0), ("by the exchange", 1)] {
        let mut program = builder(2);
        let w = declare(&mut program, "w", State, grid(&[3], &[1]));
        let t = declare(&mut program, "t", scratch, grid(&[3], &[1]));
        let gapped = Grid::new(Split::listed(3, [(0..1, 0), (2..3, 0)]), 0..1);
        let steps = vec![map(Term::arg(0), &[&w, &t], gapped), map(Term::arg(0), &[&t, &w], Grid::on_tile(&[3], tile))];
        let mut sim = load(program, steps);
        let unwritten = |name: &str| Err(SimError::Unwritten { label: "map".into(), variable: name.into() });
        assert_eq!(sim.run(0), unwritten("w"), "{case}");
        write(&mut sim, &w, &[1.0; 3]);
        assert_eq!(sim.run(0), unwritten("t"), "{case}");
    }
}

#[test]
fn overlapping_writes_that_the_builder_cannot_see_are_found() {
    let mut program = builder(2);
    let w = declare(&mut program, "w", State, grid(&[3, 3], &[1, 1]));
    let idle = Codelet::new("idle", |_| Ok(()));
    // The middle row and the middle column share only the centre.
    let vertices = [0, 1].map(|axis| idle.connect(axis, []).unwrap().output("line", w.at(axis, 1).unwrap()));
    let columns = [0, 1].map(|tile| idle.connect(tile, []).unwrap().output("line", w.at(1, tile).unwrap()));
    program.routine("apart", vec![Step::compute("columns", columns)]);
    let mut sim = load(program, vec![Step::compute("cross", vertices)]);
    assert_eq!(sim.run(0), Ok(()));
    assert_eq!(sim.run(1), Err(SimError::Overlap { label: "cross".into(), variable: "w".into() }));
}

#[test]
fn the_host_is_told_what_it_got_wrong() {
    let mut program = builder(1);
    let x = declare(&mut program, "x", Input, grid(&[1], &[1]));
    let w = declare(&mut program, "w", State, grid(&[1], &[1]));
    let y = declare(&mut program, "y", Output, grid(&[1], &[1]));
    let mut other = builder(1);
    let foreign = (0..9).map(|_| other.unmapped("v", scratch(String::new()), floats(&[1]))).last().unwrap();
    let mut sim = load(program, vec![Step::new("x", "load", Action::Load(vec![x.variable]))]);
    let one = Tensor::new([1], &[1.0_f32]).unwrap();
    for (result, words) in [
        (sim.run(0), "`x` has no value"),
        (sim.run(1), "there is no routine 1"),
        (sim.read(w.variable).map(drop), "`w` has no value"),
        (sim.read(y.variable).map(drop), "`y` has no value"),
        (sim.read(foreign.variable).map(drop), "another program"),
        (sim.write(foreign.variable, &one), "another program"),
        (sim.write(y.variable, &one), "`y` cannot be written"),
        (sim.write(w.variable, &one.reshape([]).unwrap()), "`w` is f32[1] but was given f32[]"),
        (Sim::new(Arc::new(other.draft().clone())).map(drop), "only 0 of its 1 elements are mapped"),
    ] {
        let message = result.expect_err(words).to_string();
        assert!(message.contains(words), "{message}");
    }
}

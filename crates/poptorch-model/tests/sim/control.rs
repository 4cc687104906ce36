//! Lifetimes, streams, loops and branches.

use poptorch_model::SimError;
use poptorch_program::Storage::{Constant, Input, Output, State};
use poptorch_program::ipu::{Action, Grid, Step};
use poptorch_program::primitive::{Function, Term, View};
use poptorch_program::tensor::{DType, Tensor, TensorType};

use crate::{assert_counts, builder, declare, floats, grid, load, map, read, scratch, write};

fn step(action: Action) -> Step {
    Step::new("control", "control", action)
}

fn on(tile: usize) -> Grid {
    Grid::on_tile(&[2], tile)
}

#[test]
fn streamed_variables_and_scratch_come_and_go() {
    let mut program = builder(1);
    let x = declare(&mut program, "x", Input, on(0));
    let [a, b] = ["a", "b"].map(|name| declare(&mut program, name, scratch, on(0)));
    let y = declare(&mut program, "y", Output, on(0));
    let mut steps = vec![step(Action::Load(vec![x.variable]))];
    steps.extend([[&x, &a], [&a, &b], [&b, &y]].map(|operands| map(Term::arg(0) + 1.0, &operands, on(0))));
    steps.push(step(Action::Store(vec![y.variable])));
    let mut sim = load(program, steps);
    write(&mut sim, &x, &[1.0, 2.0]);
    assert_eq!(sim.counts().data_bytes, [0], "the input waits on the host");
    for _ in 0..2 {
        sim.run(0).unwrap();
        assert_eq!(read(&sim, &y), [4.0, 5.0]);
        assert_counts(&sim, 0, &[16]);
    }
    sim.reset_counts();
    assert_eq!(sim.counts().data_bytes, [0]);
}

#[test]
fn routines_share_state_and_counts_add_up() {
    let mut program = builder(2);
    let w = declare(&mut program, "w", State, on(0));
    let c = program.variable("c", Constant(Tensor::new([2], &[1.0_f32, 2.0]).unwrap()), floats(&[2]), on(1).into());
    let t = declare(&mut program, "t", scratch, on(0));
    program.routine(
        "add",
        vec![map(Term::arg(0), &[&c, &t], on(0)), map(Term::arg(0) + Term::arg(1), &[&w, &t, &w], on(0))],
    );
    let mut sim = load(program, vec![map(Term::arg(0) * 10.0, &[&w, &t], on(0)), map(Term::arg(0), &[&t, &w], on(0))]);
    write(&mut sim, &w, &[0.0, 0.0]);
    [0, 1].into_iter().for_each(|routine| sim.run(routine).unwrap());
    assert_counts(&sim, 8, &[24, 8]);
    [1, 0].into_iter().for_each(|routine| sim.run(routine).unwrap());
    assert_eq!((read(&sim, &w), sim.counts().exchange_bytes), (vec![101.0, 202.0], 16));
    sim.reset_counts();
    assert_eq!((sim.counts().exchange_bytes, sim.counts().data_bytes), (0, vec![8, 8]));
}

#[test]
fn a_loop_keeps_what_was_made_before_it() {
    let mut program = builder(2);
    let w = declare(&mut program, "w", State, on(0));
    let [first, sum] = ["first", "sum"].map(|name| declare(&mut program, name, scratch, on(1)));
    let body =
        vec![map(Term::arg(0) + Term::arg(1), &[&w, &first, &sum], on(1)), program.copy("back", &sum, &w).unwrap()];
    let steps = vec![program.copy("keep", &w, &first).unwrap(), step(Action::Repeat { count: 3, body })];
    let mut sim = load(program, steps);
    write(&mut sim, &w, &[1.0, 2.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &w), [4.0, 8.0]);
    assert_counts(&sim, 8 + 3 * 16, &[8, 24]);
}

#[test]
fn what_a_trip_makes_is_not_there_when_the_next_begins() {
    let mut program = builder(2);
    let w = declare(&mut program, "w", State, on(1));
    let late = declare(&mut program, "late", scratch, on(0));
    // The first step's two buffers are tile 0's peak, and `late` would add to it.
    let body = vec![map(Term::arg(0) * 2.0, &[&w, &w], on(0)), program.copy("out", &w, &late).unwrap()];
    let steps = vec![step(Action::Repeat { count: 2, body }), program.copy("back", &late, &w).unwrap()];
    let mut sim = load(program, steps);
    write(&mut sim, &w, &[1.0, 2.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &w), [4.0, 8.0]);
    assert_counts(&sim, 2 * 24 + 8, &[16, 8]);
}

#[test]
fn serial_trips_take_turns_with_memory() {
    let mut program = builder(1);
    let w = declare(&mut program, "w", State, grid(&[3, 2], &[1, 1]));
    let trips = (0..3).map(|row| {
        let (row, t) = (w.at(0, row).unwrap(), declare(&mut program, "t", scratch, on(0)));
        vec![map(Term::arg(0) + 1.0, &[&row, &t], on(0)), map(Term::arg(0) * 2.0, &[&t, &row], on(0))]
    });
    let steps = vec![step(Action::Serial(trips.collect()))];
    let mut sim = load(program, steps);
    write(&mut sim, &w, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &w), [2.0, 4.0, 6.0, 8.0, 10.0, 12.0]);
    assert_counts(&sim, 0, &[24 + 8]);
}

#[test]
fn either_branch_can_make_a_variable() {
    let mut program = builder(2);
    let flag =
        program.variable("flag", Input("flag".into()), TensorType::new(DType::Bool, []), Grid::on_tile(&[], 1).into());
    let w = declare(&mut program, "w", State, on(0));
    let t = declare(&mut program, "t", scratch, on(0));
    let [then, otherwise] = [2.0, 3.0].map(|factor| vec![map(Term::arg(0) * factor, &[&w, &t], on(0))]);
    let steps =
        vec![step(Action::If { condition: flag.clone(), then, otherwise }), map(Term::arg(0), &[&t, &w], on(0))];
    let mut sim = load(program, steps);
    write(&mut sim, &w, &[1.0, 2.0]);
    for (condition, expected) in [(false, [3.0, 6.0]), (true, [6.0, 12.0])] {
        sim.write(flag.variable, &Tensor::from_bools([], &[condition]).unwrap()).unwrap();
        sim.run(0).unwrap();
        assert_eq!(read(&sim, &w), expected);
        assert_counts(&sim, 0, &[16, 1]);
    }
}

#[test]
fn the_host_gets_row_major_tensors_outside_the_exchange() {
    let mut program = builder(2);
    let x = declare(&mut program, "x", Input, grid(&[2, 2], &[2, 1]));
    let y = declare(&mut program, "y", Output, grid(&[4], &[2]));
    let function = Function::new(|inputs, outputs| {
        outputs[0].values_mut::<f32>()?.copy_from_slice(inputs[0].values()?);
        Ok(())
    });
    let inputs = vec![x.view(&View::Transpose(vec![1, 0])).unwrap()];
    let mut sim = load(program, vec![step(Action::Host { function, inputs, outputs: vec![y.clone()] })]);
    write(&mut sim, &x, &[1.0, 2.0, 3.0, 4.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [1.0, 3.0, 2.0, 4.0]);
    assert_counts(&sim, 0, &[16, 16]);
}

#[test]
fn a_watched_operand_must_keep_its_bits() {
    let changed = SimError::Changed { label: "control".into(), operand: "weight".into() };
    for (factor, expected) in [(1.0, Ok(())), (2.0, Err(changed))] {
        let mut program = builder(1);
        let w = declare(&mut program, "w", State, on(0));
        let (operands, body) = (vec![("weight".into(), w.clone())], vec![map(Term::arg(0) * factor, &[&w, &w], on(0))]);
        let mut sim = load(program, vec![step(Action::Unchanged { operands, body })]);
        write(&mut sim, &w, &[0.0, 1.0]);
        assert_eq!(sim.run(0), expected);
    }
}

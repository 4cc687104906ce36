//! Vertices of the user's own.

use poptorch_program::Storage::{Input, Output, State};
use poptorch_program::ipu::{Codelet, Field, Fields, Grid, Step};
use poptorch_program::primitive::{CallError, View};

use crate::{assert_counts, builder, declare, grid, load, read, write};

#[test]
fn fields_are_found_by_name() {
    let mut program = builder(2);
    let x = declare(&mut program, "x", Input, grid(&[2, 2], &[2, 1]));
    let total = declare(&mut program, "total", State, Grid::on_tile(&[2], 0));
    let y = declare(&mut program, "y", Output, Grid::on_tile(&[2], 1));
    let accumulate = Codelet::new("accumulate", |fields| {
        let (total, mut sums) = (fields.output::<f32>("total")?, fields.output_list::<f32>("sums")?);
        for (row, sum) in fields.input_list::<f32>("rows")?.into_iter().zip(&mut sums) {
            total.iter_mut().zip(row).for_each(|(total, value)| *total += value);
            sum[0] = row.iter().sum();
        }
        assert!(fields.input_list::<f32>("none")?.is_empty());
        Ok(())
    });
    let fields = [
        Field::output_list("sums", (0..2).map(|row| y.at(0, row).unwrap())),
        Field::input_list("none", []),
        Field::in_out("total", total.clone()),
        Field::input_list("rows", (0..2).map(|row| x.at(0, row).unwrap())),
    ];
    let vertex = accumulate.connect(1, fields).unwrap();
    assert_eq!(vertex.cycles, 1);
    let mut sim = load(program, vec![Step::compute("step", [vertex])]);
    write(&mut sim, &x, &[1.0, 2.0, 3.0, 4.0]);
    write(&mut sim, &total, &[10.0, 20.0]);
    sim.run(0).unwrap();
    assert_eq!((read(&sim, &total), read(&sim, &y)), (vec![14.0, 26.0], vec![3.0, 7.0]));
    // Row 0 comes to tile 1, and `total` comes and goes.
    assert_counts(&sim, 8 + 8 + 8, &[16, 16 + 24]);
}

#[test]
fn a_broadcast_field_is_spelled_out_after_the_exchange() {
    let mut program = builder(2);
    let x = declare(&mut program, "x", Input, Grid::on_tile(&[2, 1], 0));
    let y = declare(&mut program, "y", Output, Grid::on_tile(&[6], 1));
    let flatten = Codelet::new("flatten", |fields| {
        assert_eq!(fields.input_tensors("x")?[0].shape(), [2, 3]);
        fields.output::<f32>("y")?.copy_from_slice(fields.input("x")?);
        Ok(())
    });
    let fields = [Field::input("x", x.view(&View::Broadcast([2, 3].into())).unwrap()), Field::output("y", y.clone())];
    let mut sim = load(program, vec![Step::compute("step", [flatten.connect(1, fields).unwrap()])]);
    write(&mut sim, &x, &[1.0, 2.0]);
    sim.run(0).unwrap();
    assert_eq!(read(&sim, &y), [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]);
    assert_counts(&sim, 8, &[8, 24 + 8]);
}

#[test]
fn an_output_starts_as_poison() {
    let mut program = builder(1);
    let w = declare(&mut program, "w", State, grid(&[1], &[1]));
    let idle = Codelet::new("idle", |_| Ok(())).connect(0, [Field::output("w", w.clone())]).unwrap();
    let mut sim = load(program, vec![Step::compute("step", [idle])]);
    write(&mut sim, &w, &[1.0]);
    sim.run(0).unwrap();
    assert!(read(&sim, &w)[0].is_nan());
}

#[test]
fn asking_wrongly_for_a_field_names_the_vertex_and_the_field() {
    type Body = fn(&mut Fields) -> Result<(), CallError>;
    let rows: [(Body, _); 5] = [
        (|fields| fields.input::<f32>("z").map(drop), r#"it has no input `z`; connect one, or ask for one of ["xs"]"#),
        (|fields| fields.output::<f32>("xs").map(drop), "it has no output `xs`"),
        (|fields| fields.input::<f32>("xs").map(drop), "field `xs`: it holds 2 tensors"),
        (|fields| fields.output::<i32>("y").map(drop), "field `y`: the tensor holds f32, not i32"),
        (
            |fields| fields.output::<f32>("y").and(fields.output::<f32>("y")).map(drop),
            "field `y`: it was asked for twice",
        ),
    ];
    for (body, words) in rows {
        let mut program = builder(1);
        let w = declare(&mut program, "w", State, grid(&[1], &[1]));
        let fields = [Field::input_list("xs", [w.clone(), w.clone()]), Field::output("y", w.clone())];
        let mut sim =
            load(program, vec![Step::compute("layer", [Codelet::new("mine", body).connect(0, fields).unwrap()])]);
        write(&mut sim, &w, &[1.0]);
        let message = sim.run(0).unwrap_err().to_string();
        assert!(message.starts_with(&format!("`mine` in `layer` failed: {words}")), "{message}");
    }
}

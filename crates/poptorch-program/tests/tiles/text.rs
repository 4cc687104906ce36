//! The text form.

use poptorch_program::Cut;
use poptorch_program::Storage::{Input, Output, State};
use poptorch_program::ipu::{Action, Codelet, Field, Grid, Split, Step};
use poptorch_program::primitive::{Function, View};
use poptorch_program::tensor::{DType, TensorType};

use crate::{builder, floats, identity};

#[test]
fn a_program_prints_its_variables_and_its_steps() {
    let mut program = builder();
    let blocks = Grid::new([Split::even(Cut::new(2, 2, 1), 2), Split::even(Cut::new(4, 2, 2), 1)], 0..4).rotated(1);
    let x = program.variable("x", Input("x".into()), floats(&[2, 4]), blocks.into());
    let y = program.variable("y", Output("y".into()), floats(&[4, 2]), Grid::on_tile(&[4, 2], 3).into());
    let go = program.unmapped("go", State("go".into()), TensorType::new(DType::Bool, [2]));
    (0..2).for_each(|at| program.map_to_tile(&go.at(0, at).unwrap(), 2 - at).unwrap());
    let transposed = x.view(&View::Transpose(vec![1, 0])).unwrap();
    let vertex = Codelet::new("mine", |_| Ok(())).connect(2, [Field::in_out("row", y.at(0, 1).unwrap())]).unwrap();
    let repeat = Action::Repeat { count: 3, body: vec![Step::compute("own", [vertex])] };
    let host =
        Action::Host { function: Function::new(|_, _| Ok(())), inputs: vec![x.clone()], outputs: vec![y.clone()] };
    let serial = Action::Serial(vec![vec![Step::compute("plain", [identity(&transposed, &y)])]]);
    let body = vec![Step::new("a", "loop", repeat), Step::new("b", "loop", serial)];
    let then = vec![Step::new("c", "check", Action::Unchanged { operands: vec![("x".into(), x.clone())], body })];
    let branch = Action::If { condition: go.at(0, 1).unwrap(), then, otherwise: vec![Step::new("d", "call", host)] };
    let steps = vec![
        Step::new("x", "stream", Action::Load(vec![x.variable])),
        program.copy("turn", &transposed, &y).unwrap(),
        Step::new("e", "branch", branch),
        Step::new("y", "stream", Action::Store(vec![y.variable])),
    ];
    program.routine("main", steps);
    let expected = r#"target 1 x ipu2, 4 tiles
%0 "x" = input "x" f32[2,4] as [2/2*2,4/2*1^2] on 0..4 from 1
%1 "y" = output "y" f32[4,2] as [4,2] on 3
%2 "go" = state "go" bool[2] as [2{0..1+2 1..2+1}] on 0..4
routine "main"
  stream "x": load %0
  copy "turn": compute
    copy (%0[4:1,2:4]) -> (%1[4:2,2:1]) over [4,2] on 3
  branch "e": if %2+1[]
    check "c": unchanged x=%0[2:4,4:1]
      loop "a": repeat 3
        vertices "own": compute
          vertex "mine" (row=%1+2[2:1]) -> (row=%1+2[2:1]) on 2 cycles=1
      loop "b": serial
        trip 0
          vertices "plain": compute
            map (f32) a0 (%0[4:1,2:4]) -> (%1[4:2,2:1]) over [4,2] on 0
  otherwise
    call "d": host(%0[2:4,4:1]) -> (%1[4:2,2:1])
  stream "y": store %1
"#;
    assert_eq!(program.finish().unwrap().to_string(), expected);
}

//! What `finish` refuses, and the nearest thing that it accepts.

use std::ops::Range;

use poptorch_program::Storage::{Constant, Input, Output, Scratch, State};
use poptorch_program::ipu::{Action, Blocks, Codelet, Grid, Mapping, Method, Split, Step, TileError, Work};
use poptorch_program::primitive::{
    Call, Computation, Expr, Function, Layout, Primitive, Reduce, Reduction, Softmax, SoftmaxKind, Span, View,
};
use poptorch_program::tensor::{DType, Tensor, TensorType};
use poptorch_program::{Cut, Operand};

use crate::{assert_says, builder, floats, identity};

fn part(size: usize, positions: Range<usize>) -> Split {
    Split::listed(size, [(positions, 0)]).unwrap()
}

fn cut(parts: usize) -> Grid {
    Grid::new([Split::even(Cut::new(4, parts, 1), 1)], 0..4)
}

#[track_caller]
fn judge<T: std::fmt::Debug>(result: Result<T, TileError>, words: &str) {
    if words.is_empty() { drop(result.unwrap()) } else { assert_says(result, words) }
}

#[test]
fn every_element_is_on_one_tile_that_exists() {
    let columns = |positions| Grid::new([Split::whole(2), part(3, positions)], 0..1);
    let flat = |positions| Grid::new([part(6, positions)], 1..2);
    let strided = |stride| Grid::new([Split::even(Cut::new(6, 3, 1), stride)], 0..4);
    for (pieces, words) in [
        (vec![columns(0..1), flat(1..3), flat(4..6)], ""),
        (vec![strided(1000)], ""),
        (vec![columns(0..1), flat(1..3), flat(3..5)], "variable `x`: the pieces of its mapping overlap"),
        (vec![flat(0..6), flat(0..6)], "overlap"),
        (vec![columns(0..2)], "only 4 of its 6 elements"),
        (vec![], "only 0 of its 6 elements"),
        (vec![Grid::on_tile(&[7], 0)], "its mapping cuts [7]"),
        (vec![Grid::on_tile(&[usize::MAX, 9], 0)], "its mapping cuts"),
        (vec![Grid::on_tile(&[6], 4)], "tile 4 but the target's last is 3"),
        (vec![Grid::on_tile(&[6], usize::MAX).rotated(1)], "the target's last is 3"),
        (vec![strided(usize::MAX)], "overflow"),
    ] {
        let mut program = builder();
        program.variable("x", Scratch, floats(&[2, 3]), Mapping::new(pieces));
        judge(program.finish(), words);
    }
}

#[test]
fn a_variable_has_a_possible_type() {
    let one = Constant(Tensor::scalar(DType::F32, 1.0));
    for (storage, shape, words) in [(Scratch, [usize::MAX; 2], "does not fit"), (one, [1, 1], "its value is f32[]")] {
        let mut program = builder();
        program.variable("x", storage, floats(&shape), Grid::on_tile(&shape, 0).into());
        assert_says(program.finish(), words);
    }
}

#[test]
fn huge_variables_take_no_longer() {
    let (mut program, side) = (builder(), 1 << 28);
    let columns = |positions| Grid::new([Split::whole(side), part(side, positions)], 0..1);
    program.variable("x", Scratch, floats(&[side, side]), Mapping::new([columns(0..5), columns(5..side)]));
    program.finish().unwrap();
}

/// Variables of four elements.
struct Variables {
    input: Operand,
    state: Operand,
    scratch: Operand,
    output: Operand,
    half: Operand,
    flags: Operand,
    foreign: Operand,
}

impl Variables {
    fn fill(&self) -> Action {
        copy(&self.state, &self.scratch)
    }

    fn drain(&self) -> Action {
        copy(&self.scratch, &self.state)
    }

    fn flag(&self) -> Operand {
        self.flags.at(0, 2).unwrap()
    }
}

fn copy(from: &Operand, to: &Operand) -> Action {
    Action::Compute(vec![identity(from, to).into()])
}

fn finish(routines: impl FnOnce(Variables) -> Vec<Vec<Action>>) -> Result<(), TileError> {
    let (mut program, mut other) = (builder(), builder());
    let mut declare =
        |name: &str, storage, dtype| program.variable(name, storage, TensorType::new(dtype, [4]), cut(2).into());
    let variables = Variables {
        input: declare("x", Input("x".into()), DType::F32),
        state: declare("w", State("w".into()), DType::F32),
        scratch: declare("t", Scratch, DType::F32),
        output: declare("y", Output("y".into()), DType::F32),
        half: declare("h", State("h".into()), DType::F16),
        flags: declare("flags", State("flags".into()), DType::Bool),
        foreign: (0..9).map(|_| other.unmapped("v", Scratch, floats(&[4]))).last().unwrap(),
    };
    for actions in routines(variables) {
        program.routine("main", actions.into_iter().map(step).collect());
    }
    // A draft can be looked at, however wrong it is.
    assert_eq!(program.draft().lifetimes().len(), 6);
    assert!(program.draft().to_string().contains("routine"));
    program.finish().map(drop)
}

fn step(action: Action) -> Step {
    Step::new("layer", "op", action)
}

fn apply(primitive: impl Into<Primitive>, from: Operand, to: Operand, grid: Grid) -> Work {
    Blocks::new(Computation::new(primitive.into(), vec![floats(&[4])]).unwrap(), vec![from, to], grid).into()
}

fn changed(v: &Variables, change: impl FnOnce(&mut Blocks)) -> Vec<Work> {
    let mut blocks = identity(&v.state, &v.scratch);
    change(&mut blocks);
    vec![blocks.into()]
}

fn writer(tile: usize, operand: Operand) -> Work {
    Codelet::new("mine", |_| Ok(())).connect(tile, []).unwrap().output("out", operand).into()
}

#[test]
fn work_fits_its_operands_and_its_tiles() {
    fn sum(v: Variables, first: usize) -> Vec<Work> {
        let sum = Reduce::new(Reduction::Sum, &[0], Expr::identity(DType::F32));
        vec![apply(sum, v.state, v.scratch.slice(0, first..first + 1).unwrap(), cut(3))]
    }
    fn picked(v: &Variables, start: usize, count: usize, step: isize) -> Operand {
        Operand::new(v.scratch.variable, Layout::row_major(&[4]).slice(&[Span::new(start, count, step)]))
    }
    type Make = fn(Variables) -> Vec<Work>;
    let rows: [(Make, &str); 25] = [
        (|v| changed(&v, |blocks| blocks.method = Method::Copy), ""),
        (|v| changed(&v, |blocks| blocks.operands.clear()), "step `layer`: in its map, there are 0 operands"),
        (|v| changed(&v, |blocks| blocks.grid = Grid::on_tile(&[5], 0)), "the iteration space is [4]"),
        (|v| changed(&v, |blocks| blocks.grid = Grid::on_tile(&[4], 9)), "the grid reaches tile 9"),
        (|v| changed(&v, |blocks| blocks.method = Method::Amp), "no product"),
        (|v| changed(&v, |blocks| blocks.operands[1] = picked(&v, 1, 4, 1)), "operand 1 reaches outside `t`"),
        (|v| changed(&v, |blocks| blocks.operands[1] = picked(&v, 2, 4, -1)), "outside"),
        (|v| changed(&v, |blocks| blocks.operands[1] = picked(&v, 0, 4, isize::MAX)), "outside"),
        (|v| changed(&v, |blocks| blocks.operands[1] = picked(&v, 0, 3, 1)), "must be f32[4] but is f32[3] of `t`"),
        (|v| vec![identity(&v.half, &v.scratch).into()], ""),
        (|v| vec![identity(&v.half, &v.scratch).with_method(Method::Copy).into()], "cannot compute or convert"),
        (|v| vec![identity(&v.flags, &v.scratch).into()], "but is bool[4] of `flags`"),
        (|v| vec![identity(&v.foreign, &v.scratch).into()], "operand 0 is of another program"),
        (|v| vec![identity(&v.state, &v.input).into()], "`x`, which is read-only"),
        (|v| vec![apply(Softmax::new(SoftmaxKind::Plain, 0), v.state, v.scratch, cut(1))], ""),
        (|v| vec![apply(Softmax::new(SoftmaxKind::Plain, 0), v.state, v.scratch, cut(2))], "axis 0 cannot be cut"),
        (
            |v| vec![apply(Call::new("f", "f", &[floats(&[4])]), v.state, v.scratch, Grid::on_tile(&[], 0))],
            "no function",
        ),
        (|v| sum(v, 1), ""),
        (|v| sum(v, 2), "make room for every partial result"),
        (|v| vec![writer(4, v.scratch)], "vertex `mine` reaches tile 4"),
        (|v| vec![writer(0, v.foreign)], "vertex `mine` on tile 0: field `out` is of another program"),
        (|v| vec![writer(0, v.scratch.view(&View::Broadcast([2, 4].into())).unwrap())], "two results in one element"),
        (|v| vec![writer(0, picked(&v, 0, 2, 2)), writer(1, picked(&v, 1, 2, 2))], ""),
        (|v| vec![writer(0, picked(&v, 0, 3, 1)), writer(1, picked(&v, 2, 2, 1))], "element 2 of `t` twice"),
        (|v| vec![writer(0, picked(&v, 1, 2, 2)), identity(&v.state, &v.scratch).into()], "element 1 of `t` twice"),
    ];
    for (works, words) in rows {
        judge(finish(|variables| vec![vec![Action::Compute(works(variables))]]), words);
    }
}

#[test]
fn nothing_is_read_before_it_has_a_value() {
    fn branch(condition: Operand, then: Option<Action>, otherwise: Option<Action>) -> Action {
        let [then, otherwise] = [then, otherwise].map(|action| action.into_iter().map(step).collect());
        Action::If { condition, then, otherwise }
    }
    fn host(input: Operand, output: Operand) -> Action {
        Action::Host { function: Function::new(|_, _| Ok(())), inputs: vec![input], outputs: vec![output] }
    }
    const UNWRITTEN: &str = "step `layer`: it reads `t` before it is written";
    type Make = fn(Variables) -> Vec<Vec<Action>>;
    let rows: [(Make, &str); 20] = [
        (|v| vec![vec![v.fill(), v.drain(), copy(&v.input, &v.state)]], ""),
        (|v| vec![vec![v.drain(), v.fill()]], UNWRITTEN),
        (|v| vec![vec![v.fill()], vec![v.drain()]], UNWRITTEN),
        (|v| vec![vec![copy(&v.scratch, &v.scratch)]], UNWRITTEN),
        (|v| vec![vec![Action::Repeat { count: 1, body: vec![step(v.fill())] }, v.drain()]], ""),
        (|v| vec![vec![Action::Repeat { count: 0, body: vec![step(v.fill())] }, v.drain()]], UNWRITTEN),
        (|v| vec![vec![branch(v.flag(), Some(v.fill()), Some(v.fill())), v.drain()]], ""),
        (|v| vec![vec![branch(v.flag(), Some(v.fill()), Some(v.drain()))]], UNWRITTEN),
        (|v| vec![vec![branch(v.flags, None, None)]], "`flags` is bool[4]; give it one bool"),
        (|v| vec![vec![branch(v.state.at(0, 0).unwrap(), None, None)]], "`w` is f32[]"),
        (|v| vec![vec![branch(v.foreign, None, None)]], "its condition is of another program"),
        (|v| vec![vec![Action::Load(vec![v.input.variable])], vec![copy(&v.input, &v.state)]], "before it is loaded"),
        (|v| vec![vec![Action::Load(vec![v.state.variable])]], "not an input"),
        (|v| vec![vec![Action::Load(vec![v.foreign.variable])]], "another program"),
        (|v| vec![vec![Action::Store(vec![v.output.variable])]], "reads `y` before it is written"),
        (|v| vec![vec![v.fill(), Action::Store(vec![v.scratch.variable])]], "not an output"),
        (|v| vec![vec![host(v.state.clone(), v.scratch.clone()), v.drain()]], ""),
        (|v| vec![vec![host(v.scratch, v.state)]], UNWRITTEN),
        (|v| vec![vec![host(v.state, v.input)]], "output 0 writes `x`, which is read-only"),
        (|v| vec![vec![Action::Unchanged { operands: vec![("a".into(), v.foreign)], body: Vec::new() }]], "`a` is of"),
    ];
    for (routines, words) in rows {
        judge(finish(routines), words);
    }
}

//! Slicing operands, and mapping the slices.

use poptorch_program::Storage::Scratch;
use poptorch_program::ipu::helpers::{TileIntervals, create_tile_mapping};
use poptorch_program::ipu::{Codelet, Field, Grid};
use poptorch_program::primitive::{Span, View};

use crate::{assert_says, builder, floats};

#[test]
fn a_later_mapping_replaces_an_earlier_one() {
    let mut program = builder();
    let x = program.variable("x", Scratch, floats(&[3, 4]), Grid::on_tile(&[12], 0).into());
    program.map_to_tile(&x.slice(1, 1..3).unwrap(), 1).unwrap();
    program.map_to_tile(&x.at(0, 1).unwrap(), 3).unwrap();
    let expected = "T=0: [(0,1),(3,4),(8,9),(11,12)] T=1: [(1,3),(9,11)] T=3: [(4,8)]";
    assert_eq!(program.intervals_of(&x).unwrap().to_string(), expected);
    let program = program.finish().unwrap();
    assert_eq!(program.intervals_of(&x).unwrap().to_string(), expected);
    assert_eq!(program.variable(x.variable).mapping.elements_per_tile(4), [4, 4, 0, 4]);
    assert_eq!(program.tile_of(&x.at(0, 1).unwrap()), Ok(3));
    assert_eq!(program.intervals_of(&x.at(1, 2).unwrap()).unwrap().to_string(), "T=1: [(0,1),(2,3)] T=3: [(1,2)]");
}

#[test]
fn intervals_count_the_elements_of_the_view() {
    let reversed = View::Slice(vec![Span::new(1, 2, -1), Span::new(0, 3, 1)]);
    for (view, expected) in [
        (View::Reshape([6].into()), "T=1: [(0,2)] T=2: [(2,4)] T=3: [(4,6)]"),
        (View::Transpose(vec![1, 0]), "T=1: [(0,1),(3,4)] T=2: [(1,2),(4,5)] T=3: [(2,3),(5,6)]"),
        (reversed, "T=1: [(3,5)] T=2: [(0,1),(5,6)] T=3: [(1,3)]"),
    ] {
        let (mut program, thirds) = (builder(), create_tile_mapping(6, 3, 4, 1).unwrap());
        let x = program.unmapped("x", Scratch, floats(&[2, 3]));
        let seen = x.view(&view).unwrap();
        program.map_intervals(&seen, &thirds).unwrap();
        assert_eq!(program.intervals_of(&x).unwrap().to_string(), expected, "{view:?}");
        assert_eq!(program.intervals_of(&seen), Ok(thirds), "{view:?}");
    }
}

#[test]
fn a_tensor_that_is_not_on_one_tile_has_no_tile() {
    let mut program = builder();
    let x = program.unmapped("x", Scratch, floats(&[4]));
    assert_says(program.tile_of(&x), "variable `x`: none of the elements");
    program.map_to_tile(&x.slice(0, 0..2).unwrap(), 2).unwrap();
    assert_says(program.tile_of(&x), "are on no tile");
    program.map_to_tile(&x.slice(0, 2..4).unwrap(), 3).unwrap();
    assert_says(program.tile_of(&x), "lie on 2 tiles, from 2 to 3");
    program.map_to_tile(&x.slice(0, 2..4).unwrap(), 2).unwrap();
    assert_eq!(program.tile_of(&x), Ok(2));
}

#[test]
fn mistakes_are_errors_that_change_nothing() {
    let mut program = builder();
    let x = program.unmapped("x", Scratch, floats(&[2, 3]));
    let y = program.unmapped("y", Scratch, floats(&[3, 2]));
    let transposed = x.view(&View::Transpose(vec![1, 0])).unwrap();
    assert_says(x.slice(2, 0..1), "has no axis 2");
    assert_says(x.slice(1, 1..4), "within 0..3");
    assert_says(x.at(0, usize::MAX), "within 0..2");
    assert_says(x.view(&View::Reshape([5].into())), "they must agree");
    assert_says(transposed.view(&View::Reshape([6].into())), "copy them");
    assert_says(program.map_to_tile(&x, 4), "tile 4 but the target's last is 3");
    assert_says(program.map_intervals(&x, &TileIntervals::new([0..3, 3..7].map(Some))), "elements 3..7 of 6");
    assert_says(program.map_intervals(&x, &TileIntervals::new([0..3, 2..6].map(Some))), "element 2 is in two");
    assert_says(builder().map_to_tile(&x, 0), "another program");
    assert_says(program.copy("move", &x, &y), "step `move`: it copies f32[2,3] of `x` to f32[3,2] of `y`");
    assert_says(program.copy("move", &transposed, &y), "variable `y`: only 0 of its 6");
    let twice = [Field::input("a", x.clone()), Field::output("a", y)];
    assert_says(Codelet::new("mine", |_| Ok(())).connect(0, twice), "vertex `mine` has two fields named `a`");
    assert_eq!(program.intervals_of(&x).unwrap().used().count(), 0);
}

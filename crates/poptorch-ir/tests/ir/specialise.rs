//! From open shapes to known ones.

use expect_test::expect;
use poptorch_ir::Graph;
use poptorch_tensor::{Tensor, TensorType};

fn specialise(text: &str, inputs: &[(&str, &str)]) -> Result<Graph, String> {
    let inputs: Vec<(&str, TensorType)> = inputs.iter().map(|&(name, ty)| (name, ty.parse().unwrap())).collect();
    let graph = text.parse::<Graph>().unwrap().specialise(&inputs).map_err(|error| error.to_string())?;
    graph.verify().unwrap();
    Ok(graph)
}

#[test]
fn shape_arithmetic_folds_and_state_does_not() {
    let text = r#"
        %x = input f32[batch,2,?]
        %w = weight f32[] = [2.0]
        %first = constant i64[1] = [0]
        %rest = constant i64[1] = [-1]
        %sizes = shape %x
        %batch = gather %sizes %first axis=0
        %target = concat %batch %rest axis=0
        %flat = reshape %x %target zero="empty"
        %minus = neg %w
        %y = mul %flat %minus
        output y %y"#;
    expect![[r#"
        %x = input f32[5,2,3]
        %w = weight f32[] = [2.0]
        %first = constant i64[1] = [0]
        %rest = constant i64[1] = [-1]
        %sizes = constant i64[3] = [5,2,3]
        %batch = constant i64[1] = [5]
        %target = constant i64[2] = [5,-1]
        %flat = reshape %x %target zero="empty" : f32[5,6]
        %minus = neg %w : f32[]
        %y = mul %flat %minus : f32[5,6]
        output "y" %y
    "#]]
    .assert_eq(&specialise(text, &[("x", "f32[5,2,3]")]).unwrap().to_string());
}

#[test]
fn a_large_broadcast_of_a_constant_is_not_stored() {
    let text = "%c = constant f32[] = [1.0]\n%s = constant i64[2] = [4096,4096]\n%y = expand %c %s\noutput y %y";
    let graph = specialise(text, &[]).unwrap();
    assert!(graph.outputs().all(|(_, y)| graph.constant(y).is_none()));
}

#[test]
fn inputs_that_do_not_fit_are_named() {
    let text = "%x = input f32[n,?]\n%y = input f32[n]\n%z = input i64[1,2]\n%s = add %x %y";
    let fitting = [("x", "f32[3,3]"), ("y", "f32[3]")];
    specialise(text, &fitting).unwrap();
    for (input, expected) in [
        (("x", "f64[3,3]"), "input `x` is f64[3,3] but the model takes f32[n,?]; convert it"),
        (("x", "f32[3]"), "reshape it to that many axes"),
        (("y", "f32[4]"), "`n` is 3 in input `x` but 4 in input `y`"),
        (("z", "i64[5,2]"), "export the model with an open batch dimension"),
        (("z", "i64[5,3]"), "give data of that shape"),
        (("q", "f32[]"), "the model has no input named `q`; it has `x`, `y`, `z`"),
        (("x", "f32[3,2]"), "add of `x` f32[3,2], `y` f32[3]: shapes"),
    ] {
        let inputs: Vec<_> = fitting.into_iter().filter(|(name, _)| *name != input.0).chain([input]).collect();
        let message = specialise(text, &inputs).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(specialise(text, &fitting[..1]).unwrap_err(), "input `y` was not given; the model needs it as f32[n]");
}

#[test]
fn what_cannot_be_folded_is_named() {
    for (text, expected) in [
        (
            "%x = input f32[2]\n%s = input i64[1]\n%y = expand %x %s",
            "its shape must be known when the model is compiled",
        ),
        (
            "%a = constant i32[] = [0]\n%y = div %a %a @ratio",
            "div `ratio` of `a` i32[], `a` i32[]: an integer is divided",
        ),
    ] {
        let message = specialise(text, &[]).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_fault_in_a_step_names_the_value() {
    for (op, expected) in [
        ("class_loss %x %i scores=\"logits\"", "label 3 in row 1 is out of range"),
        ("gather %x %i axis=1", "index 3 is out of range for an axis of size 3"),
    ] {
        let graph: Graph = format!("%x = weight f32[2,3]\n%i = input i64[2]\n%y = {op}\noutput y %y").parse().unwrap();
        let message = graph.evaluate(&[("i", Tensor::new([2], &[2_i64, 3]).unwrap())]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

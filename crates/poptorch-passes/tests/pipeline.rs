//! What a pipeline keeps, drops and refuses.

use poptorch_ir::{Graph, NodeKind};
use poptorch_optim::{AdamW, Sgd};
use poptorch_passes::Pipeline;
use poptorch_primitive::Primitive;
use poptorch_tensor::{Tensor, TensorType};

const REGRESSION: &str = r#"
    %x = input f32[batch,2]
    %target = input f32[batch]
    %w = weight f32[2] = [1.0,2.0]
    %y = matmul %x %w
    %loss = value_loss %y %target penalty="squared"
    output y %y
    loss %loss"#;

const NORMALISED_TWICE: &str = r#"
    %a = input f32[2,1]
    %b = input f32[3,1]
    %scale = weight f32[1] = [1.0]
    %bias = weight f32[1] = [0.0]
    %mean = buffer f32[1] = [0.0]
    %var = buffer f32[1] = [1.0]
    %p = batch_norm %a %scale %bias %mean %var epsilon=0.0 momentum=0.5 variance="unbiased"
    %q = batch_norm %b %scale %bias %mean %var epsilon=0.0 momentum=0.5 variance="unbiased"
    %both = concat %p %q axis=0
    %loss = value_loss %both %both penalty="squared"
    output p %p
    loss %loss"#;

fn graph(text: &str) -> Graph {
    text.parse().unwrap()
}

fn sgd() -> Pipeline {
    Pipeline::training(&Sgd::new(0.5).into())
}

fn types<const N: usize>(inputs: [(&'static str, &str); N]) -> [(&'static str, TensorType); N] {
    inputs.map(|(name, ty)| (name, ty.parse().unwrap()))
}

fn floats<const N: usize>(shape: [usize; N], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

fn updated(graph: &Graph) -> Vec<&str> {
    graph.updates().filter_map(|(state, _)| graph.name(state)).collect()
}

#[test]
fn an_input_that_no_result_needs_may_be_given_or_not() {
    let mut model = graph(REGRESSION);
    model.clear_loss();
    let inputs = types([("x", "f32[3,2]"), ("target", "f32[3]")]);
    for given in [&inputs[..1], &inputs] {
        let step = Pipeline::inference().run(&model, given).unwrap();
        assert_eq!(step.inputs().map(|(_, input)| &input.name).collect::<Vec<_>>(), ["x"]);
    }
}

#[test]
fn inference_keeps_the_loss_and_changes_no_state() {
    let model = graph(&format!("{REGRESSION}\n%n = buffer f32[]\nupdate %n %loss"));
    let step = Pipeline::inference().run(&model, &types([("x", "f32[1,2]"), ("target", "f32[1]")])).unwrap();
    let results = step.evaluate(&[("x", floats([1, 2], &[1.0, 1.0])), ("target", floats([1], &[1.0]))]).unwrap();
    assert_eq!((results.loss, results.updates), (Some(floats([], &[4.0])), vec![]));
}

#[test]
fn the_values_of_state_are_not_compiled_in() {
    let mut model = graph(REGRESSION);
    model.take_state();
    let step = sgd().run(&model, &types([("x", "f32[1,2]"), ("target", "f32[1]")])).unwrap();
    let given = [("x", floats([1, 2], &[1.0, 2.0])), ("target", floats([1], &[1.0])), ("w", floats([2], &[3.0, 1.0]))];
    // The error is 4, so the gradient is 8 times the input.
    assert_eq!(step.evaluate(&given).unwrap().updates, [("w".into(), floats([2], &[-1.0, -7.0]))]);
}

#[test]
fn only_weights_that_a_gradient_reaches_are_updated() {
    let mut model = graph(
        r#"%trained = weight f32[]
        %frozen = weight f32[]
        %detached = weight f32[]
        %rounded = weight f32[]
        %counted = weight i32[]
        %elsewhere = weight f32[]
        %a = detach %detached
        %b = prim.map %a shape=[] expr="(f32) neg(a0)"
        %c = floor %rounded
        %d = cast_like %counted %c
        %e = clip %b %c %d
        %f = add %e %frozen
        %loss = mul %f %trained
        output other %elsewhere
        loss %loss"#,
    );
    model.freeze(|name| name == "frozen");
    let step = Pipeline::training(&AdamW::new(0.1).into()).run(&model, &[]).unwrap();
    assert_eq!(updated(&step), ["Steps___f32", "Accl1___trained", "Accl2___trained", "trained"]);
}

#[test]
fn a_shared_batch_norm_blends_each_batch_in_turn() {
    let given = [("a", floats([2, 1], &[1.0, 3.0])), ("b", floats([3, 1], &[2.0, 5.0, 8.0]))];
    let results = sgd().run(&graph(NORMALISED_TWICE), &[]).unwrap().evaluate(&given).unwrap();
    assert_eq!(results.outputs[0].1, floats([2, 1], &[-1.0, 1.0]));
    // The batches have means 2 and 5, and unbiased variances 2 and 9.
    assert_eq!(results.updates[..2], [("mean".into(), floats([1], &[3.0])), ("var".into(), floats([1], &[5.25]))]);

    let results = Pipeline::inference().run(&graph(NORMALISED_TWICE), &[]).unwrap().evaluate(&given).unwrap();
    assert_eq!(results.outputs[0].1, given[0].1);
}

#[test]
fn mistakes_are_named() {
    let inputs = types([("x", "f32[3,2]"), ("target", "f32[3]")]);
    let with = |old: &str, new: &str| graph(&REGRESSION.replace(old, new));
    for (pipeline, model, inputs, message) in [
        (sgd(), with("loss %loss", ""), &inputs[..], "the model has no loss"),
        (sgd(), with("loss %loss", "loss %y"), &inputs, "the loss `y` f32[3] must be a single float"),
        (sgd(), with("weight", "buffer"), &inputs, "there is nothing to train"),
        (sgd(), graph(REGRESSION), &inputs[..1], "input `target` was not given"),
        (sgd(), graph(REGRESSION), &types([("z", "f32[]")]), "no input named `z`; it has `x`, `target`"),
        (Pipeline::training(&Sgd::new(-1.0).into()), graph(REGRESSION), &inputs, "learningRate is -1"),
        (
            sgd(),
            graph("%w = weight f32[]\n%y = prim.map %w shape=[] expr=\"(f32) neg(a0)\"\nloss %y"),
            &[],
            "map of `w` f32[]: it has no gradient",
        ),
    ] {
        let error = pipeline.run(&model, inputs).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn long_and_wide_expressions_are_cut_at_their_limits() {
    let mut text = String::from("%0 = input f32[2]\n");
    for at in 1..=400 {
        text += &match at {
            ..=200 => format!("%{at} = neg %{}\n", at - 1),
            _ => format!("%w{at} = weight f32[2] = [1.0,2.0]\n%{at} = add %{} %w{at}\n", at - 1),
        };
    }
    let step = Pipeline::inference().run(&graph(&(text + "output y %400")), &[]).unwrap();
    let maps = step.nodes().filter(|(_, node)| matches!(node.kind(), NodeKind::Primitive(Primitive::Map(_)))).count();
    assert!((11..=15).contains(&maps), "{maps} maps");
    assert_eq!(step.evaluate(&[("0", floats([2], &[1.0, 2.0]))]).unwrap().outputs[0].1, floats([2], &[201.0, 402.0]));
}

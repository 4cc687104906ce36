//! Every op's gradient for every float operand.

use std::collections::BTreeSet;

use poptorch_ir::{Builder, Op, Rewriter};
use poptorch_tensor::Tensor;

use crate::cases::{Case, cases, floats};

/// The ops whose results are not floats, are flat almost everywhere, or hide their operand on purpose.
#[rustfmt::skip]
const WITHOUT_GRADIENT: &[&str] = &[
    "and", "or", "not", "less", "less_equal", "equal", "shape", "floor", "ceil", "detach", "random", "fill",
    "round", "sign", "iota", "argsort", "bit_cast", "shift_left", "shift_right",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "suppress", "codes",
];

/// The ops whose gradient is an error or the user's own, which the tests of calls check.
const CALLS: [&str; 5] = ["loop", "if", "host_call", "custom", "own_gradient"];

#[test]
fn gradients_match_finite_differences() {
    let mut differentiated = BTreeSet::new();
    for case in cases().filter(|case| !case.is_kink) {
        let (name, y) = (case.op().1.kind().name(), case.constant("expected0").unwrap());
        if !y.dtype().is_float() {
            continue;
        }
        // Uneven, so that a gradient in the wrong place shows.
        let dy = like(y, (0..y.shape().elements()).map(|at| (at as f64 * 1.7 + 0.4).sin()).collect());
        for (input, x) in float_operands(&case) {
            let found = gradient(&case, input, &dy);
            differentiated.extend(found.is_some().then_some(name));
            let zeros = Tensor::zeros(x.ty().clone()).unwrap();
            let expected = if name == "detach" { zeros.clone() } else { differences(&case, input, &x, &dy) };
            case.assert_close(&format!("gradient {input}"), &found.unwrap_or(zeros), &expected, 1e-6);
        }
    }
    let with_gradient = Op::names().filter(|name| !WITHOUT_GRADIENT.contains(name) && !CALLS.contains(name));
    let with_gradient = with_gradient.filter(|name| Op::composite_names().all(|composite| composite != *name));
    assert_eq!(differentiated, with_gradient.collect());
}

#[test]
fn gradients_at_kinks_ties_and_extremes_are_pytorchs() {
    for case in cases().filter(|case| case.is_kink) {
        let y = case.constant("expected0").unwrap();
        for (input, _) in float_operands(&case) {
            let found = gradient(&case, input, &like(y, vec![1.0; y.shape().elements()])).unwrap();
            let name = format!("gradient{input}");
            case.assert_close(&name, &found, case.constant(&name).unwrap(), 1e-10);
        }
    }
}

#[test]
fn a_gradient_that_is_not_known_is_an_error() {
    let case = cases().find(|case| case.op().1.kind().name() == "batch_norm_training").unwrap();
    let mut rewriter = Rewriter::new(&case.graph);
    case.graph.nodes().for_each(|(id, _)| rewriter.copy(id));
    let of_running_mean = rewriter.get(case.op().1.outputs()[1]);
    let error = rewriter.gradient(case.op().0, 0, &[None, Some(of_running_mean), None]).unwrap_err();
    assert!(error.to_string().contains("it has no gradient"), "{error}");
}

fn like(tensor: &Tensor, values: Vec<f64>) -> Tensor {
    Tensor::from_scalars(tensor.ty().clone(), values.into_iter().map(Into::into)).unwrap()
}

fn float_operands(case: &Case) -> impl Iterator<Item = (usize, Tensor)> {
    let operands = case.op().1.inputs().iter().enumerate();
    operands.filter_map(|(input, &x)| Some((input, case.graph.state(x)?.value().unwrap())))
}

fn gradient(case: &Case, input: usize, dy: &Tensor) -> Option<Tensor> {
    let (mut rewriter, (id, node)) = (Rewriter::new(&case.graph), case.op());
    case.graph.nodes().for_each(|(id, _)| rewriter.copy(id));
    let mut of_outputs = vec![None; node.outputs().len()];
    of_outputs[0] = Some(rewriter.builder_for(id).constant(dy.clone()));
    let gradient =
        rewriter.gradient(id, input, &of_outputs).unwrap_or_else(|error| panic!("{error}\n{}", case.text))?;
    let mut builder = Builder::from(rewriter.finish().unwrap());
    builder.output("gradient", gradient).unwrap();
    builder.graph().verify().unwrap();
    Some(builder.finish().evaluate(&[]).unwrap().outputs.remove(0).1)
}

/// Central differences of the first result, weighted by `dy`.
fn differences(case: &Case, input: usize, x: &Tensor, dy: &Tensor) -> Tensor {
    const STEP: f64 = 1e-6;
    let (graph, name) = (case.with_outputs(), format!("x{input}"));
    let moved = |at: usize, step: f64| -> f64 {
        let mut x = x.clone();
        x.values_mut::<f64>().unwrap()[at] += step;
        let y = &graph.evaluate(&[(&name, x)]).unwrap().outputs[0].1;
        floats(y).iter().zip(floats(dy)).map(|(y, dy)| y * dy).sum()
    };
    like(x, (0..x.shape().elements()).map(|at| (moved(at, STEP) - moved(at, -STEP)) / (2.0 * STEP)).collect())
}

//! What the ops compute.

use std::collections::BTreeSet;

use poptorch_ir::{BatchNorm, Builder, Conv, Op, ReducedAxes};
use poptorch_tensor::{DType, Tensor, TensorType};

use crate::cases::{cases, floats};

#[test]
fn every_op_has_a_case() {
    // These two need code, which a fixture cannot hold.
    let calls = crate::calls::with_user_code();
    let with_code =
        calls.nodes().map(|(_, node)| node.kind().name()).filter(|name| ["custom", "host_call"].contains(name));
    let mut covered: BTreeSet<_> = cases().map(|case| case.op().1.kind().name()).chain(with_code).collect();
    // The tests of calls check this one, whose results are its operands.
    covered.insert("own_gradient");
    // A composite op has no rules of its own. Its results are checked through the ONNX ops that it serves.
    let with_rules = Op::names().filter(|name| Op::composite_names().all(|composite| composite != *name));
    assert_eq!(covered, with_rules.collect());
}

#[test]
fn results_and_their_types_are_pytorchs() {
    for case in cases() {
        let results = case.with_outputs().evaluate(&[]).unwrap_or_else(|error| panic!("{error}\n{}", case.text));
        for (at, (name, found)) in results.outputs.iter().enumerate() {
            case.assert_close(name, found, case.constant(&format!("expected{at}")).unwrap(), 1e-10);
            assert_eq!(case.graph.ty(case.op().1.outputs()[at]), Some(found.ty()), "{}", case.text);
        }
    }
}

#[test]
fn a_mean_of_more_values_than_the_type_can_count_is_right() {
    const COUNT: usize = 70_000;
    let full = |dtype, shape: &[usize], value: f64| {
        Tensor::from_scalars(TensorType::new(dtype, shape), (0..COUNT).map(|_| value.into())).unwrap()
    };
    let mut g = Builder::new();
    let [twos, zeros] = [2.0, 0.0].map(|value| g.constant(full(DType::F16, &[COUNT, 1], value)));
    let [bytes, labels] = [100.0, 0.0].map(|value| g.constant(full(DType::I8, &[COUNT], value)));
    let zero = g.constant(Tensor::scalar(DType::F16, 0.0).reshape([1]).unwrap());
    let rows = [
        ("float", g.reduce_mean(twos, [], ReducedAxes::Drop), 2.0),
        ("integer", g.reduce_mean(bytes, [], ReducedAxes::Drop), 100.0),
        ("mse", g.mse(twos, zeros), 4.0),
        ("nll", g.nll(twos, labels), -2.0),
        ("batch norm", g.batch_norm_training(twos, [zero; 4], BatchNorm::default().momentum(1.0)).map(|y| y[1]), 2.0),
    ];
    rows.iter().for_each(|(name, mean, _)| g.output(name, mean.clone().unwrap()).unwrap());
    for ((name, found), (.., expected)) in g.finish().evaluate(&[]).unwrap().outputs.iter().zip(rows) {
        assert_eq!(floats(found), [expected], "{name}");
    }
}

#[test]
fn layers_draw_bounded_weights_that_depend_only_on_the_seed_and_their_name() {
    let filters = |seed, other_layers| {
        let mut g = Builder::with_seed(seed);
        let x = g.input("x", DType::F32, [1, 8, 2, 2]).unwrap();
        for name in (0..other_layers).map(|at| format!("other{at}")).chain(["conv".into()]) {
            g.conv_layer(&name, x, 8, 6, &[2, 2], Conv::default().groups(2)).unwrap();
        }
        let state = g.finish().take_state().into_iter().find(|state| state.name == "conv.weight");
        floats(&state.unwrap().value().unwrap())
    };
    assert_eq!(filters(1, 0), filters(1, 2));
    assert_ne!(filters(1, 0), filters(2, 0));
    // Each output sums 16 inputs, so PyTorch's bound is a quarter.
    assert!((0.2..=0.25).contains(&filters(1, 0).into_iter().map(f64::abs).fold(0.0, f64::max)));
}

//! The optimizers against `torch.optim`, whose results `fixtures/make.py` records.

use std::collections::BTreeMap;

use poptorch_ir::{Builder, Graph};
use poptorch_optim::{AdamW, LEARNING_RATE, Optimizer, Sgd};
use poptorch_primitive::Primitive;
use poptorch_tensor::{DType, Tensor};

fn optimizers() -> [(&'static str, Optimizer); 6] {
    [
        ("sgd", Sgd::new(0.01).into()),
        ("sgd_decay", Sgd::new(0.01).weight_decay(0.1).into()),
        ("sgd_momentum", Sgd::new(0.01).momentum(0.9).weight_decay(0.01).into()),
        ("adamw", AdamW::new(0.01).into()),
        ("adamw_tuned", AdamW::new(0.01).betas(0.8, 0.9).epsilon(0.01).weight_decay(0.2).into()),
        ("adamw_bare", AdamW::new(0.01).betas(0.0, 0.0).weight_decay(0.0).into()),
    ]
}

fn vector(dtype: DType, values: [f64; 4]) -> Tensor {
    Tensor::new([4], &values).unwrap().cast(dtype).unwrap()
}

fn step_graph(optimizer: &Optimizer, dtype: DType) -> Graph {
    let mut g = Builder::new();
    let w = g.weight("w", vector(dtype, [1.0, -2.0, 0.5, 3.0])).unwrap();
    let gradient = g.input("gradient", dtype, [4]).unwrap();
    optimizer.update(&mut g, &[(w, gradient)]).unwrap();
    g.finish()
}

/// The state after 50 steps, of which the last 20 have a lower learning rate.
fn train(graph: &Graph, dtype: DType) -> BTreeMap<String, Tensor> {
    (0..50).fold(BTreeMap::new(), |state, step| {
        let gradient = std::array::from_fn(|at| [1.0, 30.0, 1e-8, 0.0][at] * (0.3 * f64::from(step) + at as f64).sin());
        let mut given = vec![("gradient", vector(dtype, gradient))];
        given.extend((step >= 30).then(|| (LEARNING_RATE, Tensor::scalar(DType::F64, 0.003))));
        given.extend(state.iter().map(|(name, value)| (name.as_str(), value.clone())));
        graph.evaluate(&given).unwrap().updates.into_iter().collect()
    })
}

#[test]
fn weights_and_moments_follow_torch_for_50_steps() {
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5)] {
        for (case, optimizer) in optimizers() {
            let state = train(&step_graph(&optimizer, dtype), dtype);
            let rows = include_str!("fixtures/torch.txt").lines().map(|line| line.split(' ').collect::<Vec<_>>());
            let rows: Vec<_> = rows.filter(|row| row[0] == case).collect();
            assert!(state.keys().eq(rows.iter().map(|row| row[1])), "{case} has {:?}", state.keys());
            for (row, found) in rows.iter().zip(state.values()) {
                for (expected, found) in row[2..].iter().map(|text| text.parse::<f64>().unwrap()).zip(found.scalars()) {
                    let error = (found.to_f64() - expected).abs();
                    assert!(error <= tolerance * expected.abs(), "{dtype} {row:?} but found {found}");
                }
            }
        }
    }
}

#[test]
fn a_weight_is_updated_by_one_vectorised_map() {
    for (case, optimizer) in optimizers() {
        let graph = step_graph(&optimizer, DType::F32);
        let is_vectorised = graph.nodes().filter_map(|(_, node)| match node.primitive()? {
            Primitive::Map(map) if map.shape.elements() > 1 => Some(map.expr.fits_f32_lanes()),
            _ => None,
        });
        assert_eq!(is_vectorised.collect::<Vec<_>>(), [true], "{case}");
    }
}

#[test]
fn epsilon_does_not_vanish_for_a_16_bit_weight() {
    let graph = step_graph(&AdamW::new(0.25).weight_decay(0.0).into(), DType::F16);
    let step = graph.evaluate(&[("gradient", vector(DType::F16, [0.001, -0.001, 0.0, 0.0]))]).unwrap();
    // Adam's first step has the length of the learning rate, wherever there is a gradient.
    assert!(step.updates.contains(&("w".into(), vector(DType::F16, [0.75, -1.75, 0.5, 3.0]))), "{step:?}");
}

#[test]
fn settings_out_of_range_are_named() {
    let rows: [(Optimizer, &str); 8] = [
        (Sgd::new(-0.1).into(), "learning rate is -0.1; it must be a finite number, 0 or more"),
        (Optimizer::from(AdamW::new(0.1)).with_learning_rate(f64::NAN), "learning rate is NaN"),
        (Sgd::new(0.1).momentum(-1.0).into(), "momentum is -1"),
        (Sgd::new(0.1).weight_decay(f64::INFINITY).into(), "weight decay is inf"),
        (AdamW::new(0.1).betas(1.0, 0.9).into(), "first beta is 1; it must be at least 0 and less than 1"),
        (AdamW::new(0.1).betas(0.9, -0.5).into(), "second beta is -0.5"),
        (AdamW::new(0.1).epsilon(-1.0).into(), "epsilon is -1"),
        (AdamW::new(0.1).weight_decay(-1.0).into(), "weight decay is -1"),
    ];
    for (optimizer, expected) in rows {
        let message = optimizer.update(&mut Builder::new(), &[]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn only_a_float_weight_with_a_gradient_of_its_type_is_updated() {
    for (text, expected) in [
        ("%w = buffer f32[2]\n%g = input f32[2]", "`w` f32[2] cannot be trained"),
        ("%w = weight i32[2]\n%g = input i32[2]", "`w` i32[2] cannot be trained"),
        ("%w = weight f32[2]\n%g = input f32[1]", "the gradient of `w` f32[2] is `g` f32[1]"),
    ] {
        let graph: Graph = text.parse().unwrap();
        let pair = (graph.states().next().unwrap().0, graph.inputs().next().unwrap().0);
        let message = Optimizer::from(Sgd::new(0.1)).update(&mut graph.into(), &[pair]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

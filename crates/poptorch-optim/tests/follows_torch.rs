//! The optimizers against `torch.optim`, whose results `fixtures/make.py` records.

use std::collections::BTreeMap;

use poptorch_ir::{Builder, Graph};
use poptorch_optim::{Adam, AdamW, Attribute, Optimizer, RmsProp, Sgd};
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
fn train(optimizer: Optimizer, dtype: DType) -> BTreeMap<String, Tensor> {
    let graph = step_graph(&optimizer, dtype);
    let slower = optimizer.with_learning_rate(0.003).for_model(&graph).unwrap();
    let is_read = |name: &str| graph.states().any(|(_, state)| state.name == name);
    let rates: Vec<_> = slower.hyperparameters().filter(|(name, ..)| is_read(name)).collect();
    let stored = (0..50).fold(BTreeMap::<String, Tensor>::new(), |state, step| {
        let gradient = std::array::from_fn(|at| [1.0, 30.0, 1e-8, 0.0][at] * (0.3 * f64::from(step) + at as f64).sin());
        let mut given = vec![("gradient", vector(dtype, gradient))];
        given.extend(
            rates.iter().filter(|_| step >= 30).map(|&(name, dtype, value)| (name, Tensor::scalar(dtype, value))),
        );
        given.extend(state.iter().map(|(name, value)| (name.as_str(), value.clone())));
        graph.evaluate(&given).unwrap().updates.into_iter().collect()
    });
    slower.read_state(|name| stored.get(name)).unwrap().into_iter().chain([("w".into(), stored["w"].clone())]).collect()
}

#[test]
fn weights_and_moments_follow_torch_for_50_steps() {
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5)] {
        for (case, optimizer) in optimizers() {
            let state = train(optimizer, dtype);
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
    let v = Attribute::variable;
    let others: [(&str, Optimizer); 5] = [
        ("nesterov", Sgd::new(0.01).momentum(v(0.9)).nesterov().loss_scaling(v(8.0)).into()),
        ("sgd1", Sgd::new(0.01).momentum(0.9).dampening(0.1).weight_decay(0.1).combined_velocity().into()),
        ("adam", Adam::new(0.01).betas(v(0.9), v(0.99)).weight_decay(v(0.1)).epsilon(v(1e-6)).into()),
        ("rmsprop", RmsProp::new(0.01).centered().momentum(v(0.9)).alpha(v(0.9)).into()),
        ("tensorflow", RmsProp::new(0.01).tensorflow_variant().into()),
    ];
    for (case, optimizer) in optimizers().into_iter().chain(others) {
        let graph = step_graph(&optimizer, DType::F32);
        let is_vectorised = graph.nodes().filter_map(|(_, node)| match node.primitive()? {
            Primitive::Map(map) if map.shape.elements() > 1 => Some(map.expr.fits_f32_lanes()),
            _ => None,
        });
        assert_eq!(is_vectorised.collect::<Vec<_>>(), [true], "{case}");
    }
}

#[test]
fn sgd_needs_no_map_of_scalars_and_adam_one_for_all_weights() {
    let rows: [(Optimizer, usize); 3] = [
        (Sgd::new(0.1).into(), 0),
        (Sgd::new(0.1).momentum(0.9).weight_decay(0.1).into(), 0),
        (AdamW::new(0.1).into(), 1),
    ];
    for (optimizer, expected) in rows {
        let mut g = Builder::new();
        let gradient = g.input("gradient", DType::F32, [4]).unwrap();
        let pairs = ["a", "b", "c"].map(|name| (g.weight(name, vector(DType::F32, [1.0; 4])).unwrap(), gradient));
        optimizer.update(&mut g, &pairs).unwrap();
        let maps = g.graph().nodes().filter(|(_, node)| matches!(node.primitive(), Some(Primitive::Map(_))));
        assert_eq!(maps.count(), pairs.len() + expected, "{optimizer:?}");
    }
}

#[test]
fn clipping_measures_any_number_of_weights_of_any_shape_and_type() {
    let mut g = Builder::new();
    // Thirty-six of the weights have one element and four have none, so gradients of 2 have a norm of 12.
    let pair = |at: usize| {
        let shape: &[usize] = if at >= 36 { &[0, 2] } else { [&[][..], &[1], &[1, 1]][at % 3] };
        let dtype = [DType::F16, DType::F32, DType::F64, DType::BF16][at % 4];
        let full = |value: f64| Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap().cast(dtype).unwrap();
        (g.weight(&format!("w{at}"), full(1.0)).unwrap(), g.constant(full(2.0)))
    };
    let pairs: Vec<_> = (0..40).map(pair).collect();
    Optimizer::from(Sgd::new(1.0).max_grad_norm(3.0)).update(&mut g, &pairs).unwrap();
    let step = g.finish().evaluate(&[]).unwrap();
    let values: Vec<_> = step.updates.iter().flat_map(|(_, value)| value.scalars()).collect();
    assert!(values.len() == 36 && values.iter().all(|value| (value.to_f64() - 0.5).abs() < 1e-6), "{values:?}");
}

#[test]
fn epsilon_does_not_vanish_for_a_16_bit_weight() {
    let graph = step_graph(&AdamW::new(0.25).weight_decay(0.0).into(), DType::F16);
    let step = graph.evaluate(&[("gradient", vector(DType::F16, [0.001, -0.001, 0.0, 0.0]))]).unwrap();
    // Adam's first step has the length of the learning rate, wherever there is a gradient.
    assert!(step.updates.contains(&("w".into(), vector(DType::F16, [0.75, -1.75, 0.5, 3.0]))), "{step:?}");
}

#[test]
fn only_a_float_weight_with_a_gradient_of_its_type_is_updated() {
    for (text, expected) in [
        ("%w = buffer f32[2]\n%g = input f32[2]", "`w` f32[2] cannot be trained"),
        ("%w = weight i32[2]\n%g = input i32[2]", "`w` i32[2] cannot be trained"),
        ("%w = weight f32[2]\n%g = input f16[2]", "the gradient of `w` f32[2] is `g` f16[2]"),
        ("%w = weight f32[2]\n%g = input f32[1]", "the gradient of `w` f32[2] is `g` f32[1]"),
    ] {
        let graph: Graph = text.parse().unwrap();
        let pair = (graph.states().next().unwrap().0, graph.inputs().next().unwrap().0);
        let message = Optimizer::from(Sgd::new(0.1)).update(&mut graph.into(), &[pair]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

//! Compiled steps against the primitives' plain loops.

use poptorch_compiler::{Compiler, DType, Fusion, Graph, Optimizer, Options, Outputs, PassError, Sgd, Tensor};
use poptorch_kernels::InstructionSet;
use poptorch_passes::Pipeline;

use crate::{Inputs, io};

/// Checks inference, evaluation and, if there is anything to train, a training step, on every instruction set that
/// this processor has, with fusion and without. Returns whether there was.
pub fn assert_like_plain_loops(case: &str, graph: &Graph, inputs: &Inputs) -> bool {
    let given: Vec<_> = inputs.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
    let forward = graph.evaluate(&given).unwrap_or_else(|error| panic!("{case}: {error}"));
    // At this rate a weight moves by its whole gradient, so an error in that is not scaled out of sight.
    let optimizer = Optimizer::from(Sgd::new(1.0).momentum(0.9));
    let types: Vec<_> = given.iter().map(|(name, value)| (*name, value.ty().clone())).collect();
    let backward = match Pipeline::training(&optimizer).without_fusion().run(graph, &types) {
        Err(PassError::NoLoss | PassError::NothingToTrain) => None,
        step => {
            let step = step.unwrap_or_else(|error| panic!("{case}: {error}"));
            let is_used = |name: &str| step.inputs().any(|(_, input)| input.name == name);
            Some(step.evaluate(&given.iter().filter(|input| is_used(input.0)).cloned().collect::<Vec<_>>()).unwrap())
        }
    };
    for (variant, options) in variants() {
        let what = |part: &str| format!("{case}, {variant}, {part}");
        let compiler = Compiler::new(graph.clone()).options(options);
        let compiler = if backward.is_some() { compiler.optimizer(optimizer.clone()) } else { compiler };
        let mut session = compiler.build().unwrap();

        let outputs = session.infer(&io(inputs)).unwrap_or_else(|error| panic!("{}: {error}", what("inference")));
        assert_outputs(&what("inference"), &outputs, &forward.outputs);
        if let Some(loss) = &forward.loss {
            let found = session.evaluate(&io(inputs)).unwrap_or_else(|error| panic!("{}: {error}", what("evaluation")));
            assert_outputs(&what("evaluation"), &found.outputs, &forward.outputs);
            assert_loss(&what("evaluation's loss"), found.loss, loss);
        }
        let Some(backward) = &backward else { continue };
        let before = session.weights();
        let loss = session.train(&io(inputs)).unwrap_or_else(|error| panic!("{}: {error}", what("training")));
        assert_loss(&what("training's loss"), loss, backward.loss.as_ref().unwrap());
        for (name, found) in session.weights().iter() {
            let updated = backward.updates.iter().find(|(known, _)| known == name);
            assert_close(&what(name), found, updated.map_or(&before[name], |(_, value)| value));
        }
    }
    backward.is_some()
}

/// Checks that floats differ by no more than rounding, measured against the tensor's largest, and others not at all.
pub fn assert_close(what: &str, found: &Tensor, expected: &Tensor) {
    assert_eq!(found.ty(), expected.ty(), "{what}");
    let tolerance = match expected.dtype() {
        DType::F64 => 1e-12,
        DType::F32 => 2e-5,
        _ => return assert_eq!(found, expected, "{what}"),
    };
    let values = |tensor: &Tensor| tensor.scalars().map(|value| value.to_f64()).collect::<Vec<_>>();
    let scale = values(expected).into_iter().filter(|value| value.is_finite()).map(f64::abs).fold(1.0, f64::max);
    for (at, (a, b)) in values(found).into_iter().zip(values(expected)).enumerate() {
        let is_close = a == b || (a - b).abs() <= tolerance * scale || (a.is_nan() && b.is_nan());
        assert!(is_close, "{what}: element {at} of {} is {a}, not {b}", found.ty());
    }
}

fn variants() -> impl Iterator<Item = (String, Options)> {
    InstructionSet::ALL.iter().filter(|set| set.is_available()).flat_map(|set| {
        [Fusion::Enabled, Fusion::Disabled].map(|fusion| {
            let mut options = Options::default().with_threads(3).with_fusion(fusion);
            options.set("instruction_set", set.name()).unwrap();
            (format!("{set}, fusion {fusion:?}"), options)
        })
    })
}

fn assert_outputs(what: &str, found: &Outputs, expected: &[(String, Tensor)]) {
    assert!(found.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name)), "{what}: {found:?}");
    expected.iter().for_each(|(name, value)| assert_close(&format!("{what}, {name}"), &found[name], value));
}

fn assert_loss(what: &str, found: f64, expected: &Tensor) {
    assert_close(what, &Tensor::scalar(expected.dtype(), found), &expected.reshape([]).unwrap());
}

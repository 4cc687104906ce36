//! Whole graphs: random ones, trained ones, and those that cannot be exported.

use poptorch_compiler::{
    Builder, Compiler, Conv, DType, Dim, Graph, Optimizer, Options, Padding, Sgd, StepIo, Tensor, TensorId, TensorType,
};
use poptorch_onnx::Export;
use poptorch_passes::Pipeline;
use poptorch_tests::{Built, Classifier, assert_close, floats, io, random_graph};

use crate::{assert_survives, read_back};

#[test]
fn random_graphs_and_their_fused_training_steps_survive() {
    let (optimizer, mut trained) = (Optimizer::from(Sgd::new(1.0)), 0);
    for seed in 0..120 {
        let g = random_graph(DType::F32, seed, 3 + seed as usize % 11);
        let mut given: Vec<_> = g.inputs.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
        let case = format!("seed {seed}:\n{}", g.graph());
        assert_survives(&case, g.graph(), &given);

        // With its new weights as outputs, a training step has the primitives that only gradients use.
        let types: Vec<_> = given.iter().map(|(name, value)| (*name, value.ty().clone())).collect();
        let Ok(step) = Pipeline::training(&optimizer).run(g.graph(), &types) else { continue };
        let (updates, mut step): (Vec<_>, _) = (step.updates().collect(), Builder::from(step));
        updates.iter().enumerate().for_each(|(at, update)| step.output(&format!("new{at}"), update.1).unwrap());
        given.retain(|(name, _)| step.graph().inputs().any(|(_, input)| input.name == *name));
        assert_survives(&format!("training {case}"), step.graph(), &given);
        trained += 1;
    }
    assert!(trained > 60, "only {trained} graphs have a gradient");
}

#[test]
fn a_trained_model_is_written_for_inference_under_its_own_names() {
    for model in [Classifier::convolutional(8, 4), Classifier::perceptron(5, 8), Classifier::with_dropout(8)] {
        let mut session = model.session(Options::default());
        (0..3).for_each(|seed| _ = session.train(&io(&model.batch(8, seed))).unwrap());
        let weights = session.weights();
        let copy = read_back(&Export::new(&model.graph).weights(weights.iter())).unwrap();

        assert!(copy.inputs().map(|(_, input)| input).eq(model.graph.inputs().take(1).map(|(_, input)| input)));
        let states = copy.states().map(|(_, state)| (state.name.as_str(), state.initial.as_ref().unwrap()));
        assert!(states.eq(weights.iter()), "{copy}");
        for rows in [1, 7] {
            let x = &model.batch(rows, 9)[0].1;
            let expected = session.infer(&StepIo::new().input("x", x)).unwrap();
            assert_close("logits", &copy.evaluate(&[("x", x.clone())]).unwrap().outputs[0].1, &expected["logits"]);
        }
    }
}

#[test]
fn a_loss_that_is_an_output_keeps_its_labels() {
    let model = Classifier::perceptron(5, 8);
    let (batch, mut g) = (model.batch(6, 0), Builder::from(model.graph));
    g.output("loss", g.graph().loss().unwrap()).unwrap();
    assert_survives("loss", g.graph(), &[("x", batch[0].1.clone()), ("labels", batch[1].1.clone())]);
}

#[test]
fn any_tensor_can_be_an_output_any_number_of_times() {
    let mut g = Builder::new();
    let (x, value) = (g.input("x", DType::F32, [Dim::Any]).unwrap(), floats(DType::F32, &[3], 0));
    let (w, constant, y) = (g.weight("w", value.clone()).unwrap(), g.constant(value.clone()), g.relu(x).unwrap());
    g.suggest_name(y, "w");
    for (name, tensor) in [("x", x), ("copy", x), ("w", w), ("constant", constant), ("y", y), ("Relu_output", y)] {
        g.output(name, tensor).unwrap();
    }
    assert_survives("outputs", g.graph(), &[("x", value)]);
}

fn graph(dim: Dim, build: impl FnOnce(&mut Builder, TensorId) -> Built) -> Graph {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [dim]).unwrap();
    g.set_label(Some("layer"));
    build(&mut g, x).and_then(|y| g.output("y", y)).unwrap();
    g.finish()
}

#[test]
fn what_cannot_be_written_is_named_with_its_cure() {
    let host_call = graph(2.into(), |g, x| {
        g.registry_mut().add_host_function("log", |_, _| Ok(()))?;
        g.host_call("log", &[x], &[]).map(|_| x)
    });
    let deferred = graph(Dim::Any, |g, x| Ok(g.defer("twice", "", &[x], 1, |g, x| Ok(vec![g.add(x[0], x[0])?]))?[0]));
    let renamed = graph(2.into(), |g, x| g.relu(x).and_then(|y| g.output("x", y).map(|()| y)));
    let scaled = graph(2.into(), |g, x| g.weight("w", floats(DType::F32, &[2], 0)).and_then(|w| g.mul(x, w)));
    let (odd, other) = (graph(Dim::Any, |g, x| g.reshape(x, [7, 11])), Tensor::scalar(DType::F32, 1.0));
    for (export, expected) in [
        (Export::new(&host_call), "op log at `layer` cannot be exported, as a file cannot hold its code"),
        (Export::new(&deferred), "op twice at `layer` can be exported only for fixed shapes; specialise"),
        (Export::new(&odd), "none of the sizes tried for its open dimensions fits"),
        (Export::new(&renamed), "output `x` has the name of an input or a weight"),
        (Export::new(&Graph::default()), "the graph has no outputs"),
        (Export::new(&scaled).weights([("v", &other)]), "no weight or buffer named `v`"),
        (Export::new(&scaled).weights([("w", &other)]), "`w` is f32[] but the model holds f32[2]"),
    ] {
        let error = read_back(&export).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let fixed = deferred.specialise(&[("x", TensorType::new(DType::F32, [3]))]).unwrap();
    assert_survives("the cure", &fixed, &[("x", floats(DType::F32, &[3], 0))]);
}

#[test]
fn one_session_pads_a_files_convolution_anew_for_each_size() {
    let ones = |size: usize| Tensor::new([1, 1, size, size], &vec![1.0_f32; size * size]).unwrap();
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1.into(), 1.into(), Dim::open("height"), Dim::open("width")]).unwrap();
    let filters = g.weight("filters", ones(3)).unwrap();
    let y = g.conv(x, filters, None, Conv::default().strides(&[2, 2]).padding(Padding::SameUpper)).unwrap();
    g.output("y", y).unwrap();

    let session = Compiler::new(read_back(&Export::new(g.graph())).unwrap()).build().unwrap();
    let (even, odd) = ([9.0_f32, 6.0, 6.0, 4.0], [4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0]);
    for (size, side, expected) in [(4, 2, &even[..]), (5, 3, &odd), (4, 2, &even)] {
        let found = session.infer(&StepIo::new().input("x", &ones(size))).unwrap();
        assert_eq!(found["y"], Tensor::new([1, 1, side, side], expected).unwrap());
    }
}

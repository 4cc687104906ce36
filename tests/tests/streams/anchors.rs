//! Anchored values and gradients against a plain loop.

use poptorch_compiler::{Anchor, Builder, Compiler, DType, Error, Outputs, PassError, Returned, Sgd, StepIo};
use poptorch_tests::{assert_close, io};

use crate::scale::{Pass, RATE, ROWS, W, data, model, pass, tensor, trainer};

#[test]
fn values_and_gradients_are_those_of_each_micro_batch_without_the_loss_scale() {
    let (given, x) = (data(2), model().inputs().next().unwrap().0);
    let passes = [0, 1].map(|chunk| pass(&given, chunk, W));
    let joined = |part: fn(&Pass) -> Vec<f64>| passes.iter().flat_map(part).collect::<Vec<_>>();
    for (scale, automatic) in [(1.0, false), (1024.0, false), (64.0, true)] {
        let settings =
            format!("gradient_accumulation=2 output_mode=All automaticLossScalingSettings.enabled={automatic}");
        let compiler = trainer(&settings).optimizer(Sgd::new(RATE).loss_scaling(scale));
        let compiler = compiler.anchor("dx", Anchor::Gradient(x)).anchor("dw", "Gradient___w");
        let compiler = compiler.anchor("error", "error").anchor("d_error", "Gradient___error").anchor("w", "w");
        let compiler = compiler.anchor("loss", "loss").anchor("d_loss", "Gradient___loss");
        let mut outputs = Outputs::new();
        compiler.build().unwrap().train_into(&io(&given), &mut outputs).unwrap();
        assert!(
            outputs
                .iter()
                .map(|(name, _)| name)
                .eq(["y", "total", "dx", "dw", "error", "d_error", "w", "loss", "d_loss"])
        );
        for (name, shape, expected) in [
            ("dx", &[2 * ROWS, 2][..], joined(|pass| pass.dx.clone())),
            ("dw", &[4], joined(|pass| pass.dw.into())),
            ("error", &[2 * ROWS, 2], joined(|pass| pass.error.clone())),
            ("d_error", &[2 * ROWS, 2], joined(|pass| pass.error.iter().map(|error| error / ROWS as f64).collect())),
            ("w", &[4], joined(|_| W.into())),
            ("loss", &[2], joined(|pass| vec![pass.loss])),
            ("d_loss", &[2], vec![1.0; 2]),
        ] {
            assert_close(&format!("{name}, scale {scale}"), &outputs[name], &tensor(shape, &expected));
        }
    }
}

#[test]
fn a_weight_is_anchored_before_and_after_its_update() {
    let compiler = trainer("device_iterations=2").anchor("old", "w").anchor("new", "UpdatedVar___w");
    let (mut session, given) = (compiler.output_mode("new", Returned::All).build().unwrap(), data(2));
    let step = |chunk, w: [f64; 2]| [0, 1].map(|at| w[at] - RATE * pass(&given, chunk, w).dw[at]);
    let (first, mut outputs) = (step(0, W), Outputs::new());
    session.train_into(&io(&given), &mut outputs).unwrap();
    assert_close("old", &outputs["old"], &tensor(&[2], &first));
    assert_close("new", &outputs["new"], &tensor(&[4], &[first, step(1, first)].concat()));
}

#[test]
fn each_mode_has_the_anchors_that_it_can_compute() {
    let session = trainer("").anchor("w", "w").anchor("error", "error").anchor("dw", "Gradient___w").build().unwrap();
    let (given, names) = (data(1), |outputs: Outputs| outputs.into_iter().map(|(name, _)| name).collect::<Vec<_>>());
    assert_eq!(names(session.infer(&StepIo::new().input("x", &given[0].1)).unwrap()), ["y", "total", "w"]);
    assert_eq!(names(session.evaluate(&io(&given)).unwrap().outputs), ["y", "total", "w", "error"]);
}

#[test]
fn a_frozen_weight_has_a_gradient_and_stays_frozen() {
    let mut g = Builder::new();
    let (w, frozen) = (g.weight("w", tensor(&[], &[3.0])).unwrap(), g.buffer("b", tensor(&[], &[5.0])).unwrap());
    g.mul(w, frozen).and_then(|loss| g.set_loss(loss)).unwrap();
    let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(1.0)).anchor("db", "Gradient___b").build().unwrap();
    let mut outputs = Outputs::new();
    session.train_into(&StepIo::new(), &mut outputs).unwrap();
    assert_eq!(outputs["db"], tensor(&[], &[3.0]));
    assert_eq!(session.weights(), [("w", tensor(&[], &[-2.0])), ("b", tensor(&[], &[5.0]))].into_iter().collect());
}

#[test]
fn anchors_that_cannot_be_had_are_refused() {
    let train = |compiler: Compiler, chunks| compiler.build()?.train_into(&io(&data(chunks)), &mut Outputs::new());
    let mut g = Builder::from(model());
    let (constant, integers) = (g.constant(tensor(&[], &[1.0])), g.graph().inputs().next().unwrap().0);
    let integers = g.cast(integers, DType::I32).unwrap();
    let extended = Compiler::new(g.finish()).optimizer(Sgd::new(RATE));
    for anchor in ["Gradient___total".into(), Anchor::Gradient(constant), Anchor::Gradient(integers)] {
        let error = train(extended.clone().anchor("a", anchor), 1).unwrap_err();
        assert!(matches!(&error, Error::Pass(PassError::NoGradient { anchor, .. }) if anchor == "a"), "{error}");
    }
    for (compiler, chunks, message) in [
        (trainer("").anchor("a", "UpdatedVar___x"), 1, "anchor `a` asks for the new value of `x`"),
        (trainer("gradient_accumulation=2").anchor("a", "UpdatedVar___w"), 2, "anchor `a` asks for a new value"),
        (trainer("").anchor("a", "Gradient___v"), 1, "the model has no tensor named `v`"),
        (trainer("").anchor("y", "w"), 1, "the name `y` is used twice"),
        (trainer("").anchor("a", integers), 1, "a tensor from another graph"),
        (Compiler::new(model()).anchor("a", "Gradient___w"), 1, "anchor `a` is a gradient"),
    ] {
        let error = train(compiler, chunks).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

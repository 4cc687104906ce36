//! What a user gets wrong is named, with its cure, and does no harm.

use poptorch_compiler::{
    AdamW, Builder, Compiler, DType, EngineError, Error, Fault, Fusion, Options, Sgd, StepIo, Tensor, Weights,
};
use poptorch_tests::{Case, Classifier, floats, io};

fn assert_says(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "`{error}` must say `{words}`");
}

#[test]
fn wrong_inputs_are_named_whether_or_not_a_program_is_cached() {
    let model = Classifier::perceptron(6, 8);
    let (mut session, batch) = (model.session(Options::default()), model.batch(4, 0));
    let (doubles, narrow, short) =
        (floats(DType::F64, &[4, 6], 0), floats(DType::F32, &[4, 5], 0), floats(DType::F32, &[3, 6], 0));
    for _ in 0..2 {
        for (inputs, words) in [
            (StepIo::new().input("x", &batch[0].1), "input `labels` was not given; the model needs it as i64[batch]"),
            (io(&batch).input("lables", &batch[1].1), "no input named `lables`; it has `x`, `labels`"),
            (io(&batch).input("x", &doubles), "`x` is f64[4,6] but the model takes f32[batch,6]; convert it"),
            (io(&batch).input("x", &narrow), "`x` is f32[4,5] but the model takes f32[batch,6]"),
            (io(&batch).input("x", &short), "`batch` is 3 in input `x` but 4 in input `labels`"),
        ] {
            assert_says(session.train(&inputs).unwrap_err(), words);
            assert_says(session.evaluate(&inputs).unwrap_err(), words);
        }
        session.train(&io(&batch)).unwrap();
        session.evaluate(&io(&batch)).unwrap();
    }
    assert_eq!(session.cached_programs(), 2);
}

#[test]
fn an_input_of_fixed_shape_must_be_given_too() {
    let mut g = Case::new(DType::F32);
    let x = g.x(&[2]);
    g.conclude(&[x]).unwrap();
    let session = Compiler::new(g.graph().clone()).build().unwrap();
    assert_says(session.infer(&StepIo::new()).unwrap_err(), "input `x0` was not given; the model needs it as f32[2]");
}

#[test]
fn a_bad_label_changes_no_weight_statistic_or_moment() {
    for (model, fusion) in [Classifier::perceptron(40, 64), Classifier::convolutional(8, 8)]
        .iter()
        .flat_map(|model| [(model, Fusion::Enabled), (model, Fusion::Disabled)])
    {
        let [mut upset, mut calm] =
            [3, 1].map(|n| model.session(Options::default().with_threads(n).with_fusion(fusion)));
        let (good, mut bad) = (model.batch(64, 0), model.batch(64, 1));
        bad[1].1.values_mut::<i64>().unwrap()[41..].fill(10);
        for _ in 0..2 {
            let fault = Fault::Label { label: 10, row: 41, classes: 10 };
            assert_eq!(upset.train(&io(&bad)), Err(EngineError::Fault { label: "loss".into(), fault }.into()));
            assert_eq!(upset.weights(), calm.weights());
            assert_eq!(upset.train(&io(&good)).unwrap(), calm.train(&io(&good)).unwrap());
        }
        assert_eq!(upset.weights(), calm.weights());
    }
}

#[test]
fn wrong_weights_are_refused_together_with_the_right_ones() {
    let mut session = Classifier::perceptron(6, 8).session(Options::default());
    let before = session.weights();
    for (name, value, words) in [
        ("fc3.bias", floats(DType::F32, &[8], 0), "no weight named `fc3.bias`; it has `fc1.weight`, `fc1.bias`"),
        ("learningRate___f32", Tensor::scalar(DType::F32, -1.0), "no weight named"),
        ("fc2.bias", floats(DType::F32, &[1, 8], 0), "`fc2.bias` is f32[8] but was given as f32[1,8]"),
        ("fc2.bias", floats(DType::F64, &[8], 0), "`fc2.bias` is f32[8] but was given as f64[8]"),
    ] {
        let weights: Weights = [("fc1.bias", floats(DType::F32, &[8], 1)), (name, value)].into_iter().collect();
        assert_says(session.set_weights(&weights).unwrap_err(), words);
        assert_eq!(session.weights(), before);
    }
}

#[test]
fn wrong_settings_are_refused_at_once() {
    let model = Classifier::perceptron(6, 8);
    let compiler = || Compiler::new(model.graph.clone());
    for (compiler, words) in [
        (compiler().options(Options::default().with_threads(0)), "option `threads` cannot be `0`"),
        (compiler().options(Options::default().with_max_cached_programs(0)), "option `max_cached_programs`"),
        (compiler().optimizer(AdamW::new(f64::NAN)), "learningRate is NaN"),
        (Compiler::new(Builder::new().finish()).optimizer(Sgd::new(0.1)), "no loss"),
    ] {
        assert_says(compiler.build().unwrap_err(), words);
    }
    let mut session = model.session(Options::default());
    assert_says(session.set_learning_rate(-1.0).unwrap_err(), "learningRate is -1");
    assert_eq!(session.optimizer().unwrap().learning_rate(), 0.01);
}

#[test]
fn a_step_that_the_session_was_not_built_for_is_an_error() {
    let mut session = Compiler::new(Builder::new().finish()).build().unwrap();
    assert_eq!(session.train(&StepIo::new()), Err(Error::NoOptimizer));
    assert_eq!(session.set_learning_rate(0.1), Err(Error::NoOptimizer));
    assert_eq!(session.evaluate(&StepIo::new()), Err(Error::NoLoss));
    assert!(session.infer(&StepIo::new()).unwrap().is_empty());
}

#[test]
fn a_step_too_large_for_any_memory_is_an_error() {
    let mut g = Case::new(DType::F32);
    let x = g.x(&[1]);
    let huge = g.expand(x, [1 << 25, 1 << 25]).and_then(|huge| g.softmax(huge, 0)).unwrap();
    g.output("y", huge).unwrap();
    assert_says(Compiler::new(g.graph().clone()).build().unwrap().infer(&io(&g.inputs)).unwrap_err(), "use a smaller");
}

//! The life of a session: its weights, its programs and its reports.

use std::thread;

use poptorch_compiler::{
    Builder, Compiler, DType, Dim, Fusion, Mode, Options, Outputs, ReducedAxes, Session, Sgd, StepIo, Tensor,
};
use poptorch_tests::{Classifier, assert_close, io};

/// The loss `mean(w * x)`, whose gradient is the mean of `x`.
fn line(sgd: Sgd, options: Options) -> Session {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch")]).unwrap();
    let w = g.weight("w", Tensor::scalar(DType::F32, 8.0)).unwrap();
    let y = g.mul(w, x).unwrap();
    let loss = g.reduce_mean(y, [], ReducedAxes::Drop).unwrap();
    g.output("y", y).and_then(|()| g.set_loss(loss)).unwrap();
    Compiler::new(g.finish()).optimizer(sgd).options(options).build().unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

fn train(session: &mut Session, x: &[f32]) -> f64 {
    session.train(&StepIo::new().input("x", &vector(x))).unwrap()
}

fn infer(session: &Session, x: &[f32]) -> Tensor {
    session.infer(&StepIo::new().input("x", &vector(x))).unwrap()["y"].clone()
}

#[test]
fn programs_of_all_shapes_share_weights_and_momentum_even_when_evicted() {
    for capacity in [1, 16] {
        let mut session = line(Sgd::new(1.0).momentum(0.5), Options::default().with_max_cached_programs(capacity));
        // The velocity is 2, then 1 + 1, then 1 + 2; so the weight is 8, 6, 4, then 1.
        assert_eq!(train(&mut session, &[1.0, 3.0]), 16.0);
        assert_eq!(infer(&session, &[1.0, 2.0, 3.0]), vector(&[6.0, 12.0, 18.0]));
        assert_eq!(train(&mut session, &[1.0]), 6.0);
        assert_eq!(train(&mut session, &[2.0, 2.0]), 8.0);
        assert_eq!(infer(&session, &[1.0, 2.0, 3.0]), vector(&[1.0, 2.0, 3.0]));
        assert_eq!(session.cached_programs(), capacity.min(3));
    }
}

#[test]
fn a_new_learning_rate_or_weight_takes_effect_in_the_same_program() {
    let mut session = line(Sgd::new(1.0), Options::default());
    session.set_learning_rate(2.0).unwrap();
    assert_eq!(train(&mut session, &[1.0]), 8.0);
    session.set_learning_rate(0.5).unwrap();
    assert_eq!([train(&mut session, &[1.0]), train(&mut session, &[1.0])], [6.0, 5.5]);
    session.set_weights(&[("w", Tensor::scalar(DType::F32, -1.0))].into_iter().collect()).unwrap();
    assert_eq!([train(&mut session, &[1.0]), train(&mut session, &[1.0])], [-1.0, -1.5]);
    assert_eq!((session.cached_programs(), session.optimizer().unwrap().learning_rate()), (1, 0.5));
}

#[test]
fn weights_and_outputs_that_were_handed_out_do_not_change() {
    let mut session = line(Sgd::new(1.0), Options::default());
    let (weights, mut outputs) = (session.weights(), Outputs::new());
    let mut seen = Vec::new();
    for x in [&[1.0][..], &[1.0], &[1.0, 2.0]] {
        session.infer_into(&StepIo::new().input("x", &vector(x)), &mut outputs).unwrap();
        seen.push(outputs["y"].clone());
        train(&mut session, &[1.0]);
    }
    assert_eq!(seen, [vector(&[8.0]), vector(&[7.0]), vector(&[6.0, 12.0])]);
    assert_eq!(weights.into_iter().collect::<Vec<_>>(), [("w".into(), Tensor::scalar(DType::F32, 8.0))]);
    assert_eq!(session.weights().len(), 1, "the optimizer's state is no weight");
}

#[test]
fn evaluation_uses_the_running_statistics_and_changes_nothing() {
    let model = Classifier::perceptron(12, 16);
    let (mut session, batch) = (model.session(Options::default()), model.batch(20, 0));
    let losses: Vec<_> = (0..30).map(|_| session.train(&io(&batch)).unwrap()).collect();
    assert!(losses[29] < losses[0] / 4.0, "{losses:?}");
    let weights = session.weights();
    let given = batch.iter().map(|(name, value)| (name.as_str(), value)).chain(weights.iter());
    let expected = model.graph.evaluate(&given.map(|(name, value)| (name, value.clone())).collect::<Vec<_>>()).unwrap();
    let found = session.evaluate(&io(&batch)).unwrap();
    assert_close("loss", &Tensor::scalar(DType::F32, found.loss), &expected.loss.unwrap());
    assert_close("logits", &found.outputs["logits"], &expected.outputs[0].1);
    assert_eq!(session.weights(), weights);
}

#[test]
fn inference_needs_no_labels_and_ignores_them() {
    let model = Classifier::perceptron(12, 16);
    let (session, batch) = (model.session(Options::default()), model.batch(4, 0));
    let without = session.infer(&StepIo::new().input("x", &batch[0].1)).unwrap();
    assert_eq!((session.infer(&io(&batch)).unwrap(), session.cached_programs()), (without, 1));
}

#[test]
fn eight_threads_infer_at_once_while_programs_come_and_go() {
    let model = Classifier::convolutional(8, 16);
    let batches: Vec<_> = [24, 24, 1, 9].into_iter().zip(0..).map(|(rows, seed)| model.batch(rows, seed)).collect();
    let alone = model.session(Options::default().with_threads(1));
    let expected: Vec<_> = batches.iter().map(|batch| alone.infer(&io(batch)).unwrap()).collect();
    let session = model.session(Options::default().with_threads(2).with_max_cached_programs(2));
    thread::scope(|scope| {
        for caller in 0..8 {
            let (session, batches, expected) = (&session, &batches, &expected);
            scope.spawn(move || {
                for at in (caller..caller + 12).map(|turn| turn % batches.len()) {
                    assert_eq!(session.infer(&io(&batches[at])).unwrap(), expected[at]);
                    assert!(session.cached_programs() <= 2);
                }
            });
        }
    });
    assert_eq!(thread::spawn(move || session.cached_programs()).join().unwrap(), 2);
}

#[test]
fn preparing_compiles_once_runs_nothing_and_counts_the_memory() {
    let model = Classifier::perceptron(300, 200);
    let (mut session, batch) = (model.session(Options::default().with_threads(1)), model.batch(8, 0));
    let weights = session.weights();
    let [inference, training] =
        [Mode::Inference, Mode::Training].map(|mode| session.prepare(mode, &io(&batch)).unwrap());
    assert_eq!(session.prepare(Mode::Training, &io(&batch)).unwrap(), training);
    assert_eq!((session.weights(), session.cached_programs()), (weights.clone(), 2));
    let bytes: usize = weights.iter().map(|(_, value)| value.bytes().len()).sum();
    assert!((bytes..3 * bytes).contains(&inference.peak_bytes), "{inference:?} for {bytes}");
    // AdamW keeps two moments beside each weight.
    assert!((3 * bytes..6 * bytes).contains(&training.peak_bytes), "{training:?} for {bytes}");
}

#[test]
fn a_profile_names_each_op_and_shows_what_fusion_saves() {
    let model = Classifier::perceptron(12, 16);
    let batch = model.batch(4, 0);
    let [fused, apart] = [Fusion::Enabled, Fusion::Disabled].map(|fusion| {
        model.session(Options::default().with_fusion(fusion)).profile(Mode::Inference, &io(&batch)).unwrap()
    });
    assert!(fused.len() < apart.len());
    let products = apart.iter().filter(|op| op.primitive == "matmul");
    let products: Vec<_> = products.map(|op| format!("{} {} {}", op.label, op.inputs[0], op.outputs[0])).collect();
    assert_eq!(products, ["fc1 f32[4,12] f32[4,16]", "fc2 f32[4,16] f32[4,16]", "head f32[4,16] f32[4,10]"]);
}

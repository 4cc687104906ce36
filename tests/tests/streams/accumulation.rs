//! Accumulated micro-batches against one large batch, and what a fault leaves behind.

use poptorch_compiler::{
    AdamW, Builder, Compiler, DType, Dim, EngineError, Error, Mode, Optimizer, Outputs, ReducedAxes, Returned, Session,
    Sgd, StepIo, Tensor, Weights,
};
use poptorch_tests::{Classifier, Inputs, assert_close, io};

use crate::scale::{RATE, W, data, options, pass, tensor, trainer, values};

const REDUCTION: &str = "accumulation_and_replication_reduction_type";
const STRATEGY: &str = "meanAccumulationAndReplicationReductionStrategy";

/// A classifier with no batch norm, whose statistics would depend on the size of a micro-batch.
fn perceptron() -> Classifier {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 96.into()]).unwrap();
    let labels = g.input("labels", DType::I64, [Dim::open("batch")]).unwrap();
    let hidden = g.linear("fc", x, 96, 256).and_then(|hidden| g.tanh(hidden)).unwrap();
    let logits = g.linear("head", hidden, 256, Classifier::CLASSES).unwrap();
    g.cross_entropy(logits, labels).and_then(|loss| g.set_loss(loss)).unwrap();
    let mut classifier = Classifier::perceptron(96, 1);
    classifier.graph = g.finish();
    classifier
}

fn rows(batch: &Inputs, rows: std::ops::Range<usize>) -> Inputs {
    let rows: Vec<_> = rows.collect();
    batch.iter().map(|(name, value)| (name.clone(), value.select_rows(&rows).unwrap())).collect()
}

fn assert_weights(case: &str, found: &Weights, expected: &Weights) {
    expected.iter().for_each(|(name, value)| assert_close(&format!("{case}, {name}"), &found[name], value));
}

#[test]
fn four_micro_batches_of_8_equal_one_batch_of_32() {
    let model = perceptron();
    let optimizers: [Optimizer; 3] = [
        Sgd::new(0.1).momentum(0.9).weight_decay(0.01).loss_scaling(128.0).into(),
        Sgd::new(0.1).max_grad_norm(0.05).into(),
        AdamW::new(0.01).epsilon(1e-4).into(),
    ];
    for optimizer in optimizers {
        for settings in [
            format!("gradient_accumulation=4 {STRATEGY}=Post threads=3"),
            format!("gradient_accumulation=4 {STRATEGY}=Running"),
            "gradient_accumulation=2 replication_factor=2".into(),
        ] {
            let mut whole = model.session_with(optimizer.clone(), options(""));
            let mut parts = model.session_with(optimizer.clone(), options(&settings));
            for step in 0..4 {
                let batch = model.batch(32, step);
                let (found, expected) = (parts.train(&io(&batch)).unwrap(), whole.train(&io(&batch)).unwrap());
                assert!((found - expected).abs() < 1e-5, "{settings}: loss {found}, not {expected}");
                assert_weights(&settings, &parts.weights(), &whole.weights());
            }
        }
    }
}

#[test]
fn device_iterations_give_the_bits_of_separate_steps() {
    let model = Classifier::perceptron(96, 128);
    let batch = model.batch(96, 1);
    for settings in ["threads=3", "threads=3 gradient_accumulation=2"] {
        let (mut apart, mut together) =
            (model.session(options(settings)), model.session(options(&format!("{settings} device_iterations=3"))));
        let losses: f64 = (0..3).map(|at| apart.train(&io(&rows(&batch, 32 * at..32 * (at + 1)))).unwrap()).sum();
        assert!((together.train(&io(&batch)).unwrap() - losses / 3.0).abs() < 1e-12, "{settings}");
        assert_eq!(together.weights(), apart.weights(), "{settings}");
    }
}

#[test]
fn every_micro_batch_draws_the_numbers_of_a_separate_step() {
    let mut g = Builder::new();
    g.random_uniform(DType::F32, [2], 0.0..1.0).and_then(|noise| g.output("noise", noise)).unwrap();
    let compiler = Compiler::new(g.finish());
    let draw = |settings: &str, steps: usize| -> Vec<f64> {
        let session = compiler.clone().options(options(settings)).build().unwrap();
        (0..steps).flat_map(|_| values(&session.infer(&StepIo::new()).unwrap()["noise"])).collect()
    };
    let apart = draw("", 12);
    assert_ne!(apart[..2], apart[2..4]);
    assert_eq!(draw("device_iterations=3 replication_factor=2", 2), apart);
}

#[test]
fn a_sum_is_not_divided() {
    let given = data(4);
    let mut session =
        trainer(&format!("gradient_accumulation=2 replication_factor=2 {REDUCTION}=Sum")).build().unwrap();
    session.train(&io(&given)).unwrap();
    let w = [0, 1].map(|at| W[at] - RATE * (0..4).map(|chunk| pass(&given, chunk, W).dw[at]).sum::<f64>());
    assert_close("w", session.weight("w").unwrap(), &tensor(&[2], &w));
}

#[test]
fn a_running_mean_keeps_a_half_accumulator_finite() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1]).unwrap();
    let w = g.weight("w", tensor(&[1], &[0.0])).unwrap();
    g.mul(x, w).and_then(|loss| g.set_loss(loss)).unwrap();
    let (graph, x) = (g.finish(), tensor(&[4], &[32768.0; 4]));
    for (strategy, expected) in [("Running", -32768.0), ("Post", f64::NEG_INFINITY)] {
        let compiler = Compiler::new(graph.clone()).optimizer(Sgd::new(1.0).accumulator_type(DType::F16));
        let options = options(&format!("gradient_accumulation=4 {STRATEGY}={strategy}"));
        let mut session = compiler.options(options).build().unwrap();
        session.train(&StepIo::new().input("x", &x)).unwrap();
        assert_eq!(values(session.weight("w").unwrap()), [expected], "{strategy}");
    }
}

#[test]
fn gradients_are_accumulated_in_their_products_epilogue() {
    let model = perceptron();
    for strategy in ["Post", "Running"] {
        let mut session = model.session(options(&format!("gradient_accumulation=4 {STRATEGY}={strategy}")));
        let ops = session.profile(Mode::Training, &io(&model.batch(32, 1))).unwrap();
        let weight = session.weight("fc.weight").unwrap().ty();
        let writers: Vec<_> = ops.iter().filter(|op| op.outputs.contains(weight)).collect();
        // The accumulating product, the update, and the zeroing.
        assert!(writers.iter().map(|op| op.primitive).eq(["matmul", "map", "map"]), "{strategy}: {writers:?}");
        assert!(writers[0].inputs.contains(weight), "{strategy}: {writers:?}");
    }
}

#[test]
fn a_fault_keeps_the_updates_before_it_and_drops_the_rest() {
    let model = perceptron();
    let (good, mut bad) = (model.batch(32, 1), model.batch(32, 1));
    // In the second micro-batch of the second iteration.
    bad[1].1.values_mut::<i64>().unwrap()[30] = 99;
    for strategy in ["Post", "Running"] {
        let settings = format!("gradient_accumulation=2 {STRATEGY}={strategy}");
        let mut session = model.session(options(&format!("{settings} device_iterations=2")));
        let mut expected = model.session(options(&settings));
        assert!(matches!(session.train(&io(&bad)), Err(Error::Engine(EngineError::Fault { .. }))));
        expected.train(&io(&rows(&good, 0..16))).unwrap();
        assert_eq!(session.weights(), expected.weights(), "{strategy}");

        session.train(&io(&good)).unwrap();
        [0..16, 16..32].into_iter().for_each(|part| _ = expected.train(&io(&rows(&good, part))).unwrap());
        assert_eq!(session.weights(), expected.weights(), "{strategy}");
    }
}

#[test]
fn replicas_keep_their_own_buffers_if_allowed() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1]).unwrap();
    let (w, seen) = (g.weight("w", tensor(&[1], &[1.0])).unwrap(), g.buffer("seen", tensor(&[1], &[0.5])).unwrap());
    let next = g.add(seen, x).unwrap();
    g.update(seen, next).and_then(|()| g.output("next", next)).unwrap();
    g.mul(x, w).and_then(|y| g.reduce_sum(y, [], ReducedAxes::Drop)).and_then(|loss| g.set_loss(loss)).unwrap();
    let compiler = Compiler::new(g.finish()).optimizer(Sgd::new(0.1)).output_mode("next", Returned::All);
    let session = |settings: &str| {
        compiler.clone().options(options(&format!("device_iterations=2 replication_factor=3 {settings}"))).build()
    };
    let step = |session: &mut Session, x: &Tensor| {
        let mut outputs = Outputs::new();
        session.train_into(&StepIo::new().input("x", x), &mut outputs).map(|_| values(&outputs["next"]))
    };

    let x = tensor(&[6], &[1.0, 2.0, 3.0, 10.0, 20.0, 30.0]);
    assert_eq!(step(&mut session("").unwrap(), &x), Err(Error::BroadcastBuffers { name: "seen".into() }));
    let same = step(&mut session("input_group_size=3").unwrap(), &tensor(&[2], &[1.0, 10.0]));
    assert_eq!(same.unwrap(), [1.5, 1.5, 1.5, 11.5, 11.5, 11.5]);

    let mut apart = session("broadcast_buffers=false").unwrap();
    assert_eq!(step(&mut apart, &x).unwrap(), [1.5, 2.5, 3.5, 11.5, 22.5, 33.5]);
    assert_eq!(step(&mut apart, &x).unwrap(), [12.5, 24.5, 36.5, 22.5, 44.5, 66.5]);
    assert_eq!(values(apart.weight("seen").unwrap()), [22.5]);
    apart.set_weights(&[("seen", tensor(&[1], &[0.0]))].into_iter().collect()).unwrap();
    assert_eq!(step(&mut apart, &x).unwrap(), [1.0, 2.0, 3.0, 11.0, 22.0, 33.0]);
}

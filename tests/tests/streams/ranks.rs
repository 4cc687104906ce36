//! Sessions that train together, as threads, against one session.

use std::sync::Arc;
use std::thread;

use poptorch_compiler::{
    AdamW, Builder, Compiler, DType, DeviceKind, Dim, Lamb, MeanStrategy, Optimizer, Options, Reduction, Session, Sgd,
    StepIo, Tensor, ThreadCollectives, Weights,
};
use poptorch_tests::{Classifier, Inputs, assert_close, io};

/// What `work` gives on each of so many `ranks`, whose sessions `compiler` describes.
pub(crate) fn on_ranks<T: Send>(
    ranks: usize,
    compiler: impl Fn(usize) -> Compiler + Sync,
    work: impl Fn(usize, Session) -> T + Sync,
) -> Vec<T> {
    let run = &|rank, collectives| work(rank, compiler(rank).collectives(Arc::new(collectives)).build().unwrap());
    thread::scope(|scope| {
        let all = ThreadCollectives::connect(ranks).into_iter().enumerate();
        let threads: Vec<_> = all.map(|(rank, collectives)| scope.spawn(move || run(rank, collectives))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The rows of `rank`, if `whole` is read as `[rounds, ranks, rows]`.
fn share(whole: &Inputs, rank: usize, ranks: usize, rows: usize) -> Inputs {
    let own: Vec<_> = (0..whole[0].1.shape()[0]).filter(|row| row / rows % ranks == rank).collect();
    whole.iter().map(|(name, value)| (name.clone(), value.select_rows(&own).unwrap())).collect()
}

fn compiler(model: &Classifier, optimizer: impl Into<Optimizer>, options: Options) -> Compiler {
    Compiler::new(model.graph.clone()).optimizer(optimizer).options(options.with_threads(1))
}

/// The losses of five steps on the `batch` of each, and the weights afterwards.
fn train(mut session: Session, batch: impl Fn(u64) -> Inputs) -> (Tensor, Weights) {
    let losses: Vec<_> = (0..5).map(|step| session.train(&io(&batch(step))).unwrap() as f32).collect();
    (Tensor::new([5], &losses).unwrap(), session.weights())
}

fn assert_follows(case: &str, found: &(Tensor, Weights), expected: &(Tensor, Weights)) {
    assert_close(&format!("{case}, losses"), &found.0, &expected.0);
    expected.1.iter().for_each(|(name, value)| assert_close(&format!("{case}, {name}"), &found.1[name], value));
}

#[test]
fn ranks_follow_one_process_with_all_their_replicas() {
    let (dropout, norm) = (Classifier::with_dropout(12), Classifier::perceptron(7, 9));
    let (plain, sgd) = (Options::default, || Optimizer::from(Sgd::new(0.05).momentum(0.9)));
    let looping = plain().with_device_iterations(2).with_gradient_accumulation(2);
    for (case, model, optimizer, options, ranks, replicas) in [
        ("two", &dropout, sgd(), plain(), 2, 1),
        ("four", &dropout, Lamb::new(0.01).into(), plain(), 4, 1),
        ("loops", &dropout, sgd(), looping.clone(), 3, 2),
        ("running mean", &dropout, sgd(), looping.with_mean_strategy(MeanStrategy::Running), 2, 2),
        ("sum", &dropout, sgd(), plain().with_reduction(Reduction::Sum), 2, 1),
        ("simulated", &dropout, sgd(), plain().with_device(DeviceKind::Sim).with_tiles_per_ipu(4), 2, 2),
        ("batch norm", &norm, sgd(), plain().with_broadcast_buffers(false), 2, 2),
    ] {
        let rounds = options.device_iterations() * options.gradient_accumulation();
        let whole = |step| model.batch(rounds * ranks * replicas * 4, step);
        let with = |replicas| compiler(model, optimizer.clone(), options.clone().with_replication_factor(replicas));
        let expected = train(with(ranks * replicas).build().unwrap(), whole);
        let found = on_ranks(
            ranks,
            |_| with(replicas),
            |rank, session| train(session, |step| share(&whole(step), rank, ranks, replicas * 4)),
        );
        assert_follows(case, &found[0], &expected);
        for (losses, weights) in &found {
            assert_eq!((losses, &weights["head.weight"]), (&found[0].0, &found[0].1["head.weight"]), "{case}");
        }
    }
}

/// The sum of `x * w` over a row, whose gradient is the mean row of `x`. It has two weights, of `width` each.
fn dot(dtype: DType, width: usize) -> Compiler {
    let mut g = Builder::new();
    let x = g.input("x", dtype, [Dim::open("batch"), width.into()]).unwrap();
    let zeros = Tensor::zeros(poptorch_compiler::TensorType::new(dtype, [width, 1])).unwrap();
    let [a, b] = ["a", "b"].map(|name| g.weight(name, zeros.clone()).and_then(|w| g.matmul(x, w)).unwrap());
    let loss = g.sub(a, b).and_then(|y| g.reduce_mean(y, [0, 1], poptorch_compiler::ReducedAxes::Drop)).unwrap();
    g.set_loss(loss).unwrap();
    Compiler::new(g.finish()).options(Options::default().with_threads(1))
}

#[test]
fn gradients_of_every_float_type_and_of_several_buckets_are_averaged() {
    for (dtype, width) in [(DType::F32, 2_100_001), (DType::F64, 1_100_001), (DType::F16, 5), (DType::BF16, 5)] {
        let values = |value: &dyn Fn(f64) -> f64| (0..width).map(|at| value((at % 13) as f64)).collect::<Vec<_>>();
        let tensor = |shape, values: Vec<f64>| Tensor::new::<f64>(shape, &values).unwrap().cast(dtype).unwrap();
        let optimizer = Sgd::new(1.0);
        let optimizer = if dtype.size() == 2 { optimizer.accumulator_type(dtype) } else { optimizer };
        let found = on_ranks(
            2,
            |_| dot(dtype, width).optimizer(optimizer.clone()),
            |rank, mut session| {
                let x = tensor([1, width], values(&|x| if rank == 0 { x } else { 3.0 * x + 2.0 }));
                session.train(&StepIo::new().input("x", &x)).unwrap();
                session.weights()
            },
        );
        for weights in found {
            assert!(weights["a"] == tensor([width, 1], values(&|x| -2.0 * x - 1.0)), "{dtype}");
            assert!(weights["b"] == tensor([width, 1], values(&|x| 2.0 * x + 1.0)), "{dtype}");
        }
    }
}

#[test]
fn stochastic_rounding_leaves_the_ranks_with_the_same_weights() {
    let options = Options::default().with_threads(1).with_stochastic_rounding(true);
    let found = on_ranks(
        2,
        |_| dot(DType::F16, 64).optimizer(Sgd::new(0.37)).options(options.clone()),
        |rank, mut session| {
            let x = poptorch_tests::floats(DType::F16, &[2, 64], rank as u64);
            (0..3).for_each(|_| _ = session.train(&StepIo::new().input("x", &x)).unwrap());
            session.weights()
        },
    );
    assert_eq!(found[0], found[1]);
}

#[test]
fn large_gradients_on_one_rank_halve_the_loss_scale_on_all() {
    let options = Options::default().with_threads(1).with_automatic_loss_scaling(true);
    let compiler = |_| dot(DType::F16, 2).optimizer(Sgd::new(0.0).loss_scaling(64.0)).options(options.clone());
    let found = on_ranks(2, compiler, |rank, mut session| {
        // 64 times 200 is finite in f16, but beyond an eighth of its range.
        [1.0, if rank == 1 { 200.0 } else { 1.0 }].map(|x| {
            let x = Tensor::new([1, 2], &[x, 0.5_f32]).unwrap().cast(DType::F16).unwrap();
            session.train(&StepIo::new().input("x", &x)).unwrap();
            session.optimizer_state().unwrap()["LossScale___"].values::<f32>().unwrap()[0]
        })
    });
    assert_eq!(found, [[128.0, 64.0]; 2]);
}

#[test]
fn every_rank_starts_from_the_state_of_the_first() {
    let model = Classifier::with_dropout(12);
    let with = |seed| compiler(&model, Sgd::new(0.05), Options::default().with_random_seed(seed));
    let alone = Options::default().with_replication_factor(2).with_random_seed(7);
    let expected = train(compiler(&model, Sgd::new(0.05), alone).build().unwrap(), |step| model.batch(8, step));
    let found = on_ranks(
        2,
        |rank| with(7 + rank as u64),
        |rank, mut session| {
            if rank == 1 {
                session.set_weights(&expected.1).unwrap();
            }
            train(session, |step| share(&model.batch(8, step), rank, 2, 4))
        },
    );
    assert_follows("rank 1", &found[1], &expected);
}

#[test]
fn ranks_that_differ_are_all_refused_with_the_difference() {
    let (model, wider) = (Classifier::with_dropout(12), Classifier::with_dropout(13));
    let plain = Options::default;
    for (other, expected) in [
        (compiler(&wider, Sgd::new(0.05), plain()), "input `x` is"),
        (compiler(&model, Sgd::new(0.1), plain()), "learningRate is 0.1, and 0.05 on rank 0"),
        (compiler(&model, AdamW::new(0.05), plain()), "the optimizer's type"),
        (compiler(&model, Sgd::new(0.05), plain().with_device_iterations(2)), "`device_iterations` is 2"),
    ] {
        let with = |rank| if rank == 2 { other.clone() } else { compiler(&model, Sgd::new(0.05), plain()) };
        for error in on_ranks(3, with, |_, mut session| session.train(&io(&model.batch(4, 0))).unwrap_err()) {
            let message = error.to_string();
            assert!(message.contains("rank 2 does not match") && message.contains(expected), "{message}");
        }
    }
}

#[test]
fn a_step_that_fails_on_one_rank_fails_on_all_and_changes_nothing() {
    let model = Classifier::with_dropout(12);
    let (mut bad_label, mut no_label) = (model.batch(4, 0), model.batch(4, 0));
    bad_label[1].1 = Tensor::new([4], &[0_i64, 1, 99, 2]).unwrap();
    no_label.pop();
    for (bad, expected) in [(bad_label, "99"), (no_label, "labels")] {
        let found = on_ranks(
            2,
            |_| compiler(&model, Sgd::new(0.05), Options::default()),
            |rank, mut session| {
                let (before, good) = (session.weights(), model.batch(4, rank as u64));
                let message = session.train(&io(if rank == 1 { &bad } else { &good })).unwrap_err().to_string();
                assert!(message.contains(expected) && (rank == 1 || message.contains("rank 1 failed")), "{message}");
                assert_eq!(session.weights(), before);
                train(session, |step| share(&model.batch(8, step), rank, 2, 4))
            },
        );
        let mut alone =
            compiler(&model, Sgd::new(0.05), Options::default().with_replication_factor(2)).build().unwrap();
        alone.set_random_state(poptorch_compiler::RandomState::new(0, 2)).unwrap();
        assert_follows(expected, &found[0], &train(alone, |step| model.batch(8, step)));
    }
}

#[test]
fn ranks_that_part_ways_say_so() {
    let model = Classifier::with_dropout(12);
    let (batch, with) = (model.batch(4, 0), |_| compiler(&model, Sgd::new(0.05), Options::default()));
    let after_a_step = |then: fn(usize, &mut Session) -> bool| {
        on_ranks(2, with, |rank, mut session| {
            session.train(&io(&batch)).unwrap();
            then(rank, &mut session).then(|| session.train(&io(&batch)).unwrap_err().to_string())
        })
    };
    let messages = after_a_step(|rank, _| rank == 0);
    assert!(messages[0].as_ref().unwrap().contains("rank 1 has ended"), "{messages:?}");
    let messages = after_a_step(|rank, session| rank == 0 || session.set_learning_rate(0.01).is_ok());
    assert!(messages.iter().all(|message| message.as_ref().unwrap().contains("learning rate")), "{messages:?}");
}

#[test]
fn weights_must_be_set_alike_on_all_ranks() {
    let model = Classifier::with_dropout(12);
    let (batch, with) = (model.batch(4, 0), |_| compiler(&model, Sgd::new(0.05), Options::default()));
    on_ranks(2, with, |rank, mut session| {
        let first = session.weights();
        session.train(&io(&batch)).unwrap();
        if rank == 0 {
            session.set_weights(&session.weights()).unwrap();
        }
        session.train(&io(&batch)).unwrap();
        for loader in 0..2 {
            if rank == loader {
                session.set_weights(&first).unwrap();
            }
            match session.train(&io(&batch)) {
                Err(error) => assert!(loader == 0 && error.to_string().contains("load weights"), "{error}"),
                Ok(_) => assert_eq!(loader, 1),
            }
        }
    });
}

#[test]
fn options_that_the_ranks_cannot_honour_are_refused() {
    let (model, plain) = (Classifier::perceptron(7, 9), Options::default);
    let (batch, with) = (model.batch(4, 0), |options| compiler(&model, Sgd::new(0.05), options));
    let mut in_replicas = plain();
    in_replicas.set("globalReplicationFactor", "2").unwrap();
    for options in [plain().with_process(1, 2), in_replicas] {
        let mut session = with(options).build().unwrap();
        session.infer(&io(&batch)).unwrap();
        assert!(session.train(&io(&batch)).unwrap_err().to_string().contains("nothing connects them"));
    }
    let first = Arc::new(ThreadCollectives::connect(2).remove(0));
    let message = with(plain().with_process(1, 2)).collectives(first).build().unwrap_err().to_string();
    assert!(message.contains("rank 1 of 2, but it was started as rank 0 of 2"), "{message}");
    for error in on_ranks(2, |_| with(plain()), |_, mut session| session.train(&io(&batch)).unwrap_err()) {
        assert!(error.to_string().contains("`broadcast_buffers`"), "{error}");
    }
}

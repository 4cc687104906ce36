use std::collections::HashSet;
use std::thread;

use poptorch_compiler::{
    AdamW, Builder, Compiler, Conv, DType, Dim, Error, Mode, Options, RandomState, ReducedAxes, Session, Sgd, StepIo,
    Tensor,
};
use poptorch_tests::{Case, Classifier, assert_like_plain_loops, io};

use crate::{full, mean, session_of, values};

const COUNT: usize = 40_000;

fn noise(options: Options, count: i64) -> Session {
    session_of(options, |g| g.random_uniform(DType::F32, [count], 0.0..1.0))
}

fn draw(session: &Session) -> Tensor {
    session.infer(&StepIo::new()).unwrap()["y"].clone()
}

/// Each bound is five standard errors.
#[test]
fn draws_follow_their_distributions() {
    let error = 5.0 / (COUNT as f64).sqrt();
    for dtype in [DType::F16, DType::F32, DType::F64] {
        let even = values(&draw(&session_of(Options::default(), |g| g.random_uniform(dtype, [200, 200], -1.0..3.0))));
        assert!(even.iter().all(|value| (-1.0..3.0).contains(value)), "{dtype}");
        for bound in [-0.5, 1.0, 2.0] {
            let share = mean(even.iter().map(|&value| f64::from(value < bound)));
            assert!((share - (bound + 1.0) / 4.0).abs() < error / 2.0, "{dtype}: {share} lie below {bound}");
        }
        let bell = values(&draw(&session_of(Options::default(), |g| g.random_normal(dtype, [200, 200], 1.0, 2.0))));
        let unit: Vec<_> = bell.iter().map(|value| (value - 1.0) / 2.0).collect();
        for (power, expected, variance) in [(1, 0.0, 1.0_f64), (2, 1.0, 2.0), (3, 0.0, 15.0), (4, 3.0, 96.0)] {
            let moment = mean(unit.iter().map(|value| value.powi(power)));
            assert!((moment - expected).abs() < error * variance.sqrt(), "{dtype}: moment {power} is {moment}");
        }
        for lag in 1..=4 {
            assert!(mean(unit.iter().zip(&unit[lag..]).map(|(a, b)| a * b)).abs() < error, "{dtype}: lag {lag}");
        }
    }
}

#[test]
fn rounding_never_reaches_the_end_of_a_uniform_range() {
    for options in [Options::default(), Options::default().with_stochastic_rounding(true)] {
        let session = session_of(options, |g| g.random_uniform(DType::BF16, [COUNT as i64], 0.0..1.0));
        assert!(values(&draw(&session)).iter().all(|value| (0.0..1.0).contains(value)));
    }
}

#[test]
fn equal_looking_random_ops_are_neither_merged_nor_folded() {
    let session = session_of(Options::default(), |g| {
        let ones = g.constant(full(DType::F32, 64, 1.0));
        let parts = [
            g.random_normal(DType::F32, [64], 0.0, 1.0)?,
            g.random_normal(DType::F32, [64], 0.0, 1.0)?,
            g.dropout_training(ones, 0.5)?,
            g.dropout_training(ones, 0.5)?,
        ];
        g.concat(&parts, 0)
    });
    let steps = [draw(&session), draw(&session)];
    assert_eq!(steps.iter().flat_map(|step| step.bytes().chunks(4 * 64)).collect::<HashSet<_>>().len(), 8);
}

#[test]
fn the_seed_and_the_state_decide_the_numbers() {
    let mut session = noise(Options::default().with_random_seed(5), 8);
    let [first, second] = [draw(&session), draw(&session)];
    assert_ne!(first, second);
    assert_ne!(first, draw(&noise(Options::default(), 8)));
    assert_eq!((session.random_seed(), session.random_state()), (5, Ok(RandomState::new(5, 2))));
    session.set_random_seed(0);
    assert_eq!(draw(&session), draw(&noise(Options::default(), 8)));
    session.set_random_state(RandomState::new(5, 1)).unwrap();
    assert_eq!(draw(&session), second);
    assert_eq!((session.cached_programs(), session.weights().iter().count()), (1, 0));
}

#[test]
fn the_state_can_be_closed() {
    let mut session = noise(Options::default().with_rng_state_access(false), 8);
    assert_eq!(session.random_state(), Err(Error::RandomStateClosed));
    let error = session.set_random_state(RandomState::new(1, 1)).unwrap_err();
    assert!(error.to_string().contains("enableLoadAndOffloadRNGState"), "{error}");
}

#[test]
fn threads_that_infer_at_once_share_out_the_steps() {
    let (alone, shared) = (noise(Options::default(), 8), noise(Options::default(), 8));
    let expected: HashSet<_> = (0..60).map(|_| draw(&alone)).collect();
    let found: HashSet<_> = thread::scope(|scope| {
        let threads = [(); 3].map(|()| scope.spawn(|| (0..20).map(|_| draw(&shared)).collect::<Vec<_>>()));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!((found.len(), found), (60, expected));
}

#[test]
fn each_device_iteration_draws_as_a_step_of_its_own_would() {
    let build = |g: &mut Builder| {
        let x = g.input("x", DType::F32, [64])?;
        g.dropout_training(x, 0.5)
    };
    let single = session_of(Options::default(), build);
    let looped = session_of(Options::default().with_device_iterations(3), build);
    let run = |session: &Session, count| {
        values(&session.infer(&StepIo::new().input("x", &full(DType::F32, count, 1.0))).unwrap()["y"])
    };
    let expected: Vec<_> = (0..6).flat_map(|_| run(&single, 64)).collect();
    assert_eq!([run(&looped, 192), run(&looped, 192)].concat(), expected);
}

#[test]
fn each_accumulated_micro_batch_has_a_mask_of_its_own() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [200]).unwrap();
    let w = g.weight("w", full(DType::F32, 200, 0.0)).unwrap();
    let loss = g.mul(x, w).and_then(|y| g.dropout(y, 0.5)).and_then(|y| g.reduce_sum(y, [], ReducedAxes::Drop));
    g.set_loss(loss.unwrap()).unwrap();
    let session = |options| Compiler::new(g.graph().clone()).optimizer(Sgd::new(1.0)).options(options).build().unwrap();
    let (mut single, mut accumulating) =
        (session(Options::default()), session(Options::default().with_gradient_accumulation(4)));
    (0..4).for_each(|_| _ = single.train(&StepIo::new().input("x", &full(DType::F32, 200, 0.25))).unwrap());
    accumulating.train(&StepIo::new().input("x", &full(DType::F32, 800, 1.0))).unwrap();
    assert_eq!(values(&accumulating.weights()["w"]), values(&single.weights()["w"]));
    assert_eq!(accumulating.random_state(), single.random_state());
}

#[test]
fn dropout_drops_in_training_only_and_its_gradient_has_the_same_mask() {
    let mut g = Builder::new();
    let w = g.weight("w", full(DType::F32, COUNT, 1.0)).unwrap();
    let y = g.dropout(w, 0.75).unwrap();
    let ramp: Vec<_> = (0..COUNT).map(|at| (at % 7 + 1) as f32).collect();
    let ramp = g.constant(Tensor::new([COUNT], &ramp).unwrap());
    let loss = g.mul(y, ramp).and_then(|terms| g.reduce_sum(terms, [], ReducedAxes::Drop)).unwrap();
    g.output("y", y).and_then(|()| g.set_loss(loss)).unwrap();
    let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(1.0)).build().unwrap();
    assert_eq!(draw(&session), full(DType::F32, COUNT, 1.0));
    assert_eq!(session.evaluate(&StepIo::new()).unwrap().outputs["y"], full(DType::F32, COUNT, 1.0));
    assert_eq!(session.random_state().unwrap().step, 0);

    let loss = session.train(&StepIo::new()).unwrap();
    let gradients: Vec<_> = values(&session.weights()["w"]).iter().map(|weight| 1.0 - weight).collect();
    assert!(gradients.iter().enumerate().all(|(at, &found)| found == 0.0 || found == 4.0 * (at % 7 + 1) as f64));
    assert_eq!(gradients.iter().sum::<f64>(), loss);
    assert!((mean(gradients.iter().map(|&found| f64::from(found == 0.0))) - 0.75).abs() < 0.01);
}

#[test]
fn a_mask_does_not_depend_on_layout_fusion_or_instruction_set() {
    let mut g = Case::new(DType::F32);
    let (x, filters) = (g.x(&[2, 3, 9, 7]), g.w(&[5, 3, 3, 3]));
    let y = g.conv(x, filters, None, Conv::default()).and_then(|y| g.dropout(y, 0.4)).unwrap();
    let z = g.transpose(y, &[]).and_then(|z| g.dropout(z, 0.2)).unwrap();
    g.conclude(&[y, z]).unwrap();
    assert!(assert_like_plain_loops("dropout", g.graph(), &g.inputs));
}

#[test]
fn dropout_trains_to_the_same_bits_on_any_number_of_threads() {
    let (model, rows) = (Classifier::with_dropout(300), [256, 256, 131]);
    let [alone, shared @ ..] = [1, 2, 3].map(|threads| {
        let mut session = model.session(Options::default().with_threads(threads));
        let ops = session.profile(Mode::Training, &io(&model.batch(256, 9))).unwrap();
        assert!(ops.iter().any(|op| op.primitive == "random" && op.blocks >= threads), "{ops:#?}");
        rows.into_iter().zip(0..).for_each(|(rows, seed)| _ = session.train(&io(&model.batch(rows, seed))).unwrap());
        session.weights()
    });
    assert!(shared.iter().all(|weights| *weights == alone));
}

#[test]
fn restored_state_and_weights_repeat_a_run() {
    let model = Classifier::with_dropout(12);
    let train = |session: &mut Session| [0, 1, 2].map(|seed| session.train(&io(&model.batch(8, seed))).unwrap());
    let mut first = model.session_with(AdamW::new(0.01), Options::default().with_random_seed(3));
    train(&mut first);
    let (weights, moments, random) = (first.weights(), first.optimizer_state().unwrap(), first.random_state().unwrap());
    let expected = train(&mut first);
    for restores_random_state in [true, false] {
        let mut second = model.session_with(AdamW::new(0.01), Options::default().with_random_seed(3));
        second.set_weights(&weights).and_then(|()| second.set_optimizer_state(&moments)).unwrap();
        if restores_random_state {
            second.set_random_state(random).unwrap();
        }
        assert_eq!(train(&mut second) == expected, restores_random_state);
        assert_eq!(second.weights() == first.weights(), restores_random_state);
    }
}

#[test]
fn bad_settings_are_named() {
    let mut g = Builder::new();
    let open = g.input("x", DType::F32, [Dim::open("batch")]).unwrap();
    let integers = g.input("n", DType::I32, [2]).unwrap();
    for (result, expected) in [
        (g.dropout(open, 1.5), "ratio: 1.5 is not a probability"),
        (g.dropout(open, -0.1), "ratio: -0.1 is not a probability"),
        (g.dropout(open, f64::NAN), "ratio: NaN is not a probability"),
        (g.dropout(integers, 0.5), "the operand must be a float, not i32"),
        (g.random_uniform(DType::I32, [2], 0.0..1.0), "the result must be a float, not i32"),
        (g.random_uniform(DType::F32, [2], 1.0..0.0), "range: 1..0 must not fall"),
        (g.random_uniform(DType::F16, [2], 0.0..1e5), "must fit f16"),
        (g.random_normal(DType::F32, [2], f64::INFINITY, 1.0), "mean: inf must fit f32"),
        (g.random_normal(DType::F32, [2], 0.0, -1.0), "deviation: -1 must not be negative"),
        (g.random_normal(DType::F32, [-2], 0.0, 1.0), "shape: [-2] has a negative size"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

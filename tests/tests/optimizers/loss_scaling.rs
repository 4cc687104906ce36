//! Loss scaling, fixed and automatic, where it matters: in `f16`.

use poptorch_compiler::{
    Adam, Attribute, Builder, Compiler, DType, Error, Lamb, Optimizer, Options, ReducedAxes, RmsProp, Session, Sgd,
    StepIo, Tensor,
};

use crate::model::{assert_within, flat, numbers, session_with, train};

const METHOD: &str = "automaticLossScalingSettings.gradientTensorTrackingMethod";

fn half(shape: &[usize], value: f64) -> Tensor {
    Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap().cast(DType::F16).unwrap()
}

/// `loss = sum(x @ w * a) * b`, in `f16`, with `w` 1x1 and 0 at first. So the gradient is `b` after the sum, and
/// `x * a * b` at the weight.
fn chain(optimizer: impl Into<Optimizer>, options: Options) -> Result<Session, Error> {
    let mut g = Builder::new();
    let [x, a] = ["x", "a"].map(|name| g.input(name, DType::F16, [1, 1]).unwrap());
    let b = g.input("b", DType::F16, [0_usize; 0])?;
    let w = g.weight("w", half(&[1, 1], 0.0))?;
    let product = g.matmul(x, w)?;
    let product = g.mul(product, a)?;
    g.suggest_name(product, "scaled");
    let sum = g.reduce_sum(product, [0, 1], ReducedAxes::Drop)?;
    let loss = g.mul(sum, b)?;
    g.set_loss(loss)?;
    Compiler::new(g.finish()).optimizer(optimizer).options(options).build()
}

fn step(session: &mut Session, [x, a, b]: [f64; 3]) -> Result<f64, Error> {
    let (x, a, b) = (half(&[1, 1], x), half(&[1, 1], a), half(&[], b));
    session.train(&StepIo::new().input("x", &x).input("a", &a).input("b", &b))?;
    Ok(numbers(session.weight("w")?)[0])
}

fn automatic() -> Options {
    Options::default().with_automatic_loss_scaling(true)
}

fn scale(session: &Session) -> f64 {
    numbers(&session.optimizer_state().unwrap()["LossScale___"])[0]
}

fn two_to(power: i32) -> f64 {
    2.0_f64.powi(power)
}

#[test]
fn a_scaled_loss_keeps_a_gradient_that_f16_would_lose() {
    let (inputs, sgd) = ([two_to(-10); 3], Sgd::new(two_to(30)));
    let first_step = |sgd: Sgd| step(&mut chain(sgd, Options::default()).unwrap(), inputs).unwrap();
    assert_eq!(first_step(sgd.clone()), 0.0);
    assert_eq!(first_step(sgd.clone().loss_scaling(4096.0)), -1.0);
    assert_eq!(first_step(sgd.loss_scaling(Attribute::variable(4096.0))), -1.0);
}

#[test]
fn a_scale_beyond_f16_needs_its_option() {
    let (inputs, sgd) = ([two_to(-14); 3], Sgd::new(two_to(42)).loss_scaling(two_to(28)));
    let message = step(&mut chain(sgd.clone(), Options::default()).unwrap(), inputs).unwrap_err().to_string();
    assert!(message.contains("lossScaling") && message.contains("ensureFp32LossScaleTensor"), "{message}");
    assert_eq!(step(&mut chain(sgd, Options::default().with_f32_loss_scale(true)).unwrap(), inputs), Ok(-1.0));
}

#[test]
fn each_setting_changes_how_the_scale_moves() {
    let mut products = automatic();
    products.set(METHOD, "1").unwrap();
    // The gradients are 64, 8 and 8 times the scale. The edge is at 8188, and an f16 ends at 65504.
    let steep = [1.0, 0.125, 64.0];
    let shallow = [1.0, 1.0, two_to(-10)];
    for (case, options, first, inputs, expected) in [
        ("defaults", automatic(), 32.0, steep, [64, 128, 64, 128, 64]),
        ("edge", automatic().with_loss_scaling_bin_edge(0.5), 32.0, steep, [64, 128, 256, 512, 256]),
        ("threshold", automatic().with_loss_scaling_threshold(0.9), 32.0, steep, [64, 128, 256, 512, 1024]),
        ("period", automatic().with_loss_scaling_update_period(2), 64.0, steep, [64, 128, 128, 64, 64]),
        ("products", products, 32.0, steep, [64, 128, 256, 512, 1024]),
        ("a weight", automatic().with_tracked_tensor("w"), 32.0, steep, [64, 128, 256, 512, 1024]),
        ("a tensor", automatic().with_tracked_tensor("scaled"), 32.0, steep, [64, 128, 64, 128, 64]),
        ("ceiling", automatic(), 16384.0, shallow, [32768, 16384, 32768, 16384, 32768]),
        ("f32", automatic().with_f32_loss_scale(true), 16384.0, shallow, [32768, 65536, 131072, 262144, 524288]),
    ] {
        let mut session = chain(Sgd::new(two_to(-10)).loss_scaling(first), options).unwrap();
        assert_eq!(scale(&session), first, "{case}");
        for (taken, expected) in (1..).zip(expected) {
            let weight = step(&mut session, inputs).unwrap();
            assert_eq!(weight, -f64::from(taken) * two_to(-10) * inputs.iter().product::<f64>(), "{case}");
            assert_eq!(scale(&session), f64::from(expected), "{case}, step {taken}");
        }
    }
}

#[test]
fn a_step_that_overflows_changes_nothing_but_the_scale() {
    let optimizers: [Optimizer; 5] = [
        Sgd::new(0.01).momentum(0.9).dampening(0.1).loss_scaling(16.0).into(),
        Sgd::new(0.01).momentum(0.9).weight_decay(0.1).combined_velocity().loss_scaling(16.0).into(),
        Adam::new(0.01).max_grad_norm(1.0).loss_scaling(16.0).into(),
        Lamb::new(0.01).loss_scaling(16.0).into(),
        RmsProp::new(0.01).centered().momentum(0.9).loss_scaling(16.0).into(),
    ];
    for optimizer in optimizers {
        let mut session = chain(optimizer, automatic().with_loss_scaling_update_period(100)).unwrap();
        let moments = |session: &Session| {
            let state = session.optimizer_state().unwrap().into_iter();
            state.filter(|(name, _)| !name.starts_with("LossScale")).collect::<Vec<_>>()
        };
        let (weight, before) = (step(&mut session, [1.0; 3]).unwrap(), moments(&session));
        // The first gradient is infinite, and the second NaN.
        for (inputs, expected) in [([1.0, 1000.0, 1000.0], 8.0), ([0.0, 1000.0, 1000.0], 4.0)] {
            assert_eq!(step(&mut session, inputs), Ok(weight));
            assert_eq!((scale(&session), &moments(&session)), (expected, &before));
        }
        assert!(step(&mut session, [1.0; 3]).unwrap() < weight);
    }
}

#[test]
fn a_new_loss_scaling_restarts_the_adapted_scale() {
    let sgd = |scaling| Sgd::new(0.01).loss_scaling(Attribute::variable(scaling));
    let mut session = chain(sgd(4.0), automatic()).unwrap();
    step(&mut session, [1.0; 3]).unwrap();
    session.set_learning_rate(0.1).unwrap();
    assert_eq!(scale(&session), 8.0);
    session.set_optimizer(sgd(128.0)).unwrap();
    assert_eq!(scale(&session), 128.0);
}

#[test]
fn an_f16_net_follows_the_f32_one() {
    let mut sessions = [(DType::F16, automatic()), (DType::F32, Options::default())]
        .map(|(dtype, options)| session_with(dtype, Sgd::new(0.05).momentum(0.5), options));
    let [narrow, full] = sessions.each_mut().map(|session| (train(session, 0..30), flat(&session.weights())).1);
    assert_within(0.01, &narrow, &full, "weights");
    assert!(scale(&sessions[0]) >= 1024.0);
}

#[test]
fn tracked_tensors_must_be_named_and_have_gradients() {
    let mut options = automatic();
    options.set(METHOD, "2").unwrap();
    for (options, words) in [
        (options, "0 names in `toTrackTensors`"),
        (automatic().with_tracked_tensor("v"), "no tensor named `v`"),
        (automatic().with_tracked_tensor("x"), "the gradient of `x`, which has none"),
    ] {
        let stepped = chain(Sgd::new(0.1), options).and_then(|mut session| step(&mut session, [1.0; 3]));
        let message = stepped.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_scale_that_f16_cannot_hold_is_refused_however_it_arrives() {
    let (sgd, folder) =
        (|scale: f64| Sgd::new(1.0).loss_scaling(Attribute::variable(scale)), tempfile::tempdir().unwrap());
    let mut options = Options::default();
    options.set("enableEngineCaching", "true").unwrap();
    options.set("cachePath", folder.path().to_str().unwrap()).unwrap();
    for scale in [1e5, 1e-8] {
        let mut session = chain(sgd(8.0), options.clone()).unwrap();
        assert_eq!(step(&mut session, [1.0; 3]).unwrap(), -1.0);
        let after_compiling = session.set_optimizer(sgd(scale)).unwrap_err();
        assert_eq!(step(&mut session, [1.0; 3]).unwrap(), -2.0);

        let mut session = chain(sgd(8.0), Options::default()).unwrap();
        session.set_optimizer(sgd(scale)).unwrap();
        let before_compiling = step(&mut session, [1.0; 3]).unwrap_err();
        let from_the_cache = step(&mut chain(sgd(scale), options.clone()).unwrap(), [1.0; 3]).unwrap_err();
        for error in [after_compiling, before_compiling, from_the_cache] {
            assert!(error.to_string().contains("lossScaling"), "{error}");
        }
    }
}

#[test]
fn the_scale_stays_within_an_f16_accumulator() {
    let mut g = Builder::new();
    let (x, w) =
        (g.input("x", DType::F32, [1]).unwrap(), g.weight("w", Tensor::new([1], &[0.0_f32]).unwrap()).unwrap());
    let loss = g.mul(x, w).unwrap();
    g.set_loss(loss).unwrap();
    let (sgd, options) = (Sgd::new(1.0).accumulator_type(DType::F16), automatic().with_gradient_accumulation(2));
    let mut session = Compiler::new(g.finish()).optimizer(sgd).options(options).build().unwrap();
    let x = Tensor::new([2], &[1.0_f32; 2]).unwrap();
    for _ in 0..60 {
        session.train(&StepIo::new().input("x", &x)).unwrap();
    }
    assert_eq!(numbers(session.weight("w").unwrap()), [-60.0], "no step may be skipped");
}

#[test]
fn the_option_turns_off_the_scaling_of_another_sessions_optimizer() {
    let optimizer = chain(Sgd::new(1.0), automatic()).unwrap().optimizer().unwrap().clone();
    let session = chain(optimizer, Options::default().with_automatic_loss_scaling(false)).unwrap();
    assert!(session.optimizer_state().unwrap().iter().all(|(name, _)| name != "LossScale___"));
}

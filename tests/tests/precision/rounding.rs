use std::collections::BTreeSet;

use poptorch_compiler::{Builder, Compiler, DType, Fusion, Options, ReducedAxes, Sgd, StepIo, Tensor};

use crate::{full, mean, session_of, values};

const COUNT: usize = 40_000;

fn stochastic() -> Options {
    Options::default().with_stochastic_rounding(true)
}

#[test]
fn a_value_goes_to_its_two_neighbours_and_is_right_on_average() {
    let power = |exponent| 2_f64.powi(exponent);
    for (dtype, below, spacing, share) in [
        (DType::F16, 1.0, power(-10), 0.25),
        (DType::F16, 1.0 - power(-11), power(-11), 0.875),
        (DType::F16, -2048.0 - 2.0, 2.0, 0.9375),
        (DType::F16, 0.0, power(-24), 0.125),
        (DType::F16, 65_472.0, 32.0, 0.5),
        (DType::BF16, 1.0, power(-7), 0.0625),
        (DType::BF16, -power(100), power(92), 0.75),
    ] {
        for source in [DType::F32, DType::F64] {
            let session = session_of(stochastic(), |g| g.input("x", source, [COUNT]).and_then(|x| g.cast(x, dtype)));
            let x = full(source, COUNT, below + share * spacing);
            let rounded = values(&session.infer(&StepIo::new().input("x", &x)).unwrap()["y"]);
            let case = format!("{share} of the way from {below}, {source} to {dtype}");
            assert!(rounded.iter().all(|&value| value == below || value == below + spacing), "{case}");
            let found = mean(rounded.iter().map(|&value| f64::from(value != below)));
            assert!((found - share).abs() < 0.01, "{case}: {found}");
        }
    }
}

#[test]
fn what_needs_no_rounding_stays() {
    for dtype in [DType::F16, DType::BF16] {
        let x = Tensor::new([7], &[0.0, -0.0, 1.5, -4096.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]).unwrap();
        let session = session_of(stochastic(), |g| g.input("x", DType::F32, [7]).and_then(|x| g.cast(x, dtype)));
        let found = &session.infer(&StepIo::new().input("x", &x)).unwrap()["y"];
        assert_eq!(format!("{:?}", values(found)), format!("{:?}", values(&x)));
    }
}

#[test]
fn the_results_of_products_and_sums_are_rounded_at_random_too() {
    let session = session_of(stochastic(), |g| {
        let x = g.input("x", DType::F16, [500, 2])?;
        let ones = g.constant(full(DType::F16, 2, 1.0));
        let parts = [g.matmul(x, ones)?, g.reduce_sum(x, [1], ReducedAxes::Drop)?];
        g.concat(&parts, 0)
    });
    let x = Tensor::new([500, 2], &[2048.0_f32, 1.0].repeat(500)).unwrap().cast(DType::F16).unwrap();
    for part in values(&session.infer(&StepIo::new().input("x", &x)).unwrap()["y"]).chunks(500) {
        assert_eq!(part.iter().map(|&value| value as i32).collect::<BTreeSet<_>>(), [2048, 2050].into());
    }
}

/// Weights of 1 after 64 steps that each add a sixteenth of the spacing there.
fn after_tiny_updates(dtype: DType, spacing: f64, options: Options) -> Tensor {
    let mut g = Builder::new();
    let w = g.weight("w", full(dtype, COUNT, 1.0)).unwrap();
    let loss = g.cast(w, DType::F32).and_then(|w| g.reduce_sum(w, [], ReducedAxes::Drop)).and_then(|sum| g.neg(sum));
    g.set_loss(loss.unwrap()).unwrap();
    let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(spacing / 16.0)).options(options).build().unwrap();
    (0..64).for_each(|_| _ = session.train(&StepIo::new()).unwrap());
    session.weights()["w"].clone()
}

#[test]
fn tiny_updates_survive_on_average_and_follow_the_seed() {
    for (dtype, spacing) in [(DType::F16, 2_f64.powi(-10)), (DType::BF16, 2_f64.powi(-7))] {
        let train = |options| after_tiny_updates(dtype, spacing, options);
        assert_eq!(train(Options::default()), full(dtype, COUNT, 1.0));
        let weights = train(stochastic().with_threads(1));
        let moved = (mean(values(&weights)) - 1.0) / spacing;
        assert!((moved - 4.0).abs() < 0.05, "{dtype} moved by {moved} spacings");
        assert_eq!(train(stochastic().with_threads(3).with_fusion(Fusion::Disabled)), weights);
        assert_ne!(train(stochastic().with_random_seed(1)), weights);
    }
}

#[test]
fn a_model_without_16_bit_floats_draws_nothing() {
    let session = session_of(stochastic(), |g| g.input("x", DType::F64, [1]).and_then(|x| g.cast(x, DType::F32)));
    let y = session.infer(&StepIo::new().input("x", &full(DType::F64, 1, 0.1))).unwrap();
    assert_eq!((&y["y"], session.random_state().unwrap().step), (&full(DType::F32, 1, 0.1), 0));
}

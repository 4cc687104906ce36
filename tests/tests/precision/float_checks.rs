use poptorch_compiler::{
    AdamW, Builder, Compiler, DType, EngineError, Error, Fault, Mode, Options, ReducedAxes, Sgd, StepIo, Tensor,
    TensorId,
};
use poptorch_tests::{Built, Classifier, assert_close, io};

use crate::{full, session_of, values};

type Layer = fn(&mut Builder, TensorId) -> Built;

fn checked() -> Options {
    Options::default().with_floating_point_checks(true)
}

/// `layer`, between two others.
fn run(options: Options, dtype: DType, x: &[f64], layer: Layer) -> Result<Vec<f64>, Error> {
    let session = session_of(options, |g| {
        let x = g.input("x", dtype, [x.len()]).and_then(|x| g.neg(x)).and_then(|x| g.neg(x))?;
        g.set_label(Some("block"));
        let y = layer(g, x)?;
        g.set_label(Some("after"));
        g.abs(y)
    });
    let x = Tensor::new([x.len()], x).unwrap().cast(dtype).unwrap();
    Ok(values(&session.infer(&StepIo::new().input("x", &x))?["y"]))
}

fn culprit(error: Error) -> (String, Fault) {
    let Error::Engine(EngineError::Fault { label, fault }) = error else { panic!("{error}") };
    (label, fault)
}

#[test]
fn the_first_op_that_makes_a_nan_or_an_infinity_is_named() {
    use DType::{BF16, F16, F32, F64};
    use Fault::{Infinity, NotANumber};
    let rows: [(DType, &[f64], Layer, &str, Fault); 10] = [
        (F32, &[1.0, -1.0], |g, x| g.sqrt(x), "sqrt", NotANumber),
        (F64, &[1e300, 0.0], |g, x| g.log(x), "log", Infinity),
        (F32, &[1.0, 100.0], |g, x| g.exp(x).and_then(|y| g.sub(y, y)), "exp", Infinity),
        (F32, &[0.0], |g, x| g.div(x, x), "div", NotANumber),
        (F16, &[300.0], |g, x| g.mul(x, x), "mul", Infinity),
        (F16, &[200.0, 200.0], |g, x| g.matmul(x, x), "matmul", Infinity),
        (BF16, &[3e38, 3e38], |g, x| g.reduce_sum(x, [], ReducedAxes::Keep), "reduce", Infinity),
        (F32, &[1e5], |g, x| g.cast(x, F16), "cast", Infinity),
        (F32, &[f64::INFINITY], |g, x| g.sub(x, x), "sub", NotANumber),
        // A NaN that is handed in excuses only its own element.
        (F32, &[f64::NAN, 0.0], |g, x| g.reciprocal(x), "reciprocal", Infinity),
    ];
    for (dtype, x, layer, op, fault) in rows {
        assert_eq!(culprit(run(checked(), dtype, x, layer).unwrap_err()), (format!("{op} in block"), fault));
        assert!(run(Options::default(), dtype, x, layer).unwrap().iter().any(|value| !value.is_finite()), "{op}");
    }
}

#[test]
fn values_that_are_handed_in_or_stay_inside_an_op_pass() {
    let rows: [(&[f64], Layer, &str); 4] = [
        (&[f64::NEG_INFINITY, 0.0], |g, x| g.softmax(x, 0), "[0.0, 1.0]"),
        (&[f64::NEG_INFINITY, f64::NAN], |g, x| g.add(x, x), "[inf, NaN]"),
        (&[f64::NAN, 1.0], |g, x| g.matmul(x, x), "[NaN]"),
        (&[-1000.0], |g, x| g.sigmoid(x), "[0.0]"),
    ];
    for (x, layer, expected) in rows {
        assert_eq!(format!("{:?}", run(checked(), DType::F32, x, layer).unwrap()), expected);
    }
}

#[test]
fn a_fault_in_a_gradient_or_an_update_is_named_and_changes_no_weight() {
    for (first, rate, expected) in [(0.0, 0.1, "the gradient of sqrt in root"), (1e-6, 1e38, "the update of w")] {
        let mut g = Builder::new();
        let w = g.weight("w", full(DType::F32, 3, first)).unwrap();
        let healthy = g.weight("healthy", full(DType::F32, 3, 1.0)).unwrap();
        g.set_label(Some("root"));
        let root = g.sqrt(w).unwrap();
        g.set_label(None);
        let loss = g.add(root, healthy).and_then(|sum| g.reduce_sum(sum, [], ReducedAxes::Drop)).unwrap();
        g.set_loss(loss).unwrap();
        let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(rate)).options(checked()).build().unwrap();
        let before = session.weights();
        let (label, fault) = culprit(session.train(&StepIo::new()).unwrap_err());
        assert!(label == expected && fault == Fault::Infinity, "{label}: {fault}");
        assert_eq!(session.weights(), before);
    }
}

#[test]
fn a_healthy_model_trains_alike_and_has_no_checks_unless_it_asks() {
    let model = Classifier::convolutional(8, 4);
    let batch = model.batch(6, 0);
    let [mut plain, mut watched] = [Options::default(), checked()].map(|on| model.session_with(Sgd::new(0.1), on));
    for (session, has_checks) in [(&mut plain, false), (&mut watched, true)] {
        let ops = session.profile(Mode::Training, &io(&batch)).unwrap();
        assert_eq!(ops.iter().any(|op| op.primitive == "float_check"), has_checks);
    }
    watched.weights().iter().for_each(|(name, value)| assert_close(name, value, &plain.weights()[name]));
    let mut adaptive = model.session_with(AdamW::new(0.01).max_grad_norm(1.0), checked());
    assert!(adaptive.train(&io(&batch)).unwrap().is_finite());
}

#[test]
fn a_fault_inside_a_loop_stops_the_step() {
    let squaring: Layer = |g, x| Ok(g.repeat(9, &[x], |g, _, carried| Ok(vec![g.mul(carried[0], carried[0])?]))?[0]);
    let message = run(checked(), DType::F32, &[2.0], squaring).unwrap_err().to_string();
    assert!(["block", "trip 6", "it made an infinity"].iter().all(|part| message.contains(part)), "{message}");
}

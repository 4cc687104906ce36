//! Host functions.

use std::hint::black_box;
use std::sync::{Arc, Mutex};

use poptorch_compiler::{Builder, Compiler, DType, EngineError, Error, Options, Sgd, Tensor, TensorType};

use crate::{infer, session_for, step_io, values};

/// A builder with the host function `log`, and a function that takes what has been logged.
fn logging() -> (Builder, impl Fn() -> Vec<f64>) {
    let (mut g, log) = (Builder::new(), Arc::new(Mutex::new(Vec::new())));
    let written = Arc::clone(&log);
    let added = g.registry_mut().add_host_function("log", move |inputs, _| {
        written.lock().unwrap().extend(values(&inputs[0].to_tensor()?));
        Ok(())
    });
    added.unwrap();
    (g, move || std::mem::take(&mut *log.lock().unwrap()))
}

#[test]
fn calls_are_made_in_order_in_every_step_though_constant_equal_and_unused() {
    let (mut g, logged) = logging();
    let holds = g.input("flag", DType::Bool, [1]).unwrap();
    let [seven, eight, nine] = [7.0, 8.0, 9.0].map(|value| g.constant(Tensor::scalar(DType::F32, value)));
    g.host_call("log", &[seven], &[]).unwrap();
    g.host_call("log", &[seven], &[]).unwrap();
    g.repeat(3, &[], |g, trip, _| g.host_call("log", &[trip], &[])).unwrap();
    g.if_else(holds, |g| g.host_call("log", &[eight], &[]), |_| Ok(vec![])).unwrap();
    g.host_call("log", &[nine], &[]).unwrap();
    let graph = g.graph().clone();
    let session = session_for(g, seven);
    assert!(logged().is_empty());
    let (taken, skipped) = ([7.0, 7.0, 0.0, 1.0, 2.0, 8.0, 9.0], [7.0, 7.0, 0.0, 1.0, 2.0, 9.0]);
    for (holds, expected) in [(true, &taken[..]), (false, &skipped), (true, &taken)] {
        let inputs = [("flag", Tensor::from_bools([1], &[holds]).unwrap())];
        infer(&session, &inputs).unwrap();
        assert_eq!(logged(), expected);
        graph.evaluate(&inputs).unwrap();
        assert_eq!(logged(), expected);
    }
}

#[test]
fn a_function_sees_row_major_tensors_and_its_outputs_are_used() {
    let mut g = Builder::new();
    let added = g.registry_mut().add_host_function("first_row", |inputs, outputs| {
        assert_eq!(inputs[0].shape(), [3, 2]);
        assert!(black_box(f32::MIN_POSITIVE) / black_box(2.0) > 0.0, "subnormals are flushed");
        assert_eq!(outputs[0].values_mut::<f32>()?, [0.0; 2]);
        outputs[0].values_mut::<f32>()?.copy_from_slice(&inputs[0].values()?[..2]);
        Ok(())
    });
    added.unwrap();
    let x = g.input("x", DType::F32, [2, 3]).unwrap();
    let flipped = g.transpose(x, &[1, 0]).unwrap();
    let row = g.host_call("first_row", &[flipped], &[TensorType::new(DType::F32, [2])]).unwrap()[0];
    let sum = g.add_not_in_place(row, row).unwrap();
    let y = g.concat(&[row, sum], 0).unwrap();
    let (session, inputs) = (session_for(g, y), [("x", Tensor::new([2, 3], &[1_f32, 2., 3., 4., 5., 6.]).unwrap())]);
    for _ in 0..2 {
        assert_eq!(infer(&session, &inputs).unwrap(), [1.0, 4.0, 2.0, 8.0]);
    }
}

#[test]
fn a_call_is_made_for_each_micro_batch_and_its_error_stops_the_step_before_the_update() {
    let (mut g, logged) = logging();
    let added = g.registry_mut().add_host_function("guard", |inputs, _| match inputs[0].values::<f32>()?[0] < 0.0 {
        true => Err("the loss is negative".into()),
        false => Ok(()),
    });
    added.unwrap();
    let x = g.input("x", DType::F32, [1]).unwrap();
    let w = g.weight("w", Tensor::scalar(DType::F32, 2.0)).unwrap();
    let loss = g.mul(x, w).unwrap();
    g.set_loss(loss).unwrap();
    g.host_call("log", &[loss], &[]).unwrap();
    g.scope("checks", |g| g.host_call("guard", &[loss], &[])).unwrap();
    let graph = g.finish();
    for (accumulation, x) in [(1, &[1.0_f32][..]), (2, &[1.0, 3.0])] {
        let options = Options::default().with_gradient_accumulation(accumulation);
        let mut session = Compiler::new(graph.clone()).optimizer(Sgd::new(0.5)).options(options).build().unwrap();
        let mut train = |x: &[f32]| session.train(&step_io(&[("x", Tensor::new([x.len()], x).unwrap())]));
        let error = train(&vec![-1.0; x.len()]).unwrap_err();
        assert!(matches!(&error, Error::Engine(EngineError::Call { name, .. }) if name == "guard"));
        assert_eq!(error.to_string(), "`guard` in `checks` failed: the loss is negative");
        train(x).unwrap();
        assert_eq!(logged(), [-2.0, 2.0, 6.0][..=x.len()]);
    }
}

#[test]
fn a_gradient_through_a_host_call_is_an_error() {
    let (mut g, _) = logging();
    let w = g.weight("w", Tensor::scalar(DType::F32, 2.0)).unwrap();
    let loss = g.host_call("log", &[w], &[TensorType::new(DType::F32, [])]).unwrap();
    g.set_loss(loss[0]).unwrap();
    let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(0.5)).build().unwrap();
    let message = session.train(&step_io(&[])).unwrap_err().to_string();
    assert!(message.starts_with("log of `w`") && message.contains("it has no gradient"), "{message}");
}

#[test]
fn a_panic_in_a_later_micro_batch_leaves_no_gradient_behind() {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    use poptorch_compiler::{MeanStrategy, StepIo};
    for is_uneven in [false, true] {
        let mut g = Builder::new();
        let added = g.registry_mut().add_host_function("positive", |inputs, _| match inputs[0].values::<f32>()?[0] {
            ..0.0 => resume_unwind(Box::new("negative")),
            _ => Ok(()),
        });
        added.unwrap();
        let (x, w) =
            (g.input("x", DType::F32, [1]).unwrap(), g.weight("w", Tensor::new([1], &[0.0_f32]).unwrap()).unwrap());
        g.host_call("positive", &[x], &[]).unwrap();
        let loss = g.mul(x, w).unwrap();
        g.set_loss(loss).unwrap();
        let options = Options::default().with_gradient_accumulation(2).with_mean_strategy(MeanStrategy::Running);
        let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(1.0)).options(options).build().unwrap();
        let [good, bad, both, ones] =
            [&[100.0_f32][..], &[-1.0], &[100.0, -1.0], &[1.0, 1.0]].map(|x| Tensor::new([x.len()], x).unwrap());
        let outcome = catch_unwind(AssertUnwindSafe(|| match is_uneven {
            true => session.train_micro_batches(&[&good, &bad].map(|x| (StepIo::new().input("x", x), 1.0))),
            false => session.train(&StepIo::new().input("x", &both)),
        }));
        assert!(outcome.is_err());
        session.train(&StepIo::new().input("x", &ones)).unwrap();
        assert_eq!(values(session.weight("w").unwrap()), [-1.0], "uneven: {is_uneven}");
    }
}

//! What lets a traced model run: inference that changes buffers, interruption, and state that moves between sessions.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use poptorch_compiler::{Adam, Builder, Compiler, DType, EngineError, Error, Outputs, Session, StepIo};

use crate::scale::{ROWS, model, options, tensor, trainer, values};

/// `y = x + count`, after which `count` is `y`.
fn counter(size: usize, settings: &str) -> Session {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1]).unwrap();
    let count = g.buffer("count", tensor(&[size], &vec![0.0; size])).unwrap();
    let y = g.add(x, count).unwrap();
    g.output("y", y).and_then(|()| g.update(count, y)).unwrap();
    Compiler::new(g.finish()).options(options(settings)).build().unwrap()
}

fn count(session: &mut Session, x: &[f64]) -> Vec<f64> {
    let mut outputs = Outputs::new();
    session.infer_and_update_into(&StepIo::new().input("x", &tensor(&[x.len()], x)), &mut outputs).unwrap();
    values(&outputs["y"])
}

fn train(session: &mut Session, chunks: usize, should_stop: &(dyn Fn() -> bool + Sync)) -> Result<f64, Error> {
    let [x, target] = [1.0, 0.5].map(|value| tensor(&[chunks * ROWS, 2], &vec![value; chunks * ROWS * 2]));
    session.train(&StepIo::new().input("x", &x).input("target", &target).interrupted_by(should_stop))
}

#[test]
fn inference_changes_buffers_only_when_asked_to() {
    for settings in ["device_iterations=2", "device_iterations=2 constantWeights=true"] {
        let mut session = counter(1, settings);
        let read_only = session.infer(&StepIo::new().input("x", &tensor(&[2], &[1.0, 2.0]))).unwrap();
        assert_eq!(values(&read_only["y"]), [1.0, 2.0], "{settings}");
        assert_eq!(count(&mut session, &[1.0, 2.0]), [1.0, 3.0], "{settings}");
        assert_eq!(count(&mut session, &[1.0, 2.0]), [4.0, 6.0], "{settings}");
    }
}

#[test]
fn an_interrupted_step_keeps_its_whole_iterations() {
    let mut interrupted = trainer("device_iterations=5 gradient_accumulation=2").build().unwrap();
    let asked = AtomicUsize::new(0);
    let outcome = train(&mut interrupted, 10, &|| asked.fetch_add(1, Relaxed) == 1);
    assert_eq!(outcome, Err(Error::Engine(EngineError::Interrupted)));
    let mut shorter = trainer("device_iterations=2 gradient_accumulation=2").build().unwrap();
    train(&mut shorter, 4, &|| false).unwrap();
    assert_eq!(interrupted.weights(), shorter.weights());
}

#[test]
fn sessions_that_take_turns_train_as_one() {
    let [mut alone, mut active, mut idle] =
        [(); 3].map(|()| Compiler::new(model()).optimizer(Adam::new(0.1)).build().unwrap());
    for rate in [0.1, 0.2, 0.3] {
        for session in [&mut alone, &mut active] {
            session.set_learning_rate(rate).and_then(|()| train(session, 1, &|| false)).unwrap();
        }
        idle.take_over_from(&mut active).unwrap();
        std::mem::swap(&mut active, &mut idle);
        assert_eq!((active.weights(), active.optimizer_state()), (alone.weights(), alone.optimizer_state()));
    }
    assert!(train(&mut idle, 1, &|| false).is_err());
}

#[test]
fn state_of_another_shape_is_not_taken_over() {
    let (mut short, mut long) = (counter(1, ""), counter(2, ""));
    assert!(matches!(short.take_over_from(&mut long), Err(Error::WeightMismatch { .. })));
    assert_eq!((count(&mut short, &[1.0]), count(&mut long, &[1.0])), (vec![1.0], vec![1.0; 2]));
}

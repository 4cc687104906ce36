//! The optimizers on gradients that are accumulated over micro-batches.

use poptorch_compiler::{AdamW, DType, MeanStrategy, Options, Reduction, Session, Sgd, StepIo, Tensor};

use crate::model::{assert_within, flat, rows, session, session_with, train};
use crate::trajectories::{cases, follow};

fn running_mean() -> Options {
    Options::default().with_gradient_accumulation(2).with_mean_strategy(MeanStrategy::Running)
}

/// One update from these ranges of rows, each with its weight.
fn train_parts(session: &mut Session, parts: &[(std::ops::Range<usize>, f64)]) -> Result<f64, String> {
    let data: Vec<[Tensor; 2]> = parts.iter().map(|(range, _)| rows(DType::F32, range.clone())).collect();
    let ios = data.iter().zip(parts).map(|([x, y], part)| (StepIo::new().input("x", x).input("y", y), part.1));
    session.train_micro_batches(&ios.collect::<Vec<_>>()).map_err(|error| error.to_string())
}

#[test]
fn every_optimizer_follows_its_reference_on_halves_of_the_batches() {
    follow(DType::F32, &Options::default().with_gradient_accumulation(2), 1e-5);
    follow(DType::F32, &running_mean().with_automatic_loss_scaling(true), 1e-5);
}

#[test]
fn uneven_micro_batches_equal_the_batch_that_they_make_up() {
    for (name, optimizer, _) in cases() {
        let (mut whole, mut parts) = (session(optimizer.clone()), session_with(DType::F32, optimizer, running_mean()));
        let mut losses = vec![train_parts(&mut parts, &[(0..3, 3.0), (3..7, 4.0), (7..8, 1.0)]).unwrap()];
        losses.extend(train(&mut parts, 1..2));
        losses.push(train_parts(&mut parts, &[(16..20, 0.5)]).unwrap());
        assert_within(1e-6, &losses, &train(&mut whole, 0..3), name);
        assert_within(1e-6, &flat(&parts.weights()), &flat(&whole.weights()), name);
    }
}

#[test]
fn a_sixteen_bit_accumulator_rounds_and_stays_near() {
    let sgd = Sgd::new(0.1);
    let [narrow, full] = [sgd.clone().accumulator_type(DType::F16), sgd].map(|sgd| {
        let mut session = session_with(DType::F32, sgd, running_mean());
        train(&mut session, 0..5);
        flat(&session.weights())
    });
    assert_ne!(narrow, full);
    assert_within(1e-3, &narrow, &full, "weights");
}

#[test]
fn micro_batches_that_cannot_be_weighted_change_nothing() {
    for (options, parts, expected) in [
        (Options::default(), vec![(0..2, 1.0)], "`gradient_accumulation`"),
        (running_mean().with_mean_strategy(MeanStrategy::Post), vec![(0..2, 1.0)], "to Running"),
        (running_mean().with_reduction(Reduction::Sum), vec![(0..2, 1.0)], "to Mean"),
        (running_mean(), vec![], "at least one"),
        (running_mean(), vec![(0..2, 0.0), (2..4, 0.0)], "above 0"),
        (running_mean(), vec![(0..2, 2.0), (2..4, -1.0)], "0 or more"),
        (running_mean(), vec![(0..2, f64::NAN)], "finite"),
    ] {
        let mut session = session_with(DType::F32, AdamW::new(0.1), options);
        let before = session.weights();
        let message = train_parts(&mut session, &parts).unwrap_err();
        assert!(message.contains(expected), "{message}");
        assert_eq!(session.weights(), before);
    }
}

//! Runs that stop and resume, against runs that never stopped.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use poptorch_compiler::{AdamW, Options, Sgd};
use poptorch_train::{Checkpoints, Length, RowOrder, Schedule, Training};

use crate::ranks::{Layers, classifier, history, on_ranks, replicas};
use crate::{TARGETS, X, assert_close, losses, regression};

fn resuming(path: &Path) -> Checkpoints {
    Checkpoints::new(path).resume()
}

/// With every kind of state that a run has.
fn stateful() -> Training {
    let training = classifier(Layers::DropoutAndNorm, 36).optimizer(AdamW::new(0.01)).hold_back(0.2);
    let options = Options::default().with_gradient_accumulation(2).with_automatic_loss_scaling(true);
    training.options(options).schedule(Schedule::cosine(Length::Steps(12), 0.1))
}

#[test]
fn a_run_that_resumes_after_any_step_has_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let expected = history(stateful().prepare().unwrap(), Length::Steps(12));
    for stop in 1..=12 {
        let path = folder.path().join(stop.to_string());
        losses(&mut stateful().checkpoints(resuming(&path)).prepare().unwrap(), Length::Steps(stop)).unwrap();
        let trainer = stateful().checkpoints(resuming(&path)).prepare().unwrap();
        assert_eq!(trainer.resumed_from().unwrap().number, stop);
        let found = history(trainer, Length::Steps(12));
        assert!(found.len() < expected.len() && expected.ends_with(&found), "after step {stop}");
    }
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = resuming(&folder.path().join("c")).every(Length::Steps(1));
    let training = || regression().optimizer(Sgd::new(1e15)).checkpoints(checkpoints.clone());
    losses(&mut training().prepare().unwrap(), Length::Steps(9)).unwrap_err();
    let trainer = training().prepare().unwrap();
    assert!(trainer.resumed_from().is_some());
    assert!(trainer.session().weight("w").unwrap().values::<f32>().unwrap()[0].is_finite());
}

#[test]
fn ranks_resume_from_the_checkpoint_of_the_first_and_one_process_can_too() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["first", "never used"].map(|name| folder.path().join(name));
    let training = |count| classifier(Layers::DropoutAndNorm, 36).options(replicas(count));
    let on_two = |steps| {
        let with = |rank: usize| training(1).checkpoints(resuming(&paths[rank]));
        on_ranks(2, with, |_, training| losses(&mut training.prepare().unwrap(), Length::Steps(steps)).unwrap())
    };
    let mut found = [on_two(2).remove(1), on_two(5).remove(1)].concat();
    let mut alone = training(2).checkpoints(resuming(&paths[0])).prepare().unwrap();
    found.extend(losses(&mut alone, Length::Steps(9)).unwrap());
    assert_close(&found, &losses(&mut training(2).prepare().unwrap(), Length::Steps(9)).unwrap(), "losses");
    assert!(!paths[1].exists());
}

#[test]
fn the_checkpoint_of_another_run_is_refused_with_the_difference() {
    let folder = tempfile::tempdir().unwrap();
    let (path, usual) = (folder.path().join("c"), || classifier(Layers::Plain, 35));
    usual()
        .checkpoints(resuming(&path))
        .prepare()
        .unwrap()
        .run(Length::Steps(2), |_| ControlFlow::Continue(()))
        .unwrap();
    for (other, expected) in [
        (classifier(Layers::DropoutAndNorm, 35), "is absent there"),
        (classifier(Layers::Plain, 34), "the number of rows is 35 there and 34 here"),
        (usual().optimizer(Sgd::new(0.2).momentum(0.9)), "learningRate is 0.1 there and 0.2 here"),
        (usual().options(replicas(2)), "replicas in all is 1 there and 2 here"),
        (usual().order(RowOrder::Stored), "shuffled there and stored here"),
        (usual().schedule(Schedule::linear(Length::Steps(5), 0.0)), "the schedule is none there"),
    ] {
        let message = other.checkpoints(resuming(&path)).prepare().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// Three steps of `fixture_run`, as the first format has them. A later format gets a file of its own.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version_1.checkpoint");

fn fixture_run(path: &Path) -> Training {
    regression().optimizer(Sgd::new(0.05).momentum(0.5)).checkpoints(resuming(path))
}

#[test]
fn a_version_1_checkpoint_resumes() {
    let (mut w, mut velocity, mut expected) = (0.5, 0.0, Vec::new());
    for _ in 0..6 {
        let errors = || X.iter().zip(TARGETS).map(|(&x, t)| (f64::from(x), w * f64::from(x) - f64::from(t)));
        expected.push(errors().map(|(_, error)| error * error).sum::<f64>() / 7.0);
        velocity = 0.5 * velocity + errors().map(|(x, error)| 2.0 * error * x).sum::<f64>() / 7.0;
        w -= 0.05 * velocity;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c");
    fs::write(&path, fs::read(VERSION_1).unwrap()).unwrap();
    assert_close(
        &losses(&mut fixture_run(&path).prepare().unwrap(), Length::Steps(6)).unwrap(),
        &expected[3..],
        "losses",
    );
}

#[test]
fn damaged_checkpoints_are_refused_and_left_alone() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), fs::read(VERSION_1).unwrap());
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    for (bytes, expected) in [
        (Vec::new(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (flipped(0), "not a checkpoint"),
        (flipped(8), "format version 3"),
        (flipped(whole.len() - 33), "checksum"),
    ] {
        let path = folder.path().join("c");
        fs::write(&path, &bytes).unwrap();
        let message = fixture_run(&path).prepare().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

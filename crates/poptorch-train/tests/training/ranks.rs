//! Replicas and ranks against one process.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;

use poptorch_compiler::{BatchNorm, Builder, DType, DeviceKind, Dim, Options, Sgd, Tensor, ThreadCollectives};
use poptorch_data::Dataset;
use poptorch_train::{Event, Length, Trainer, Training};

use crate::{assert_close, losses, vector};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layers {
    Plain,
    DropoutAndNorm,
}

/// A classifier on so many `rows`, of which every fifth has no label.
pub(crate) fn classifier(layers: Layers, rows: usize) -> Training {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 3.into()]).unwrap();
    let mut x = g.linear("hidden", x, 3, 8).and_then(|x| g.tanh(x)).unwrap();
    if layers == Layers::DropoutAndNorm {
        x = g.batch_norm_layer("norm", x, 8, BatchNorm::default()).and_then(|x| g.dropout(x, 0.25)).unwrap();
    }
    g.linear("head", x, 8, 4).and_then(|y| g.output("y", y)).unwrap();
    let x: Vec<_> = (0..3 * rows).map(|at| ((at * at) as f32 * 0.7).sin()).collect();
    let labels: Vec<_> = (0..rows as i64).map(|row| if row % 5 == 3 { -100 } else { row % 4 }).collect();
    let training = Training::new(g.finish(), Dataset::new([("x", Tensor::new([rows, 3], &x).unwrap())]).unwrap());
    training.labels(vector(&labels)).optimizer(Sgd::new(0.1).momentum(0.9)).batch_size(3)
}

pub(crate) fn on_ranks<T: Send>(
    ranks: usize,
    training: impl Fn(usize) -> Training + Sync,
    work: impl Fn(usize, Training) -> T + Sync,
) -> Vec<T> {
    let run = &|rank, collectives| work(rank, training(rank).collectives(Arc::new(collectives)));
    thread::scope(|scope| {
        let all = ThreadCollectives::connect(ranks).into_iter().enumerate();
        let threads: Vec<_> = all.map(|(rank, collectives)| scope.spawn(move || run(rank, collectives))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn replicas(count: usize) -> Options {
    Options::default().with_threads(1).with_replication_factor(count)
}

/// Each step's loss, each epoch's loss and score, and then the weights.
pub(crate) fn history(mut trainer: Trainer, length: Length) -> Vec<f64> {
    let mut numbers = Vec::new();
    let observe = |event| {
        match event {
            Event::Step(step) => numbers.push(step.loss),
            Event::Epoch(epoch) => {
                numbers.push(epoch.loss);
                numbers.extend(epoch.validation.iter().flat_map(|score| [score.loss, score.accuracy.unwrap()]));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    };
    trainer.run(length, observe).unwrap();
    let weights = trainer.session().weights();
    numbers.into_iter().chain(weights.iter().flat_map(|(_, value)| value.scalars().map(|x| x.to_f64()))).collect()
}

fn three_epochs(training: Training) -> Vec<f64> {
    history(training.hold_back(0.2).prepare().unwrap(), Length::Epochs(3))
}

#[test]
fn replicas_and_ranks_follow_one_process_on_the_combined_batch() {
    // 28 rows are trained on, so the last update has a full batch, a short one, and none for the other replicas.
    let training = || classifier(Layers::Plain, 35);
    for (ranks, count, accumulation) in [(1, 4, 1), (2, 1, 1), (4, 1, 1), (2, 2, 2)] {
        let expected = three_epochs(training().batch_size(3 * ranks * count * accumulation));
        let options = replicas(count).with_gradient_accumulation(accumulation);
        for found in on_ranks(ranks, |_| training().options(options.clone()), |_, training| three_epochs(training)) {
            assert_close(&found, &expected, &format!("{ranks} ranks of {count} replicas"));
        }
    }
    let simulated = training().options(replicas(4).with_device(DeviceKind::Sim).with_tiles_per_ipu(4));
    assert_close(&three_epochs(simulated), &three_epochs(training().batch_size(12)), "simulated");
    let twins = training().options(replicas(4).with_input_group_size(2));
    assert_close(&three_epochs(twins), &three_epochs(training().batch_size(6)), "input groups");
}

#[test]
fn ranks_draw_the_masks_and_keep_the_statistics_of_one_process() {
    let training =
        |count| classifier(Layers::DropoutAndNorm, 36).options(replicas(count).with_gradient_accumulation(2));
    let expected = three_epochs(training(4));
    for ranks in [2, 4] {
        let found = on_ranks(ranks, |_| training(4 / ranks), |_, training| three_epochs(training));
        assert_close(&found[0], &expected, &format!("{ranks} ranks"));
    }
}

#[test]
fn ranks_with_other_data_or_settings_are_refused_before_the_first_step() {
    let usual = || classifier(Layers::Plain, 35);
    for (other, steps, expected) in [
        (classifier(Layers::Plain, 34), 3, "the number of rows is 34, and 35 on rank 0"),
        (usual().labels(vector(&[1_i64; 35])), 3, "the hash of the data"),
        (usual().batch_size(4), 3, "the batch size is 4"),
        (usual().seed(1), 3, "the seed is 1"),
        (classifier(Layers::DropoutAndNorm, 35), 3, "`norm."),
        (usual(), 4, "the number of steps is 4, and 3 on rank 0"),
    ] {
        let run = |rank, training: Training| losses(&mut training.prepare()?, Length::Steps([3, steps][rank]));
        for outcome in on_ranks(2, |rank| if rank == 1 { other.clone() } else { usual() }, run) {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains("rank 1 does not match") && message.contains(expected), "{message}");
        }
    }
}

#[test]
fn all_ranks_stop_when_one_observer_breaks() {
    let steps = on_ranks(
        2,
        |_| classifier(Layers::Plain, 35),
        |rank, training| {
            let mut steps = 0;
            let observe = |event| {
                steps += u32::from(matches!(event, Event::Step(_)));
                if rank == 1 && steps == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            training.prepare().unwrap().run(Length::Steps(9), observe).unwrap();
            steps
        },
    );
    assert_eq!(steps, [2, 2]);
}

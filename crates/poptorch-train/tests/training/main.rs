//! The loop, against gradient descent worked by hand, and what it refuses.

mod checkpoints;
mod ranks;

use std::ops::ControlFlow;

use poptorch_compiler::{Builder, DType, Dim, Graph, GraphError, ReducedAxes, Sgd, Tensor, TensorId};
use poptorch_data::Dataset;
use poptorch_train::{Event, Length, Loss, RowOrder, TrainError, Trainer, Training};

type Ending = fn(&mut Builder, TensorId) -> Result<TensorId, GraphError>;

const X: [f32; 7] = [1.0, -2.0, 0.5, 3.0, -1.0, 2.0, 0.25];
const TARGETS: [f32; 7] = [2.0, -3.0, 1.5, 5.0, -2.5, 4.0, 0.0];
const PLAIN: Ending = |_, y| Ok(y);

/// `ending(x * w)` for `x` of one column and a row of `weights`.
fn model(rows: impl Into<Dim>, weights: &[f32], ending: Ending) -> Graph {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [rows.into(), 1.into()]).unwrap();
    let w = g.weight("w", Tensor::new([1, weights.len()], weights).unwrap()).unwrap();
    let y = g.matmul(x, w).and_then(|y| ending(&mut g, y)).unwrap();
    g.output("y", y).unwrap();
    g.finish()
}

fn training(graph: Graph, labels: Tensor) -> Training {
    let inputs = Dataset::new([("x", Tensor::new([7, 1], &X).unwrap())]).unwrap();
    Training::new(graph, inputs).labels(labels).optimizer(Sgd::new(0.05))
}

fn regression() -> Training {
    training(model(Dim::Any, &[0.5], PLAIN), vector(&TARGETS))
}

fn vector<T: poptorch_compiler::Element>(values: &[T]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

fn losses(trainer: &mut Trainer, length: Length) -> Result<Vec<f64>, TrainError> {
    let mut losses = Vec::new();
    trainer.run(length, |event| {
        if let Event::Step(step) = event {
            losses.push(step.loss);
        }
        ControlFlow::Continue(())
    })?;
    Ok(losses)
}

fn assert_close(found: &[f64], expected: &[f64], case: &str) {
    let is_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{case}: {found:?} is not {expected:?}");
}

#[test]
fn a_short_last_batch_is_trained_on() {
    let (mut w, mut expected) = (0.5, Vec::new());
    for (xs, targets) in X.chunks(3).zip(TARGETS.chunks(3)).cycle().take(6) {
        let errors: Vec<_> =
            xs.iter().zip(targets).map(|(&x, &t)| (f64::from(x), w * f64::from(x) - f64::from(t))).collect();
        expected.push(errors.iter().map(|(_, error)| error * error).sum::<f64>() / xs.len() as f64);
        w -= 0.05 * errors.iter().map(|(x, error)| 2.0 * error * x).sum::<f64>() / xs.len() as f64;
    }
    let cases: [(_, Dim, Ending); 5] = [
        ("squeezed", Dim::Any, |g, y| g.squeeze(y, [0_i64; 0])),
        ("open", Dim::open("batch"), PLAIN),
        ("fixed", 3.into(), PLAIN),
        ("fixed in a reshape", 3.into(), |g, y| g.reshape(y, [3])),
        ("fixed at another size", 1.into(), |g, y| g.reshape(y, [1, -1])),
    ];
    for (case, rows, ending) in cases {
        let training = training(model(rows, &[0.5], ending), vector(&TARGETS)).batch_size(3).order(RowOrder::Stored);
        let mut trainer = training.prepare().unwrap();
        assert_close(&losses(&mut trainer, Length::Epochs(2)).unwrap(), &expected, case);
        assert_close(&[trainer.session().weights()["w"].values::<f32>().unwrap()[0].into()], &[w], case);
    }
}

#[test]
fn a_fixed_batch_that_cannot_be_opened_is_refused() {
    let cases: [(Ending, _); 3] = [
        (|g, y| g.reduce_sum(y, [0], ReducedAxes::Keep).and_then(|sum| g.sub(y, sum)), "combines the rows"),
        (|g, y| g.reshape(y, [2, 2]).and_then(|row| g.reshape(row, [4, 1])), "built into its reshape"),
        (
            |g, y| {
                let offsets = g.constant(Tensor::new([4, 1], &[1.0_f32, 2.0, 3.0, 4.0])?);
                g.add(y, offsets)
            },
            "built into its add",
        ),
    ];
    for (ending, expected) in cases {
        let error = training(model(4, &[0.5], ending), vector(&TARGETS)).prepare().unwrap_err();
        assert!(matches!(error, TrainError::FixedBatch { fixed: 4, needed: 3, .. }), "{error}");
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn the_seed_decides_the_order_and_a_run_can_be_taken_in_parts() {
    let trainer = |seed| regression().optimizer(Sgd::new(0.0)).batch_size(1).seed(seed).prepare().unwrap();
    let whole = losses(&mut trainer(1), Length::Epochs(2)).unwrap();
    assert_ne!(whole[..7], whole[7..]);
    assert_ne!(whole, losses(&mut trainer(2), Length::Epochs(2)).unwrap());

    let sorted = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values
    };
    let each_row = sorted(X.iter().zip(TARGETS).map(|(x, t)| f64::from(0.5 * x - t).powi(2)).collect());
    whole.chunks(7).for_each(|epoch| assert_close(&sorted(epoch.to_vec()), &each_row, "every row once"));

    let mut in_parts = trainer(1);
    let stop_at_3 = |event| match event {
        Event::Step(step) if step.number == 3 => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    in_parts.run(Length::Epochs(2), stop_at_3).unwrap();
    assert_eq!(losses(&mut in_parts, Length::Steps(9)).unwrap(), whole[3..9]);
    assert_eq!(losses(&mut in_parts, Length::Epochs(2)).unwrap(), whole[9..]);
}

#[test]
fn validation_weighs_each_held_back_row_alike() {
    // The logits are x and -x, so class 0 is predicted where x is positive.
    let training = training(model(Dim::Any, &[1.0, -1.0], PLAIN), vector(&[0_u8; 7])).optimizer(Sgd::new(0.0));
    let mut trainer = training.batch_size(3).hold_back(0.7).prepare().unwrap();
    let epoch = trainer.run(Length::Epochs(1), |_| ControlFlow::Continue(())).unwrap().unwrap();
    let kept = trainer.data().get("x").unwrap().in_memory().unwrap().values::<f32>().unwrap();
    let held: Vec<_> = X.into_iter().filter(|x| !kept.contains(x)).map(f64::from).collect();
    let loss = held.iter().map(|x| (-2.0 * x).exp().ln_1p()).sum::<f64>() / 5.0;
    let accuracy = held.iter().filter(|&&x| x > 0.0).count() as f64 / 5.0;
    let score = epoch.validation.unwrap();
    assert_close(&[score.loss, score.accuracy.unwrap(), score.rows as f64], &[loss, accuracy, 5.0], "validation");
}

#[test]
fn a_final_activation_is_not_applied_twice() {
    // Two logits x and 0 with class 0, and one logit x with target 1, have the same loss.
    let expected = X.iter().map(|&x| f64::from(-x).exp().ln_1p()).sum::<f64>() / 7.0;
    let cases: [(_, &[f32], Ending, _, _); 7] = [
        ("logits", &[1.0, 0.0], PLAIN, Loss::CrossEntropy, 0_i32),
        ("softmax", &[1.0, 0.0], |g, y| g.softmax(y, -1), Loss::CrossEntropy, 0),
        ("flattened", &[1.0, 0.0], |g, y| g.softmax(y, 1).and_then(|p| g.flatten(p, 1)), Loss::CrossEntropy, 0),
        ("log-softmax", &[1.0, 0.0], |g, y| g.log_softmax(y, 1), Loss::CrossEntropy, 0),
        ("nll", &[1.0, 0.0], |g, y| g.log_softmax(y, 1), Loss::Nll, 0),
        ("one logit", &[1.0], PLAIN, Loss::Bce, 1),
        ("sigmoid", &[1.0], |g, y| g.sigmoid(y).and_then(|p| g.squeeze(p, [1])), Loss::Bce, 1),
    ];
    for (case, weights, ending, loss, label) in cases {
        let labels = Tensor::new([7, 1], &[label; 7]).unwrap();
        let mut trainer = training(model(Dim::Any, weights, ending), labels).loss(loss).prepare().unwrap();
        assert_close(&losses(&mut trainer, Length::Steps(1)).unwrap(), &[expected], case);
    }
}

#[test]
fn labels_may_follow_rows_that_the_model_merges_with_positions() {
    // Each row becomes two rows of logits, (x, 0) and (0, x), and both labels name the x.
    let expected = X.iter().map(|&x| f64::from(-x).exp().ln_1p()).sum::<f64>() / 7.0;
    for shape in [&[7, 2][..], &[14]] {
        let graph = model(Dim::Any, &[1.0, 0.0, 0.0, 1.0], |g, y| g.reshape(y, [-1, 2]));
        let mut trainer = training(graph, Tensor::new(shape, &[0_i64, 1].repeat(7)).unwrap()).prepare().unwrap();
        assert_close(&losses(&mut trainer, Length::Steps(1)).unwrap(), &[expected], &format!("{shape:?}"));
    }
}

#[test]
fn what_would_train_the_wrong_thing_is_refused() {
    let zeros = || vector(&[0_i64; 7]);
    let with_row_5 = |label: f64| vector(&[0.0, 0.0, 0.0, 0.0, 0.0, label, 0.0]);
    let pairs = || Tensor::new([7, 2], &[0_u8, 1].repeat(7)).unwrap();
    let cases: [(usize, Ending, _, _, _); 15] = [
        (1, PLAIN, Loss::CrossEntropy, zeros(), "only one value per row"),
        (2, |g, y| g.sigmoid(y), Loss::CrossEntropy, zeros(), "ends in a sigmoid"),
        (2, |g, y| g.softmax(y, 0), Loss::CrossEntropy, zeros(), "not along the axis of the classes"),
        (2, |g, y| g.softmax(y, 1), Loss::Nll, zeros(), "does not end in a log-softmax"),
        (2, |g, y| g.softmax(y, 1), Loss::Bce, pairs(), "ends in a softmax"),
        (2, |g, y| g.sigmoid(y).and_then(|p| g.transpose(p, &[0, 1])), Loss::Bce, pairs(), "after its sigmoid"),
        (2, |g, y| g.reduce_sum(y, [0], ReducedAxes::Keep), Loss::Mse, pairs(), "output's first axis"),
        (2, PLAIN, Loss::Mse, zeros(), "needs [7,2]"),
        (7, PLAIN, Loss::Mse, zeros(), "needs [7,7]"),
        (2, PLAIN, Loss::CrossEntropy, pairs(), "one-hot"),
        (2, PLAIN, Loss::CrossEntropy, with_row_5(2.0), "row 5 has the label 2.0, but the model has 2 classes"),
        (2, PLAIN, Loss::CrossEntropy, with_row_5(-1.0), "row 5 has the label -1.0"),
        (2, PLAIN, Loss::CrossEntropy, with_row_5(0.5), "not a whole number"),
        (1, PLAIN, Loss::Bce, with_row_5(-1.0), "from 0 to 1"),
        (1, PLAIN, Loss::L1, with_row_5(1e300), "row 5 has the label 1e300, which is not finite"),
    ];
    for (outputs, ending, loss, labels, expected) in cases {
        let error = training(model(Dim::Any, &vec![1.0; outputs], ending), labels).loss(loss).prepare().unwrap_err();
        assert!(error.to_string().contains(expected), "{expected}: {error}");
    }
}

#[test]
fn a_batch_with_every_label_ignored_is_not_blamed_on_the_learning_rate() {
    let training = training(model(Dim::Any, &[1.0, 0.0], PLAIN), vector(&[0_i8, -100, -100, -100, 1, 1, 1]));
    let mut trainer = training.batch_size(2).order(RowOrder::Stored).prepare().unwrap();
    let error = losses(&mut trainer, Length::Epochs(1)).unwrap_err();
    assert!(matches!(error, TrainError::AllIgnored { step: 2 }), "{error}");
}

#[test]
fn a_batch_norm_cannot_train_on_single_values() {
    let normalised: Ending = |g, y| g.batch_norm_layer("norm", y, 1, Default::default());
    let prepare = |rows| training(model(Dim::Any, &[1.0], normalised), vector(&TARGETS)).batch_size(rows).prepare();
    assert!(matches!(prepare(1), Err(TrainError::LoneRow { layer }) if layer == "norm"));
    assert_eq!(losses(&mut prepare(3).unwrap(), Length::Epochs(1)).unwrap().len(), 3);
}

#[test]
fn divergence_stops_the_run_even_in_the_last_update() {
    // The first update takes the weight to about 1e31, whose error squared overflows.
    let mut trainer = regression().optimizer(Sgd::new(1e30)).prepare().unwrap();
    let error = losses(&mut trainer, Length::Steps(9)).unwrap_err();
    assert!(matches!(error, TrainError::NonFiniteLoss { step: 2, culprit: None, .. }), "{error}");

    let mut trainer = regression().optimizer(Sgd::new(3e38)).prepare().unwrap();
    let error = losses(&mut trainer, Length::Steps(1)).unwrap_err();
    assert!(matches!(error, TrainError::NonFiniteWeight { step: 1, .. }), "{error}");
}

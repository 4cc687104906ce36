//! Schedules against `torch.optim.lr_scheduler`, whose rates `fixtures/make.py` records.

use std::ops::ControlFlow;

use poptorch_compiler::{Attribute, Builder, DType, Dim, ParameterGroup, Sgd, Tensor};
use poptorch_data::Dataset;
use poptorch_train::{Event, Length, Loss, Schedule, Training};

/// The loss is `a + b`, so each step lowers each weight by its learning rate. An epoch has three steps.
fn training(sgd: Sgd, schedule: Schedule) -> Training {
    let mut g = Builder::new();
    let x = g.input("x", DType::F64, [Dim::Any]).unwrap();
    let [a, b] = ["a", "b"].map(|name| g.weight(name, Tensor::scalar(DType::F64, 0.0)).unwrap());
    let sum = g.add(a, b).and_then(|sum| g.add(x, sum)).unwrap();
    g.output("sum", sum).unwrap();
    let inputs = Dataset::new([("x", Tensor::new([5], &[0.0_f64; 5]).unwrap())]).unwrap();
    Training::new(g.finish(), inputs).loss(Loss::Output("sum".into())).batch_size(2).optimizer(sgd).schedule(schedule)
}

#[test]
fn every_rate_follows_torch() {
    let (steps, epochs) = (Length::Steps, Length::Epochs);
    for (case, schedule) in [
        ("warm_constant", Schedule::constant().warm_up(steps(4))),
        ("linear", Schedule::linear(steps(12), 0.0)),
        ("warm_linear", Schedule::linear(epochs(3), 0.1).warm_up(steps(4))),
        ("cosine", Schedule::cosine(steps(12), 0.0)),
        ("warm_cosine", Schedule::cosine(epochs(4), 0.2).warm_up(steps(4))),
        ("step", Schedule::step(epochs(1), 0.5)),
        ("warm_step", Schedule::step(steps(3), 0.1).warm_up(steps(4))),
    ] {
        let mut rows = include_str!("fixtures/rates.txt").lines().map(|line| line.split(' '));
        let row = rows.find_map(|mut row| (row.next() == Some(case)).then_some(row)).unwrap();
        let expected: Vec<f64> = row.map(|text| text.parse().unwrap()).collect();

        let sgd = Sgd::new(0.5).group(ParameterGroup::new(["b"]).learning_rate(1.5));
        let (mut trainer, mut rates) = (training(sgd, schedule).prepare().unwrap(), Vec::new());
        for until in [5, 12] {
            let record = |event| {
                if let Event::Step(step) = event {
                    rates.push(step.learning_rate);
                }
                ControlFlow::Continue(())
            };
            trainer.run(steps(until), record).unwrap();
        }
        assert_eq!((rates.len(), trainer.session().cached_programs()), (expected.len(), 2), "{case}");
        assert!(rates.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-12), "{case}: {rates:?}");
        for (name, multiple) in [("a", 1.0), ("b", 3.0)] {
            let weight = trainer.session().weight(name).unwrap().values::<f64>().unwrap()[0];
            assert!((weight + multiple * expected.iter().sum::<f64>()).abs() < 1e-10, "{case}: {name} is {weight}");
        }
    }
}

#[test]
fn a_schedule_that_cannot_be_followed_is_refused_before_the_first_step() {
    let (sgd, steps) = (Sgd::new(0.5), Length::Steps);
    for (sgd, schedule, expected) in [
        (sgd.clone(), Schedule::linear(steps(5), 1.5), "floor is 1.5"),
        (sgd.clone(), Schedule::cosine(steps(5), f64::NAN), "floor is NaN"),
        (sgd.clone(), Schedule::cosine(steps(5), 0.0).warm_up(Length::Epochs(2)), "warm-up is 6"),
        (sgd.clone(), Schedule::step(steps(0), 0.5), "period is 0"),
        (sgd, Schedule::step(steps(1), 0.0), "gamma is 0"),
        (Sgd::new(Attribute::constant(0.5)), Schedule::step(steps(9), 0.5), "learningRate"),
    ] {
        let message = training(sgd, schedule).prepare().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

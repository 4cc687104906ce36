//! The fixed cost of a step: a 6-64-8-4 perceptron on one row, beside the same arithmetic written by hand.

use std::hint::black_box;

use criterion::Criterion;
use poptorch_compiler::{Builder, Compiler, DType, Error, Outputs, Session, Sgd, StepIo, Tensor};

const LEARNING_RATE: f32 = 0.001;
/// Steps take these rows in turn, so that training never runs out of error.
const ROWS: usize = 64;

fn main() -> Result<(), Error> {
    let mut session = session()?;
    let mut by_hand = ByHand {
        first: Layer::of(&session, "0")?,
        second: Layer::of(&session, "1")?,
        third: Layer::of(&session, "2")?,
    };
    let value = |at: usize| (at * 7919 % 2001) as f32 / 1000.0 - 1.0;
    let rows: Vec<([f32; 6], [f32; 4])> = (0..ROWS)
        .map(|row| (std::array::from_fn(|at| value(10 * row + at)), std::array::from_fn(|at| value(10 * row + 6 + at))))
        .collect();
    let tensors = rows.iter().map(|(x, target)| Ok((Tensor::new([1, 6], x)?, Tensor::new([1, 4], target)?)));
    let tensors: Vec<_> = tensors.collect::<Result<_, Error>>()?;
    for ((x, target), row) in tensors.iter().zip(&rows) {
        let loss = session.train(&StepIo::new().input("x", x).input("target", target))?;
        assert!((loss - f64::from(by_hand.train(&row.0, &row.1))).abs() < 1e-5, "both must do the same work");
    }

    let (mut criterion, mut outputs) = (Criterion::default().configure_from_args(), Outputs::new());
    let (mut tensors, mut rows) = (tensors.iter().cycle(), rows.iter().cycle());
    criterion.bench_function("train/session", |bencher| {
        bencher.iter(|| {
            tensors
                .next()
                .map(|(x, target)| session.train(&StepIo::new().input("x", x).input("target", target)).unwrap())
        });
    });
    criterion.bench_function("train/by hand", |bencher| {
        bencher.iter(|| rows.next().map(|(x, target)| by_hand.train(x, target)))
    });
    criterion.bench_function("infer/session", |bencher| {
        bencher.iter(|| {
            tensors.next().map(|(x, _)| session.infer_into(&StepIo::new().input("x", x), &mut outputs).unwrap())
        });
    });
    criterion.bench_function("infer/by hand", |bencher| {
        bencher.iter(|| rows.next().map(|(x, _)| black_box(&by_hand).forward(x).2))
    });
    criterion.final_summary();
    Ok(())
}

fn session() -> Result<Session, Error> {
    let mut g = Builder::new();
    let (x, target) = (g.input("x", DType::F32, [1, 6])?, g.input("target", DType::F32, [1, 4])?);
    let hidden = g.linear("0", x, 6, 64)?;
    let hidden = g.relu(hidden)?;
    let hidden = g.linear("1", hidden, 64, 8)?;
    let hidden = g.relu(hidden)?;
    let y = g.linear("2", hidden, 8, 4)?;
    let loss = g.mse(y, target)?;
    g.output("y", y)?;
    g.set_loss(loss)?;
    Compiler::new(g.finish()).optimizer(Sgd::new(f64::from(LEARNING_RATE))).build()
}

struct ByHand {
    first: Layer<6, 64>,
    second: Layer<64, 8>,
    third: Layer<8, 4>,
}

impl ByHand {
    fn forward(&self, x: &[f32; 6]) -> ([f32; 64], [f32; 8], [f32; 4]) {
        let wide = self.first.forward(x).map(|value| value.max(0.0));
        let narrow = self.second.forward(&wide).map(|value| value.max(0.0));
        (wide, narrow, self.third.forward(&narrow))
    }

    fn train(&mut self, x: &[f32; 6], target: &[f32; 4]) -> f32 {
        let (wide, narrow, y) = self.forward(x);
        let errors: [f32; 4] = std::array::from_fn(|at| y[at] - target[at]);
        let gradient = self.third.backward(&narrow, &errors.map(|error| error / 2.0));
        let gradient = self.second.backward(&wide, &gradient);
        self.first.backward(x, &gradient);
        errors.iter().map(|error| error * error).sum::<f32>() / 4.0
    }
}

struct Layer<const IN: usize, const OUT: usize> {
    weight: [[f32; IN]; OUT],
    bias: [f32; OUT],
}

impl<const IN: usize, const OUT: usize> Layer<IN, OUT> {
    fn of(session: &Session, name: &str) -> Result<Self, Error> {
        let weight = session.weight(&format!("{name}.weight"))?.values::<f32>()?.as_chunks().0;
        let bias = session.weight(&format!("{name}.bias"))?.values::<f32>()?;
        Ok(Self { weight: std::array::from_fn(|row| weight[row]), bias: std::array::from_fn(|row| bias[row]) })
    }

    fn forward(&self, x: &[f32; IN]) -> [f32; OUT] {
        std::array::from_fn(|row| {
            self.weight[row].iter().zip(x).map(|(weight, x)| weight * x).sum::<f32>() + self.bias[row]
        })
    }

    /// Updates the layer, and returns the gradient before the ReLU that made `x`.
    fn backward(&mut self, x: &[f32; IN], dy: &[f32; OUT]) -> [f32; IN] {
        let mut dx = [0.0; IN];
        for ((weights, bias), dy) in self.weight.iter_mut().zip(&mut self.bias).zip(dy) {
            for ((weight, dx), x) in weights.iter_mut().zip(&mut dx).zip(x) {
                *dx += *weight * dy;
                *weight -= LEARNING_RATE * dy * x;
            }
            *bias -= LEARNING_RATE * dy;
        }
        std::array::from_fn(|at| if x[at] > 0.0 { dx[at] } else { 0.0 })
    }
}

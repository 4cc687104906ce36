//! A model small enough to train by a plain loop: `y = x * w`, with the mean square of `y - target` as its loss.

use poptorch_compiler::{Builder, Compiler, DType, Dim, Graph, Options, ReducedAxes, Sgd, Tensor};
use poptorch_tests::{Inputs, floats};

pub(crate) const W: [f64; 2] = [0.5, -1.5];
pub(crate) const RATE: f64 = 0.25;
/// The rows of a micro-batch.
pub(crate) const ROWS: usize = 3;

/// Its outputs are `y`, and the scalar `total`, which is the sum of `y`. `error` names `y - target`.
pub(crate) fn model() -> Graph {
    let mut g = Builder::new();
    let [x, target] = ["x", "target"].map(|name| g.input(name, DType::F32, [Dim::open("batch"), 2.into()]).unwrap());
    let w = g.weight("w", tensor(&[2], &W)).unwrap();
    let y = g.mul(x, w).unwrap();
    let total = g.reduce_sum(y, [], ReducedAxes::Drop).unwrap();
    let error = g.sub(y, target).unwrap();
    g.suggest_name(error, "error");
    let squares = g.mul(error, error).unwrap();
    let loss = g.reduce_mean(squares, [], ReducedAxes::Drop).unwrap();
    g.suggest_name(loss, "loss");
    g.output("y", y).and_then(|()| g.output("total", total)).and_then(|()| g.set_loss(loss)).unwrap();
    g.finish()
}

/// The model with plain gradient descent, and the options `key=value …`.
pub(crate) fn trainer(settings: &str) -> Compiler {
    Compiler::new(model()).optimizer(Sgd::new(RATE)).options(options(settings))
}

pub(crate) fn options(settings: &str) -> Options {
    let mut options = Options::default();
    for (key, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        options.set(key, value).unwrap();
    }
    options
}

/// Inputs of so many micro-batches.
pub(crate) fn data(chunks: usize) -> Inputs {
    [("x", 1), ("target", 2)].map(|(name, seed)| (name.into(), floats(DType::F32, &[chunks * ROWS, 2], seed))).into()
}

pub(crate) fn tensor(shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::new(shape, values).unwrap().cast(DType::F32).unwrap()
}

pub(crate) fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|value| value.to_f64()).collect()
}

/// What one micro-batch computes.
pub(crate) struct Pass {
    pub(crate) y: Vec<f64>,
    pub(crate) error: Vec<f64>,
    pub(crate) loss: f64,
    pub(crate) dw: [f64; 2],
    pub(crate) dx: Vec<f64>,
}

pub(crate) fn pass(data: &Inputs, chunk: usize, w: [f64; 2]) -> Pass {
    let count = 2 * ROWS;
    let [x, target] = [0, 1].map(|input| values(&data[input].1)[chunk * count..][..count].to_vec());
    let mut pass = Pass { y: vec![], error: vec![], loss: 0.0, dw: [0.0; 2], dx: vec![] };
    for at in 0..count {
        let (y, error) = (x[at] * w[at % 2], x[at] * w[at % 2] - target[at]);
        pass.y.push(y);
        pass.error.push(error);
        pass.loss += error * error / count as f64;
        pass.dw[at % 2] += 2.0 * error * x[at] / count as f64;
        pass.dx.push(2.0 * error * w[at % 2] / count as f64);
    }
    pass
}

//! The small net and the data of `fixtures/make.py`.

use std::ops::Range;

use poptorch_compiler::{Builder, Compiler, DType, Dim, Optimizer, Options, Session, StepIo, Tensor, Weights};

fn wave(dtype: DType, shape: &[usize], phase: f64, size: f64) -> Tensor {
    let value = |at: usize| size * (phase + 1.7 * at as f64 + 0.3 * (at * at) as f64).sin();
    Tensor::new(shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>()).unwrap().cast(dtype).unwrap()
}

pub(crate) fn session_with(dtype: DType, optimizer: impl Into<Optimizer>, options: Options) -> Session {
    let mut g = Builder::new();
    let mut x = g.input("x", dtype, [Dim::open("batch"), 3.into()]).unwrap();
    let y = g.input("y", dtype, [Dim::open("batch"), 2.into()]).unwrap();
    for (layer, inputs, outputs, phase) in [(1, 3, 4, 0.0), (2, 4, 2, 2.0)] {
        let w = g.weight(&format!("w{layer}"), wave(dtype, &[inputs, outputs], phase, 1.0)).unwrap();
        // The last bias starts at 0, which is a case of its own for LAMB.
        let b = g.weight(&format!("b{layer}"), wave(dtype, &[outputs], phase + 1.0, f64::from(2 - layer))).unwrap();
        let product = g.matmul(x, w).unwrap();
        x = g.add(product, b).unwrap();
        x = if layer == 1 { g.tanh(x).unwrap() } else { x };
    }
    let loss = g.mse(x, y).unwrap();
    g.set_loss(loss).unwrap();
    Compiler::new(g.finish()).optimizer(optimizer).options(options).build().unwrap()
}

pub(crate) fn session(optimizer: impl Into<Optimizer>) -> Session {
    session_with(DType::F32, optimizer, Options::default())
}

/// Some of the 20 rows of the inputs and of the targets.
pub(crate) fn rows(dtype: DType, range: Range<usize>) -> [Tensor; 2] {
    let range: Vec<_> = range.collect();
    [wave(dtype, &[20, 3], 0.5, 1.0), wave(dtype, &[20, 2], 1.5, 1.0)].map(|all| all.select_rows(&range).unwrap())
}

/// The losses of these `steps`, which go round batches of 8, 8 and 4 rows.
pub(crate) fn train(session: &mut Session, steps: Range<usize>) -> Vec<f64> {
    let dtype = session.weight("w1").unwrap().dtype();
    let step = |step: usize| {
        let [x, y] = rows(dtype, step % 3 * 8..(step % 3 * 8 + 8).min(20));
        session.train(&StepIo::new().input("x", &x).input("y", &y)).unwrap()
    };
    steps.map(step).collect()
}

pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|value| value.to_f64()).collect()
}

pub(crate) fn flat(tensors: &Weights) -> Vec<f64> {
    tensors.iter().flat_map(|(_, tensor)| numbers(tensor)).collect()
}

#[track_caller]
pub(crate) fn assert_within(tolerance: f64, found: &[f64], expected: &[f64], case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{case}: value {at} is {found}, not {expected}");
    }
}

//! Random numbers, 16-bit floats, stochastic rounding and floating-point checks.

mod float_checks;
mod formulas;
mod half;
mod random;
mod rounding;

use poptorch_compiler::{Builder, Compiler, DType, Options, Session, Tensor, TensorId, TensorType};
use poptorch_tests::Built;

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|value| value.to_f64()).collect()
}

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

fn full(dtype: DType, count: usize, value: f64) -> Tensor {
    Tensor::from_scalars(TensorType::new(dtype, [count]), (0..count).map(|_| value.into())).unwrap()
}

/// A session whose one output is `y`.
fn session_of(options: Options, build: impl FnOnce(&mut Builder) -> Built<TensorId>) -> Session {
    let mut g = Builder::new();
    let y = build(&mut g).unwrap();
    g.output("y", y).unwrap();
    Compiler::new(g.finish()).options(options).build().unwrap()
}

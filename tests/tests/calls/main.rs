//! Loops, conditionals, host calls and custom ops in compiled steps, and what a session shows of its graphs.

mod control;
mod custom;
mod host;
mod inspect;

use poptorch_compiler::{Builder, Compiler, Session, StepIo, Tensor, TensorId};

/// A session whose one output is `y`.
fn session_for(mut g: Builder, y: TensorId) -> Session {
    g.output("y", y).unwrap();
    Compiler::new(g.finish()).build().unwrap()
}

/// The output `y`, or the error's message.
fn infer(session: &Session, inputs: &[(&'static str, Tensor)]) -> Result<Vec<f64>, String> {
    let outputs = session.infer(&step_io(inputs)).map_err(|error| error.to_string())?;
    Ok(values(&outputs["y"]))
}

fn step_io<'a>(inputs: &'a [(&'static str, Tensor)]) -> StepIo<'a> {
    inputs.iter().fold(StepIo::new(), |io, (name, value)| io.input(name, value))
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|value| value.to_f64()).collect()
}

/// Uneven values between -1 and 1.
fn wave(shape: &[usize], phase: f32) -> Tensor {
    let count = shape.iter().product();
    Tensor::new(shape, &(0..count).map(|at: usize| (at as f32 * 1.7 + phase).sin()).collect::<Vec<_>>()).unwrap()
}

fn assert_near(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (at, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= tolerance * b.abs().max(1.0), "element {at} is {a}, not {b}");
    }
}

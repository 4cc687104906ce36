//! The optimizer steps of `ai.onnx.preview.training`, as ordinary ops from old tensors to new ones.

use poptorch_ir::{Composer, TensorId};

use super::{Built, Outputs, Table};
use crate::error::Result;
use crate::later::Late;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("ai.onnx.preview.training.Adagrad", 1, adagrad),
    ("ai.onnx.preview.training.Adam", 1, adam),
    ("ai.onnx.preview.training.Momentum", 1, momentum),
];

/// The operands for one weight, all of its type.
struct Update<const STATES: usize> {
    rate: TensorId,
    /// The number of updates so far.
    count: TensorId,
    weight: TensorId,
    /// With the weight's decay.
    gradient: TensorId,
    states: [TensorId; STATES],
}

/// Applies `step`, which gives the new weight and states, to each weight. Operands and results are listed kind by kind.
fn each_weight<const STATES: usize>(
    n: &mut Node,
    step: impl Fn(&mut Composer, Update<STATES>) -> Late + Send + Sync + 'static,
) -> Outputs {
    let (inputs, decay) = (n.all_operands()?, n.float("norm_coefficient")?.unwrap_or(0.0));
    let weights = inputs.len().saturating_sub(2) / (2 + STATES);
    if weights == 0 || inputs.len() != 2 + weights * (2 + STATES) {
        return Err(n.invalid(format!("needs a rate, a count, and {} inputs for each weight", 2 + STATES)));
    }
    n.later_on_all(&inputs, weights * (1 + STATES), move |g, inputs| {
        let mut results = Vec::new();
        for at in 0..weights {
            let operand = |kind: usize| inputs[2 + kind * weights + at];
            let (weight, states) = (operand(0), std::array::from_fn(|state| operand(2 + state)));
            let (rate, count) = (g.cast_like(inputs[0], weight)?, g.cast_like(inputs[1], weight)?);
            let gradient = mix(g, (decay, weight), (1.0, operand(1)))?;
            results.push(step(g, Update { rate, count, weight, gradient, states })?);
        }
        Ok((0..=STATES).flat_map(|kind| results.iter().map(move |result| result[kind])).collect())
    })
}

fn adagrad(n: &mut Node) -> Outputs {
    let (slowing, epsilon) = (n.float("decay_factor")?.unwrap_or(0.0), epsilon(n)?);
    each_weight(n, move |g, Update { rate, count, weight, gradient, states: [squares] }| {
        let (unit, square) = (g.number(1.0, rate), g.mul(gradient, gradient)?);
        let (divisor, squares) = (mix(g, (1.0, unit), (slowing, count))?, g.add(squares, square)?);
        let (rate, direction) = (g.div(rate, divisor)?, normalised(g, gradient, squares, epsilon)?);
        Ok(vec![descend(g, weight, rate, direction)?, squares])
    })
}

fn adam(n: &mut Node) -> Outputs {
    let (alpha, beta) = (n.float("alpha")?.unwrap_or(0.9_f32.into()), n.float("beta")?.unwrap_or(0.999_f32.into()));
    let (late_decay, epsilon) = (n.float("norm_coefficient_post")?.unwrap_or(0.0), epsilon(n)?);
    each_weight(n, move |g, Update { rate, count, weight, gradient, states: [mean, squares] }| {
        let square = g.mul(gradient, gradient)?;
        let mean = mix(g, (alpha, mean), (1.0 - alpha, gradient))?;
        let squares = mix(g, (beta, squares), (1.0 - beta, square))?;
        let [zero, unit, alpha, beta, kept] = [0.0, 1.0, alpha, beta, 1.0 - late_decay].map(|x| g.number(x, rate));
        let has_begun = g.less(zero, count)?;
        let mut filled = |decay| {
            let empty = g.pow(decay, count)?;
            let filled = g.sub(unit, empty)?;
            g.select(has_begun, filled, unit)
        };
        let (of_mean, of_squares) = (filled(alpha)?, filled(beta)?);
        let root = g.sqrt(of_squares)?;
        let correction = g.div(root, of_mean)?;
        let (rate, direction) = (g.mul(rate, correction)?, normalised(g, mean, squares, epsilon)?);
        let weight = descend(g, weight, rate, direction)?;
        Ok(vec![g.mul(weight, kept)?, mean, squares])
    })
}

fn momentum(n: &mut Node) -> Outputs {
    let (alpha, beta) = (n.float("alpha")?, n.float("beta")?);
    let (alpha, beta) = (n.given("alpha", alpha)?, n.given("beta", beta)?);
    let looks_ahead = n.choice("mode", &["standard", "nesterov"])? == "nesterov";
    each_weight(n, move |g, Update { rate, count, weight, gradient, states: [velocity] }| {
        let [zero, unit, beta] = [0.0, 1.0, beta].map(|x| g.number(x, rate));
        let has_begun = g.less(zero, count)?;
        let share = g.select(has_begun, beta, unit)?;
        let push = g.mul(share, gradient)?;
        let velocity = mix(g, (alpha, velocity), (1.0, push))?;
        let direction = if looks_ahead { mix(g, (alpha, velocity), (1.0, gradient))? } else { velocity };
        Ok(vec![descend(g, weight, rate, direction)?, velocity])
    })
}

fn epsilon(n: &mut Node) -> Result<f64> {
    Ok(n.float("epsilon")?.unwrap_or(1e-6))
}

/// `a * x + b * y`.
fn mix(g: &mut Composer, (a, x): (f64, TensorId), (b, y): (f64, TensorId)) -> Built {
    let (a, b) = (g.number(a, x), g.number(b, y));
    let (first, second) = (g.mul(a, x)?, g.mul(b, y)?);
    g.add(first, second)
}

fn normalised(g: &mut Composer, x: TensorId, squares: TensorId, epsilon: f64) -> Built {
    let (root, epsilon) = (g.sqrt(squares)?, g.number(epsilon, x));
    let divisor = g.add(root, epsilon)?;
    g.div(x, divisor)
}

fn descend(g: &mut Composer, weight: TensorId, rate: TensorId, direction: TensorId) -> Built {
    let change = g.mul(rate, direction)?;
    g.sub(weight, change)
}

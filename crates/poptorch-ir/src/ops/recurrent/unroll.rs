//! A recurrent layer's steps, one after another.

use poptorch_tensor::{DType, Tensor};

use super::cell::{Activation, Made, Step};
use super::{Cell, Direction, Operand, Recurrent, Unrolled};
use crate::compose::{Composed, Composer, Composite};
use crate::emit::counting_type;
use crate::ops::matmul::Manner;
use crate::{Gemm, GraphError, TensorId};

impl Composite for Unrolled {
    fn output_count(&self) -> usize {
        1 + self.layer.cell.states()
    }

    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let sequence = self.read(g, inputs)?;
        let (layer, own) = (&self.layer, self.layer.cell.activations());
        if ![0, own.len() * sequence.directions].contains(&layer.activations.len()) {
            return Err(g.refuse(format!("it needs {} activations for each direction", own.len())));
        }
        let (mut runs, first) = (Vec::new(), g.graph.nodes().len());
        for direction in 0..sequence.directions {
            let activations = layer.activations.chunks(own.len()).nth(direction).unwrap_or(own);
            runs.push(sequence.run(g, direction, activations)?);
        }
        if let Some(proportion) = g.graph.formulas.lstm_memory_proportion.filter(|_| layer.cell.states() == 2) {
            g.graph.suggest_available_memory(first, proportion);
        }
        let dtype = g.dtype(inputs[0]);
        let output = |at: usize| {
            let parts: Vec<_> = runs.iter().map(|run| run[at]).collect();
            let (axis, batch_first): (_, &[_]) = if at == 0 { (1, &[2, 0, 1, 3]) } else { (0, &[1, 0, 2]) };
            let joined = if let [only] = parts[..] { only } else { g.concat(&parts, axis)? };
            let turned = if layer.batch_first { g.transpose(joined, batch_first)? } else { joined };
            g.cast(turned, dtype)
        };
        (0..Composite::output_count(self)).map(output).collect()
    }
}

/// The operands: checked, at least as wide as `f32`, and with the steps first.
struct Sequence<'a> {
    layer: &'a Recurrent,
    /// `[steps * batch, features]`.
    rows: TensorId,
    weights: [TensorId; 2],
    optional: [Option<TensorId>; Operand::ALL.len()],
    steps: usize,
    batch: usize,
    size: usize,
    directions: usize,
    manner: Manner,
}

impl Unrolled {
    fn read(&self, g: &mut Composer, inputs: &[TensorId]) -> Result<Sequence<'_>, GraphError> {
        let layer = &self.layer;
        if inputs.len() != 3 + self.given.len() || !g.dtype(inputs[0]).is_float() {
            return Err(g.refuse(format!("it needs {} operands, of which the first is floats", 3 + self.given.len())));
        }
        if layer.clip.is_some_and(|limit| limit.is_nan() || limit < 0.0) {
            return Err(g.refuse("its clip must not be negative"));
        }
        let (dtype, [first, second, features]) = (g.dtype(inputs[0]), g.dims_of("the input", inputs[0])?);
        let (steps, batch) = if layer.batch_first { (second, first) } else { (first, second) };
        let size = layer.hidden_size.unwrap_or(g.dims_of::<3>("the hidden state's weights", inputs[2])?[2]);
        let (directions, width) =
            (1 + usize::from(layer.direction == Direction::Both), size.saturating_mul(layer.cell.gates()));
        let checked = |g: &mut Composer, what: &str, x: TensorId, dims: &[usize]| {
            if g.dtype(x) != dtype || *g.dims(x) != *dims {
                return Err(g.refuse(format!("{what} must be {dtype}{dims:?}, not {}", g.ty(x))));
            }
            g.cast(x, counting_type(dtype))
        };
        let turned = |g: &mut Composer, x| if layer.batch_first { g.transpose(x, &[1, 0, 2]) } else { Ok(x) };
        let weights = [
            checked(g, "the input's weights", inputs[1], &[directions, width, features])?,
            checked(g, "the hidden state's weights", inputs[2], &[directions, width, size])?,
        ];
        let mut optional = [None; Operand::ALL.len()];
        for (&operand, &x) in self.given.iter().zip(&inputs[3..]) {
            optional[operand as usize] = Some(match operand {
                Operand::CellState | Operand::Peepholes if layer.cell.states() == 1 => {
                    return Err(g.refuse("only an LSTM has a cell state and peepholes; leave them out"));
                }
                Operand::Bias => checked(g, "the bias", x, &[directions, 2 * width])?,
                Operand::Peepholes => checked(g, "the peepholes", x, &[directions, 3 * size])?,
                Operand::Lengths => lengths(g, x, steps, batch)?,
                Operand::HiddenState | Operand::CellState => {
                    let dims = if layer.batch_first { [batch, directions, size] } else { [directions, batch, size] };
                    let state = checked(g, "each first state", x, &dims)?;
                    turned(g, state)?
                }
            });
        }
        let x = g.cast(inputs[0], counting_type(dtype))?;
        let mut x = turned(g, x)?;
        if let Some(lengths) = optional[Operand::Lengths as usize] {
            // Padding may hold anything, and a NaN in it would reach the weights' gradients.
            let times = g.constant(Tensor::new([steps, 1, 1], &counting(steps))?);
            let (counts, zero) = (g.less(times, lengths)?, g.number(0.0, x));
            x = g.select(counts, x, zero)?;
        }
        let rows = g.reshaped(x, &[steps * batch, features])?;
        let narrows = g.graph.formulas.narrow_lstm_partials && layer.cell.states() == 2 && dtype.size() == 2;
        let manner = Manner { partials: narrows.then_some(dtype), ..Manner::default() };
        Ok(Sequence { layer, rows, weights, optional, steps, batch, size, directions, manner })
    }
}

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|number| number as f32).collect()
}

/// As `f32[batch, 1]`. They are looked up, so that one below 0 or above `steps` stops the step.
fn lengths(g: &mut Composer, given: TensorId, steps: usize, batch: usize) -> Made {
    if !g.dtype(given).is_integer() || *g.dims(given) != [batch] {
        return Err(g.refuse(format!("the lengths must be integers of shape [{batch}], not {}", g.ty(given))));
    }
    let given = g.cast(given, DType::I64)?;
    let (zero, past) = (g.number(0.0, given), g.number(steps as f64 + 1.0, given));
    let is_negative = g.less(given, zero)?;
    let (indices, table) = (g.select(is_negative, past, given)?, Tensor::new([steps + 1, 1], &counting(steps + 1))?);
    let table = g.constant(table);
    g.gather(table, indices, 0)
}

impl Sequence<'_> {
    /// The outputs of one direction, which is an axis of size 1 in each.
    fn run(&self, g: &mut Composer, direction: usize, activations: &[Activation]) -> Composed {
        let Self { layer, steps, batch, size, .. } = *self;
        g.check_unrolled(steps, "time steps")?;
        g.check_table(&[batch])?;
        let (step, shares) = self.prepare(g, direction, activations)?;
        let mut inputs = Vec::with_capacity(steps);
        cut(g, shares, steps, &mut inputs)?;
        let mut states = Vec::new();
        for operand in [Operand::HiddenState, Operand::CellState].into_iter().take(layer.cell.states()) {
            let given = self.operand(g, operand, direction)?;
            let dtype = g.dtype(shares);
            states.push(given.map_or_else(|| g.zeros(dtype, [batch as i64, size as i64]), Ok)?);
        }
        let (lengths, zero) = (self.optional[Operand::Lengths as usize], g.number(0.0, shares));
        let counts = |g: &mut Composer, time: usize| {
            let time = g.constant(Tensor::scalar(DType::F32, time as f64));
            lengths.map(|lengths| g.less(time, lengths)).transpose()
        };
        let is_backward = direction == 1 || layer.direction == Direction::Backward;
        let mut results = vec![zero; steps];
        for time in (0..steps).map(|turn| if is_backward { steps - 1 - turn } else { turn }) {
            let (next, counts) = (step.next(g, inputs[time], &states)?, counts(g, time)?);
            let mut unless_over = |new, old| counts.map_or(Ok(new), |counts| g.select(counts, new, old));
            results[time] = unless_over(next[0], zero)?;
            states = next.into_iter().zip(states).map(|(new, old)| unless_over(new, old)).collect::<Result<_, _>>()?;
        }
        let dtype = g.dtype(shares);
        let all = if steps == 0 { g.zeros(dtype, [0])? } else { g.concat(&results, 0)? };
        let (mut outputs, has_steps) = (vec![g.reshaped(all, &[steps, 1, batch, size])?], counts(g, 0)?);
        for state in states {
            let state = has_steps.map_or(Ok(state), |has_steps| g.select(has_steps, state, zero))?;
            outputs.push(g.reshaped(state, &[1, batch, size])?);
        }
        Ok(outputs)
    }

    /// What the steps share, and the input's share of every gate at every step, which is one product.
    fn prepare<'a>(
        &self,
        g: &mut Composer,
        direction: usize,
        activations: &'a [Activation],
    ) -> Result<(Step<'a>, TensorId), GraphError> {
        let (&Recurrent { cell, clip, pytorch_order, .. }, size, manner) = (self.layer, self.size, self.manner);
        let mut step = Step {
            cell,
            activations,
            clip,
            size,
            pytorch_order,
            weights: Vec::new(),
            bias: None,
            peepholes: None,
            manner,
        };
        let (of_input, of_hidden) = (part(g, self.weights[0], direction)?, part(g, self.weights[1], direction)?);
        let of_hidden = g.transpose(of_hidden, &[])?;
        step.weights = match cell {
            Cell::GruResetFirst => vec![step.gates(g, of_hidden, 0..2)?, step.gates(g, of_hidden, 2..3)?],
            _ => vec![of_hidden],
        };
        let mut bias = None;
        if let Some(both) = self.operand(g, Operand::Bias, direction)? {
            let gates = cell.gates();
            let (first, second) = (step.gates(g, both, 0..gates)?, step.gates(g, both, gates..2 * gates)?);
            (bias, step.bias) =
                if cell == Cell::Gru { (Some(first), Some(second)) } else { (Some(g.add(first, second)?), None) };
        }
        if let Some(all) = self.operand(g, Operand::Peepholes, direction)? {
            step.peepholes = Some([step.gates(g, all, 0..1)?, step.gates(g, all, 1..2)?, step.gates(g, all, 2..3)?]);
        }
        let mut gemm = Gemm::default().transpose_b();
        gemm.manner = manner;
        Ok((step, g.gemm(self.rows, of_input, bias, gemm)?))
    }

    fn operand(&self, g: &mut Composer, operand: Operand, direction: usize) -> Result<Option<TensorId>, GraphError> {
        self.optional[operand as usize].map(|x| part(g, x, direction)).transpose()
    }
}

/// `x[at]`.
fn part(g: &mut Composer, x: TensorId, at: usize) -> Made {
    let dims = g.dims(x);
    let own = if dims[0] == 1 { x } else { g.slice(x, [at as i64], [at as i64 + 1], [], [])? };
    g.reshaped(own, &dims[1..])
}

/// Cuts `rows` into `count` equal `parts`, by halving. A slice's gradient is as large as what it was cut from, so
/// cutting each from the whole would make the backward pass quadratic in the steps.
fn cut(g: &mut Composer, rows: TensorId, count: usize, parts: &mut Vec<TensorId>) -> Result<(), GraphError> {
    if count <= 1 {
        parts.push(rows);
        return Ok(());
    }
    let middle = (g.dims(rows)[0] / count * (count / 2)) as i64;
    let (first, second) = (g.slice(rows, [0], [middle], [], [])?, g.slice(rows, [middle], [i64::MAX], [], [])?);
    cut(g, first, count / 2, parts)?;
    cut(g, second, count - count / 2, parts)
}

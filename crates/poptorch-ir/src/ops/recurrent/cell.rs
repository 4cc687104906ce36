//! One step of a recurrent layer.

use serde::{Deserialize, Serialize};

use super::Cell;
use crate::compose::Composer;
use crate::ops::matmul::{Manner, Matmul};
use crate::{GraphError, TensorId};

pub(super) type Made = Result<TensorId, GraphError>;

/// A function that a [`Recurrent`](crate::Recurrent) layer applies to its gates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `a * x + b`.
    Affine(f64, f64),
    /// `x` where it is positive, else `a * x`.
    LeakyRelu(f64),
    /// `x` where it is above `a`, else 0.
    ThresholdedRelu(f64),
    /// `a * tanh(b * x)`.
    ScaledTanh(f64, f64),
    /// `a * x + b`, held between 0 and 1.
    HardSigmoid(f64, f64),
    /// `x` where it is positive, else `a * (exp(x) - 1)`.
    Elu(f64),
    /// `x / (1 + |x|)`.
    Softsign,
    /// `log(1 + exp(x))`.
    Softplus,
}

impl Activation {
    fn apply(self, g: &mut Composer, x: TensorId) -> Made {
        match self {
            Self::Relu => g.relu(x),
            Self::Tanh => g.tanh(x),
            Self::Sigmoid => g.sigmoid(x),
            Self::Affine(a, b) => {
                let (product, b) = (times(g, x, a)?, g.number(b, x));
                g.add(product, b)
            }
            Self::LeakyRelu(a) => g.leaky_relu(x, a),
            Self::ThresholdedRelu(a) => {
                let (a, zero) = (g.number(a, x), g.number(0.0, x));
                let is_cut = g.less_equal(x, a)?;
                g.select(is_cut, zero, x)
            }
            Self::ScaledTanh(a, b) => {
                let inner = times(g, x, b)?;
                let curve = g.tanh(inner)?;
                times(g, curve, a)
            }
            Self::HardSigmoid(a, b) => g.hard_sigmoid(x, a, b),
            Self::Elu(a) => g.elu(x, a),
            Self::Softsign => {
                let (size, one) = (g.abs(x)?, g.number(1.0, x));
                let divisor = g.add(size, one)?;
                g.div(x, divisor)
            }
            Self::Softplus => g.softplus(x),
        }
    }
}

impl Cell {
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru | Self::GruResetFirst => 3,
            Self::Lstm | Self::CoupledLstm => 4,
        }
    }

    pub(super) fn states(self) -> usize {
        if matches!(self, Self::Lstm | Self::CoupledLstm) { 2 } else { 1 }
    }

    pub(super) fn activations(self) -> &'static [Activation] {
        match self {
            Self::Plain => &[Activation::Tanh],
            Self::Gru | Self::GruResetFirst => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm | Self::CoupledLstm => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

/// What every step of one direction shares.
pub(super) struct Step<'a> {
    pub(super) cell: Cell,
    pub(super) activations: &'a [Activation],
    pub(super) clip: Option<f64>,
    pub(super) size: usize,
    pub(super) pytorch_order: bool,
    /// The hidden state's weights, `[hidden, gates * hidden]`. Those of a candidate that is reset first are apart.
    pub(super) weights: Vec<TensorId>,
    /// The hidden state's bias, where it cannot be added to the input's.
    pub(super) bias: Option<TensorId>,
    pub(super) peepholes: Option<[TensorId; 3]>,
    pub(super) manner: Manner,
}

impl Step<'_> {
    /// The states that follow `states`, given the input's share of every gate.
    pub(super) fn next(
        &self,
        g: &mut Composer,
        input: TensorId,
        states: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        let product = g.apply(Matmul { manner: self.manner }, &[states[0], self.weights[0]])?;
        match self.cell {
            Cell::Plain => {
                let sum = g.add(product, input)?;
                Ok(vec![self.activate(g, 0, sum)?])
            }
            Cell::Gru | Cell::GruResetFirst => Ok(vec![self.gru(g, input, product, states[0])?]),
            Cell::Lstm | Cell::CoupledLstm => {
                let sums = g.add(product, input)?;
                self.lstm(g, sums, states[1])
            }
        }
    }

    fn gru(&self, g: &mut Composer, input: TensorId, product: TensorId, hidden: TensorId) -> Made {
        let product = self.bias.map_or(Ok(product), |bias| g.add(product, bias))?;
        let (from_input, from_hidden) = (self.gates(g, input, 0..2)?, self.gates(g, product, 0..2)?);
        let sums = g.add(from_input, from_hidden)?;
        let both = self.activate(g, 0, sums)?;
        let (first, second) = (self.gates(g, both, 0..1)?, self.gates(g, both, 1..2)?);
        let (update, reset) = if self.pytorch_order { (second, first) } else { (first, second) };
        let remembered = if self.cell == Cell::Gru {
            let own = self.gates(g, product, 2..3)?;
            g.mul(reset, own)?
        } else {
            let kept = g.mul(reset, hidden)?;
            g.matmul(kept, self.weights[1])?
        };
        let from_input = self.gates(g, input, 2..3)?;
        let sum = g.add(remembered, from_input)?;
        let (candidate, renew) = (self.activate(g, 1, sum)?, complement(g, update)?);
        blend(g, [update, hidden], [renew, candidate])
    }

    fn lstm(&self, g: &mut Composer, sums: TensorId, cell: TensorId) -> Result<Vec<TensorId>, GraphError> {
        let places = if self.pytorch_order { [0, 3, 1, 2] } else { [0, 1, 2, 3] };
        let gate = |g: &mut Composer, at: usize, cell: TensorId| {
            let mut sum = self.gates(g, sums, places[at]..places[at] + 1)?;
            if let Some(peepholes) = self.peepholes {
                let seen = g.mul(peepholes[at], cell)?;
                sum = g.add(sum, seen)?;
            }
            self.activate(g, 0, sum)
        };
        let input = gate(g, 0, cell)?;
        let forget = if self.cell == Cell::Lstm { gate(g, 2, cell)? } else { complement(g, input)? };
        let candidate = self.gates(g, sums, places[3]..places[3] + 1)?;
        let candidate = self.activate(g, 1, candidate)?;
        let cell = blend(g, [forget, cell], [input, candidate])?;
        let (output, shown) = (gate(g, 1, cell)?, self.activations[2].apply(g, cell)?);
        Ok(vec![g.mul(output, shown)?, cell])
    }

    /// The part of the last axis of `x` that belongs to some gates.
    pub(super) fn gates(&self, g: &mut Composer, x: TensorId, gates: std::ops::Range<usize>) -> Made {
        g.slice(x, [(gates.start * self.size) as i64], [(gates.end * self.size) as i64], [-1], [])
    }

    fn activate(&self, g: &mut Composer, which: usize, mut sum: TensorId) -> Made {
        if let Some(limit) = self.clip {
            let (low, high) = (g.number(-limit, sum), g.number(limit, sum));
            sum = g.clip(sum, low, high)?;
        }
        self.activations[which].apply(g, sum)
    }
}

fn times(g: &mut Composer, x: TensorId, factor: f64) -> Made {
    let factor = g.number(factor, x);
    g.mul(x, factor)
}

fn complement(g: &mut Composer, gate: TensorId) -> Made {
    let one = g.number(1.0, gate);
    g.sub(one, gate)
}

/// `a * x + b * y`.
fn blend(g: &mut Composer, [a, x]: [TensorId; 2], [b, y]: [TensorId; 2]) -> Made {
    let (first, second) = (g.mul(a, x)?, g.mul(b, y)?);
    g.add(first, second)
}

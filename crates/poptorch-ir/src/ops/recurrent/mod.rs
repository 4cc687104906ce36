//! Recurrent layers, unrolled over the steps of their input.

mod cell;
mod unroll;

use serde::{Deserialize, Serialize};

pub use self::cell::Activation;
use crate::{Builder, GraphError, Op, TensorId};

impl Builder {
    /// Runs a recurrent layer over `x`, `[steps, batch, features]`.
    ///
    /// Gives the hidden state at each step, `[steps, directions, batch, hidden]`; the last one, `[directions, batch,
    /// hidden]`; and for an LSTM the last cell state too.
    pub fn recurrent(
        &mut self,
        x: TensorId,
        operands: RecurrentOperands,
        layer: Recurrent,
    ) -> Result<Vec<TensorId>, GraphError> {
        let inputs: Vec<_> =
            [x].into_iter().chain(operands.weights).chain(operands.optional.into_iter().flatten()).collect();
        let given = Operand::ALL.into_iter().filter(|&operand| operands.optional[operand as usize].is_some()).collect();
        Ok(self.apply_many(Op(Unrolled { layer, given }.into()), &inputs)?.to_vec())
    }
}

/// The tensors of [`Builder::recurrent`]. Those that are not given are zeros.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentOperands {
    weights: [TensorId; 2],
    optional: [Option<TensorId>; Operand::ALL.len()],
}

impl RecurrentOperands {
    /// The weights of the `input`, `[directions, gates * hidden, features]`, and of the `hidden` state, `[directions,
    /// gates * hidden, hidden]`.
    pub fn new(input: TensorId, hidden: TensorId) -> Self {
        Self { weights: [input, hidden], optional: Default::default() }
    }

    /// `[directions, 2 * gates * hidden]`: the input's biases, then the hidden state's.
    pub fn bias(self, bias: TensorId) -> Self {
        self.with(Operand::Bias, bias)
    }

    /// Integers `[batch]`: the steps that count in each row. Results are zero at the others, and for an empty row.
    pub fn lengths(self, lengths: TensorId) -> Self {
        self.with(Operand::Lengths, lengths)
    }

    /// The first hidden state, shaped as the last is.
    pub fn hidden_state(self, state: TensorId) -> Self {
        self.with(Operand::HiddenState, state)
    }

    /// An LSTM's first cell state, shaped as the last is.
    pub fn cell_state(self, state: TensorId) -> Self {
        self.with(Operand::CellState, state)
    }

    /// `[directions, 3 * hidden]`: how an LSTM's input, output and forget gates see its cell state.
    pub fn peepholes(self, peepholes: TensorId) -> Self {
        self.with(Operand::Peepholes, peepholes)
    }

    fn with(mut self, operand: Operand, tensor: TensorId) -> Self {
        self.optional[operand as usize] = Some(tensor);
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operand {
    Bias,
    Lengths,
    HiddenState,
    CellState,
    Peepholes,
}

impl Operand {
    const ALL: [Self; 5] = [Self::Bias, Self::Lengths, Self::HiddenState, Self::CellState, Self::Peepholes];
}

/// The settings of [`Builder::recurrent`]. By default it runs forwards, and the steps are the first axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recurrent {
    cell: Cell,
    direction: Direction,
    batch_first: bool,
    /// Empty for the cell's own.
    activations: Vec<Activation>,
    clip: Option<f64>,
    hidden_size: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pytorch_order: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Cell {
    Plain,
    Gru,
    GruResetFirst,
    Lstm,
    CoupledLstm,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Forward,
    Backward,
    Both,
}

impl Recurrent {
    /// An Elman layer: one gate, and a tanh.
    pub fn plain() -> Self {
        Self::of(Cell::Plain)
    }

    /// A GRU that resets the hidden state's product, as PyTorch's does. Its gates are update, reset and candidate; its
    /// activations a sigmoid for the first two and a tanh for the last.
    pub fn gru() -> Self {
        Self::of(Cell::Gru)
    }

    /// A [`gru`](Self::gru) that resets the hidden state before its product.
    pub fn gru_resetting_first() -> Self {
        Self::of(Cell::GruResetFirst)
    }

    /// An LSTM. Its gates are input, output, forget and candidate; its activations a sigmoid for the first three, a
    /// tanh for the last, and a tanh for the cell state.
    pub fn lstm() -> Self {
        Self::of(Cell::Lstm)
    }

    /// An [`lstm`](Self::lstm) whose forget gate is 1 minus its input gate.
    pub fn coupled_lstm() -> Self {
        Self::of(Cell::CoupledLstm)
    }

    /// Runs from the last step to the first.
    pub fn backward(self) -> Self {
        Self { direction: Direction::Backward, ..self }
    }

    /// Runs forwards, and with a second set of weights backwards.
    pub fn bidirectional(self) -> Self {
        Self { direction: Direction::Both, ..self }
    }

    /// Moves the batch axis to the front of the input, the states and the results.
    pub fn batch_first(self) -> Self {
        Self { batch_first: true, ..self }
    }

    /// Replaces the cell's activations: all of them, for each direction in turn.
    pub fn activations(self, activations: &[Activation]) -> Self {
        Self { activations: activations.to_vec(), ..self }
    }

    /// Holds each gate's sum between `-limit` and `limit` before its activation.
    pub fn clip(self, limit: f64) -> Self {
        Self { clip: Some(limit), ..self }
    }

    /// Refuses weights for another size of hidden state.
    pub fn hidden_size(self, size: usize) -> Self {
        Self { hidden_size: Some(size), ..self }
    }

    /// Takes the gates of the weights and biases in PyTorch's order: input, forget, candidate and output for an LSTM,
    /// and reset, update and candidate for a GRU. That spares each step a reordered copy of them.
    pub fn pytorch_order(self) -> Self {
        Self { pytorch_order: true, ..self }
    }

    fn of(cell: Cell) -> Self {
        let direction = Direction::Forward;
        Self {
            cell,
            direction,
            batch_first: false,
            activations: Vec::new(),
            clip: None,
            hidden_size: None,
            pytorch_order: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unrolled {
    layer: Recurrent,
    /// The operands that follow the input and the two weights.
    given: Vec<Operand>,
}

//! Where the ops have a second formula, which a graph can ask for.

use crate::{Builder, Graph};

/// PopTorch's other ways to compute some ops. By default none is taken, and the ops agree with PyTorch's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Formulas {
    /// A softmax does not subtract the greatest score first, so large scores overflow.
    pub unshifted_softmax: bool,
    /// A norm's variance is the mean of the squares less the squared mean, which cancels badly.
    pub one_pass_variance: bool,
    /// Channel `c` of a group norm belongs to group `c % groups`.
    pub strided_groups: bool,
    /// The products of an LSTM of 16-bit floats keep their running sums in 16 bits.
    pub narrow_lstm_partials: bool,
    /// The [available memory](Builder::set_available_memory) of an LSTM that is given none of its own.
    pub lstm_memory_proportion: Option<f64>,
}

impl Builder {
    /// As [`Graph::set_formulas`]. A [`specialising`](Self::specialising) builder needs them before it adds any op.
    pub fn set_formulas(&mut self, formulas: Formulas) {
        self.graph.set_formulas(formulas);
    }
}

impl Graph {
    /// Chooses the formulas by which its ops are specialised, expanded and differentiated.
    pub fn set_formulas(&mut self, formulas: Formulas) {
        self.formulas = formulas;
    }
}

//! Where random numbers, 16-bit floats and floating-point checks enter the list of passes.

use poptorch_ir::{Formulas, Graph, GraphError};
use poptorch_primitive::Product;

use crate::dead::remove_dead;
use crate::float_checks::{check_floats, label_gradients, label_ops};
use crate::integers::narrow_integers;
use crate::partials::expand_with_narrow_partials;
use crate::stochastic::round_stochastically;
use crate::widen::{has_narrow_floats, widen};

/// How a step rounds, and whether it watches its floats. By default it rounds to nearest and does not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Precision {
    rounds_stochastically: bool,
    checks_floats: bool,
    narrows_matmul_partials: bool,
    narrows_convolution_partials: bool,
    narrows_integers: bool,
    pub(crate) formulas: Formulas,
}

impl Precision {
    /// Rounds `f16` and `bf16` results up or down at random, so that they are right on average.
    pub fn with_stochastic_rounding(self) -> Self {
        Self { rounds_stochastically: true, ..self }
    }

    /// Stops the step, before any state has changed, at the first op that makes a NaN or an infinity.
    pub fn with_float_checks(self) -> Self {
        Self { checks_floats: true, ..self }
    }

    /// Keeps the running sums of matrix products of 16-bit floats in 16 bits.
    pub fn with_narrow_matmul_partials(self) -> Self {
        Self { narrows_matmul_partials: true, ..self }
    }

    /// Keeps the running sums of convolutions of 16-bit floats, and of their gradients, in 16 bits.
    pub fn with_narrow_convolution_partials(self) -> Self {
        Self { narrows_convolution_partials: true, ..self }
    }

    /// Stores 64-bit integers in 32 bits, and stops the step at one that does not fit.
    pub fn with_narrow_integers(self) -> Self {
        Self { narrows_integers: true, ..self }
    }

    /// Computes the ops by these `formulas`.
    pub fn with_formulas(self, formulas: Formulas) -> Self {
        Self { formulas, ..self }
    }

    /// Readies a graph of ops to be differentiated.
    pub(crate) fn for_training(self, mut graph: Graph) -> Result<Graph, GraphError> {
        if graph.is_for_training() {
            return Ok(graph);
        }
        graph.set_for_training();
        if self.checks_floats {
            label_gradients(&mut graph);
        }
        if graph.random_state().is_some() { graph.with_dropout() } else { Ok(graph) }
    }

    /// Replaces the ops by primitives.
    pub(crate) fn expand(self, mut graph: Graph) -> Result<Graph, GraphError> {
        if self.checks_floats {
            label_ops(&mut graph);
        }
        let (matmuls, convolutions) = (self.narrows_matmul_partials, self.narrows_convolution_partials);
        let is_chosen = |product: &Product| if *product == Product::Matmul { matmuls } else { convolutions };
        graph =
            if matmuls || convolutions { expand_with_narrow_partials(&graph, is_chosen)? } else { graph.expand()? };
        if has_narrow_floats(&graph) {
            graph = widen(&graph)?;
        }
        if self.checks_floats { check_floats(&graph) } else { Ok(graph) }
    }

    /// Adds the rounding to a graph of primitives whose common work has been merged.
    pub(crate) fn round(self, mut graph: Graph) -> Result<Graph, GraphError> {
        if self.narrows_integers {
            graph = narrow_integers(&graph)?;
        }
        let applies = self.rounds_stochastically && has_narrow_floats(&graph);
        if applies { remove_dead(&round_stochastically(&graph)?) } else { Ok(graph) }
    }
}

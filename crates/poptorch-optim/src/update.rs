//! The vocabulary in which an optimizer writes one weight's update.

use poptorch_ir::{Builder, GraphError, Role, State, TensorId};
use poptorch_primitive::Term;
use poptorch_tensor::{DType, TensorType};

use crate::OptimizerError;

pub(crate) const FIRST_MOMENT: &str = "Accl1___";
pub(crate) const SECOND_MOMENT: &str = "Accl2___";
const STEP: &str = "Step___";

/// Collects the operands and results of the one map that updates a weight.
pub(crate) struct Update<'a> {
    builder: &'a mut Builder,
    name: String,
    ty: TensorType,
    /// The weight, its gradient, then whatever else is read.
    operands: Vec<TensorId>,
    /// Each moment with its new value.
    moments: Vec<(TensorId, Term)>,
}

impl<'a> Update<'a> {
    pub(crate) fn new(builder: &'a mut Builder, weight: TensorId, gradient: TensorId) -> Result<Self, OptimizerError> {
        let graph = builder.graph();
        let state = graph.state(weight).filter(|state| state.role == Role::Weight && state.ty.dtype.is_float());
        let state = state.ok_or_else(|| OptimizerError::NotTrainable { tensor: graph.describe(weight) })?;
        if graph.ty(gradient) != Some(&state.ty) {
            let (weight, gradient) = (graph.describe(weight), graph.describe(gradient));
            return Err(OptimizerError::Gradient { weight, gradient });
        }
        let (name, ty) = (state.name.clone(), state.ty.clone());
        builder.set_label(Some(&name));
        Ok(Self { builder, name, ty, operands: vec![weight, gradient], moments: Vec::new() })
    }

    /// The type in which the update is computed.
    pub(crate) fn dtype(&self) -> DType {
        if self.ty.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub(crate) fn weight(&self) -> Term {
        Term::arg(0).cast(self.dtype())
    }

    pub(crate) fn gradient(&self) -> Term {
        Term::arg(1).cast(self.dtype())
    }

    /// Declares a moment, which starts as zeros, and returns the value that `advance` gives it in this step.
    pub(crate) fn moment(&mut self, prefix: &str, advance: impl FnOnce(Term) -> Term) -> Result<Term, GraphError> {
        let state = self.zeros(prefix, TensorType::new(self.dtype(), &self.ty.shape))?;
        let value = advance(self.read(state));
        self.moments.push((state, value.clone()));
        Ok(value)
    }

    /// A scalar, rounded to the update's type once rather than for each element.
    pub(crate) fn coefficient(&mut self, scalar: TensorId) -> Result<Term, GraphError> {
        let rounded = self.builder.map(&[scalar], &[Term::arg(0).cast(self.dtype())])?[0];
        Ok(self.read(rounded))
    }

    /// Declares the step count, and returns what `compute` makes, in `f64`, of the scalar `rate` and of this step's
    /// number, counted from 1.
    pub(crate) fn step_coefficients(
        &mut self,
        rate: TensorId,
        compute: impl FnOnce(Term, Term) -> Vec<Term>,
    ) -> Result<Vec<Term>, GraphError> {
        let count = self.zeros(STEP, TensorType::new(DType::F32, []))?;
        let step = Term::arg(1) + 1.0;
        let coefficients = compute(Term::arg(0), step.cast(DType::F64));
        let terms: Vec<_> = [step].into_iter().chain(coefficients.iter().map(|term| term.cast(self.dtype()))).collect();
        let scalars = self.builder.map(&[rate, count], &terms)?;
        self.builder.update(count, scalars[0])?;
        Ok(scalars[1..].iter().map(|&scalar| self.read(scalar)).collect())
    }

    /// Adds the map, in which the weight becomes `weight`.
    pub(crate) fn finish(self, weight: &Term) -> Result<(), GraphError> {
        let updates = [(self.operands[0], weight.cast(self.ty.dtype))].into_iter().chain(self.moments);
        let (states, terms): (Vec<_>, Vec<_>) = updates.unzip();
        let values = self.builder.map(&self.operands, &terms)?;
        states.into_iter().zip(values).try_for_each(|(state, value)| self.builder.update(state, value))
    }

    fn zeros(&mut self, prefix: &str, ty: TensorType) -> Result<TensorId, GraphError> {
        self.builder.state(State::zeros(format!("{prefix}{}", self.name), Role::Optimizer, ty))
    }

    fn read(&mut self, tensor: TensorId) -> Term {
        self.operands.push(tensor);
        Term::arg(self.operands.len() - 1)
    }
}

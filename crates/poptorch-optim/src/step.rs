//! One optimizer step over all weights: what they share, and then each one's update.

use std::collections::HashMap;

use poptorch_ir::{Builder, GraphError, TensorId};
use poptorch_primitive::Term;
use poptorch_tensor::DType;

use crate::coefficient::Coefficient;
use crate::emit::{Operands, shared_state, sum_over, total};
use crate::kind::Family;
use crate::optimizer::working_type;
use crate::state::{Cohort, Trained, Weight};
use crate::update::Update;
use crate::{Optimizer, OptimizerError, adam, rmsprop, sgd};

/// What `clip_grad_norm_` adds to the norm.
const NORM_EPSILON: f64 = 1e-6;

/// What the updates of one step share.
pub(crate) struct Step<'a> {
    pub(crate) builder: &'a mut Builder,
    pub(crate) optimizer: &'a Optimizer,
    pub(crate) trained: &'a Trained,
    /// The cohort and place of each weight that has a gradient in this step.
    pub(crate) reached: Vec<(Cohort, usize)>,
    /// One over the loss scale, if that is adapted.
    unscale: Option<TensorId>,
    /// What clipping multiplies every gradient by.
    clip: Option<TensorId>,
    /// The number of gradient elements that are not finite, if such a step is to be skipped.
    overflows: Option<TensorId>,
    coefficients: Vec<(Cohort, Coefficient, TensorId)>,
    /// The vectors that each cohort derives from its step counts.
    pub(crate) per_step: HashMap<Cohort, Vec<TensorId>>,
}

impl Optimizer {
    /// Adds the optimizer's state to a graph, and the passes that update each weight and its moments.
    ///
    /// `gradients` pairs every weight that is trained with its gradient, already reduced over micro-batches but still
    /// multiplied by the [loss scale](Self::scale_loss). A gradient has its weight's shape, and its type or the
    /// [accumulator's](Self::accumulator_type). Call this once for a graph.
    ///
    /// # Panics
    /// If a tensor is not one of this graph's.
    pub fn update(&self, builder: &mut Builder, gradients: &[(TensorId, TensorId)]) -> Result<(), OptimizerError> {
        let Some(trained) = &self.trained else {
            return self.clone().for_model(builder.graph())?.update(builder, gradients);
        };
        self.check_settings()?;
        let gradients = self.match_weights(trained, builder, gradients)?;
        let (coefficients, per_step) = Default::default();
        let mut step = Step {
            builder,
            optimizer: self,
            trained,
            reached: gradients.iter().map(|(weight, ..)| (weight.cohort, weight.place)).collect(),
            unscale: None,
            clip: None,
            overflows: None,
            coefficients,
            per_step,
        };
        if let Some(automatic) = &self.automatic {
            step.builder.set_label(Some("loss scaling"));
            let tensors: Vec<_> = gradients.iter().map(|&(.., gradient)| gradient).collect();
            let (unscale, overflows) = self.adapt_scale(automatic, step.builder, &tensors)?;
            (step.unscale, step.overflows) = (Some(unscale), Some(overflows));
        }
        if self.max_grad_norm.is_finite() {
            step.builder.set_label(Some("clipping"));
            step.clip = Some(step.clipping_factor(&gradients)?);
        }
        for &(weight, tensor, gradient) in &gradients {
            step.builder.set_label(Some(&weight.name));
            let update = Update::new(&mut step, weight, tensor, gradient);
            match self.kind.family() {
                Family::Sgd => sgd::update(update)?,
                Family::Adam | Family::Lamb => adam::update(update)?,
                Family::RmsProp => rmsprop::update(update)?,
            }
        }
        builder.set_label(None);
        Ok(())
    }

    fn match_weights<'a>(
        &self,
        trained: &'a Trained,
        builder: &Builder,
        gradients: &[(TensorId, TensorId)],
    ) -> Result<Vec<(&'a Weight, TensorId, TensorId)>, OptimizerError> {
        let graph = builder.graph();
        let by_name: HashMap<_, _> = trained.weights.iter().map(|weight| (weight.name.as_str(), weight)).collect();
        let find = |&(tensor, gradient): &(TensorId, TensorId)| {
            let state = graph.state(tensor);
            let weight = state.and_then(|state| by_name.get(state.name.as_str()).filter(|known| known.ty == state.ty));
            let weight = *weight.ok_or_else(|| OptimizerError::NotTrainable { tensor: graph.describe(tensor) })?;
            let dtypes = [weight.ty.dtype, working_type(weight.ty.dtype), self.accumulator_type(weight.ty.dtype)];
            match graph.ty(gradient) {
                Some(ty) if ty.shape == weight.ty.shape && dtypes.contains(&ty.dtype) => Ok((weight, tensor, gradient)),
                _ => {
                    Err(OptimizerError::Gradient { weight: graph.describe(tensor), gradient: graph.describe(gradient) })
                }
            }
        };
        gradients.iter().map(find).collect()
    }
}

impl Step<'_> {
    /// The coefficient as a term of the map whose `operands` these are.
    pub(crate) fn coefficient(
        &mut self,
        operands: &mut Operands,
        cohort: Cohort,
        coefficient: Coefficient,
    ) -> Result<Term, GraphError> {
        let value = coefficient.of(&self.optimizer.attributes_of(cohort.group));
        if value.is_constant() {
            return Ok(Term::constant(cohort.dtype, value.value));
        }
        if let Some(&(.., tensor)) = self.coefficients.iter().find(|known| (known.0, known.1) == (cohort, coefficient))
        {
            return Ok(operands.read(tensor));
        }
        let tensor = shared_state(self.builder, coefficient.state(cohort, value.value))?;
        self.coefficients.push((cohort, coefficient, tensor));
        Ok(operands.read(tensor))
    }

    /// `term` times the coefficient, which is left out if it is always 1.
    pub(crate) fn times(
        &mut self,
        operands: &mut Operands,
        cohort: Cohort,
        term: Term,
        coefficient: Coefficient,
    ) -> Result<Term, GraphError> {
        if coefficient.of(&self.optimizer.attributes_of(cohort.group)).is_always(1.0) {
            return Ok(term);
        }
        Ok(term * self.coefficient(operands, cohort, coefficient)?)
    }

    /// `gradient` without the loss scale, and clipped if the clipping factor is known by now.
    pub(crate) fn true_gradient(
        &mut self,
        operands: &mut Operands,
        cohort: Cohort,
        gradient: TensorId,
    ) -> Result<Term, GraphError> {
        let scaled = operands.read(gradient).cast(cohort.dtype);
        let unscaled = match self.unscale {
            Some(unscale) => scaled * operands.read(unscale).cast(cohort.dtype),
            None => self.times(operands, cohort, scaled, Coefficient::Unscale)?,
        };
        Ok(self.clip.map_or(unscaled.clone(), |clip| unscaled * operands.read(clip).cast(cohort.dtype)))
    }

    /// The value that `state` gets: `new`, unless the step is skipped.
    pub(crate) fn unless_skipped(&self, operands: &mut Operands, state: TensorId, new: Term, dtype: DType) -> Term {
        let stored = crate::emit::ty(self.builder.graph(), state).dtype;
        let Some(overflows) = self.overflows else { return new.cast(stored) };
        operands.read(overflows).equal(0.0).select(new, operands.read(state).cast(dtype)).cast(stored)
    }

    fn clipping_factor(&mut self, gradients: &[(&Weight, TensorId, TensorId)]) -> Result<TensorId, GraphError> {
        let mut squares = Vec::with_capacity(gradients.len());
        for &(weight, _, gradient) in gradients {
            // The loss scale goes first, as the squares of scaled gradients could overflow.
            let mut operands = Operands::default();
            let gradient = self.true_gradient(&mut operands, weight.cohort, gradient)?;
            let squared = self.builder.map(&operands.0, &[&gradient * &gradient])?[0];
            squares.push(sum_over(self.builder, squared, Term::arg(0))?);
        }
        let is_wide = gradients.iter().any(|(weight, ..)| weight.cohort.dtype == DType::F64);
        let sum = total(self.builder, &squares, if is_wide { DType::F64 } else { DType::F32 })?;
        let factor = (self.optimizer.max_grad_norm / (Term::arg(0).sqrt() + NORM_EPSILON)).min(1.0);
        Ok(self.builder.map(&[sum], &[factor])?[0])
    }
}

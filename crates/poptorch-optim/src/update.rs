//! The vocabulary in which an optimizer writes one weight's update.

use poptorch_ir::{Builder, GraphError, TensorId};
use poptorch_primitive::{Span, Term, View};
use poptorch_tensor::{DType, Tensor};

use crate::Optimizer;
use crate::attribute::{Attributes, Key};
use crate::coefficient::Coefficient;
use crate::emit::{Operands, to_scalar};
use crate::state::{Moment, Weight};
use crate::step::Step;

/// Collects the operands and results of the map that updates a weight.
pub(crate) struct Update<'a, 'b> {
    step: &'a mut Step<'b>,
    weight: &'a Weight,
    tensor: TensorId,
    gradient: TensorId,
    operands: Operands,
    /// Each moment with its new value.
    moments: Vec<(TensorId, Term)>,
}

/// A moment's state, and the value that it has before this step.
pub(crate) struct OldMoment {
    state: TensorId,
    pub(crate) value: Term,
}

impl<'a, 'b> Update<'a, 'b> {
    pub(crate) fn new(step: &'a mut Step<'b>, weight: &'a Weight, tensor: TensorId, gradient: TensorId) -> Self {
        Self { step, weight, tensor, gradient, operands: Operands(vec![tensor, gradient]), moments: Vec::new() }
    }

    pub(crate) fn optimizer(&self) -> &'b Optimizer {
        self.step.optimizer
    }

    pub(crate) fn attributes(&self) -> Attributes {
        self.optimizer().attributes_of(self.weight.cohort.group)
    }

    pub(crate) fn builder(&mut self) -> &mut Builder {
        self.step.builder
    }

    pub(crate) fn weight_tensor(&self) -> TensorId {
        self.tensor
    }

    /// The type in which the update is computed.
    pub(crate) fn dtype(&self) -> DType {
        self.weight.cohort.dtype
    }

    pub(crate) fn read(&mut self, tensor: TensorId) -> Term {
        self.operands.read(tensor).cast(self.dtype())
    }

    pub(crate) fn weight(&mut self) -> Term {
        self.read(self.tensor)
    }

    /// The gradient of what is to be minimised, without the loss scale and clipped.
    pub(crate) fn gradient(&mut self) -> Result<Term, GraphError> {
        let gradient = self.step.true_gradient(&mut self.operands, self.weight.cohort, self.gradient)?;
        let maximizes = self.weight.cohort.group.is_some_and(|group| self.optimizer().groups[group].maximizes);
        Ok(if maximizes { gradient.neg() } else { gradient })
    }

    pub(crate) fn get(&mut self, key: Key) -> Result<Term, GraphError> {
        self.coefficient(Coefficient::Plain(key))
    }

    pub(crate) fn coefficient(&mut self, coefficient: Coefficient) -> Result<Term, GraphError> {
        self.step.coefficient(&mut self.operands, self.weight.cohort, coefficient)
    }

    pub(crate) fn times(&mut self, term: Term, coefficient: Coefficient) -> Result<Term, GraphError> {
        self.step.times(&mut self.operands, self.weight.cohort, term, coefficient)
    }

    /// `term` plus the weight decay's share of `weight`.
    pub(crate) fn plus_decay(&mut self, term: Term, weight: &Term) -> Result<Term, GraphError> {
        let decays = !self.attributes().get(Key::WeightDecay).is_always(0.0);
        Ok(if decays { term + weight * self.get(Key::WeightDecay)? } else { term })
    }

    pub(crate) fn keeps(&self, moment: Moment) -> bool {
        self.optimizer().keeps(moment, self.weight.cohort)
    }

    pub(crate) fn counts_steps(&self) -> bool {
        self.optimizer().counts_steps(self.weight.cohort)
    }

    /// Declares a moment, which [`set`](Self::set) then advances.
    pub(crate) fn moment(&mut self, moment: Moment) -> Result<OldMoment, GraphError> {
        let state = self.step.builder.state(self.optimizer().moment(moment, self.weight)?)?;
        Ok(OldMoment { state, value: self.read(state) })
    }

    /// Gives a moment its new `value`, which is returned as it is before it is rounded to the moment's type.
    pub(crate) fn set(&mut self, moment: &OldMoment, value: Term) -> Term {
        self.moments.push((moment.state, value.clone()));
        value
    }

    /// Gives a velocity its new value. As in PyTorch, it is left alone while the `momentum` is 0.
    pub(crate) fn set_velocity(&mut self, old: &OldMoment, velocity: &Term, momentum: &Term) {
        let may_pause = !self.attributes().get(Key::Momentum).is_constant();
        self.set(old, if may_pause { momentum.equal(0.0).select(&old.value, velocity) } else { velocity.clone() });
    }

    /// Scalars that depend on the number of steps taken. Given that and the `coefficients`, `compute` returns the new
    /// number and the scalars. It runs for the first weight of a cohort only, whose one map serves all of them.
    pub(crate) fn per_step<const C: usize, const N: usize>(
        &mut self,
        coefficients: [Coefficient; C],
        compute: impl FnOnce(Term, [Term; C]) -> (Term, [Term; N]),
    ) -> Result<[Term; N], GraphError> {
        let (step, cohort) = (&mut *self.step, self.weight.cohort);
        if !step.per_step.contains_key(&cohort) {
            let (mut operands, counts) = (Operands::default(), step.builder.state(step.trained.step_counts(cohort))?);
            let taken = operands.read(counts).cast(cohort.dtype);
            let terms = coefficients.iter().map(|&coefficient| step.coefficient(&mut operands, cohort, coefficient));
            let terms: Vec<_> = terms.collect::<Result<_, _>>()?;
            let (mut count, scalars) = compute(taken.clone(), std::array::from_fn(|at| terms[at].clone()));
            // A weight that this step's branches leave out has not taken the step.
            let mut takes_it = vec![false; step.trained.step_counts(cohort).ty.shape.elements()];
            step.reached.iter().filter(|(own, _)| *own == cohort).for_each(|&(_, place)| takes_it[place] = true);
            if takes_it.contains(&false) {
                let takes_it = step.builder.constant(Tensor::from_bools([takes_it.len()], &takes_it)?);
                count = operands.read(takes_it).select(&count, &taken);
            }
            let count = step.unless_skipped(&mut operands, counts, count, cohort.dtype);
            step.builder.set_label(Some("step counts"));
            let vectors = step.builder.map(&operands.0, &[&[count], &scalars[..]].concat())?;
            step.builder.set_label(Some(&self.weight.name));
            step.builder.update(counts, vectors[0])?;
            step.per_step.insert(cohort, vectors[1..].to_vec());
        }
        let mut scalars = Vec::with_capacity(N);
        for &vector in &step.per_step[&cohort] {
            let own = View::Slice(vec![Span::new(self.weight.place, 1, 1)]);
            let own = step.builder.primitive(own.into(), &[vector])?[0];
            scalars.push(to_scalar(step.builder, own)?);
        }
        Ok(std::array::from_fn(|at| self.read(scalars[at])))
    }

    /// Adds a map that updates the moments so far and stores `value`, and starts another. Earlier terms become void.
    pub(crate) fn store(&mut self, value: Term) -> Result<TensorId, GraphError> {
        let (dtype, mut operands) = (self.dtype(), std::mem::take(&mut self.operands));
        let (states, news): (Vec<_>, Vec<_>) = std::mem::take(&mut self.moments).into_iter().unzip();
        let news =
            states.iter().zip(news).map(|(&state, new)| self.step.unless_skipped(&mut operands, state, new, dtype));
        let terms: Vec<_> = [value].into_iter().chain(news).collect();
        let values = self.step.builder.map(&operands.0, &terms)?;
        states.into_iter().zip(&values[1..]).try_for_each(|(state, &value)| self.step.builder.update(state, value))?;
        Ok(values[0])
    }

    /// Adds the map in which the weight becomes `weight`.
    pub(crate) fn finish(mut self, weight: Term) -> Result<(), GraphError> {
        let dtype = self.dtype();
        let weight = self.step.unless_skipped(&mut self.operands, self.tensor, weight, dtype);
        let value = self.store(weight)?;
        self.step.builder.update(self.tensor, value)
    }
}

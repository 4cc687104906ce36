//! What an optimizer keeps from step to step, and the names under which users see it.
//!
//! The step counts of a cohort are one vector in the graph, so that one small map serves all its weights. Users see
//! each weight's own `Step___`.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use poptorch_ir::{Graph, GraphError, Role, State};
use poptorch_tensor::{DType, Tensor, TensorError, TensorType};

use crate::attribute::Key;
use crate::coefficient::Variable;
use crate::kind::Family;
use crate::optimizer::working_type;
use crate::{Optimizer, OptimizerError, OptimizerType};

/// The weights of one group whose updates are computed in one type. They share their scalars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cohort {
    pub(crate) group: Option<usize>,
    pub(crate) dtype: DType,
}

impl fmt::Display for Cohort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.group.map_or(Ok(()), |group| write!(f, "group{group}_"))?;
        write!(f, "{}", self.dtype)
    }
}

/// A model's float weights, in its order.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Trained {
    pub(crate) weights: Vec<Weight>,
    /// Each with its number of weights.
    pub(crate) cohorts: Vec<(Cohort, usize)>,
    pub(crate) variables: Vec<Variable>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Weight {
    pub(crate) name: String,
    pub(crate) ty: TensorType,
    pub(crate) cohort: Cohort,
    /// Its position in the cohort.
    pub(crate) place: usize,
}

impl Trained {
    pub(crate) fn step_counts(&self, cohort: Cohort) -> State {
        let size = self.cohorts.iter().find(|(known, _)| *known == cohort).map_or(0, |&(_, size)| size);
        State::zeros(format!("Steps___{cohort}"), Role::Optimizer, TensorType::new(DType::F32, [size]))
    }
}

/// State with a weight's shape.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    /// SGD1's velocity.
    Combined,
    First,
    Second,
    Third,
}

/// One tensor as users see it: all of a state, or one element of a vector of step counts.
struct Entry {
    name: String,
    state: State,
    place: Option<usize>,
}

impl Optimizer {
    /// The same optimizer, checked and tied to the weights of `model`, which fixes the state that it keeps.
    pub fn for_model(self, model: &Graph) -> Result<Self, OptimizerError> {
        self.check_settings()?;
        let groups = self.group_numbers()?;
        let names = || model.states().map(|(_, state)| state.name.as_str());
        let known: HashSet<_> = names().collect();
        for (number, group) in self.groups.iter().enumerate() {
            if let Some(name) = group.weights.iter().find(|name| !known.contains(name.as_str())) {
                return Err(OptimizerError::from(GraphError::unknown_name("weight", name, names())).in_group(number));
            }
        }
        let mut trained = Trained::default();
        for (_, state) in model.states().filter(|(_, state)| state.role == Role::Weight && state.ty.dtype.is_float()) {
            let cohort =
                Cohort { group: groups.get(state.name.as_str()).copied(), dtype: working_type(state.ty.dtype) };
            let at = trained.cohorts.iter().position(|(known, _)| *known == cohort).unwrap_or_else(|| {
                trained.cohorts.push((cohort, 0));
                trained.cohorts.len() - 1
            });
            let place = trained.cohorts[at].1;
            trained.cohorts[at].1 += 1;
            trained.weights.push(Weight { name: state.name.clone(), ty: state.ty.clone(), cohort, place });
        }
        trained.variables = self.variables(trained.cohorts.iter().map(|&(cohort, _)| cohort));
        let tied = Self { trained: Some(Arc::new(trained)), ..self };
        let mut own = model.states().filter(|(_, state)| state.role != Role::Optimizer);
        if let Some((_, state)) = own.find(|(_, state)| tied.hyperparameters().any(|(name, ..)| name == state.name)) {
            return Err(GraphError::DuplicateName { name: state.name.clone() }.into());
        }
        Ok(tied)
    }

    /// The moments, step counts and loss-scaling state for the model of [`for_model`](Self::for_model), under their
    /// documented names. `stored` gives the value of a graph's state, or `None` if it is still at its first value.
    pub fn read_state<'a>(
        &self,
        stored: impl Fn(&str) -> Option<&'a Tensor>,
    ) -> Result<Vec<(String, Tensor)>, OptimizerError> {
        let read = |Entry { name, state, place }| {
            let value = stored(&state.name).cloned().map_or_else(|| state.value(), Ok)?;
            let Some(place) = place else { return Ok((name, value)) };
            Ok((name, Tensor::scalar(DType::F32, f64::from(value.values::<f32>()?[place]))))
        };
        self.entries()?.into_iter().map(read).collect()
    }

    /// The graph's state that has to be stored for [`read_state`](Self::read_state) to give the tensors of `given`.
    pub fn write_state<'a, 'b>(
        &self,
        given: impl IntoIterator<Item = (&'b str, &'b Tensor)>,
        stored: impl Fn(&str) -> Option<&'a Tensor>,
    ) -> Result<Vec<State>, OptimizerError> {
        let entries = self.entries()?;
        let by_name: HashMap<_, _> = entries.iter().map(|entry| (entry.name.as_str(), entry)).collect();
        let mut written: Vec<State> = Vec::new();
        for (name, value) in given {
            let known = entries.iter().map(|entry| entry.name.as_str());
            let entry = by_name.get(name).ok_or_else(|| GraphError::unknown_name("optimizer state", name, known))?;
            entry.check(value)?;
            let (name, mut value) = (&entry.state.name, value.clone());
            if let Some(place) = entry.place {
                let count = value.values::<f32>()?[0];
                value = match (written.iter().position(|state| state.name == *name), stored(name)) {
                    (Some(at), _) => written.swap_remove(at).value()?,
                    (None, Some(counts)) => counts.clone(),
                    (None, None) => entry.state.value()?,
                };
                value.values_mut::<f32>()?[place] = count;
            }
            written.push(State::new(name, Role::Optimizer, value));
        }
        Ok(written)
    }

    fn entries(&self) -> Result<Vec<Entry>, TensorError> {
        let whole = |state: State| Entry { name: state.name.clone(), state, place: None };
        let mut entries = Vec::new();
        if let Some(trained) = &self.trained {
            for weight in &trained.weights {
                for moment in [Moment::Combined, Moment::First, Moment::Second, Moment::Third] {
                    if self.keeps(moment, weight.cohort) {
                        entries.push(whole(self.moment(moment, weight)?));
                    }
                }
                if self.counts_steps(weight.cohort) {
                    let (name, state) = (format!("Step___{}", weight.name), trained.step_counts(weight.cohort));
                    entries.push(Entry { name, state, place: Some(weight.place) });
                }
            }
        }
        entries.extend(self.scaling_states().into_iter().flatten().map(whole));
        Ok(entries)
    }

    pub(crate) fn keeps(&self, moment: Moment, cohort: Cohort) -> bool {
        let has_momentum = self.attributes_of(cohort.group).has_momentum();
        match (self.kind, self.kind.family()) {
            (OptimizerType::Sgd1, _) => moment == Moment::Combined && has_momentum,
            (_, Family::Sgd) => moment == Moment::First && has_momentum,
            (_, Family::Adam | Family::Lamb) => matches!(moment, Moment::First | Moment::Second),
            (kind, Family::RmsProp) => match moment {
                Moment::Combined => false,
                Moment::First => true,
                Moment::Second => kind == OptimizerType::RmsPropCentered,
                Moment::Third => has_momentum,
            },
        }
    }

    /// Adam's bias correction depends on the step, and SGD's first step may differ from the others.
    pub(crate) fn counts_steps(&self, cohort: Cohort) -> bool {
        let attributes = self.attributes_of(cohort.group);
        let has = |key| !attributes.get(key).is_always(0.0);
        match self.kind {
            OptimizerType::Sgd1 => has(Key::Momentum) && (has(Key::Dampening) || has(Key::WeightDecay)),
            OptimizerType::Sgd2 => has(Key::Momentum) && has(Key::Dampening),
            kind => kind.corrects_bias(),
        }
    }

    pub(crate) fn moment(&self, moment: Moment, weight: &Weight) -> Result<State, TensorError> {
        let (prefix, dtype) = match moment {
            Moment::Combined => ("Accl___", self.types.first.or(Some(weight.ty.dtype))),
            Moment::First => ("Accl1___", self.types.first),
            Moment::Second => ("Accl2___", self.types.second),
            Moment::Third => ("Accl3___", None),
        };
        let name = format!("{prefix}{}", weight.name);
        let ty = TensorType::new(dtype.unwrap_or(weight.cohort.dtype), &weight.ty.shape);
        if self.is_tensorflow && moment == Moment::First {
            let ones = std::iter::repeat_n(1.0.into(), ty.shape.elements());
            return Ok(State::new(name, Role::Optimizer, Tensor::from_scalars(ty, ones)?));
        }
        Ok(State::zeros(name, Role::Optimizer, ty))
    }
}

impl Entry {
    fn check(&self, value: &Tensor) -> Result<(), OptimizerError> {
        let name = self.name.clone();
        let expected = if self.place.is_some() { TensorType::new(DType::F32, []) } else { self.state.ty.clone() };
        if expected != *value.ty() {
            return Err(OptimizerError::StateMismatch {
                name,
                expected: expected.into(),
                found: value.ty().clone().into(),
            });
        }
        let value = value.scalars().next().map_or(0.0, |value| value.to_f64());
        let expected = if self.place.is_some() && !(value >= 0.0 && value.fract() == 0.0) {
            "a whole number, 0 or more"
        } else if name == crate::scaling::SCALE && !(value > 0.0 && value.is_finite()) {
            "a finite number above 0"
        } else {
            return Ok(());
        };
        Err(OptimizerError::StateValue { name, value, expected })
    }
}

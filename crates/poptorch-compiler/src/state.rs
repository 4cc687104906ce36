//! The one copy of the weights, buffers and optimizer state, which every program of a session shares.

use indexmap::IndexMap;
use poptorch_ir::{Role, State};

use crate::{Error, GraphError, Tensor, Weights};

/// Tensors are only ever added at the end, so programs can know them by position.
#[derive(Debug, Default)]
pub(crate) struct Store {
    tensors: IndexMap<String, (Role, Tensor)>,
}

impl Store {
    /// Adds `state` at its first value, unless it is here already.
    pub(crate) fn adopt(&mut self, state: &State) -> Result<(), Error> {
        match self.tensors.get(&state.name) {
            Some((role, value)) if *role == state.role && *value.ty() == state.ty => {}
            Some(_) => return Err(GraphError::DuplicateName { name: state.name.clone() }.into()),
            None => _ = self.tensors.insert(state.name.clone(), (state.role, state.value()?)),
        }
        Ok(())
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.tensors.get_index_of(name)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name).map(|(_, value)| value)
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut Tensor> {
        self.tensors.get_mut(name).map(|(_, value)| value)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values().map(|(_, value)| value)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.tensors.values_mut().map(|(_, value)| value)
    }

    /// The model's own state: all but the optimizer's.
    pub(crate) fn weights(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let own = self.tensors.iter().filter(|(_, (role, _))| *role != Role::Optimizer);
        own.map(|(name, (_, value))| (name.as_str(), value))
    }

    pub(crate) fn weight(&self, name: &str) -> Result<&Tensor, GraphError> {
        let own = self.tensors.get(name).filter(|(role, _)| *role != Role::Optimizer).map(|(_, value)| value);
        own.ok_or_else(|| GraphError::unknown_name("weight", name, self.weights().map(|(name, _)| name)))
    }

    /// Replaces all of `weights`, or none.
    pub(crate) fn set_weights(&mut self, weights: &Weights) -> Result<(), Error> {
        for (name, value) in weights.iter() {
            let expected = self.weight(name)?.ty();
            if expected != value.ty() {
                let (expected, found) = (expected.clone().into(), value.ty().clone().into());
                return Err(Error::WeightMismatch { name: name.into(), expected, found });
            }
        }
        weights.iter().for_each(|(name, value)| self.tensors[name].1 = value.clone());
        Ok(())
    }
}

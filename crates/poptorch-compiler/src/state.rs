//! The one copy of the weights, buffers and optimizer state, which every program of a session shares.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use poptorch_engine::Packs;
use poptorch_ir::{Role, State};

use crate::{DType, Error, GraphError, Tensor, TensorType, Weights};

/// Tensors are only ever added at the end, so programs can know them by position.
#[derive(Debug)]
pub(crate) struct Store {
    tensors: IndexMap<String, (Role, Tensor)>,
    /// By position, the buffers of all replicas but the first, one after another.
    copies: BTreeMap<usize, Tensor>,
    /// The types of the tensors that another store has taken, in whose places are scalars.
    taken: BTreeMap<usize, TensorType>,
    /// Every method that can change a tensor clears them.
    packs: Packs,
}

impl Store {
    /// An empty store, which keeps packed copies of up to so many bytes.
    pub(crate) fn new(packed_bytes: usize) -> Self {
        let (tensors, copies, taken) = Default::default();
        Self { tensors, copies, taken, packs: Packs::new(packed_bytes) }
    }

    pub(crate) fn packs(&self) -> &Packs {
        &self.packs
    }

    /// Adds `state` at its first value, unless it is here already.
    pub(crate) fn adopt(&mut self, state: &State) -> Result<(), Error> {
        match self.tensors.get(&state.name) {
            // Each step has a value of its own.
            _ if state.role == Role::Random => {}
            Some((role, value)) if *role == state.role && *value.ty() == state.ty => {}
            Some(_) => return Err(GraphError::DuplicateName { name: state.name.clone() }.into()),
            None => _ = self.tensors.insert(state.name.clone(), (state.role, state.value()?)),
        }
        Ok(())
    }

    /// Moves all the tensors of `other` here, or none.
    pub(crate) fn take_from(&mut self, other: &mut Self) -> Result<(), Error> {
        for (name, (_, value)) in &other.tensors {
            let Some((at, _, (_, own))) = self.tensors.get_full(name) else { continue };
            let expected = self.taken.get(&at).unwrap_or(own.ty());
            if expected != value.ty() {
                let (expected, found) = (expected.clone().into(), value.ty().clone().into());
                return Err(Error::WeightMismatch { name: name.clone(), expected, found });
            }
        }
        self.packs.clear();
        other.packs.clear();
        self.taken.clear();
        self.copies.clear();
        let stand_in = Tensor::scalar(DType::U8, 0.0);
        for (old, (name, (role, value))) in other.tensors.iter_mut().enumerate() {
            other.taken.insert(old, value.ty().clone());
            let (new, _) = self.tensors.insert_full(name.clone(), (*role, std::mem::replace(value, stand_in.clone())));
            self.copies.extend(other.copies.remove(&old).map(|copies| (new, copies)));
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
        self.packs.clear();
        self.tensors.get_mut(name).map(|(_, value)| value)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values().map(|(_, value)| value)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.packs.clear();
        self.tensors.values_mut().map(|(_, value)| value)
    }

    /// Gives each of the other `replicas` its own copy of the tensor at `position`, unless they have one.
    pub(crate) fn replicate(&mut self, position: usize, replicas: usize) -> Result<(), Error> {
        if !self.copies.contains_key(&position) {
            let first = &self.tensors[position].1;
            let mut copies = Tensor::zeros(TensorType::new(first.dtype(), [replicas - 1, first.shape().elements()]))?;
            let each = copies.bytes_mut().chunks_exact_mut(first.bytes().len().max(1));
            each.for_each(|copy| copy.copy_from_slice(first.bytes()));
            self.copies.insert(position, copies);
        }
        Ok(())
    }

    /// The tensors, and the other replicas' copies with their positions, both in order.
    pub(crate) fn values_and_copies_mut(
        &mut self,
    ) -> (impl Iterator<Item = &mut Tensor>, impl Iterator<Item = (usize, &mut Tensor)>) {
        self.packs.clear();
        (self.tensors.values_mut().map(|(_, value)| value), self.copies.iter_mut().map(|(&at, copies)| (at, copies)))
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

    /// The weight `name`, unless there is none or it is a buffer.
    pub(crate) fn trained(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name).filter(|(role, _)| *role == Role::Weight).map(|(_, value)| value)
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
        self.packs.clear();
        weights.iter().for_each(|(name, value)| self.tensors[name].1 = value.clone());
        self.copies.retain(|&at, _| self.tensors.get_index(at).is_some_and(|(name, _)| weights.get(name).is_none()));
        Ok(())
    }
}

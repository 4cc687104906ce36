//! The simulated tiles of every replica, and how the session's one copy of the state goes onto them and comes back.

use std::collections::HashMap;

use poptorch_ir::{Role, State};
use poptorch_model::{Sim, SimError};
use poptorch_passes::Accumulation;
use poptorch_program::ipu::TileProgram;
use poptorch_program::{Storage, VariableId};

use crate::{Tensor, TensorError, TensorType};

/// A tensor that passes between the session and a routine.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub(super) storage: Storage,
    pub(super) ty: TensorType,
    pub(super) sharing: Sharing,
    /// State that nothing writes has one on each IPU.
    pub(super) variables: Vec<VariableId>,
}

/// What the replicas have of the session's one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    /// Each has all of it, or a value of its own.
    Copies,
    Shards,
    /// It is the sum of theirs.
    Terms,
    /// It is the mean of theirs.
    Samples,
    /// It counts the micro-batches of all, and each counts its own.
    Count,
}

impl Port {
    pub(super) fn new(storage: Storage, ty: &TensorType, program: &TileProgram) -> Self {
        let variables = program.variables().filter(|(_, variable)| variable.storage == storage);
        let variables: Vec<_> = variables.map(|(id, _)| id).collect();
        let is_sharded =
            variables.first().is_some_and(|&id| program.variable(id).ty.shape.elements() < ty.shape.elements());
        Self { storage, ty: ty.clone(), sharing: if is_sharded { Sharing::Shards } else { Sharing::Copies }, variables }
    }

    /// That of `state`, to which each micro-batch may add if it `is_tally`.
    pub(super) fn of_state(state: &State, is_tally: bool, accumulates_means: bool, program: &TileProgram) -> Self {
        let port = Self::new(Storage::State(state.name.clone()), &state.ty, program);
        let sharing = match Accumulation::owns(state) {
            _ if port.sharing == Sharing::Shards => Sharing::Shards,
            true if state.name == Accumulation::COUNT => Sharing::Count,
            true if accumulates_means => Sharing::Samples,
            is_sum if is_sum || (is_tally && state.role == Role::Optimizer) => Sharing::Terms,
            _ => Sharing::Copies,
        };
        Self { sharing, ..port }
    }

    pub(super) fn name(&self) -> &str {
        match &self.storage {
            Storage::Input(name) | Storage::Output(name) | Storage::State(name) => name,
            _ => "",
        }
    }

    /// Gives one replica as much of `bytes` as its variables hold, and zeros for the rest.
    pub(super) fn write(&self, sim: &mut Sim, bytes: &[u8]) -> Result<(), SimError> {
        self.variables.iter().try_for_each(|&variable| {
            let value = tensor_of(&sim.program().variable(variable).ty, bytes)?;
            sim.write(variable, &value)
        })
    }

    pub(super) fn read(&self, sim: &Sim) -> Result<Tensor, SimError> {
        sim.read(*self.variables.first().expect("lowering keeps every result"))
    }
}

#[derive(Debug)]
pub(super) struct Tiles {
    pub(super) replicas: Vec<Sim>,
    /// What was last made of the replicas' accumulators. While the session still has that, they keep their own.
    combined: HashMap<String, Tensor>,
}

impl Tiles {
    pub(super) fn new(replicas: Vec<Sim>) -> Self {
        Self { replicas, combined: HashMap::new() }
    }

    /// Shares the session's value of a state out among the replicas, of which so many are `distinct`.
    pub(super) fn share_out(&mut self, port: &Port, bytes: &[u8], distinct: usize) -> Result<(), SimError> {
        if self.combined.remove(port.name()).is_some_and(|combined| combined.bytes() == bytes) {
            return Ok(());
        }
        let shard_bytes = port.ty.shape.elements().div_ceil(self.replicas.len()) * port.ty.dtype.size();
        for (number, sim) in self.replicas.iter_mut().enumerate() {
            match port.sharing {
                Sharing::Shards => port.write(sim, bytes.get(number * shard_bytes..).unwrap_or_default())?,
                Sharing::Terms if number > 0 => port.write(sim, &[])?,
                Sharing::Count => {
                    port.write(sim, scaled_sum(&[tensor_of(&port.ty, bytes)?], 1.0 / distinct as f64).bytes())?
                }
                _ => port.write(sim, bytes)?,
            }
        }
        Ok(())
    }

    /// The session's value of a state, from the replicas, of which the first so many are `distinct`.
    pub(super) fn collect(&mut self, port: &Port, distinct: usize) -> Result<Tensor, SimError> {
        let read =
            |count: usize| self.replicas[..count].iter().map(|sim| port.read(sim)).collect::<Result<Vec<_>, _>>();
        let combined = match port.sharing {
            Sharing::Shards => {
                let shards = read(self.replicas.len())?;
                return Ok(tensor_of(&port.ty, &shards.iter().map(Tensor::bytes).collect::<Vec<_>>().concat())?);
            }
            _ if port.sharing == Sharing::Copies || distinct == 1 => return port.read(&self.replicas[0]),
            Sharing::Samples => scaled_sum(&read(distinct)?, 1.0 / distinct as f64),
            _ => scaled_sum(&read(distinct)?, 1.0),
        };
        self.combined.insert(port.name().into(), combined.clone());
        Ok(combined)
    }

    /// Forgets what the replicas hold, as after a step that failed.
    pub(super) fn forget(&mut self) {
        self.combined.clear();
    }
}

/// A tensor that starts with `bytes`, as far as they go, and is zero after them.
pub(super) fn tensor_of(ty: &TensorType, bytes: &[u8]) -> Result<Tensor, TensorError> {
    let mut tensor = Tensor::zeros(ty.clone())?;
    let length = bytes.len().min(tensor.bytes().len());
    tensor.bytes_mut()[..length].copy_from_slice(&bytes[..length]);
    Ok(tensor)
}

fn scaled_sum(terms: &[Tensor], factor: f64) -> Tensor {
    let (mut total, dtype) = (terms[0].clone(), terms[0].dtype());
    for (at, element) in total.bytes_mut().chunks_exact_mut(dtype.size()).enumerate() {
        let sum: f64 =
            terms.iter().map(|term| dtype.read(&term.bytes()[at * dtype.size()..][..dtype.size()]).to_f64()).sum();
        dtype.write((sum * factor).into(), element);
    }
    total
}

//! A session as one of several ranks that train together.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use poptorch_engine::{Combined, Exchange};
use poptorch_optim::AutomaticLossScaling;
use poptorch_passes::Accumulation;

use crate::{
    Collectives, EngineError, Error, Identity, Mode, Options, RandomState, RankError, Session, Tensor, Weights,
};

/// What a session keeps for training with others.
#[derive(Debug, Default)]
pub(crate) struct Ranks {
    /// Absent if it is alone.
    pub(crate) exchange: Option<Exchange>,
    pub(crate) has_joined: bool,
    /// For each weight that the host has written since the last update, hashes of its value then and now.
    pub(crate) edits: BTreeMap<String, [u64; 2]>,
}

impl Ranks {
    pub(crate) fn new(collectives: Option<Arc<dyn Collectives>>) -> Self {
        Self { exchange: collectives.filter(|all| all.ranks() > 1).map(Exchange::new), ..Self::default() }
    }

    /// Notes that the host replaces the weight `name`, which it must do alike on all ranks.
    pub(crate) fn note_edit(&mut self, name: &str, old: &Tensor, new: &Tensor) {
        if old.bytes() != new.bytes() {
            let hash = |value: &Tensor| BuildHasherDefault::<DefaultHasher>::default().hash_one((name, value.bytes()));
            self.edits.entry(name.into()).or_insert_with(|| [hash(old); 2])[1] = hash(new);
        }
    }

    /// A hash of the weights that the host has changed since the last update.
    pub(crate) fn edited(&self) -> u64 {
        self.edits.values().filter(|[then, now]| then != now).fold(0, |all, [_, now]| all ^ now)
    }
}

impl Session {
    /// Refuses ranks that differ in model, options, optimizer or the caller's own `facts`, such as the size of the data.
    /// Then gives each the weights, buffers, optimizer state and random state of rank 0.
    ///
    /// Every rank must call it at the same point, unless none does: the first training step then does. With one process
    /// it does nothing.
    pub fn join_ranks(&mut self, facts: impl IntoIterator<Item = (String, String)>) -> Result<(), Error> {
        let ranks = self.options.processes();
        let collectives = match &self.ranks.exchange {
            Some(exchange) => Arc::clone(exchange.collectives()),
            None if ranks == 1 => return Ok(()),
            None => return Err(RankError::NotConnected { ranks }.into()),
        };
        let release = ("poptorch's release".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let device = ("the device".to_owned(), self.device.kind().name().to_owned());
        let own: Identity = [release, device].into_iter().chain(self.identity()?).chain(facts).collect();
        let first = collectives.first_message(serde_json::to_vec(&own).ok())?;
        let first: Identity = first.and_then(|(_, json)| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let difference =
            own.difference(&first).map(|[what, own, first]| format!("{what} is {own}, and {first} on rank 0"));
        if let Some((rank, difference)) = collectives.first_complaint(difference)? {
            return Err(RankError::Differ { rank, difference }.into());
        }

        self.store.set_weights(&changed_by_first(&*collectives, self.weights())?)?;
        self.set_optimizer_state(&changed_by_first(&*collectives, self.optimizer_state()?)?)?;
        let RandomState { seed, step } = self.randomness.state();
        let mut numbers = [seed, step].map(u64::to_le_bytes);
        collectives.broadcast(0, numbers.as_flattened_mut())?;
        let [seed, step] = numbers.map(u64::from_le_bytes);
        (self.randomness, self.ranks.has_joined) = (RandomState::new(seed, step).into(), true);
        self.ranks.edits.clear();
        Ok(())
    }

    /// What connects it to the other ranks, if there are any.
    pub fn collectives(&self) -> Option<&Arc<dyn Collectives>> {
        self.ranks.exchange.as_ref().map(Exchange::collectives)
    }

    /// Takes a `step` in `mode`. If that trains, and fails on this rank, the others learn of it and fail too.
    #[inline]
    pub(crate) fn together<T>(
        &mut self,
        mode: Mode,
        step: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let batching = self.training.as_ref().map(|task| &task.batching);
        let Some(batching) = batching.filter(|batching| mode.trains() && batching.ranks() > 1) else {
            return step(self);
        };
        let micro_batches = batching.global_micro_batches();
        if !self.ranks.has_joined {
            self.join_ranks([])?;
        }
        let RandomState { seed, step: drawn } = self.randomness.state();
        step(self).inspect(|_| self.ranks.edits.clear()).inspect_err(|error| {
            // A rank that was refused has drawn nothing, and must not fall behind the others.
            self.randomness = RandomState::new(seed, drawn.wrapping_add(micro_batches)).into();
            let is_known_to_all = matches!(error, Error::Engine(EngineError::Ranks(_)));
            if let Some(exchange) = self.ranks.exchange.as_ref().filter(|_| !is_known_to_all) {
                exchange.fail(error.to_string());
            }
        })
    }
}

/// `options`, spelling out this process's place among the ranks that `collectives` connect.
pub(crate) fn placed(options: Options, collectives: Option<&dyn Collectives>) -> Result<Options, Error> {
    let (rank, ranks) = (options.process_id(), options.processes());
    let (actual_rank, actual_ranks) = collectives.map_or((rank, ranks), |all| (all.rank(), all.ranks()));
    let is_set = |keys: [&str; 2]| keys.into_iter().any(|key| options.is_set(key) == Ok(true));
    if (rank != actual_rank && is_set(["distributed_process_id", "globalReplicaOffset"]))
        || (ranks != actual_ranks && is_set(["num_distributed_processes", "globalReplicationFactor"]))
    {
        return Err(RankError::Misplaced { rank, ranks, actual_rank, actual_ranks }.into());
    }
    Ok(if (actual_rank, actual_ranks) == (0, 1) { options } else { options.with_process(actual_rank, actual_ranks) })
}

/// How the ranks combine the state `name` before an update, if they do.
pub(crate) fn combination(name: &str, is_accumulator: bool, accumulation: Accumulation) -> Option<Combined> {
    match accumulation {
        _ if AutomaticLossScaling::COUNTS.contains(&name) => Some(Combined::Mean),
        _ if !is_accumulator || name == Accumulation::COUNT => None,
        Accumulation::RunningMean => Some(Combined::WeightedMean),
        _ => Some(Combined::Sum),
    }
}

/// A hash of the values that may change between steps, and must do so on all ranks.
pub(crate) fn variable_settings(optimizer: Option<&crate::Optimizer>) -> u64 {
    let values = optimizer.into_iter().flat_map(|optimizer| optimizer.hyperparameters());
    values.fold(0, |hash, (.., value)| (hash.rotate_left(23) ^ value.to_bits()).wrapping_mul(0x0100_0000_01b3))
}

/// Rank 0's value of each of `tensors` that differs from this rank's.
fn changed_by_first(collectives: &dyn Collectives, tensors: Weights) -> Result<Weights, RankError> {
    let mut changed = Weights::new();
    for (name, own) in tensors.iter().filter(|(_, value)| !value.bytes().is_empty()) {
        let mut first = own.clone();
        collectives.broadcast(0, first.bytes_mut())?;
        if first.bytes() != own.bytes() {
            changed.insert(name, first);
        }
    }
    Ok(changed)
}

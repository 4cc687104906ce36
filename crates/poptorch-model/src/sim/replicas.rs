//! Replicas that run side by side, each on tiles of its own, and meet at their collectives.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::{panic, thread};

use poptorch_hostio::add_elements;
use poptorch_program::ipu::{Collective, CollectiveKind};
use poptorch_tensor::{Tensor, TensorType};

use super::{Sim, SimError};

/// One replica's links to and from every replica, itself included. Dropping them wakes whoever waits.
#[derive(Debug)]
pub(super) struct Peers {
    number: usize,
    to: Vec<Sender<Vec<Tensor>>>,
    from: Vec<Receiver<Vec<Tensor>>>,
}

impl Sim {
    /// Has `run` work on all the `replicas` at once, each with its number. They must meet the same collectives.
    pub fn together<T: Send>(
        replicas: &mut [Self],
        run: impl Fn(usize, &mut Self) -> Result<T, SimError> + Sync,
    ) -> Result<Vec<T>, SimError> {
        let mut all: Vec<_> =
            (0..replicas.len()).map(|number| Peers { number, to: Vec::new(), from: Vec::new() }).collect();
        for (sender, receiver) in (0..replicas.len()).flat_map(|a| (0..replicas.len()).map(move |b| (a, b))) {
            let (to, from) = channel();
            all[sender].to.push(to);
            all[receiver].from.push(from);
        }
        let one = |sim: &mut Self, peers: Peers| {
            let number = sim.peers.insert(peers).number;
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| run(number, sim)));
            sim.peers = None;
            outcome
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let mut each = replicas.iter_mut().zip(all);
            let first = each.next();
            let others: Vec<_> = each.map(|(sim, peers)| scope.spawn(|| one(sim, peers))).collect();
            let first = first.map(|(sim, peers)| one(sim, peers));
            first.into_iter().chain(others.into_iter().map(|other| other.join().and_then(|outcome| outcome))).collect()
        });
        let mut results: Vec<_> =
            outcomes.into_iter().map(|it| it.unwrap_or_else(|why| panic::resume_unwind(why))).collect();
        // The replica that failed says why; the others only missed it.
        results.sort_by_key(|result| matches!(result, Err(SimError::ReplicaStopped)));
        results.into_iter().collect()
    }
}

/// The outputs, of these `types`, that one replica gets for what it has `given`.
pub(super) fn combine(
    collective: Collective,
    peers: Option<&Peers>,
    given: Vec<Tensor>,
    types: &[TensorType],
) -> Result<Vec<Tensor>, SimError> {
    let (number, found) = peers.map_or((0, 1), |peers| (peers.number, peers.to.len()));
    if found != collective.replicas {
        return Err(SimError::Replicas { expected: collective.replicas, found });
    }
    let all = match peers.filter(|_| collective.rounds() > 0) {
        Some(Peers { to, from, .. }) => {
            // One that has stopped is missed below.
            to.iter().for_each(|to| _ = to.send(given.clone()));
            from.iter().map(|from| from.recv().map_err(|_| SimError::ReplicaStopped)).collect::<Result<_, _>>()?
        }
        None => vec![given],
    };
    let output = |(at, ty): (usize, &TensorType)| {
        let mut bytes = all[0][at].bytes().to_vec();
        for other in all[1..].iter().map(|tensors| tensors[at].bytes()) {
            match collective.kind {
                CollectiveKind::AllGather => bytes.extend(other),
                _ => add_elements(ty.dtype, &mut bytes, other),
            }
        }
        let mut output = Tensor::zeros(ty.clone())?;
        let is_shard = matches!(collective.kind, CollectiveKind::ReduceScatter | CollectiveKind::OwnShard);
        let own = bytes.iter().skip(if is_shard { number * output.bytes().len() } else { 0 });
        output.bytes_mut().iter_mut().zip(own).for_each(|(to, from)| *to = *from);
        Ok(output)
    };
    types.iter().enumerate().map(output).collect()
}

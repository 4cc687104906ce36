//! Micro-batches that the simulator has to run together, though the engine asks for them one at a time.
//!
//! A pipeline works on several at once, and replicas meet at their collectives. So the first micro-batch of such a
//! *round* runs all of it, on copies of the step's inputs, and the others only pick up their results.

use std::collections::{HashMap, VecDeque};

use poptorch_hostio::{Batching, Turn};
use poptorch_ir::{RANDOM_STATE, REPLICA_NUMBER};
use poptorch_model::{Sim, SimError};
use poptorch_program::Storage;
use poptorch_tensor::TensorView;

use super::tiles::{Port, Tiles, tensor_of};
use crate::Tensor;

/// How far one step has got.
#[derive(Debug, Default)]
pub(super) struct Rounds {
    pub(super) batching: Batching,
    /// The micro-batches of each replica in one round.
    length: usize,
    /// All the chunks of each input.
    pub(super) inputs: HashMap<String, Vec<u8>>,
    /// The buffers of which each replica has its own, by replica.
    pub(super) buffers: HashMap<String, Vec<Vec<u8>>>,
    done: usize,
    waiting: VecDeque<Vec<Tensor>>,
}

impl Rounds {
    pub(super) fn new(batching: Batching, length: usize) -> Self {
        Self { batching, length, ..Self::default() }
    }

    /// What the next micro-batch `writes`. The engine has `given` it what it `reads`.
    pub(super) fn next(
        &mut self,
        tiles: &mut Tiles,
        [reads, writes]: &[Vec<Port>; 2],
        given: &[TensorView],
    ) -> Result<Vec<Tensor>, SimError> {
        if self.waiting.is_empty() {
            self.run(tiles, reads, writes, given)?;
        }
        Ok(self.waiting.pop_front().expect("a round has a micro-batch"))
    }

    fn run(
        &mut self,
        tiles: &mut Tiles,
        reads: &[Port],
        writes: &[Port],
        given: &[TensorView],
    ) -> Result<(), SimError> {
        let given: Vec<_> = given.iter().map(|view| view.bytes()).collect();
        let turns: Vec<_> =
            self.batching.turns().skip(self.done).take(self.length * self.batching.replicas()).collect();
        // The other replicas go through the motions of a micro-batch that runs alone, as it may need their shards.
        let distinct = self.batching.replicas().min(turns.len());
        for (port, bytes) in reads.iter().zip(&given).filter(|(port, _)| is_state(port)) {
            match self.buffers.get(port.name()) {
                Some(all) => (tiles.replicas.iter_mut().zip(turns[..distinct].iter().cycle()))
                    .try_for_each(|(sim, turn)| port.write(sim, &all[turn.replica]))?,
                None => tiles.share_out(port, bytes, distinct)?,
            }
        }
        let (this, makers) = (&*self, makers(&tiles.replicas[0], writes));
        let mut outputs = Sim::together(&mut tiles.replicas, |replica, sim| {
            let mut outputs = HashMap::new();
            sim.for_micro_batches(turns.len() / distinct, |sim, routine, micro_batch| {
                let turn = turns[micro_batch * distinct + replica % distinct];
                reads.iter().zip(&given).try_for_each(|(port, bytes)| this.feed(sim, port, bytes, turn, turns[0]))?;
                sim.run(routine)?;
                for (at, port) in
                    writes.iter().enumerate().filter(|&(at, port)| !is_state(port) && makers[at] == routine)
                {
                    outputs.insert((micro_batch, at), port.read(sim)?);
                }
                Ok::<_, SimError>(())
            })?;
            Ok(outputs)
        })?;

        let mut states = HashMap::new();
        for port in writes.iter().filter(|port| is_state(port)) {
            match self.buffers.get_mut(port.name()) {
                Some(all) => {
                    for (turn, sim) in turns[..distinct].iter().zip(&tiles.replicas) {
                        all[turn.replica].copy_from_slice(port.read(sim)?.bytes());
                    }
                }
                None => _ = states.insert(port.name(), tiles.collect(port, distinct)?),
            }
        }
        for (number, turn) in turns.iter().enumerate() {
            let result = |(at, port): (usize, &Port)| match (
                outputs[number % distinct].remove(&(number / distinct, at)),
                self.buffers.get(port.name()),
            ) {
                (Some(output), _) => Ok(output),
                (None, Some(all)) => tensor_of(&port.ty, &all[turn.replica]),
                (None, None) => Ok(states[port.name()].clone()),
            };
            let results = writes.iter().enumerate().map(result).collect::<Result<_, _>>()?;
            self.waiting.push_back(results);
        }
        self.done += turns.len();
        Ok(())
    }

    /// Writes what differs from one micro-batch to the next. `first` is what the round's `earliest` has of it.
    fn feed(&self, sim: &mut Sim, port: &Port, first: &[u8], turn: Turn, earliest: Turn) -> Result<(), SimError> {
        match &port.storage {
            Storage::Input(name) => {
                let chunk =
                    |all: &'_ Vec<u8>| all[self.batching.input_chunk(turn) * first.len()..][..first.len()].to_vec();
                port.write(sim, self.inputs.get(name).map(chunk).as_deref().unwrap_or(first))
            }
            Storage::State(name) if name == RANDOM_STATE => {
                let [seed, step] = [0, 1].map(|at| u64::from_ne_bytes(first.as_chunks().0[at]));
                let [own, earliest] = [turn, earliest].map(|turn| self.batching.global_micro_batch(turn));
                let step = step.wrapping_add(own.wrapping_sub(earliest));
                port.write(sim, &[seed.to_ne_bytes(), step.to_ne_bytes()].concat())
            }
            Storage::State(name) if name == REPLICA_NUMBER => {
                port.write(sim, &(self.batching.global_replica(turn.replica) as i64).to_ne_bytes())
            }
            _ => Ok(()),
        }
    }
}

fn is_state(port: &Port) -> bool {
    matches!(port.storage, Storage::State(_))
}

/// For each of `ports`, the first routine that writes it.
fn makers(sim: &Sim, ports: &[Port]) -> Vec<usize> {
    let mut makers = HashMap::new();
    for (number, routine) in sim.program().routines().iter().enumerate().rev() {
        let steps = routine.steps.iter().flat_map(|step| step.with_inner());
        makers.extend(steps.flat_map(|step| step.action.variables()[1].clone()).map(|variable| (variable, number)));
    }
    ports.iter().map(|port| port.variables.first().and_then(|id| makers.get(id)).copied().unwrap_or(0)).collect()
}

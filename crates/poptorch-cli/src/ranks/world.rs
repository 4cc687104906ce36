//! Collectives over MPI's world communicator. A failure of MPI's own ends the process, by MPI's default.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use poptorch_compiler::{Bucket, Collectives, RankError};

use super::Ranks;

/// MPI counts in 32 bits.
const LONGEST_MESSAGE: usize = 1 << 30;

/// Between ranks of one machine, a bucket of this size is filled, summed and drained within a core's cache, in about
/// a quarter of the time that one of 16 MiB takes for the same bytes.
const LOCAL_BUCKET_BYTES: usize = 512 << 10;
const NETWORK_BUCKET_BYTES: usize = 16 << 20;

#[derive(Debug)]
struct World {
    rank: usize,
    ranks: usize,
    bucket_bytes: usize,
    /// What is sent, as the `mpi` crate cannot reduce in place. The lock also lets one thread at a time call MPI.
    copies: Mutex<(Vec<f32>, Vec<f64>)>,
}

pub(super) fn connect() -> Result<Ranks> {
    let (universe, threading) =
        mpi::initialize_with_threading(Threading::Serialized).context("MPI is in use already")?;
    // Dropping it waits for the other ranks, which after an error or a panic here are waiting for something else.
    let universe = ManuallyDrop::new(universe);
    ensure!(
        threading >= Threading::Funneled,
        "this MPI library allows no threads; use one that does, such as Open MPI"
    );
    let (rank, ranks) = (universe.world().rank() as usize, universe.world().size() as usize);
    let is_local = universe.world().split_shared(0).size() as usize == ranks;
    let bucket_bytes = if is_local { LOCAL_BUCKET_BYTES } else { NETWORK_BUCKET_BYTES };
    let collectives = (ranks > 1).then(|| Arc::new(World { rank, ranks, bucket_bytes, copies: Mutex::default() }) as _);
    Ok(Ranks { collectives, leave: Some(Box::new(move || drop(ManuallyDrop::into_inner(universe)))) })
}

impl Collectives for World {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn bucket_bytes(&self) -> usize {
        self.bucket_bytes
    }

    fn all_reduce(&self, bucket: Bucket<'_>) -> Result<(), RankError> {
        let mut copies = self.copies.lock().unwrap_or_else(PoisonError::into_inner);
        match bucket {
            Bucket::F32(values) => sum(values, &mut copies.0),
            Bucket::F64(values) => sum(values, &mut copies.1),
        }
        Ok(())
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<(), RankError> {
        let (_turn, world) = (self.copies.lock(), SimpleCommunicator::world());
        bytes.chunks_mut(LONGEST_MESSAGE).for_each(|part| world.process_at_rank(root as i32).broadcast_into(part));
        Ok(())
    }
}

fn sum<T: Equivalence + Copy>(values: &mut [T], copy: &mut Vec<T>) {
    copy.clear();
    copy.extend_from_slice(values);
    SimpleCommunicator::world().all_reduce_into(&copy[..], values, SystemOperation::sum());
}

//! Ranks that are threads of one process.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use poptorch_hostio::add_elements;
use poptorch_tensor::DType;

use super::{Bucket, Collectives, RankError};

/// [`Collectives`] between threads, each of which has a session. Dropping one is that rank's death.
///
/// Sums are taken in the order of the ranks, so they repeat bit for bit.
#[derive(Debug)]
pub struct ThreadCollectives {
    rank: usize,
    ranks: usize,
    shared: Arc<(Mutex<Meeting>, Condvar)>,
}

#[derive(Debug, Default)]
struct Meeting {
    /// What each rank has brought to the present call.
    parts: Vec<Vec<u8>>,
    arrived: usize,
    /// That of the last call, which stays until all ranks have arrived at the next.
    result: Vec<u8>,
    is_mismatched: bool,
    calls: u64,
    gone: Option<usize>,
}

impl ThreadCollectives {
    /// One for each of so many `ranks`, in order.
    pub fn connect(ranks: usize) -> Vec<Self> {
        let meeting = Meeting { parts: vec![Vec::new(); ranks], ..Meeting::default() };
        let shared = Arc::new((Mutex::new(meeting), Condvar::new()));
        (0..ranks).map(|rank| Self { rank, ranks, shared: Arc::clone(&shared) }).collect()
    }

    /// Replaces `bytes` by the `root`'s, to which the later ranks' are added if they are `summed_as` a type.
    fn meet(&self, bytes: &mut [u8], root: usize, summed_as: Option<DType>) -> Result<(), RankError> {
        let (mut meeting, changed) = (self.lock(), &self.shared.1);
        let call = meeting.calls;
        meeting.parts[self.rank].clear();
        meeting.parts[self.rank].extend_from_slice(bytes);
        meeting.arrived += 1;
        if meeting.arrived == self.ranks && meeting.gone.is_none() {
            meeting.conclude(root, summed_as);
            changed.notify_all();
        }
        let waited = changed.wait_while(meeting, |meeting| meeting.calls == call && meeting.gone.is_none());
        let meeting = waited.unwrap_or_else(PoisonError::into_inner);
        match meeting.gone {
            Some(rank) if meeting.calls == call => Err(RankError::Lost { cause: format!("rank {rank} has ended") }),
            _ if meeting.is_mismatched => Err(RankError::Lost { cause: "the ranks made different calls".into() }),
            _ => {
                bytes.copy_from_slice(&meeting.result);
                Ok(())
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Meeting> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Meeting {
    fn conclude(&mut self, root: usize, summed_as: Option<DType>) {
        let Self { parts, result, .. } = self;
        self.is_mismatched = root >= parts.len() || parts.iter().any(|part| part.len() != parts[root].len());
        if !self.is_mismatched {
            result.clone_from(&parts[root]);
            if let Some(dtype) = summed_as {
                parts[root + 1..].iter().for_each(|part| add_elements(dtype, result, part));
            }
        }
        (self.arrived, self.calls) = (0, self.calls + 1);
    }
}

impl Collectives for ThreadCollectives {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_reduce(&self, bucket: Bucket<'_>) -> Result<(), RankError> {
        let dtype = bucket.dtype();
        self.meet(bucket.into_bytes(), 0, Some(dtype))
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<(), RankError> {
        self.meet(bytes, root, None)
    }
}

impl Drop for ThreadCollectives {
    fn drop(&mut self) {
        self.lock().gone.get_or_insert(self.rank);
        self.shared.1.notify_all();
    }
}

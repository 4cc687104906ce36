//! What processes that train together ask of the system that connects them.

mod threads;

use std::fmt::Debug;

use poptorch_tensor::DType;

pub use threads::ThreadCollectives;

/// One process's, or *rank's*, connection to the others: MPI, `torch.distributed`, or [threads](ThreadCollectives).
///
/// Every rank makes the same calls in the same order, with buffers of the same size. A call waits for the others, and
/// must end with an error, or end the process, if one of them has gone.
pub trait Collectives: Debug + Send + Sync {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// How many bytes of gradients are summed at a time. It must be the same on all ranks.
    ///
    /// The default is large enough that a network's latency matters little. Shared memory does best with buckets that
    /// stay in a core's cache.
    fn bucket_bytes(&self) -> usize {
        16 << 20
    }

    /// Replaces each element by its sum over all ranks, all of which must get the same bits.
    fn all_reduce(&self, bucket: Bucket<'_>) -> Result<(), RankError>;

    /// Sums what `fill` writes, and shows the sums to `drain`. Both get the bytes of `bucket`.
    ///
    /// A connection that needs memory of its own can save two copies by giving them that, sized and aligned alike.
    fn all_reduce_between(
        &self,
        mut bucket: Bucket<'_>,
        fill: &mut dyn FnMut(&mut [u8]),
        drain: &mut dyn FnMut(&[u8]),
    ) -> Result<(), RankError> {
        fill(bucket.reborrow().into_bytes());
        self.all_reduce(bucket.reborrow())?;
        drain(bucket.into_bytes());
        Ok(())
    }

    /// Replaces `bytes` by those of the rank `root`.
    fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<(), RankError>;
}

/// Numbers that are summed over the ranks in one call.
#[derive(Debug)]
pub enum Bucket<'a> {
    /// Of single precision. Gradients of 16 bits are widened to these.
    F32(&'a mut [f32]),
    /// Of double precision.
    F64(&'a mut [f64]),
}

impl<'a> Bucket<'a> {
    /// The type of its numbers.
    pub fn dtype(&self) -> DType {
        match self {
            Self::F32(_) => DType::F32,
            Self::F64(_) => DType::F64,
        }
    }

    fn reborrow(&mut self) -> Bucket<'_> {
        match self {
            Self::F32(values) => Bucket::F32(values),
            Self::F64(values) => Bucket::F64(values),
        }
    }

    /// Its memory.
    pub fn into_bytes(self) -> &'a mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values),
            Self::F64(values) => bytemuck::cast_slice_mut(values),
        }
    }
}

/// Why ranks cannot go on together.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum RankError {
    #[error("another rank has stopped or cannot be reached ({cause}); see its own messages, and start all ranks again")]
    Lost { cause: String },
    #[error("rank {rank} failed, so every rank stops: {problem}")]
    Failed { rank: usize, problem: String },
    #[error("rank {rank} does not match rank 0: {difference}; start every rank with the same model, data and options")]
    Differ { rank: usize, difference: String },
    #[error(
        "the ranks' optimizers have different values, or their weights have been set differently, or their steps \
         reach different weights; change a learning rate, or load weights, on every rank at the same step"
    )]
    OutOfStep,
    #[error(
        "the options say that {ranks} processes train together, but nothing connects them, so each would train a \
         model of its own; start them with a launcher, or give `Compiler::collectives`"
    )]
    NotConnected { ranks: usize },
    #[error(
        "the options make this rank {rank} of {ranks}, but it was started as rank {actual_rank} of {actual_ranks}; \
         leave `distributed_process_id` and `num_distributed_processes` unset"
    )]
    Misplaced { rank: usize, ranks: usize, actual_rank: usize, actual_ranks: usize },
}

impl dyn Collectives + '_ {
    /// The `message` of the lowest rank that has one, with that rank. Every rank gets the same answer.
    pub fn first_message(&self, message: Option<Vec<u8>>) -> Result<Option<(usize, Vec<u8>)>, RankError> {
        // One more than each length, so that an empty message is not taken for none.
        let mut lengths = vec![0.0; self.ranks()];
        lengths[self.rank()] = message.as_ref().map_or(0.0, |bytes| bytes.len() as f64 + 1.0);
        self.all_reduce(Bucket::F64(&mut lengths))?;
        let Some(root) = lengths.iter().position(|&length| length > 0.0) else { return Ok(None) };
        let mut bytes = message.filter(|_| root == self.rank()).unwrap_or_else(|| vec![0; lengths[root] as usize - 1]);
        self.broadcast(root, &mut bytes)?;
        Ok(Some((root, bytes)))
    }

    /// As `first_message`, for text.
    pub fn first_complaint(&self, complaint: Option<String>) -> Result<Option<(usize, String)>, RankError> {
        let first = self.first_message(complaint.map(String::into_bytes))?;
        Ok(first.map(|(rank, bytes)| (rank, String::from_utf8_lossy(&bytes).into_owned())))
    }
}

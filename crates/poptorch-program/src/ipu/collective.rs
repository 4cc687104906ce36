//! Exchanges between replicas.

/// One exchange among all the replicas of a process.
///
/// A tensor's *shards* are its elements in row-major order, padded with zeros and cut into one equal vector for each
/// replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Collective {
    /// What it does.
    pub kind: CollectiveKind,
    /// The number of replicas.
    pub replicas: usize,
}

/// What a [`Collective`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollectiveKind {
    /// Every replica gets the sum of the tensors.
    AllReduce,
    /// Each replica gets its shard of that sum.
    ReduceScatter,
    /// Every replica gets the tensor of which each gives its shard.
    AllGather,
    /// Each replica takes its shard of its own tensor. Nothing passes between them.
    OwnShard,
}

impl Collective {
    /// One of this `kind` among so many `replicas`, at least 1.
    pub fn new(kind: CollectiveKind, replicas: usize) -> Self {
        Self { kind, replicas: replicas.max(1) }
    }

    /// The elements of each shard of a tensor of so many.
    pub fn shard_elements(&self, elements: usize) -> usize {
        elements.div_ceil(self.replicas)
    }

    /// The times that each replica passes a shard to the next, round a ring.
    pub fn rounds(&self) -> u64 {
        let others = self.replicas as u64 - 1;
        match self.kind {
            CollectiveKind::AllReduce => 2 * others,
            CollectiveKind::ReduceScatter | CollectiveKind::AllGather => others,
            CollectiveKind::OwnShard => 0,
        }
    }

    /// Whether an input of so many elements can give an output of so many.
    pub(super) fn admits(&self, input: usize, output: usize) -> bool {
        match self.kind {
            CollectiveKind::AllReduce => input == output,
            CollectiveKind::ReduceScatter | CollectiveKind::OwnShard => self.shard_elements(input) == output,
            CollectiveKind::AllGather => input == self.shard_elements(output),
        }
    }
}

impl CollectiveKind {
    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::OwnShard => "own_shard",
        }
    }
}

//! Weights of which each group of replicas trains its own.

use crate::{Error, Graph, InputGrouping, Options, Reduction};

/// Which replicas share a copy of a weight. Replicas are counted through all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaGroups {
    size: usize,
    grouping: InputGrouping,
}

impl ReplicaGroups {
    /// Groups of `size` neighbours: of four replicas in pairs, 0 with 1, and 2 with 3.
    pub fn consecutive(size: usize) -> Self {
        Self { size, grouping: InputGrouping::Consecutive }
    }

    /// Groups of `size` replicas that are as far apart as there are groups: 0 with 2, and 1 with 3.
    pub fn orthogonal(size: usize) -> Self {
        Self { size, grouping: InputGrouping::Orthogonal }
    }

    /// `model` with a copy of `weight` for each group.
    pub(crate) fn apply(self, model: &Graph, weight: &str, options: &Options) -> Result<Graph, Error> {
        let (size, replicas) = (self.size, options.replication_factor().saturating_mul(options.processes()));
        if !replicas.is_multiple_of(size) {
            return Err(Error::ReplicaGroupSize { weight: weight.into(), size, replicas });
        }
        let count = replicas / size;
        let group = |replica| if self.grouping == InputGrouping::Orthogonal { replica % count } else { replica / size };
        // The step divides by all the replicas, and a copy's mean is over those of its group.
        let gain = if options.reduction() == Reduction::Mean { count as f64 } else { 1.0 };
        Ok(model.with_weight_per_group(weight, &(0..replicas).map(group).collect::<Vec<_>>(), gain)?)
    }
}

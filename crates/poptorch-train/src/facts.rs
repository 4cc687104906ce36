//! What must be the same on all ranks, and in a run and its checkpoint.

use poptorch_compiler::{Identity, Weights};

use crate::{RowOrder, TrainError, Trainer};

/// The facts that only say how the replicas are spread over processes.
const SPREAD: [&str; 3] =
    ["option `replication_factor`", "option `enableReplicatedGraphs`", "option `num_distributed_processes`"];

pub(crate) const FIRST_WEIGHTS: &str = "the hash of the first weights";

pub(crate) fn hash_of(weights: &Weights) -> String {
    Identity::hash(weights.iter().map(|(_, value)| value.bytes()))
}

impl Trainer {
    /// Checks this rank against the others, before the first step. Returns what a checkpoint is tied to.
    pub(crate) fn join_ranks(&mut self) -> Result<Identity, TrainError> {
        let is_alone = self.session.options().processes() == 1;
        if is_alone && self.checkpoints.is_none() {
            return Ok(Identity::default());
        }
        let facts = self.facts()?;
        self.first_weights = hash_of(&self.session.weights());
        if !is_alone {
            let checkpoints = self.checkpoints.as_ref().map_or("off".into(), |checkpoints| checkpoints.plan());
            let more = [("checkpointing".into(), checkpoints), (FIRST_WEIGHTS.into(), self.first_weights.clone())];
            self.session.join_ranks(facts.iter().cloned().chain(more))?;
        }
        let session = self.session.identity()?.into_iter().filter(|(name, _)| !SPREAD.contains(&name.as_str()));
        Ok(facts.into_iter().chain(session).collect())
    }

    fn facts(&self) -> Result<Vec<(String, String)>, TrainError> {
        let options = self.session.options();
        let parts = || [&self.data].into_iter().chain(&self.held_back);
        let schedule = self.schedule.as_ref().map(|(schedule, _)| schedule.describe(self.steps_per_epoch()));
        let samples = parts().flat_map(|part| part.iter()).map(|(_, rows)| rows.sample());
        let samples = samples.collect::<Result<Vec<_>, _>>()?;
        let facts = [
            ("the number of rows", parts().map(|part| part.rows()).sum::<usize>().to_string()),
            ("the number of rows held back", self.held_back.as_ref().map_or(0, |part| part.rows()).to_string()),
            ("the batch size", self.deal.batch_size.to_string()),
            (
                "the number of replicas in all",
                options.replication_factor().saturating_mul(options.processes()).to_string(),
            ),
            ("the loss", self.loss.to_string()),
            ("the order of the rows", if self.order == RowOrder::Stored { "stored" } else { "shuffled" }.into()),
            ("the seed", self.seed.to_string()),
            ("the random seed", self.session.random_seed().to_string()),
            ("the schedule", schedule.unwrap_or_else(|| "none".into())),
            ("the hash of the data", Identity::hash(samples.iter().map(|sample| sample.bytes()))),
        ];
        Ok(facts.map(|(name, value)| (name.into(), value)).into())
    }
}

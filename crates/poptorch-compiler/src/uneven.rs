//! Steps on micro-batches that differ in shape or in how much they count.

use poptorch_engine::Tally;
use poptorch_hostio::Batching;
use poptorch_options::{MeanStrategy, Reduction};
use poptorch_passes::Accumulation;

use crate::segments::Ready;
use crate::session::Share;
use crate::{Error, Evaluation, Mode, Outputs, RandomState, Session, StepIo};

const NOTHING_COUNTS: Error =
    Error::MicroBatches { cure: "give at least one with a weight above 0, and finite weights of 0 or more" };

/// One micro-batch on one replica.
struct Run<'a> {
    ready: Ready,
    batching: Batching,
    io: &'a StepIo<'a>,
    weight: f64,
}

impl Session {
    /// Updates the weights once, by the weighted mean of the gradients of any number of micro-batches, and returns the
    /// same mean of their losses. Each comes with its weight, usually its number of rows, and may have its own shapes.
    ///
    /// It is for the group at the end of an epoch that [`train`](Self::train) cannot cut into equal parts. The session
    /// must accumulate gradients as a running mean. Errors leave what they leave in `train`.
    ///
    /// The micro-batches go to the replicas in rotation, as the chunks of a step do. One of weight 0 is not run. With
    /// several ranks the mean is over those of all; each gives no more than one update takes, and at least one.
    pub fn train_micro_batches(&mut self, micro_batches: &[(StepIo, f64)]) -> Result<f64, Error> {
        self.together(Mode::Training, |session| session.train_weighted(micro_batches))
    }

    /// As [`evaluate`](Self::evaluate), for one micro-batch on the first replica, however many a step has.
    pub fn evaluate_micro_batch(&self, io: &StepIo) -> Result<Evaluation, Error> {
        let (ready, mut whole) =
            (self.reading_program(Mode::Evaluation, io, Share::MicroBatch { replica: 0 })?, Outputs::new());
        let batching = ready.program.batching.alone_on(0);
        let loss = self.read(&ready, &batching, io, &mut whole, |step| step.run(io.timestamps()))?;
        Ok(Evaluation { loss: loss.ok_or(Error::NoLoss)?, outputs: ready.program.first_chunks(&whole)? })
    }

    fn train_weighted(&mut self, micro_batches: &[(StepIo, f64)]) -> Result<f64, Error> {
        let batching = self.task_for(Mode::Training)?.batching;
        self.check_running_mean(&batching)?;
        let total: f64 = micro_batches.iter().map(|(_, weight)| weight).sum();
        if micro_batches.is_empty() || !total.is_finite() || micro_batches.iter().any(|(_, weight)| *weight < 0.0) {
            return Err(NOTHING_COUNTS);
        }
        let rounds = micro_batches.len().div_ceil(batching.input_groups()).max(batching.accumulation());
        if batching.ranks() > 1 && rounds > batching.accumulation() {
            return Err(Error::MicroBatches { cure: "give each rank no more of them than one update takes" });
        }
        let first = self.randomness.state();
        let end = first.step.wrapping_add((rounds as u64).wrapping_mul(batching.global_replicas() as u64));
        let runs = self.runs(micro_batches, batching, first);
        self.randomness = RandomState::new(first.seed, end).into();
        let mut runs = runs?;
        if runs.windows(2).any(|pair| pair[0].ready.program.accumulators != pair[1].ready.program.accumulators) {
            return Err(Error::MicroBatches { cure: "they reach different weights, so train on each by itself" });
        }
        let loss = self.run_weighted(&mut runs, RandomState::new(first.seed, end.wrapping_sub(1)));
        // Earlier gradients must go even if a micro-batch was refused before it ran.
        loss.inspect_err(|_| runs[0].ready.program.discard_gradients(&mut self.store))
    }

    fn check_running_mean(&self, batching: &Batching) -> Result<(), Error> {
        let options = &self.options;
        let cure = if batching.accumulation() == 1 && batching.global_replicas() == 1 {
            "set the option `gradient_accumulation` above 1"
        } else if options.reduction() != Reduction::Mean {
            "set the option `accumulation_and_replication_reduction_type` to Mean"
        } else if options.mean_strategy() != MeanStrategy::Running {
            "set the option `meanAccumulationAndReplicationReductionStrategy` to Running"
        } else {
            return Ok(());
        };
        Err(Error::MicroBatches { cure })
    }

    /// What is to run, each with the random numbers that it would have in a whole step which starts at `first`.
    ///
    /// If nothing counts, it is the first micro-batch all the same, as the update needs a program.
    fn runs<'a>(
        &mut self,
        micro_batches: &'a [(StepIo<'a>, f64)],
        batching: Batching,
        first: RandomState,
    ) -> Result<Vec<Run<'a>>, Error> {
        let (mut runs, is_idle) = (Vec::new(), micro_batches.iter().all(|(_, weight)| *weight == 0.0));
        for (round, inputs) in micro_batches.chunks(batching.input_groups()).enumerate() {
            for replica in 0..batching.replicas() {
                let Some(&(ref io, weight)) = inputs.get(batching.input_group(replica)) else { continue };
                if weight > 0.0 || (is_idle && runs.is_empty()) {
                    let place = round * batching.global_replicas() + batching.global_replica(replica);
                    let state = RandomState::new(first.seed, first.step.wrapping_add(place as u64));
                    self.randomness = state.into();
                    let ready = self.training_program(Mode::Training, io, Share::MicroBatch { replica })?;
                    let ready = Ready { randomness: Some(state.into()), ..ready };
                    runs.push(Run { ready, batching: batching.alone_on(replica), io, weight });
                }
            }
        }
        Ok(runs)
    }

    /// Runs the micro-batches, and then the update, whose random numbers follow those of the `last` place.
    fn run_weighted(&mut self, runs: &mut [Run], last: RandomState) -> Result<f64, Error> {
        let mut tally = Tally::default();
        for Run { ready, batching, io, weight } in runs.iter().filter(|run| run.weight > 0.0) {
            // The running mean takes each gradient as one more among so many equals.
            let count = self.store.get_mut(Accumulation::COUNT).expect("a running mean has a count");
            count.values_mut::<f64>()?.fill(tally.weight / weight);
            let loss = self
                .write(ready, batching, io, None::<&mut Outputs>, |step| step.without_update().run(io.timestamps()));
            tally.add(loss?.ok_or(Error::NoLoss)?, *weight);
        }
        let Run { ready, batching, io, .. } = &mut runs[0];
        ready.randomness = Some(last.into());
        self.write(ready, batching, io, None::<&mut Outputs>, |step| step.run_update(tally))?.ok_or(NOTHING_COUNTS)
    }
}

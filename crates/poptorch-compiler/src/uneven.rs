//! One update from micro-batches that differ in shape or in how much they count.

use poptorch_hostio::Batching;
use poptorch_options::{MeanStrategy, Reduction};
use poptorch_passes::Accumulation;

use crate::segments::Ready;
use crate::session::Share;
use crate::{Error, Mode, Outputs, Session, StepIo};

impl Session {
    /// Updates the weights once, by the weighted mean of the gradients of any number of micro-batches, and returns the
    /// same mean of their losses. Each comes with its weight, usually its number of rows, and may have its own shapes.
    ///
    /// It is for the group at the end of an epoch that [`train`](Self::train) cannot cut into equal parts. The session
    /// must accumulate gradients as a running mean, on one replica. Errors leave what they leave in `train`.
    pub fn train_micro_batches(&mut self, micro_batches: &[(StepIo, f64)]) -> Result<f64, Error> {
        self.check_running_mean()?;
        let total: f64 = micro_batches.iter().map(|(_, weight)| weight).sum();
        if !total.is_normal() || micro_batches.iter().any(|(_, weight)| *weight <= 0.0) {
            return Err(Error::MicroBatches { cure: "give at least one, each with a finite weight above 0" });
        }
        let programs = micro_batches.iter().map(|(io, _)| self.training_program(Mode::Training, io, Share::MicroBatch));
        let programs: Vec<_> = programs.collect::<Result<_, _>>()?;
        if programs.windows(2).any(|pair| pair[0].program.accumulators != pair[1].program.accumulators) {
            return Err(Error::MicroBatches { cure: "they reach different weights, so train on each by itself" });
        }
        let (mut earlier, mut loss) = (0.0, 0.0);
        for (at, (program, (io, weight))) in programs.iter().zip(micro_batches).enumerate() {
            // The running mean takes each gradient as one more among so many equals.
            let count = self.store.get_mut(Accumulation::COUNT).expect("a running mean has a count");
            count.values_mut::<f64>()?.fill(earlier / weight);
            let own = self.run_alone(program, io, micro_batches.len() - at - 1);
            // Earlier gradients must go even if this micro-batch was refused before it ran.
            loss += own.inspect_err(|_| program.program.discard_gradients(&mut self.store))? * weight / total;
            earlier += weight;
        }
        Ok(loss)
    }

    fn check_running_mean(&self) -> Result<(), Error> {
        let options = &self.options;
        let cure = if options.gradient_accumulation() == 1 {
            "set the option `gradient_accumulation` above 1"
        } else if options.replication_factor() > 1 {
            "set the option `replication_factor` to 1"
        } else if options.reduction() != Reduction::Mean {
            "set the option `accumulation_and_replication_reduction_type` to Mean"
        } else if options.mean_strategy() != MeanStrategy::Running {
            "set the option `meanAccumulationAndReplicationReductionStrategy` to Running"
        } else {
            return Ok(());
        };
        Err(Error::MicroBatches { cure })
    }

    /// Runs one micro-batch, and then the update if no others are `left`.
    fn run_alone(&mut self, program: &Ready, io: &StepIo, left: usize) -> Result<f64, Error> {
        let loss = self.write(program, &Batching::default(), io, None::<&mut Outputs>, |step| {
            let step = if left == 0 { step } else { step.without_update() };
            step.run(io.timestamps())
        });
        loss?.ok_or(Error::NoLoss)
    }
}

use std::ops::ControlFlow;

use poptorch_compiler::{Evaluation, Identity, Optimizer, Session, StepIo};
use poptorch_data::{Dataset, Order};

use crate::accumulation::{Deal, Group};
use crate::objective::SCORES;
use crate::score::{Mean, class_labels, counted, hits};
use crate::training::non_finite_position;
use crate::{Checkpoints, Loss, RowOrder, Schedule, Score, TrainError};

/// A compiled model and its data, part of the way through training. [`Training`](crate::Training) makes one.
#[derive(Debug)]
pub struct Trainer {
    pub(crate) session: Session,
    pub(crate) data: Dataset,
    pub(crate) held_back: Option<Dataset>,
    pub(crate) loss: Loss,
    /// The input that holds class numbers, if the loss takes them.
    pub(crate) classes: Option<String>,
    pub(crate) deal: Deal,
    pub(crate) order: RowOrder,
    pub(crate) seed: u64,
    /// An input and its row that is not finite, which is then the likely cause of a loss that is not.
    pub(crate) culprit: Option<(String, usize)>,
    /// With the optimizer whose learning rates it scales.
    pub(crate) schedule: Option<(Schedule, Optimizer)>,
    pub(crate) steps: u64,
    pub(crate) checkpoints: Option<Checkpoints>,
    /// What its checkpoints are tied to.
    pub(crate) identity: Identity,
    /// The last step of the checkpoint that it started from, and the loss of that step's epoch so far.
    pub(crate) resumed: Option<(Step, Mean)>,
}

/// How long to train, counted from the trainer's first step, or from that of the run which it resumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Length {
    /// Passes over the data.
    Epochs(u64),
    /// Weight updates.
    Steps(u64),
}

impl Length {
    pub(crate) fn steps(self, steps_per_epoch: u64) -> u64 {
        match self {
            Self::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Self::Steps(steps) => steps,
        }
    }
}

/// What [`Trainer::run`] tells its observer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The weights were updated.
    Step(Step),
    /// An epoch ended, or the run did part of the way through one.
    Epoch(Epoch),
}

/// One weight update.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub number: u64,
    /// The mean loss of its rows before the update.
    pub loss: f64,
    /// The learning rate of the weights whose group has none of its own.
    pub learning_rate: f64,
}

/// A pass over the data, or the part of one that a run made.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, from 1.
    pub number: u64,
    /// The mean loss of its rows, each before the update that it took part in.
    pub loss: f64,
    /// The score of the held-back rows afterwards, if there are any.
    pub validation: Option<Score>,
}

impl Trainer {
    /// Trains until `length` is reached or `observe` breaks, and returns the last epoch, if a step was taken or a
    /// checkpoint had just reached that length. A later call goes on from there.
    ///
    /// A loss or a weight that is not finite is an error, after which the session's weights are of no use.
    ///
    /// Several ranks must all call it, with the same `length`. They see the same events, and all stop if one breaks.
    pub fn run(
        &mut self,
        length: Length,
        mut observe: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Option<Epoch>, TrainError> {
        let (total, data, classes) = (self.steps_in(length), self.data.clone(), self.classes.clone());
        self.agree_on_length(total)?;
        if let Some(loss) = self.resumed_loss().filter(|_| self.steps == total) {
            return self.end_epoch(loss).map(Some);
        }
        let (mut last, mut is_stopped) = (None, false);
        while self.steps < total && !is_stopped {
            let (epoch, done) = (self.steps / self.steps_per_epoch(), self.steps % self.steps_per_epoch());
            let order = match self.order {
                RowOrder::Shuffled => Order::Shuffled { seed: self.seed, epoch },
                RowOrder::Stored => Order::Sequential,
            };
            let (mut mean, mut latest) = (self.resumed_loss().filter(|_| done > 0).unwrap_or_default(), None);
            for rows in data.row_numbers(order).chunks(self.deal.rows()).skip(done as usize) {
                let group = Group { data: &data, rows, classes: classes.as_deref() };
                let count = group.count();
                if count == 0 {
                    return Err(TrainError::AllIgnored { step: self.steps + 1 });
                }
                let step = *latest.insert(self.step(&group)?);
                mean.add(step.loss, count);
                is_stopped = self.on_any_rank(observe(Event::Step(step)).is_break())?;
                let is_last = is_stopped || self.steps == total;
                self.checkpoint(step, mean, is_last)?;
                if is_last {
                    // No later loss would show what the last update did.
                    self.check_weights()?;
                    break;
                }
            }
            let epoch = *last.insert(self.end_epoch(mean)?);
            if self.on_any_rank(observe(Event::Epoch(epoch)).is_break())? && !is_stopped {
                latest.map_or(Ok(()), |step| self.checkpoint(step, mean, true))?;
                is_stopped = true;
            }
        }
        if is_stopped {
            self.check_weights()?;
        }
        Ok(last)
    }

    /// The number of weight updates that `length` comes to.
    pub fn steps_in(&self, length: Length) -> u64 {
        length.steps(self.steps_per_epoch())
    }

    /// The last step of the checkpoint that it started from, if it did.
    pub fn resumed_from(&self) -> Option<Step> {
        self.resumed.map(|(step, _)| step)
    }

    /// The loss that was asked for, or chosen for the labels.
    pub fn loss(&self) -> &Loss {
        &self.loss
    }

    /// The rows in a full batch, or with accumulation or replicas in a full micro-batch.
    pub fn batch_size(&self) -> usize {
        self.deal.batch_size
    }

    /// The rows that are trained on, with their labels, under the names of the session's inputs.
    pub fn data(&self) -> &Dataset {
        &self.data
    }

    /// The session, which holds the weights.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The session, to change its learning rate between runs, say. A [`Schedule`] overrides such a change.
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.session
    }

    pub(crate) fn steps_per_epoch(&self) -> u64 {
        self.data.rows().div_ceil(self.deal.rows()) as u64
    }

    /// What the checkpoint knows of the present epoch's loss, if no step has been taken since.
    fn resumed_loss(&self) -> Option<Mean> {
        self.resumed.filter(|(step, _)| step.number == self.steps).map(|(_, loss)| loss)
    }

    fn step(&mut self, group: &Group) -> Result<Step, TrainError> {
        if let Some((schedule, optimizer)) = &self.schedule {
            let factor = schedule.factor(self.steps, self.steps_per_epoch());
            self.session.set_optimizer(optimizer.clone().with_learning_rates_scaled(factor))?;
        }
        let learning_rate = self.session.optimizer().map_or(0.0, Optimizer::learning_rate);
        let loss = group.train(&mut self.session, self.deal)?;
        self.steps += 1;
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteLoss { step: self.steps, loss, culprit: self.culprit.clone() });
        }
        Ok(Step { number: self.steps, loss, learning_rate })
    }

    pub(crate) fn check_weights(&self) -> Result<(), TrainError> {
        match self.session.weights().iter().find(|(_, value)| non_finite_position(value).is_some()) {
            Some((name, _)) => Err(TrainError::NonFiniteWeight {
                step: self.steps,
                weight: name.into(),
                culprit: self.culprit.clone(),
            }),
            None => Ok(()),
        }
    }

    fn end_epoch(&mut self, loss: Mean) -> Result<Epoch, TrainError> {
        let number = self.steps.div_ceil(self.steps_per_epoch());
        // What validation draws must not shift the steps' numbers, or ranks and resumed runs would part.
        let random_state = self.session.random_state();
        let validation = self.held_back.as_ref().map(|data| self.validate(data)).transpose()?;
        random_state.map_or(Ok(()), |state| self.session.set_random_state(state))?;
        Ok(Epoch { number, loss: loss.value(), validation })
    }

    /// Rank 0 scores all the rows, as its buffers are the model's.
    fn validate(&self, data: &Dataset) -> Result<Score, TrainError> {
        let score =
            self.as_first_rank(|| Ok(Some(self.score(data)?.map(f64::to_le_bytes).concat())))?.unwrap_or_default();
        let [loss, accuracy] =
            [0, 1].map(|at| score.as_chunks().0.get(at).copied().map_or(f64::NAN, f64::from_le_bytes));
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteValidation { step: self.steps, loss, culprit: self.culprit.clone() });
        }
        Ok(Score { loss, accuracy: self.classes.as_ref().map(|_| accuracy), rows: data.rows() })
    }

    /// The mean loss and the accuracy.
    fn score(&self, data: &Dataset) -> Result<[f64; 2], TrainError> {
        let (mut loss, mut accuracy) = (Mean::default(), Mean::default());
        for batch in data.batches(self.deal.batch_size, Order::Sequential)? {
            let Evaluation { loss: mean, outputs, .. } =
                self.session.evaluate_micro_batch(&batch.iter().collect::<StepIo>())?;
            let labels = class_labels(&batch, self.classes.as_deref());
            let count = counted(&batch, labels);
            loss.add(mean, count);
            if let Some((scores, labels)) = outputs.get(SCORES).zip(labels) {
                accuracy.add(hits(scores, labels) as f64 / count as f64, count);
            }
        }
        Ok([loss.value(), accuracy.value()])
    }
}

use std::ops::ControlFlow;

use poptorch_compiler::{Evaluation, Optimizer, Session, StepIo};
use poptorch_data::{Dataset, Order};

use crate::accumulation::train_on;
use crate::objective::SCORES;
use crate::score::{Mean, class_labels, counted, hits};
use crate::training::non_finite_position;
use crate::{Loss, RowOrder, Schedule, Score, TrainError};

/// A compiled model and its data, part of the way through training. [`Training`](crate::Training) makes one.
#[derive(Debug)]
pub struct Trainer {
    pub(crate) session: Session,
    pub(crate) data: Dataset,
    pub(crate) held_back: Option<Dataset>,
    pub(crate) loss: Loss,
    /// The input that holds class numbers, if the loss takes them.
    pub(crate) classes: Option<String>,
    pub(crate) batch_size: usize,
    pub(crate) order: RowOrder,
    pub(crate) seed: u64,
    /// An input and its row that is not finite, which is then the likely cause of a loss that is not.
    pub(crate) culprit: Option<(String, usize)>,
    /// With the optimizer whose learning rates it scales.
    pub(crate) schedule: Option<(Schedule, Optimizer)>,
    pub(crate) steps: u64,
}

/// How long to train, counted from the trainer's first step.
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
    /// Trains until `length` is reached or `observe` breaks, and returns the last epoch, if a step was taken. A later
    /// call goes on from there.
    ///
    /// A loss or a weight that is not finite is an error, after which the session's weights are of no use.
    pub fn run(
        &mut self,
        length: Length,
        mut observe: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Option<Epoch>, TrainError> {
        let (total, data) = (self.steps_in(length), self.data.clone());
        let (mut last, mut is_stopped) = (None, false);
        while self.steps < total && !is_stopped {
            let (epoch, done) = (self.steps / self.steps_per_epoch(), self.steps % self.steps_per_epoch());
            let order = match self.order {
                RowOrder::Shuffled => Order::Shuffled { seed: self.seed, epoch },
                RowOrder::Stored => Order::Sequential,
            };
            let mut mean = Mean::default();
            for batch in data.batches(self.rows_per_step(), order)?.skip(done as usize) {
                let count = counted(&batch, class_labels(&batch, self.classes.as_deref()));
                if count == 0 {
                    return Err(TrainError::AllIgnored { step: self.steps + 1 });
                }
                let step = self.step(&batch)?;
                mean.add(step.loss, count);
                is_stopped = observe(Event::Step(step)).is_break();
                if is_stopped || self.steps == total {
                    break;
                }
            }
            // No later loss would show what the last update did.
            if is_stopped || self.steps == total {
                self.check_weights()?;
            }
            let epoch = Epoch { number: epoch + 1, loss: mean.value(), validation: self.validate()? };
            is_stopped |= observe(Event::Epoch(epoch)).is_break();
            last = Some(epoch);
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

    /// The loss that was asked for, or chosen for the labels.
    pub fn loss(&self) -> &Loss {
        &self.loss
    }

    /// The rows in a full batch, or with accumulation in a full micro-batch.
    pub fn batch_size(&self) -> usize {
        self.batch_size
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
        self.data.rows().div_ceil(self.rows_per_step()) as u64
    }

    fn rows_per_step(&self) -> usize {
        self.batch_size.saturating_mul(self.session.options().gradient_accumulation())
    }

    fn step(&mut self, batch: &Dataset) -> Result<Step, TrainError> {
        if let Some((schedule, optimizer)) = &self.schedule {
            let factor = schedule.factor(self.steps, self.steps_per_epoch());
            self.session.set_optimizer(optimizer.clone().with_learning_rates_scaled(factor))?;
        }
        let learning_rate = self.session.optimizer().map_or(0.0, Optimizer::learning_rate);
        let loss = train_on(&mut self.session, batch, self.batch_size, self.classes.as_deref())?;
        self.steps += 1;
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteLoss { step: self.steps, loss, culprit: self.culprit.clone() });
        }
        Ok(Step { number: self.steps, loss, learning_rate })
    }

    fn check_weights(&self) -> Result<(), TrainError> {
        match self.session.weights().iter().find(|(_, value)| non_finite_position(value).is_some()) {
            Some((name, _)) => Err(TrainError::NonFiniteWeight {
                step: self.steps,
                weight: name.into(),
                culprit: self.culprit.clone(),
            }),
            None => Ok(()),
        }
    }

    fn validate(&mut self) -> Result<Option<Score>, TrainError> {
        let Some(data) = &self.held_back else { return Ok(None) };
        let (mut loss, mut accuracy) = (Mean::default(), Mean::default());
        for batch in data.batches(self.batch_size, Order::Sequential)? {
            let Evaluation { loss: mean, outputs, .. } = self.session.evaluate(&batch.iter().collect::<StepIo>())?;
            let labels = class_labels(&batch, self.classes.as_deref());
            let count = counted(&batch, labels);
            loss.add(mean, count);
            if let Some((scores, labels)) = outputs.get(SCORES).zip(labels) {
                accuracy.add(hits(scores, labels) as f64 / count as f64, count);
            }
        }
        let (step, loss) = (self.steps, loss.value());
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteValidation { step, loss, culprit: self.culprit.clone() });
        }
        Ok(Some(Score { loss, accuracy: self.classes.as_ref().map(|_| accuracy.value()), rows: data.rows() }))
    }
}

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;

use poptorch_compiler::{Identity, Optimizer, RankError, Session};
use poptorch_data::{Dataset, Order, load_ahead};

use crate::accumulation::{Deal, Group, Share};
use crate::checkpoint::Next;
use crate::finite::non_finite_row;
use crate::score::Mean;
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
    /// The hash of the weights that it was given, if it has checkpoints or other ranks.
    pub(crate) first_weights: String,
    pub(crate) has_saved: AtomicBool,
    /// The last step of the checkpoint that it started from.
    pub(crate) resumed: Option<Step>,
    /// The last step, and the loss of its epoch so far.
    pub(crate) latest: Option<(Step, Mean)>,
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
    /// The score of the held-back rows afterwards, if there are any, unless the observer cut the epoch short.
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
        let total = self.steps_in(length);
        self.agree_on_length(total)?;
        if let Some(loss) =
            self.loss_so_far().filter(|_| self.steps == total && self.resumed.is_some_and(|step| step.number == total))
        {
            return self.end_epoch(loss).map(Some);
        }
        let (mut last, mut next) = (None, Next::Step);
        while self.steps < total && next == Next::Step {
            let (step, mean);
            (step, mean, next) = self.run_epoch(total, &mut observe)?;
            // Whoever stops a run in the middle of an epoch does not want to wait for its score.
            let is_cut_short = next == Next::Stop && !self.steps.is_multiple_of(self.steps_per_epoch());
            let epoch = *last.insert(if is_cut_short { self.unscored_epoch(mean) } else { self.end_epoch(mean)? });
            if self.on_any_rank(observe(Event::Epoch(epoch)).is_break())? && next == Next::Step {
                next = Next::Stop;
                self.check_weights()?;
                self.checkpoint(step, mean, next)?;
            }
        }
        Ok(last)
    }

    /// Takes steps until the epoch or the run ends. Returns the last, the epoch's loss, and what follows.
    fn run_epoch(
        &mut self,
        total: u64,
        observe: &mut impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<(Step, Mean, Next), TrainError> {
        let (epoch, done) = (self.steps / self.steps_per_epoch(), self.steps % self.steps_per_epoch());
        let (data, classes, deal) = (self.data.clone(), self.classes.clone(), self.deal);
        let order = data.row_numbers(match self.order {
            RowOrder::Shuffled => Order::Shuffled { seed: self.seed, epoch },
            RowOrder::Stored => Order::Sequential,
        });
        let groups = order.chunks(deal.rows()).skip(done as usize).take((total - self.steps) as usize);
        let groups = groups.map(|rows| Group { data: &data, rows, classes: classes.as_deref() });
        load_ahead(&data, groups.map(|group| (group.load(deal), group)), |shares| {
            let mut mean = self.loss_so_far().filter(|_| done > 0).unwrap_or_default();
            let mut next = Next::Step;
            for (share, group) in shares {
                let share = self.keep_work_unless(share)?;
                let step = self.step(&group, &share)?;
                mean.add(step.loss, group.count());
                self.latest = Some((step, mean));
                next = match self.on_any_rank(observe(Event::Step(step)).is_break())? {
                    _ if self.steps == total => Next::End,
                    true => Next::Stop,
                    false => Next::Step,
                };
                self.checkpoint(step, mean, next)?;
                if next != Next::Step {
                    // No later loss would show what the last update did.
                    self.check_weights()?;
                    break;
                }
            }
            let (step, _) = self.latest.expect("an epoch has a step");
            Ok((step, mean, next))
        })
    }

    /// If any rank could not read its `share`, saves a checkpoint, and fails on all.
    fn keep_work_unless(&self, share: Result<Share, TrainError>) -> Result<Share, TrainError> {
        let others = self.session.collectives().filter(|_| self.data.is_streamed());
        let complaint = others.map(|all| all.first_complaint(share.as_ref().err().map(ToString::to_string)));
        let share = match complaint.transpose()?.flatten() {
            Some((rank, problem)) if share.is_ok() => Err(RankError::Failed { rank, problem }.into()),
            _ => share,
        };
        if let Some((step, mean)) = self.latest.filter(|_| share.is_err() && self.data.is_streamed()) {
            self.checkpoint(step, mean, Next::Stop)?;
        }
        share
    }

    /// The number of weight updates that `length` comes to.
    pub fn steps_in(&self, length: Length) -> u64 {
        length.steps(self.steps_per_epoch())
    }

    /// The last step of the checkpoint that it started from, if it did.
    pub fn resumed_from(&self) -> Option<Step> {
        self.resumed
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

    fn loss_so_far(&self) -> Option<Mean> {
        self.latest.filter(|(step, _)| step.number == self.steps).map(|(_, loss)| loss)
    }

    fn step(&mut self, group: &Group, share: &Share) -> Result<Step, TrainError> {
        if group.count() == 0 {
            return Err(TrainError::AllIgnored { step: self.steps + 1 });
        }
        if let Some((schedule, optimizer)) = &self.schedule {
            let factor = schedule.factor(self.steps, self.steps_per_epoch());
            self.session.set_optimizer(optimizer.clone().with_learning_rates_scaled(factor))?;
        }
        let learning_rate = self.session.optimizer().map_or(0.0, Optimizer::learning_rate);
        let loss = share.train(&mut self.session)?;
        self.steps += 1;
        if !loss.is_finite() {
            let culprit = self.culprit.clone().or_else(|| group.culprit());
            return Err(TrainError::NonFiniteLoss { step: self.steps, loss, culprit });
        }
        Ok(Step { number: self.steps, loss, learning_rate })
    }

    pub(crate) fn check_weights(&self) -> Result<(), TrainError> {
        match self.session.weights().iter().find(|(_, value)| non_finite_row(value).is_some()) {
            Some((name, _)) => Err(TrainError::NonFiniteWeight {
                step: self.steps,
                weight: name.into(),
                culprit: self.culprit.clone(),
            }),
            None => Ok(()),
        }
    }

    fn unscored_epoch(&self, loss: Mean) -> Epoch {
        Epoch { number: self.steps.div_ceil(self.steps_per_epoch()), loss: loss.value(), validation: None }
    }

    fn end_epoch(&mut self, loss: Mean) -> Result<Epoch, TrainError> {
        // What validation draws must not shift the steps' numbers, or ranks and resumed runs would part.
        let random_state = self.session.random_state();
        let validation = self.held_back.as_ref().map(|data| self.validate(data)).transpose()?;
        random_state.map_or(Ok(()), |state| self.session.set_random_state(state))?;
        Ok(Epoch { validation, ..self.unscored_epoch(loss) })
    }
}

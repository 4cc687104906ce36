//! How the learning rate changes over a run.

use std::f64::consts::PI;

use crate::{Length, TrainError};

/// What every learning rate is multiplied by at each step: a linear warm-up, then a decay. The shapes are those of
/// `torch.optim.lr_scheduler`, stepped after each weight update and joined by `SequentialLR`.
///
/// ```
/// use poptorch_train::{Length, Schedule};
///
/// let schedule = Schedule::linear(Length::Steps(6), 0.0).warm_up(Length::Steps(2));
/// assert_eq!([0, 1, 2, 3, 4, 5].map(|taken| schedule.factor(taken, 100)), [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    warm_up: Length,
    decay: Decay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    None,
    Linear { end: Length, floor: f64 },
    Cosine { end: Length, floor: f64 },
    Steps { period: Length, gamma: f64 },
}

impl Schedule {
    /// No decay.
    pub fn constant() -> Self {
        Self { warm_up: Length::Steps(0), decay: Decay::None }
    }

    /// Falls in a straight line from 1 to `floor`, which it reaches when the run is `end` long, and keeps.
    pub fn linear(end: Length, floor: f64) -> Self {
        Self { decay: Decay::Linear { end, floor }, ..Self::constant() }
    }

    /// Falls along half a cosine from 1 to `floor`, which it reaches when the run is `end` long, and keeps.
    pub fn cosine(end: Length, floor: f64) -> Self {
        Self { decay: Decay::Cosine { end, floor }, ..Self::constant() }
    }

    /// Is multiplied by `gamma` after every `period`.
    pub fn step(period: Length, gamma: f64) -> Self {
        Self { decay: Decay::Steps { period, gamma }, ..Self::constant() }
    }

    /// Rises evenly to 1 over the first `length` of the run. The decay begins after that.
    pub fn warm_up(self, length: Length) -> Self {
        Self { warm_up: length, ..self }
    }

    /// The factor for the step that follows `taken` others.
    pub fn factor(&self, taken: u64, steps_per_epoch: u64) -> f64 {
        let warm_up = self.warm_up.steps(steps_per_epoch);
        let Some(since) = taken.checked_sub(warm_up) else { return (taken + 1) as f64 / warm_up as f64 };
        let progress = |end: Length| {
            let span = end.steps(steps_per_epoch).saturating_sub(warm_up).max(1);
            since.min(span) as f64 / span as f64
        };
        match self.decay {
            Decay::None => 1.0,
            Decay::Linear { end, floor } => floor + (1.0 - floor) * (1.0 - progress(end)),
            Decay::Cosine { end, floor } => floor + (1.0 - floor) * (1.0 + (PI * progress(end)).cos()) / 2.0,
            Decay::Steps { period, gamma } => gamma.powf((since / period.steps(steps_per_epoch).max(1)) as f64),
        }
    }

    /// In words that checkpoints store, and that must therefore stay as they are.
    pub(crate) fn describe(&self, steps_per_epoch: u64) -> String {
        let steps = |length: Length| length.steps(steps_per_epoch);
        let decay = match self.decay {
            Decay::None => "constant".into(),
            Decay::Linear { end, floor } => format!("linear to {floor} at step {}", steps(end)),
            Decay::Cosine { end, floor } => format!("cosine to {floor} at step {}", steps(end)),
            Decay::Steps { period, gamma } => format!("times {gamma} every {} steps", steps(period)),
        };
        format!("{decay} with a warm-up of {}", steps(self.warm_up))
    }

    pub(crate) fn check(&self, steps_per_epoch: u64) -> Result<(), TrainError> {
        let warm_up = self.warm_up.steps(steps_per_epoch);
        let (setting, value, expected) = match self.decay {
            Decay::Linear { floor, .. } | Decay::Cosine { floor, .. } if !(0.0..=1.0).contains(&floor) => {
                ("floor", floor, "from 0 to 1".into())
            }
            Decay::Linear { end, .. } | Decay::Cosine { end, .. } if end.steps(steps_per_epoch) <= warm_up => {
                let expected = format!("less than the {} steps in which it is to decay", end.steps(steps_per_epoch));
                ("warm-up", warm_up as f64, expected)
            }
            Decay::Steps { period, .. } if period.steps(steps_per_epoch) == 0 => ("period", 0.0, "1 or more".into()),
            Decay::Steps { gamma, .. } if !(gamma > 0.0 && gamma <= 1.0) => {
                ("gamma", gamma, "above 0 and at most 1".into())
            }
            _ => return Ok(()),
        };
        Err(TrainError::Schedule { setting, value, expected })
    }
}

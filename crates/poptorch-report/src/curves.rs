//! What a training run leaves to be drawn.

use serde_json::{Value, json};

/// More than a chart has pixels for. It is even, so that neighbours pair up.
const MOST_POINTS: usize = 2048;

/// The losses of a training run, in memory that does not grow with its length: neighbouring steps are pooled into
/// their mean and their range, and of very many epochs only some are kept.
#[derive(Clone, Debug, Default)]
pub struct Curves {
    pools: Vec<Pool>,
    /// A pool takes 2 to this power steps.
    doublings: u32,
    epochs: Vec<Epoch>,
    epochs_seen: u64,
    /// One epoch in 2 to this power is kept.
    epoch_doublings: u32,
    last: Option<Epoch>,
    /// The one with the lowest validation loss.
    best: Option<Epoch>,
}

/// Steps in a row.
#[derive(Clone, Copy, Debug)]
struct Pool {
    last_step: u64,
    count: u64,
    sum: f64,
    least: f64,
    most: f64,
    learning_rate: f64,
}

#[derive(Clone, Copy, Debug)]
struct Epoch {
    number: u64,
    step: u64,
    loss: f64,
    validation_loss: Option<f64>,
    accuracy: Option<f64>,
}

impl Curves {
    /// Adds the next weight update.
    pub fn add_step(&mut self, number: u64, loss: f64, learning_rate: f64) {
        let step = Pool { last_step: number, count: 1, sum: loss, least: loss, most: loss, learning_rate };
        match self.pools.last_mut() {
            Some(pool) if pool.count < 1 << self.doublings => *pool = pool.and(step),
            _ => {
                if self.pools.len() == MOST_POINTS {
                    self.pools = self.pools.chunks(2).map(|pair| pair[0].and(pair[1])).collect();
                    self.doublings += 1;
                }
                self.pools.push(step);
            }
        }
    }

    /// Adds the epoch that the last step ended: its mean loss, and any loss and accuracy of the held-back rows.
    pub fn add_epoch(&mut self, number: u64, loss: f64, validation_loss: Option<f64>, accuracy: Option<f64>) {
        let Some(step) = self.pools.last().map(|pool| pool.last_step) else { return };
        let epoch = Epoch { number, step, loss, validation_loss, accuracy };
        if validation_loss.is_some() && self.best.is_none_or(|best| validation_loss < best.validation_loss) {
            self.best = Some(epoch);
        }
        if self.epochs_seen.is_multiple_of(1 << self.epoch_doublings) {
            if self.epochs.len() == MOST_POINTS {
                self.epochs = self.epochs.iter().copied().step_by(2).collect();
                self.epoch_doublings += 1;
            }
            self.epochs.push(epoch);
        }
        (self.last, self.epochs_seen) = (Some(epoch), self.epochs_seen + 1);
    }

    /// A number that is not finite becomes `null`.
    pub(crate) fn figures(&self) -> Value {
        let pool = |it: &Pool| json!([it.last_step, it.sum / it.count as f64, it.least, it.most, it.learning_rate]);
        let epoch = |it: &Epoch| json!([it.number, it.step, it.loss, it.validation_loss, it.accuracy]);
        let mut epochs: Vec<_> = self.epochs.iter().chain(&self.best).chain(&self.last).collect();
        epochs.sort_by_key(|epoch| epoch.number);
        epochs.dedup_by_key(|epoch| epoch.number);
        json!({
            "kind": "curves",
            "pooled": 1_u64 << self.doublings,
            "steps": self.pools.iter().map(pool).collect::<Vec<_>>(),
            "epochCount": self.epochs_seen,
            "epochs": epochs.into_iter().map(epoch).collect::<Vec<_>>(),
        })
    }
}

impl Pool {
    fn and(self, later: Self) -> Self {
        let (least, most) = (self.least.min(later.least), self.most.max(later.most));
        Self { count: self.count + later.count, sum: self.sum + later.sum, least, most, ..later }
    }
}

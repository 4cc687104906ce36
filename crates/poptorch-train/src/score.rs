//! Scoring held-back rows: adding up the losses and the right answers of batches.

use poptorch_compiler::{Evaluation, StepIo};
use poptorch_data::{Batch, Dataset, Order, load_ahead};
use poptorch_tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::labels::IGNORED;
use crate::objective::SCORES;
use crate::{TrainError, Trainer};

/// How well a model does on some rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The mean loss.
    pub loss: f64,
    /// For class labels, the share whose class has the highest score.
    pub accuracy: Option<f64>,
    /// The number of rows.
    pub rows: usize,
}

/// A mean over batches, in which each counts by what its own mean was taken over.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Mean {
    total: f64,
    count: usize,
}

impl Mean {
    pub(crate) fn add(&mut self, mean: f64, count: usize) {
        // The mean of nothing is NaN.
        if count > 0 {
            self.total += mean * count as f64;
            self.count = self.count.saturating_add(count);
        }
    }

    pub(crate) fn value(&self) -> f64 {
        self.total / self.count as f64
    }
}

impl Trainer {
    /// Rank 0 scores all the rows, as its buffers are the model's.
    pub(crate) fn validate(&self, data: &Dataset) -> Result<Score, TrainError> {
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
        let mut add = |batch: Batch| {
            let Evaluation { loss: mean, outputs, .. } =
                self.session.evaluate_micro_batch(&batch.iter().collect::<StepIo>())?;
            let labels = class_labels(&batch, self.classes.as_deref());
            let count = counted(&batch, labels);
            loss.add(mean, count);
            if let Some((scores, labels)) = outputs.get(SCORES).zip(labels) {
                accuracy.add(hits(scores, labels) as f64 / count as f64, count);
            }
            Ok::<_, TrainError>(())
        };
        load_ahead(data, data.batches(self.deal.batch_size, Order::Sequential)?, |mut batches| {
            (&mut batches).try_for_each(|batch| add(batch?))
        })?;
        Ok([loss.value(), accuracy.value()])
    }
}

/// The class numbers of `batch`, if `input` names the tensor that holds them.
fn class_labels<'a>(batch: &'a Batch, input: Option<&str>) -> Option<&'a [i64]> {
    batch.get(input?)?.values().ok()
}

/// What the loss of `batch` is a mean over, up to a factor that all batches share.
fn counted(batch: &Batch, labels: Option<&[i64]>) -> usize {
    labels.map_or(batch.rows(), |labels| labels.iter().filter(|&&label| label != IGNORED).count())
}

/// How many `labels` name the highest of their `scores`, `[rows, classes, positions…]`. The first wins a tie.
fn hits(scores: &Tensor, labels: &[i64]) -> usize {
    let (classes, positions) = (scores.shape()[1], scores.shape()[2..].iter().product::<usize>());
    let scores: Vec<_> = scores.scalars().map(|score| score.to_f64()).collect();
    let best = |at: usize| {
        let score = |class| scores[(at / positions * classes + class) * positions + at % positions];
        (1..classes).fold(0, |best, class| if score(class) > score(best) { class } else { best })
    };
    labels.iter().enumerate().filter(|&(at, &label)| best(at) as i64 == label).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hits_are_counted_along_the_class_axis() {
        // The best classes are 1 and 0 in the first row, and 0 (a tie) and 1 in the second.
        let scores = Tensor::new([2, 2, 2], &[0.0_f32, 5.0, 1.0, 2.0, 3.0, 0.0, 3.0, 4.0]).unwrap();
        for (labels, expected) in [([1, 0, 0, 1], 4), ([0, 1, 1, 0], 0), ([1, IGNORED, 1, 1], 2)] {
            assert_eq!(hits(&scores, &labels), expected, "{labels:?}");
        }
    }
}

//! Adding up the losses and the right answers of batches.

use poptorch_data::Dataset;
use poptorch_tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::labels::IGNORED;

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

/// The class numbers of `batch`, if `input` names the tensor that holds them.
pub(crate) fn class_labels<'a>(batch: &'a Dataset, input: Option<&str>) -> Option<&'a [i64]> {
    batch.get(input?)?.values().ok()
}

/// What the loss of `batch` is a mean over, up to a factor that all batches share.
pub(crate) fn counted(batch: &Dataset, labels: Option<&[i64]>) -> usize {
    labels.map_or(batch.rows(), |labels| labels.iter().filter(|&&label| label != IGNORED).count())
}

/// How many `labels` name the highest of their `scores`, `[rows, classes, positions…]`. The first wins a tie.
pub(crate) fn hits(scores: &Tensor, labels: &[i64]) -> usize {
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

//! Softmax, and the cross-entropy that is built on it.

use poptorch_tensor::{Scalar, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, check_float, check_integer, check_rank, check_shape, exactly};
use crate::region::moved;
use crate::{Axis, Elements, Fault, PrimitiveError, Region, Runs};

/// What a [`Softmax`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SoftmaxKind {
    /// Probabilities.
    Plain,
    /// Their logarithms.
    Log,
}

/// Turns the scores along one axis into probabilities.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Softmax {
    /// Probabilities or their logarithms.
    pub kind: SoftmaxKind,
    /// The axis along which they sum to one.
    pub axis: usize,
}

impl Softmax {
    /// A softmax along `axis`.
    pub fn new(kind: SoftmaxKind, axis: usize) -> Self {
        Self { kind, axis }
    }
}

impl Rules for Softmax {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        check_float("the scores", x.dtype)?;
        check_axis(self.axis, x.shape.rank())?;
        Ok(vec![x.clone()])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        Axis::parallel_except(&operands[0].shape, self.axis)
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let count = block[self.axis].len();
        block.with(self.axis, 0..1).for_each(|line| {
            let log_probability = normaliser(count, &|class| data.read(0, &moved(line, self.axis, class)));
            for index in (0..count).map(|class| moved(line, self.axis, class)) {
                let value = log_probability(data.read(0, &index));
                data.write(1, &index, Scalar::Float(if self.kind == SoftmaxKind::Log { value } else { value.exp() }));
            }
        });
        Ok(())
    }
}

/// What the scores given to a [`CrossEntropy`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scores {
    /// Any numbers; a softmax is applied first.
    Logits,
    /// Logarithms of probabilities, taken as they are.
    LogProbabilities,
}

/// Takes scores `[rows, classes]` and integer labels `[rows]`. Gives each row's loss, and that loss's gradient with
/// respect to the row's scores.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// What the scores are.
    pub scores: Scores,
    /// Rows with this label give zeros.
    pub ignored: Option<i64>,
    /// The cuts that have made these rows a piece of more, so that a fault names the row as the caller counts it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<Runs>,
}

impl CrossEntropy {
    /// A cross-entropy that skips the rows labelled `ignored`.
    pub fn new(scores: Scores, ignored: Option<i64>) -> Self {
        Self { scores, ignored, rows: Vec::new() }
    }

    /// The class that the `label` of `row` names, or `None` if the row is skipped.
    pub fn class(&self, label: Scalar, row: usize, classes: usize) -> Result<Option<usize>, Fault> {
        match label.to_i128() {
            label if Some(label) == self.ignored.map(i128::from) => Ok(None),
            label if (0..classes as i128).contains(&label) => Ok(Some(label as usize)),
            label => {
                let (row, _) = Runs::locate(self.rows.iter().rev().copied(), row as u64);
                Err(Fault::Label { label, row: row as usize, classes })
            }
        }
    }
}

impl Rules for CrossEntropy {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [scores, labels] = exactly(inputs)?;
        check_float("the scores", scores.dtype)?;
        check_rank("the scores", &scores.shape, 2)?;
        check_integer("a label", labels.dtype)?;
        check_shape("the labels", &labels.shape, &scores.shape[..1])?;
        Ok(vec![TensorType::new(scores.dtype, &labels.shape), scores.clone()])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        Axis::parallel_except(&operands[0].shape, 1)
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        block[..operands[operand].shape.rank()].into()
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let classes = block[1].len();
        for row in block[0].clone() {
            let label = self.class(data.read(1, &[row]), row, classes)?;
            let log_probability = normaliser(classes, &|class| data.read(0, &[row, class]));
            let are_logits = self.scores == Scores::Logits;
            let loss = |score: Scalar| if are_logits { -log_probability(score) } else { -score.to_f64() };
            data.write(2, &[row], label.map_or(0.0, |label| loss(data.read(0, &[row, label]))).into());
            for class in 0..classes {
                let probability = if are_logits { log_probability(data.read(0, &[row, class])).exp() } else { 0.0 };
                data.write(3, &[row, class], label.map_or(0.0, |label| probability - f64::from(class == label)).into());
            }
        }
        Ok(())
    }

    fn can_fault(&self) -> bool {
        true
    }
}

/// The function from one of `count` scores to its log-probability.
fn normaliser(count: usize, score: &dyn Fn(usize) -> Scalar) -> impl Fn(Scalar) -> f64 + use<> {
    let greatest = (0..count).map(|class| score(class).to_f64()).fold(f64::NEG_INFINITY, f64::max);
    // The greatest score's term is 1. Leaving it out keeps terms that are too small to change that.
    let first = (0..count).find(|&class| score(class).to_f64() == greatest);
    let term = |class: usize| (score(class).to_f64() - greatest).exp() - f64::from(Some(class) == first);
    let log_sum = (0..count).map(term).sum::<f64>().ln_1p();
    move |score| score.to_f64() - greatest - log_sum
}

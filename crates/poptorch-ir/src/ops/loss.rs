//! Losses. Each builder method here gives a mean, which is a scalar.

use poptorch_primitive::{CrossEntropy, Reduction, Scores, Term};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::elementwise::{sigmoid, softplus, times_sign};
use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, axis_of, check_shape, counting_type, exactly};
use crate::{Builder, GraphError, OpError, TensorId};

/// The label of a row that takes no part in the loss, as in PyTorch.
pub(super) const IGNORED_LABEL: i64 = -100;

impl Builder {
    /// The mean cross-entropy of `logits`, `[batch, classes, positions…]`, for integer `labels`, `[batch, positions…]`.
    ///
    /// Labels of -100 are left out of the mean. Any other label that names no class stops the step with an error.
    pub fn cross_entropy(&mut self, logits: TensorId, labels: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ClassLoss { scores: Scores::Logits }, &[logits, labels])
    }

    /// The mean negative log-likelihood: [`cross_entropy`](Self::cross_entropy) for a model that ends in a log-softmax.
    pub fn nll(&mut self, log_probabilities: TensorId, labels: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ClassLoss { scores: Scores::LogProbabilities }, &[log_probabilities, labels])
    }

    /// The mean squared error. The shapes must be equal: broadcasting `[n, 1]` against `[n]` is never what is meant.
    pub fn mse(&mut self, predictions: TensorId, targets: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ValueLoss { penalty: Penalty::Squared }, &[predictions, targets])
    }

    /// The mean absolute error. The shapes must be equal.
    pub fn l1(&mut self, predictions: TensorId, targets: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ValueLoss { penalty: Penalty::Absolute }, &[predictions, targets])
    }

    /// The mean binary cross-entropy of `sigmoid(logits)` for `targets` between 0 and 1. The shapes must be equal.
    pub fn bce_with_logits(&mut self, logits: TensorId, targets: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ValueLoss { penalty: Penalty::Logistic }, &[logits, targets])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClassLoss {
    pub(crate) scores: Scores,
}

/// A class loss before its mean is taken.
struct Rows {
    losses: TensorId,
    /// The losses' gradients, with the classes on the last axis.
    slopes: TensorId,
    /// The number of rows that are not ignored.
    count: TensorId,
}

impl ClassLoss {
    fn rows(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Result<Rows, OpError> {
        let [scores, labels] = exactly(inputs)?;
        let (shape, dtype) = (cx.shape(scores), counting_type(cx.dtype(scores)));
        let (classes, outer) = (shape[axis_of(1, shape.rank())?], super::norm::all_but_channels(shape.rank()));
        let positions: Shape = outer.iter().map(|&axis| shape[axis]).collect();
        check_shape("the labels", &cx.shape(labels), &positions)?;
        let classes_last = cx.transpose(scores, [outer, vec![1]].concat())?;
        let table = cx.reshape(classes_last, &[positions.elements(), classes])?;
        let labels = cx.reshape(labels, &[positions.elements()])?;
        let results = cx.primitive(CrossEntropy::new(self.scores, Some(IGNORED_LABEL)), &[table, labels])?;
        // Compared as f32, which keeps the count on the vector path; no other integer rounds to the ignored label.
        let is_counted =
            |label: Term| label.cast(DType::F32).equal(IGNORED_LABEL as f64).select(0.0, Term::constant(dtype, 1.0));
        let count = cx.reduce(Reduction::Sum, &[0], [labels], |[label]| is_counted(label))?;
        Ok(Rows { losses: results[0], slopes: cx.reshape(results[1], &cx.shape(classes_last))?, count })
    }
}

impl Rules for ClassLoss {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let rows = self.rows(cx, inputs)?;
        let (dtype, wide) = (cx.dtype(rows.losses), cx.dtype(rows.count));
        let total = cx.reduce(Reduction::Sum, &[0], [rows.losses], |[loss]| loss.cast(wide))?;
        let mean = cx.map([total, rows.count], |[total, count]| (total / count).cast(dtype))?;
        one(cx.reshape(mean, &[]))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (rows, last) = (self.rows(cx, at.inputs)?, cx.shape(at.x()).rank() - 1);
        let (dtype, wide) = (cx.dtype(at.dy), cx.dtype(rows.count));
        // With every row ignored the loss is NaN, as in PyTorch, but the gradient is zero.
        let weight = cx.map([at.dy, rows.count], |[dy, count]| (dy.cast(wide) / count.max(1.0)).cast(dtype))?;
        let classes_last = cx.map([rows.slopes, weight], |[slope, weight]| slope * weight)?;
        cx.transpose(classes_last, [0, last].into_iter().chain(1..last).collect()).map(Some)
    }
}

/// A class loss for each label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClassLosses {
    pub(crate) scores: Scores,
}

impl Rules for ClassLosses {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let rows = ClassLoss { scores: self.scores }.rows(cx, inputs)?;
        one(cx.reshape(rows.losses, &cx.shape(inputs[1])))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (rows, last) = (ClassLoss { scores: self.scores }.rows(cx, at.inputs)?, cx.shape(at.dy).rank());
        let dy = cx.reshape(at.dy, &cx.shape(rows.slopes).with(last, 1))?;
        let classes_last = cx.map([rows.slopes, dy], |[slope, dy]| slope * dy)?;
        cx.transpose(classes_last, [0, last].into_iter().chain(1..last).collect()).map(Some)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Penalty {
    Squared,
    Absolute,
    Logistic,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ValueLoss {
    penalty: Penalty,
}

impl Rules for ValueLoss {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, target] = exactly(inputs)?;
        let shape = cx.shape(x);
        check_shape("the targets", &cx.shape(target), &shape)?;
        let axes: Shape = (0..shape.rank()).collect();
        let mean = cx.mean(&axes, [x, target], |[x, target]| match self.penalty {
            Penalty::Squared => (&x - &target) * (&x - &target),
            Penalty::Absolute => (x - target).abs(),
            Penalty::Logistic => softplus(&x) - x * target,
        })?;
        one(cx.reshape(mean, &[]))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [x, target] = exactly(at.inputs)?;
        let sign = if at.input == 0 { 1.0 } else { -1.0 };
        let count = cx.shape(x).elements() as f64;
        let weight = cx.share(at.dy, count * sign)?;
        let gradient = cx.map([x, target, weight], |[x, target, weight]| match self.penalty {
            Penalty::Squared => (x - target) * 2.0 * weight,
            Penalty::Absolute => times_sign(&weight, &(x - target)),
            Penalty::Logistic if at.input == 0 => (sigmoid(&x) - target) * weight,
            Penalty::Logistic => x * weight,
        });
        gradient.map(Some)
    }
}

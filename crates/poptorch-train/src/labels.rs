//! Checking labels against the output that they are for, and bringing them to one row per example.

use poptorch_tensor::{DType, Scalar, Shape, Tensor, TensorType};

use crate::{LabelProblem, Loss, TrainError};

/// The class number of a position that takes no part in the loss, as in PyTorch.
pub(crate) const IGNORED: i64 = -100;

/// The output that is trained, as it would be for the whole dataset at once.
pub(crate) struct Prediction {
    pub(crate) name: String,
    pub(crate) ty: TensorType,
    /// The dataset's rows. The output has a multiple of them.
    pub(crate) rows: usize,
}

impl Prediction {
    /// Classes lie along the second axis, as in PyTorch.
    pub(crate) fn classes(&self) -> usize {
        self.ty.shape.get(1).copied().unwrap_or(1)
    }

    /// Whether `labels` name classes on the last of several axes, as a language model's do. Where they would suit
    /// axis 1 as well, that is so if a linear layer makes the last axis.
    pub(crate) fn has_classes_last(&self, labels: &Tensor, is_linear: bool) -> bool {
        let Some((2.., positions @ [_, _, ..])) = self.ty.shape.split_last() else { return false };
        let suits_second = self.classes() > 1 && self.fits(labels, &self.label_shape(&Loss::CrossEntropy));
        self.fits(labels, positions) && (is_linear || !suits_second) && labels.scalars().all(is_whole)
    }

    /// Makes each position a row of the output, whose last axis then is its second. Returns `labels` to match.
    pub(crate) fn merge_positions(&mut self, labels: &Tensor) -> Result<Tensor, TrainError> {
        let (positions, classes) = (labels.shape().elements(), self.ty.shape[self.ty.shape.rank() - 1]);
        self.ty.shape = [positions, classes].into();
        Ok(labels.reshape([self.rows, positions / self.rows])?)
    }

    /// Cross-entropy for integers, and for whole floats that only make sense as classes. Otherwise mse.
    pub(crate) fn default_loss(&self, labels: &Tensor) -> Loss {
        let are_classes = !labels.dtype().is_float()
            || (!self.fits(labels, &self.ty.shape)
                && self.fits(labels, &self.label_shape(&Loss::CrossEntropy))
                && labels.scalars().all(is_whole));
        if are_classes { Loss::CrossEntropy } else { Loss::Mse }
    }

    /// The shape in which `loss` takes its labels.
    pub(crate) fn label_shape(&self, loss: &Loss) -> Shape {
        let sizes = self.ty.shape.iter().enumerate();
        sizes.filter(|(axis, _)| !(loss.takes_classes() && *axis == 1)).map(|(_, &size)| size).collect()
    }

    /// `labels` as a matrix with a row for each example, of `i64` for classes and else of the output's type.
    pub(crate) fn conform(&self, labels: &Tensor, loss: &Loss) -> Result<Tensor, TrainError> {
        let expected = self.label_shape(loss);
        if !self.fits(labels, &expected) {
            return Err(Box::new(self.misfit(labels, loss, expected)).into());
        }
        let width = (labels.shape().elements() / labels.shape().first().unwrap_or(&1).max(&1)).max(1);
        if let Some(fault) = labels.scalars().enumerate().find_map(|(at, label)| self.fault(at / width, label, loss)) {
            return Err(Box::new(fault).into());
        }
        let dtype = if loss.takes_classes() { DType::I64 } else { self.ty.dtype };
        Ok(labels.cast(dtype)?.reshape([self.rows, expected.elements() / self.rows])?)
    }

    /// Axes of size 1 may come and go. Where the model merges rows and positions, the labels may keep them apart.
    fn fits(&self, labels: &Tensor, expected: &[usize]) -> bool {
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let apart = [&[self.rows, expected[0] / self.rows], &expected[1..]].concat();
        [expected, &apart].into_iter().any(|shape| squeezed(shape) == squeezed(labels.shape()))
    }

    fn misfit(&self, labels: &Tensor, loss: &Loss, expected: Shape) -> LabelProblem {
        let cure = match loss.takes_classes() {
            true if self.fits(labels, &self.ty.shape) => {
                "turn one-hot labels into class numbers with `argmax`, or use the loss bce or mse"
            }
            true if expected.rank() > 1 => {
                "give a class number for each position, with classes on the output's axis 1 or on its last"
            }
            true => "give one class number for each row",
            false if self.classes() > 1 && self.fits(labels, &self.label_shape(&Loss::CrossEntropy)) => {
                "give one target for each value of the output, or class numbers and the loss cross-entropy"
            }
            false => "give one target for each value of the output",
        };
        let (found, output) = (labels.shape().clone(), self.name.clone());
        LabelProblem::Shape { found, expected, rows: self.rows, loss: loss.clone(), output, cure }
    }

    fn fault(&self, row: usize, label: Scalar, loss: &Loss) -> Option<LabelProblem> {
        let (value, classes) = (label.to_f64(), self.classes());
        match loss {
            Loss::CrossEntropy | Loss::Nll if !is_whole(label) => Some(LabelProblem::Fraction { row, label }),
            Loss::CrossEntropy | Loss::Nll if value == IGNORED as f64 || (0.0..classes as f64).contains(&value) => None,
            Loss::CrossEntropy | Loss::Nll => Some(LabelProblem::Class { row, label, classes }),
            Loss::Bce if !(0.0..=1.0).contains(&value) => Some(LabelProblem::Probability { row, label }),
            _ if !self.ty.dtype.cast(label).to_f64().is_finite() => Some(LabelProblem::NonFinite { row, label }),
            _ => None,
        }
    }
}

fn is_whole(label: Scalar) -> bool {
    label.to_f64().fract() == 0.0
}

//! Class losses with weights, another ignored label, or another reduction than the mean.

use poptorch_primitive::Scores;
use poptorch_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::loss::{ClassLoss, ClassLosses, IGNORED_LABEL};
use crate::compose::{Composed, Composer, Composite};
use crate::{Builder, GraphError, ReducedAxes, TensorId};

impl Builder {
    /// [`cross_entropy`](Self::cross_entropy) with `weights`, one for each class, and other settings.
    pub fn cross_entropy_with(
        &mut self,
        logits: TensorId,
        labels: TensorId,
        weights: Option<TensorId>,
        settings: LossSettings,
    ) -> Result<TensorId, GraphError> {
        let inputs = [&[logits, labels], weights.as_slice()].concat();
        self.apply(WeightedClassLoss { scores: Scores::Logits, settings }, &inputs)
    }

    /// [`nll`](Self::nll) with `weights`, one for each class, and other settings.
    pub fn nll_with(
        &mut self,
        log_probabilities: TensorId,
        labels: TensorId,
        weights: Option<TensorId>,
        settings: LossSettings,
    ) -> Result<TensorId, GraphError> {
        let inputs = [&[log_probabilities, labels], weights.as_slice()].concat();
        self.apply(WeightedClassLoss { scores: Scores::LogProbabilities, settings }, &inputs)
    }
}

/// The settings of [`Builder::cross_entropy_with`] and [`Builder::nll_with`]. By default the losses' sum is divided by
/// that of their weights, and labels of -100 are left out of both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LossSettings {
    reduction: Total,
    ignored: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Total {
    #[default]
    Mean,
    Sum,
    None,
}

impl LossSettings {
    /// Gives the sum of the losses.
    pub fn summed(self) -> Self {
        Self { reduction: Total::Sum, ..self }
    }

    /// Gives each label's loss, which is 0 for one that is left out.
    pub fn unreduced(self) -> Self {
        Self { reduction: Total::None, ..self }
    }

    /// Leaves out this label too.
    pub fn ignoring(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WeightedClassLoss {
    scores: Scores,
    settings: LossSettings,
}

impl Composite for WeightedClassLoss {
    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let (scores, mut labels, weights) = crate::emit::two_or_three(inputs).map_err(|problem| g.fail(problem))?;
        let (dtype, kind, settings) = (g.dtype(scores), self.scores, self.settings);
        if !g.dtype(labels).is_integer() {
            return Err(g.refuse("its labels must be integers; cast them"));
        }
        let skipped = g.constant(Tensor::scalar(DType::I64, IGNORED_LABEL));
        if let Some(label) = settings.ignored.filter(|&label| label != IGNORED_LABEL) {
            let (wide, label) = (g.cast(labels, DType::I64)?, g.constant(Tensor::scalar(DType::I64, label)));
            let is_ignored = g.equal(wide, label)?;
            labels = g.select(is_ignored, skipped, wide)?;
        }
        if weights.is_none() && settings.reduction == Total::Mean {
            return Ok(vec![g.apply(ClassLoss { scores: kind }, &[scores, labels])?]);
        }
        let working = if dtype.is_float() { crate::emit::counting_type(dtype) } else { dtype };
        let scores = g.cast(scores, working)?;
        let mut losses = g.apply(ClassLosses { scores: kind }, &[scores, labels])?;
        let mut shares = None;
        if let Some(weights) = weights {
            let classes = g.dims(scores)[1];
            if *g.dims(weights) != [classes] {
                return Err(g.refuse(format!("its weights must have the shape [{classes}], one for each class")));
            }
            let (labels, weights) = (g.cast(labels, DType::I64)?, g.cast(weights, working)?);
            let (is_ignored, first, zero) = (g.equal(labels, skipped)?, g.number(0.0, labels), g.number(0.0, losses));
            let labels = g.select(is_ignored, first, labels)?;
            let picked = g.gather(weights, labels, 0)?;
            let weighted = g.mul(losses, picked)?;
            // Selected, so that a mean of nothing has a gradient of zero and not of NaN.
            losses = g.select(is_ignored, zero, weighted)?;
            shares = Some(g.select(is_ignored, zero, picked)?);
        }
        if settings.reduction != Total::None {
            losses = g.reduce_sum(losses, [], ReducedAxes::Drop)?;
        }
        if let (Total::Mean, Some(shares)) = (settings.reduction, shares) {
            let total = g.reduce_sum(shares, [], ReducedAxes::Drop)?;
            losses = g.div(losses, total)?;
        }
        Ok(vec![g.cast(losses, dtype)?])
    }
}

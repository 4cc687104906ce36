//! One weight update from a group of micro-batches, in which every row counts the same.

use poptorch_compiler::{MeanStrategy, Options, Reduction, Session, StepIo};
use poptorch_data::{Dataset, Order};
use poptorch_tensor::{Tensor, TensorType};

use crate::TrainError;
use crate::score::{class_labels, counted};

/// `options` for a loop that gives the session one update's share of the `rows` at a time.
pub(crate) fn for_groups(options: Options, rows: usize, batch_size: usize) -> Result<Options, TrainError> {
    let counts =
        [("device_iterations", options.device_iterations()), ("replication_factor", options.replication_factor())];
    if let Some((key, value)) = counts.into_iter().find(|&(_, value)| value > 1) {
        return Err(TrainError::SessionOnly { key, value });
    }
    let micro_batches = options.gradient_accumulation();
    if micro_batches == 1 {
        return Ok(options);
    }
    let has_own_strategy = options.is_set("meanAccumulationAndReplicationReductionStrategy") == Ok(true);
    let options = if has_own_strategy { options } else { options.with_mean_strategy(MeanStrategy::Running) };
    let can_weigh = options.reduction() == Reduction::Mean && options.mean_strategy() == MeanStrategy::Running;
    let step_rows = batch_size.saturating_mul(micro_batches);
    if can_weigh || rows.is_multiple_of(step_rows) {
        Ok(options)
    } else {
        Err(TrainError::ShortGroup { rows, step_rows })
    }
}

/// Trains on `group`, in micro-batches of `batch_size` rows, and returns its mean loss. The input `classes` holds class
/// numbers, not all of which are ignored.
pub(crate) fn train_on(
    session: &mut Session,
    group: &Dataset,
    batch_size: usize,
    classes: Option<&str>,
) -> Result<f64, TrainError> {
    let micro_batches = session.options().gradient_accumulation();
    if micro_batches == 1 || is_even(group, micro_batches, batch_size, classes) {
        return Ok(session.train(&group.iter().collect::<StepIo>())?);
    }
    let batches: Vec<_> = group.batches(batch_size, Order::Sequential)?.collect();
    let counts = batches.iter().map(|batch| (batch, counted(batch, class_labels(batch, classes))));
    // A micro-batch whose labels are all ignored has no mean.
    let weighted = counts.filter(|&(_, count)| count > 0).map(|(batch, count)| (batch.iter().collect(), count as f64));
    Ok(session.train_micro_batches(&weighted.collect::<Vec<_>>())?)
}

/// Whether the micro-batches of `group` are all there and full, and their losses are means over equally many labels.
fn is_even(group: &Dataset, micro_batches: usize, batch_size: usize, classes: Option<&str>) -> bool {
    group.rows() == micro_batches.saturating_mul(batch_size)
        && class_labels(group, classes).is_none_or(|labels| {
            let mut counts = labels.chunks(labels.len() / micro_batches).map(|part| counted(group, Some(part)));
            counts.next().is_none_or(|first| counts.all(|count| count == first))
        })
}

/// Zeros of the size of a whole step whose micro-batches are like `batch`, to compile for.
pub(crate) fn stand_in_step(batch: &Dataset, micro_batches: usize) -> Result<Dataset, TrainError> {
    let zeros = |tensor: &Tensor| {
        let shape = tensor.shape().with(0, batch.rows().saturating_mul(micro_batches));
        Tensor::zeros(TensorType::new(tensor.dtype(), shape))
    };
    let tensors = batch.iter().map(|(name, tensor)| zeros(tensor).map(|tensor| (name, tensor)));
    Ok(Dataset::new(tensors.collect::<Result<Vec<_>, _>>()?)?)
}

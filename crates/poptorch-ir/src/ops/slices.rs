//! Reading and writing whole slices by one index or by several.

use poptorch_primitive::Combine;
use poptorch_tensor::{DType, Shape, Tensor};
use serde::{Deserialize, Serialize};

use crate::compose::{Composed, Composer, Composite};
use crate::emit::check_shape;
use crate::{Builder, GraphError, TensorId};

impl Builder {
    /// `x` with `updates` made, in order, to the slices that [`gather`](Self::gather) reads for `indices`.
    pub fn scatter(
        &mut self,
        x: TensorId,
        indices: TensorId,
        updates: TensorId,
        axis: i64,
        combine: Combine,
    ) -> Result<TensorId, GraphError> {
        self.apply(Scatter { axis, combine }, &[x, indices, updates])
    }

    /// The slices of `x` that the vectors along the last axis of `indices` name, each with one index for each of the
    /// leading axes. Both have the same first `batch_axes`, which are not indexed. Negative indices count from the end;
    /// one out of range for its own axis stops the step with an error.
    pub fn gather_nd(&mut self, x: TensorId, indices: TensorId, batch_axes: usize) -> Result<TensorId, GraphError> {
        self.apply(GatherNd { batch_axes }, &[x, indices])
    }

    /// `x` with `updates` made, in order, to the slices that [`gather_nd`](Self::gather_nd) reads for `indices`.
    pub fn scatter_nd(
        &mut self,
        x: TensorId,
        indices: TensorId,
        updates: TensorId,
        combine: Combine,
    ) -> Result<TensorId, GraphError> {
        self.apply(ScatterNd { combine }, &[x, indices, updates])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scatter {
    axis: i64,
    combine: Combine,
}

impl Composite for Scatter {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, indices, updates] = g.operands()?;
        let (axis, shape, picks) = (g.axis(x, self.axis)?, g.dims(x), g.dims(indices));
        let expected = [&shape[..axis], &picks, &shape[axis + 1..]].concat();
        check_shape("the updates", &g.dims(updates), &expected).map_err(|problem| g.fail(problem))?;
        let updates = g.reshaped(updates, &shape.with(axis, picks.elements()))?;
        let indices = g.reshaped(indices, &Shape::from(vec![1; shape.rank()]).with(axis, picks.elements()))?;
        let sizes = g.shape(updates)?;
        let indices = g.expand(indices, sizes)?;
        Ok(vec![g.scatter_elements(x, indices, updates, self.axis, self.combine)?])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GatherNd {
    batch_axes: usize,
}

impl Composite for GatherNd {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, indices] = g.operands()?;
        let (table, rows) = as_rows(g, x, indices, self.batch_axes)?;
        Ok(vec![g.gather(table, rows, 0)?])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScatterNd {
    combine: Combine,
}

impl Composite for ScatterNd {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, indices, updates] = g.operands()?;
        let ((table, rows), shape) = (as_rows(g, x, indices, 0)?, g.dims(x));
        let updated = g.scatter(table, rows, updates, 0, self.combine)?;
        Ok(vec![g.reshaped(updated, &shape)?])
    }
}

/// `x` with its batch axes and its indexed axes merged into one, and the row of that which each index vector names.
fn as_rows(g: &mut Composer, x: TensorId, indices: TensorId, batch: usize) -> Result<(TensorId, TensorId), GraphError> {
    let (shape, listed) = (g.dims(x), g.dims(indices));
    let fits = |&(&depth, picks): &(&usize, &[usize])| {
        batch <= picks.len() && depth <= shape.rank().saturating_sub(batch) && shape.starts_with(&picks[..batch])
    };
    let Some((&depth, picks)) = listed.split_last().filter(fits) else {
        return Err(g.refuse(format!(
            "indices of shape {listed} must start with the first {batch} sizes of {shape}, \
             and end with a number of axes that it has after those"
        )));
    };
    let (merged, rest) = shape.split_at(batch + depth);
    let table = g.reshaped(x, &[&[merged.iter().product()], rest].concat())?;
    if (batch, depth) == (0, 1) {
        return Ok((table, g.reshaped(indices, picks)?));
    }
    let starts = |g: &mut Composer, count: usize, next_axis: usize| {
        let pitch = merged[next_axis..].iter().product::<usize>() as i64;
        let (numbers, pitch) = (g.iota(DType::I64, count)?, g.constant(Tensor::scalar(DType::I64, pitch)));
        g.mul(numbers, pitch)
    };
    let batches = starts(g, shape[..batch].iter().product(), batch)?;
    let batches = g.reshaped(batches, &[&picks[..batch], &vec![1; picks.len() - batch]].concat())?;
    let mut rows = g.expand(batches, &picks.iter().map(|&size| size as i64).collect::<Vec<_>>()[..])?;
    for (column, axis) in (0..).zip(batch..batch + depth) {
        let index = g.slice(indices, [column], [column + 1], [-1], [])?;
        let (index, starts) = (g.reshaped(index, picks)?, starts(g, shape[axis], axis + 1)?);
        // Looking each index up checks it against its own axis, so none can reach into another row.
        let start = g.gather(starts, index, 0)?;
        rows = g.add(rows, start)?;
    }
    Ok((table, rows))
}

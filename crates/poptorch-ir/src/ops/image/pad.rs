//! Padding with a tensor's own elements.

use serde::{Deserialize, Serialize};

use super::{TABLE_LIMIT, positions};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, Ints, TensorId};

impl Builder {
    /// `x`, continued beyond its edges. `amounts` holds the number of elements before each axis, then the number after
    /// each. A negative one crops, which is done first.
    pub fn pad_with(&mut self, x: TensorId, amounts: impl Into<Ints>, border: Border) -> Result<TensorId, GraphError> {
        let amounts = self.ints(amounts)?;
        self.apply(PadWith { border }, &[x, amounts])
    }
}

/// How a tensor goes on beyond its edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Border {
    /// With the element at the edge.
    Edge,
    /// With its mirror image.
    Reflect,
    /// With its other end.
    Wrap,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PadWith {
    border: Border,
}

impl Composite for PadWith {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [mut x, amounts] = g.operands()?;
        let (dims, amounts) = (g.dims(x), g.known_ints("amounts", amounts)?);
        let rank = dims.rank();
        if amounts.len() != 2 * rank || amounts.iter().any(|amount| amount.unsigned_abs() > TABLE_LIMIT as u64) {
            return Err(g.refuse(format!("{amounts:?} must hold {} amounts, none above {TABLE_LIMIT}", 2 * rank)));
        }
        // An inner axis is gathered in short runs, so it goes first, while the tensor is smallest.
        for axis in (0..rank).rev().filter(|&axis| amounts[axis] != 0 || amounts[rank + axis] != 0) {
            let (before, after) = (amounts[axis], amounts[rank + axis]);
            let kept = dims[axis] as i64 + before.min(0) + after.min(0);
            if kept < i64::from(before.max(after) > 0) {
                return Err(g.refuse(format!("{amounts:?} leaves nothing of axis {axis} to pad with; crop less")));
            }
            let source = |at: i64| match self.border {
                Border::Edge => at.clamp(0, kept - 1),
                Border::Reflect => kept - 1 - (at.rem_euclid((2 * kept - 2).max(1)) - (kept - 1)).abs(),
                Border::Wrap => at.rem_euclid(kept),
            };
            g.check_table(&[(before.max(0) + kept + after.max(0)) as usize])?;
            let picks: Vec<_> = (-before.max(0)..kept + after.max(0)).map(|at| source(at) - before.min(0)).collect();
            let picks = positions(g, &[picks.len()], &picks)?;
            x = g.gather(x, picks, axis as i64)?;
        }
        Ok(vec![x])
    }
}

//! Determinants, by Gaussian elimination in `f64`.

use poptorch_primitive::CallError;
use poptorch_tensor::{DType, TensorType, TensorView};
use serde::{Deserialize, Serialize};

use super::{MISFIT, Routine, check_float};
use crate::emit::{Emitter, exactly};
use crate::error::invalid;
use crate::ops::{Backward, Expansion, Gradient, Rules, one};
use crate::{Builder, GraphError, TensorId};

impl Builder {
    /// The determinant of each matrix of `x`, `[…, n, n]`. A singular matrix has a gradient too.
    pub fn det(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Determinant {}, &[x])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Determinant {}

impl Rules for Determinant {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        let (dtype, shape) = (check_float(cx, "the matrix", x)?, cx.shape(x));
        let batch = match &shape[..] {
            [batch @ .., rows, columns] if rows == columns => batch,
            _ => return Err(invalid("shape", format!("{shape} must end with two equal sizes"))),
        };
        let x = cx.cast(x, DType::F64)?;
        let y = Routine::Determinant.call(cx, "det", &[x], &[TensorType::new(DType::F64, batch)])?[0];
        one(cx.cast(y, dtype))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (dtype, x) = (cx.dtype(at.x()), cx.cast(at.x(), DType::F64)?);
        let ty = cx.ty(x).clone();
        let cofactors = Routine::Cofactors.call(cx, "cofactors", &[x], &[ty])?[0];
        let dy = cx.reshape(at.dy, &[&cx.shape(at.dy)[..], &[1, 1]].concat())?;
        cx.map([cofactors, dy], |[cofactors, dy]| (cofactors * dy.cast(DType::F64)).cast(dtype)).map(Some)
    }
}

fn order(x: &TensorView) -> Result<usize, CallError> {
    match *x.shape() {
        [.., rows, columns] if rows == columns => Ok(rows),
        _ => Err(MISFIT.into()),
    }
}

pub(super) fn determinants(x: &TensorView, y: &mut [f64]) -> Result<(), CallError> {
    let (n, mut rows) = (order(x)?, Vec::new());
    y.fill(1.0);
    for (matrix, y) in x.values::<f64>()?.chunks((n * n).max(1)).zip(y) {
        matrix.clone_into(&mut rows);
        *y = eliminate(&mut rows, n, n).unwrap_or(0.0);
    }
    Ok(())
}

pub(super) fn cofactors(x: &TensorView, y: &mut [f64]) -> Result<(), CallError> {
    let (n, mut rows) = (order(x)?, Vec::new());
    for (matrix, y) in x.values::<f64>()?.chunks((n * n).max(1)).zip(y.chunks_exact_mut((n * n).max(1))) {
        rows.clear();
        for (at, row) in matrix.chunks(n).enumerate() {
            rows.extend(row.iter().copied().chain((0..n).map(|column| f64::from(column == at))));
        }
        let Some(determinant) = eliminate(&mut rows, n, 2 * n) else {
            // There is no inverse to take them from.
            for (at, y) in y.iter_mut().enumerate() {
                let (row, column) = (at / n, at % n);
                rows.clear();
                rows.extend((0..n * n).filter(|at| at / n != row && at % n != column).map(|at| matrix[at]));
                let minor = eliminate(&mut rows, n - 1, n - 1).unwrap_or(0.0);
                *y = if (row + column) % 2 == 0 { minor } else { -minor };
            }
            continue;
        };
        // Each row of cofactors is a column of the inverse, times the determinant.
        for (column, y) in y.chunks_mut(n).enumerate() {
            for (at, row) in rows.chunks(2 * n).enumerate().rev() {
                let known: f64 = (at + 1..n).map(|later| row[later] * y[later]).sum();
                y[at] = (row[n + column] * determinant - known) / row[at];
            }
        }
    }
    Ok(())
}

/// Makes the first `n` columns of `n` rows of `width` upper triangular. Returns their determinant, unless a pivot is 0.
fn eliminate(rows: &mut [f64], n: usize, width: usize) -> Option<f64> {
    let mut determinant = 1.0;
    for column in 0..n {
        let size = |row: &usize| rows[row * width + column].abs();
        let best = (column..n).max_by(|a, b| size(a).total_cmp(&size(b))).filter(|best| size(best) != 0.0)?;
        if best != column {
            (0..width).for_each(|at| rows.swap(column * width + at, best * width + at));
            determinant = -determinant;
        }
        let (pivot, below) = rows[column * width..].split_at_mut(width);
        determinant *= pivot[column];
        for row in below.chunks_mut(width) {
            let factor = row[column] / pivot[column];
            row[column..].iter_mut().zip(&pivot[column..]).for_each(|(value, above)| *value -= factor * above);
        }
    }
    Some(determinant)
}

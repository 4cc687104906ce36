//! The logarithm of a sum of exponentials.

use poptorch_tensor::DType;
use serde::{Deserialize, Serialize};

use super::ReducedAxes;
use crate::compose::{Composed, Composer, Composite};
use crate::emit::counting_type;
use crate::{Builder, GraphError, Ints, TensorId};

impl Builder {
    /// `log(sum(exp(x)))` along `axes`, or along all axes if there are none, without overflow.
    pub fn reduce_log_sum_exp(
        &mut self,
        x: TensorId,
        axes: impl Into<Ints>,
        reduced: ReducedAxes,
    ) -> Result<TensorId, GraphError> {
        let axes = self.ints(axes)?;
        self.apply(LogSumExp { reduced }, &[x, axes])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogSumExp {
    reduced: ReducedAxes,
}

impl Composite for LogSumExp {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, axes] = g.operands()?;
        let dtype = g.dtype(x);
        let x = g.cast(x, if dtype.is_float() { counting_type(dtype) } else { DType::F64 })?;
        let (values, infinity, zero) = (g.detach(x)?, g.number(f64::INFINITY, x), g.number(0.0, x));
        let greatest = g.reduce_max(values, axes, ReducedAxes::Keep)?;
        // Subtracting an infinity from itself would give NaN.
        let size = g.abs(greatest)?;
        let is_finite = g.less(size, infinity)?;
        let shift = g.select(is_finite, greatest, zero)?;
        let shifted = g.sub(x, shift)?;
        let terms = g.exp(shifted)?;
        let sum = g.reduce_sum(terms, axes, self.reduced)?;
        let (logarithm, shape) = (g.log(sum)?, g.dims(sum));
        let shift = g.reshaped(shift, &shape)?;
        let result = g.add(logarithm, shift)?;
        Ok(vec![g.cast(result, dtype)?])
    }
}

//! Tensors that hold one value everywhere.

use poptorch_tensor::{DType, Shape, TensorType};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, Ints, TensorId};

impl Builder {
    /// A tensor of zeros, or of `false`. However large, it is stored as one element.
    pub fn zeros(&mut self, dtype: DType, shape: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let shape = self.ints(shape)?;
        self.apply(Fill { dtype, value: 0.0 }, &[shape])
    }

    /// A tensor of ones, or of `true`. However large, it is stored as one element.
    pub fn ones(&mut self, dtype: DType, shape: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let shape = self.ints(shape)?;
        self.apply(Fill { dtype, value: 1.0 }, &[shape])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fill {
    dtype: DType,
    value: f64,
}

impl Rules for Fill {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [sizes] = exactly(inputs)?;
        let sizes = cx.ints("shape", sizes)?;
        let shape: Result<Shape, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
        let shape = shape.map_err(|_| invalid("shape", format!("{sizes:?} has a negative size; give 0 or more")))?;
        one(cx.full(&TensorType::new(self.dtype, shape), self.value))
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

//! Calling a host function in the middle of a step.

use poptorch_tensor::{DType, Shape, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use super::{Callee, token_type};
use crate::emit::Emitter;
use crate::ops::{Backward, Expansion, Gradient, Rules};
use crate::{Builder, GraphError, Op, OpError, TensorId};

impl Builder {
    /// Calls the [registered](crate::Registry::add_host_function) `function` on `inputs`, for outputs of fixed types.
    ///
    /// The call is made once in every step, whether or not its outputs are used, on the thread that runs the step, and
    /// in the order in which host calls were added. If it fails, so does the step. It has no gradient.
    ///
    /// ```
    /// # use poptorch_ir::Builder;
    /// # use poptorch_tensor::{DType, Tensor, TensorType};
    /// let mut g = Builder::new();
    /// g.registry_mut().add_host_function("sort", |inputs, outputs| {
    ///     let sorted = outputs[0].values_mut::<i32>()?;
    ///     sorted.copy_from_slice(inputs[0].values()?);
    ///     sorted.sort();
    ///     Ok(())
    /// })?;
    /// let x = g.input("x", DType::I32, [3])?;
    /// let sorted = g.host_call("sort", &[x], &[TensorType::new(DType::I32, [3])])?;
    /// g.output("sorted", sorted[0])?;
    /// let results = g.finish().evaluate(&[("x", Tensor::new([3], &[7, -1, 4])?)])?;
    /// assert_eq!(results.outputs[0].1.values::<i32>()?, [-1, 4, 7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn host_call(
        &mut self,
        function: &str,
        inputs: &[TensorId],
        outputs: &[TensorType],
    ) -> Result<Vec<TensorId>, GraphError> {
        self.check_own(inputs)?;
        self.graph.registry.function(function).map_err(|problem| self.blame(function, inputs, problem))?;
        let latest = self.graph.effects().next_back();
        let token = match latest {
            Some(token) => token,
            None => self.constant(Tensor::zeros(token_type())?),
        };
        let types = outputs.iter().map(|ty| (ty.dtype, ty.shape.clone())).collect();
        let call = HostCall { function: function.into(), outputs: types };
        Ok(self.apply_many(Op(call.into()), &[inputs, &[token]].concat())?[..outputs.len()].to_vec())
    }
}

/// Its last operand and its last output are tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HostCall {
    pub(super) function: String,
    outputs: Vec<(DType, Shape)>,
}

impl Rules for HostCall {
    fn output_count(&self) -> usize {
        self.outputs.len() + 1
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let types = self.outputs.iter().map(|(dtype, shape)| TensorType::new(*dtype, shape));
        let types: Vec<_> = types.chain([token_type()]).collect();
        cx.primitive(Callee::Host { function: self.function.clone() }.call(&self.function, &types), inputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}

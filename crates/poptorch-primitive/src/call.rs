//! Work that is described by name, and done by a function that is bound when a program is loaded.

use std::fmt;
use std::sync::Arc;

use poptorch_tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::invalid;
use crate::{Axis, Elements, Fault, PrimitiveError, Region};

/// A loop, a conditional, a host function or a custom op: one block, on row-major operands, that can always fail.
///
/// It has no plain loops. Whoever runs it must first find its [`Function`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Call {
    /// What messages call it.
    pub name: String,
    /// Which function is meant, in the words of whoever made the call. No other layer looks inside.
    pub callee: String,
    outputs: Vec<(DType, Shape)>,
}

impl Call {
    /// A call that gives `outputs`, of which there must be at least one.
    pub fn new(name: impl Into<String>, callee: impl Into<String>, outputs: &[TensorType]) -> Self {
        let outputs = outputs.iter().map(|ty| (ty.dtype, ty.shape.clone())).collect();
        Self { name: name.into(), callee: callee.into(), outputs }
    }
}

impl Rules for Call {
    fn infer(&self, _: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        if self.outputs.is_empty() {
            return Err(invalid("outputs", "there must be at least one"));
        }
        Ok(self.outputs.iter().map(|(dtype, shape)| TensorType::new(*dtype, shape)).collect())
    }

    fn space(&self, _: &[TensorType]) -> Vec<Axis> {
        Vec::new()
    }

    fn region(&self, operands: &[TensorType], operand: usize, _: &Region) -> Region {
        Region::whole(&operands[operand].shape)
    }

    fn loops(&self, _: &[TensorType], _: &Region, _: &mut dyn Elements) -> Result<(), Fault> {
        Err(Fault::NoFunction)
    }

    fn can_fault(&self) -> bool {
        true
    }
}

/// Why a [`Function`] gave up. Any error converts to it by `?`, and any text by `into`.
pub type CallError = Box<dyn std::error::Error + Send + Sync>;

type Body = dyn Fn(&[TensorView], &mut [TensorViewMut]) -> Result<(), CallError> + Send + Sync;

/// What a [`Call`] runs: it reads the inputs and fills the outputs. Clones share one closure.
#[derive(Clone)]
pub struct Function(Arc<Body>);

impl Function {
    /// Wraps `body`, which steps on several threads may call at once.
    pub fn new(
        body: impl Fn(&[TensorView], &mut [TensorViewMut]) -> Result<(), CallError> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(body))
    }

    /// Runs it.
    pub fn call(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<(), CallError> {
        (self.0)(inputs, outputs)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Function")
    }
}

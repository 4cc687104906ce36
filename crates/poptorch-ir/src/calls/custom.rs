//! Ops that other crates define.

use poptorch_primitive::{CallError, PrimitiveError};
use poptorch_tensor::{TensorType, TensorView, TensorViewMut};
use serde::{Deserialize, Serialize};

use super::{AttributeValue, Attributes, Callee, OpVersion};
use crate::emit::Emitter;
use crate::error::invalid;
use crate::ops::{Backward, Expansion, Gradient, Rules};
use crate::{Builder, GraphError, Op, OpError, TensorId};

/// An op that another crate defines. [Register](crate::Registry::add_op) it, and use it by [`Builder::custom`].
///
/// Its outputs must depend on its inputs and attributes alone, because equal uses may be merged and unused ones are
/// dropped. For effects there is [`Builder::host_call`].
///
/// ```
/// use poptorch_ir::{Attributes, Builder, CallError, Custom, CustomGradient, CustomOp, OpVersion, TensorId};
/// use poptorch_tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};
///
/// /// Rounds, and lets the gradient through as if it had not.
/// struct Round;
///
/// impl CustomOp for Round {
///     fn version(&self) -> OpVersion {
///         OpVersion::new("com.example", "round", 1)
///     }
///
///     fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
///         match inputs {
///             [x] if x.dtype == DType::F32 => Ok(vec![x.clone()]),
///             _ => Err("it takes one f32 tensor".into()),
///         }
///     }
///
///     fn run(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
///         let pairs = outputs[0].values_mut::<f32>()?.iter_mut().zip(inputs[0].values::<f32>()?);
///         pairs.for_each(|(y, x)| *y = x.round());
///         Ok(())
///     }
///
///     fn gradient(&self, _: &mut Builder, at: &CustomGradient) -> Result<Option<TensorId>, CallError> {
///         Ok(at.output_gradients[0])
///     }
/// }
///
/// let mut g = Builder::new();
/// g.registry_mut().add_op(Round)?;
/// let x = g.input("x", DType::F32, [2])?;
/// let y = g.custom(Custom::new("com.example", "round", 1), &[x])?;
/// g.output("y", y[0])?;
/// let results = g.finish().evaluate(&[("x", Tensor::new([2], &[0.4_f32, 1.7])?)])?;
/// assert_eq!(results.outputs[0].1.values::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// Its domain, name and version.
    fn version(&self) -> OpVersion;

    /// How many outputs it has, which must be known before any shape is.
    fn output_count(&self, _attributes: &Attributes) -> usize {
        1
    }

    /// The types of the outputs, or why the op does not apply to `inputs`.
    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<TensorType>, CallError>;

    /// Fills `outputs`, which start as zeros. The types are ones that [`infer`](Self::infer) has accepted and given.
    fn run(
        &self,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
        attributes: &Attributes,
    ) -> Result<(), CallError>;

    /// Adds the ops, custom or not, that give the gradient for one float input; `None` means that it is zero.
    ///
    /// Every shape is known by now. Unless this is overridden, asking for a gradient is an error.
    fn gradient(&self, _builder: &mut Builder, _at: &CustomGradient) -> Result<Option<TensorId>, CallError> {
        Err(OpError::NoGradient.into())
    }
}

/// One use of a [`CustomOp`], on the way back.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CustomGradient<'a> {
    /// The number of the input whose gradient is asked for.
    pub input: usize,
    /// What it read.
    pub inputs: &'a [TensorId],
    /// What it made.
    pub outputs: &'a [TensorId],
    /// The gradient of each output that the loss depends on; there is at least one.
    pub output_gradients: &'a [Option<TensorId>],
    /// The opset at which the model uses the domain.
    pub opset: u32,
    /// Its settings.
    pub attributes: &'a Attributes,
}

/// Which custom op to use, and with what attributes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Custom {
    pub(super) domain: String,
    pub(super) name: String,
    pub(super) opset: u32,
    pub(super) attributes: Attributes,
}

impl Custom {
    /// The highest registered version of `name` that is not above `opset`. A model has one opset for each domain.
    pub fn new(domain: impl Into<String>, name: impl Into<String>, opset: u32) -> Self {
        Self { domain: domain.into(), name: name.into(), opset, attributes: Attributes::default() }
    }

    /// Sets one attribute.
    pub fn attribute(mut self, name: &str, value: impl Into<AttributeValue>) -> Self {
        self.attributes.0.insert(name.into(), value.into());
        self
    }

    pub(super) fn check_opset(&self, first: u32) -> Result<(), OpError> {
        if first == self.opset {
            return Ok(());
        }
        Err(OpError::TwoOpsets { domain: self.domain.clone(), first, second: self.opset })
    }
}

impl Builder {
    /// Applies a [registered](crate::Registry::add_op) custom op to `inputs`.
    pub fn custom(&mut self, op: Custom, inputs: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
        self.check_own(inputs)?;
        let outputs = self.count_outputs(&op).map_err(|problem| self.blame(&op.name, inputs, problem))?;
        Ok(self.apply_many(Op(CustomCall { op, outputs }.into()), inputs)?.to_vec())
    }

    fn count_outputs(&self, op: &Custom) -> Result<u16, OpError> {
        self.graph.opset(&op.domain).map_or(Ok(()), |first| op.check_opset(first))?;
        let count = self.graph.registry.op(op)?.1.output_count(&op.attributes);
        let wrong = || invalid("output_count", format!("{count} must be from 1 to {}", u16::MAX));
        u16::try_from(count).ok().filter(|&count| count > 0).ok_or_else(wrong)
    }
}

/// It records the number of outputs, so that it can be read back without its registry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CustomCall {
    pub(super) op: Custom,
    outputs: u16,
}

impl CustomCall {
    /// Unlike a built-in op's, this gradient is made of ops, and may use that of any output.
    pub(crate) fn differentiate(
        &self,
        g: &mut Builder,
        input: usize,
        (inputs, outputs): (&[TensorId], &[TensorId]),
        output_gradients: &[Option<TensorId>],
    ) -> Gradient {
        let Custom { opset, attributes, .. } = &self.op;
        let at = CustomGradient { input, inputs, outputs, output_gradients, opset: *opset, attributes };
        let definition = g.graph.registry.op(&self.op)?.1.clone();
        let Some(gradient) = definition.gradient(g, &at).map_err(refusal)? else { return Ok(None) };
        g.check_own(&[gradient]).map_err(|problem| invalid("gradient", problem.to_string()))?;
        super::checked_gradient(&g.graph, gradient, inputs[input])
    }
}

impl Rules for CustomCall {
    fn output_count(&self) -> usize {
        self.outputs.into()
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let (version, definition) = cx.registry().op(&self.op)?;
        let types: Vec<_> = inputs.iter().map(|&input| cx.ty(input).clone()).collect();
        let outputs = definition.infer(&types, &self.op.attributes).map_err(refusal)?;
        if outputs.len() != self.output_count() {
            let problem = format!("it is {}, but `infer` gives {} types", self.outputs, outputs.len());
            return Err(invalid("output_count", problem));
        }
        let call = Callee::Custom { op: self.op.clone() }.call(&version.to_string(), &outputs);
        cx.primitive(call, inputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}

/// A user's error, with its type if it is one of ours.
fn refusal(error: CallError) -> OpError {
    let primitive = || error.downcast_ref::<PrimitiveError>().cloned().map(Into::into);
    let ours = error.downcast_ref::<OpError>().cloned().or_else(primitive);
    ours.unwrap_or_else(|| OpError::Refused { problem: error.to_string() })
}

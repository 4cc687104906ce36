//! Ops on `f16` and `bf16` work in `f32` and round once, at their results, as PyTorch's do on a CPU.

use poptorch_primitive::Combine;
use poptorch_tensor::{DType, Tensor};

use super::{Backward, Expansion, Gradient, Kind};
use crate::emit::{Emitted, Emitter};
use crate::node::Tensors;
use crate::{Op, OpError, TensorId};

impl Op {
    /// The op's outputs, by primitives.
    pub(crate) fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let Some(narrow) = narrow_type(cx, inputs).filter(|_| self.computes()) else {
            return self.rules().expand(cx, inputs);
        };
        let wide = widen_all(cx, inputs)?;
        // A complaint has to name the types that the caller gave.
        let outputs = widened(cx, narrow, |cx| self.rules().expand(cx, &wide));
        let outputs = outputs.map_err(|problem| self.rules().expand(cx, inputs).err().unwrap_or(problem))?;
        outputs.into_iter().map(|output| round(cx, output, narrow)).collect()
    }

    /// The gradient for one input, by primitives.
    pub(crate) fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        // A gather only moves values, but its gradient adds them up.
        let computes =
            self.computes() || matches!(self.0, Kind::Gather(_) | Kind::GatherElements(_) | Kind::ScatterElements(_));
        let Some(narrow) = narrow_type(cx, at.inputs).filter(|_| computes) else {
            return self.rules().gradient(cx, at);
        };
        let (inputs, y, dy) = (widen_all(cx, at.inputs)?, widen(cx, at.y)?, widen(cx, at.dy)?);
        let gradient =
            widened(cx, narrow, |cx| self.rules().gradient(cx, &Backward { inputs: &inputs, y, dy, ..*at }))?;
        // A gradient that is only handed on needs no copy.
        gradient.map(|gradient| if gradient == dy { Ok(at.dy) } else { round(cx, gradient, narrow) }).transpose()
    }

    /// Whether it does arithmetic on its operands.
    fn computes(&self) -> bool {
        if let Kind::ScatterElements(scatter) = &self.0 {
            return matches!(scatter.combine, Combine::Add | Combine::Mul);
        }
        matches!(
            self.0,
            Kind::BatchNorm(_)
                | Kind::BatchNormTraining(_)
                | Kind::ClassLoss(_)
                | Kind::ClassLosses(_)
                | Kind::Conv(_)
                | Kind::ConvTranspose(_)
                | Kind::Elementwise(_)
                | Kind::Gemm(_)
                | Kind::GlobalPool(_)
                | Kind::Matmul(_)
                | Kind::Pool(_)
                | Kind::Pow(_)
                | Kind::Prelu(_)
                | Kind::Reduce(_)
                | Kind::Scan(_)
                | Kind::Softmax(_)
                | Kind::ValueLoss(_)
        )
    }
}

/// Applies a `rule` to operands that were of type `narrow`.
fn widened<T>(cx: &mut Emitter, narrow: DType, rule: impl FnOnce(&mut Emitter) -> T) -> T {
    let outer = cx.widened_from.replace(narrow);
    let result = rule(cx);
    cx.widened_from = outer;
    result
}

/// The 16-bit type that all the float operands have.
fn narrow_type(cx: &Emitter, inputs: &[TensorId]) -> Option<DType> {
    let mut floats = inputs.iter().map(|&input| cx.dtype(input)).filter(|dtype| dtype.is_float());
    floats.next().filter(|&first| first.is_half() && floats.all(|other| other == first))
}

fn widen_all(cx: &mut Emitter, tensors: &[TensorId]) -> Result<Tensors, OpError> {
    tensors.iter().map(|&tensor| widen(cx, tensor)).collect()
}

fn widen(cx: &mut Emitter, x: TensorId) -> Emitted {
    if !cx.dtype(x).is_half() {
        return Ok(x);
    }
    // An op may look at a constant, such as an exponent, to choose its expansion.
    match cx.value(x).filter(|value| value.shape().rank() == 0).and_then(|value| value.scalars().next()) {
        Some(value) => Ok(cx.constant(Tensor::scalar(DType::F32, value))),
        None => cx.map([x], |[x]| x.cast(DType::F32)),
    }
}

fn round(cx: &mut Emitter, x: TensorId, narrow: DType) -> Emitted {
    if cx.dtype(x) == DType::F32 { cx.map([x], |[x]| x.cast(narrow)) } else { Ok(x) }
}

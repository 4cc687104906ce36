use poptorch_primitive::{self as primitive, Reduction, SoftmaxKind, Span, UnaryOp};
use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, axis_of, exactly};
use crate::{Builder, GraphError, TensorId};

impl Builder {
    /// Turns the scores along `axis` into probabilities.
    pub fn softmax(&mut self, x: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.apply(Softmax { kind: SoftmaxKind::Plain, axis }, &[x])
    }

    /// Turns the scores along `axis` into logarithms of probabilities.
    pub fn log_softmax(&mut self, x: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.apply(Softmax { kind: SoftmaxKind::Log, axis }, &[x])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Softmax {
    pub(crate) kind: SoftmaxKind,
    pub(crate) axis: i64,
}

impl Rules for Softmax {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        let axis = axis_of(self.axis, wanted.len()).ok()?;
        (wanted[axis] == Span::whole(operands[0])[axis]).then(|| vec![wanted.to_vec()])
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        let axis = axis_of(self.axis, cx.shape(x).rank())?;
        if !cx.formulas().unshifted_softmax || !cx.dtype(x).is_float() {
            return cx.primitive(primitive::Softmax::new(self.kind, axis), &[x]);
        }
        let total = cx.reduce(Reduction::Sum, &[axis], [x], |[x]| x.exp())?;
        one(match self.kind {
            SoftmaxKind::Log => {
                let shift = cx.map([total], |[total]| total.unary(UnaryOp::Log))?;
                cx.map([x, shift], |[x, shift]| x - shift)
            }
            _ => cx.map([x, total], |[x, total]| x.exp() / total),
        })
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let axes = [axis_of(self.axis, cx.shape(at.y).rank())?];
        if self.kind == SoftmaxKind::Log {
            let total = cx.sum(at.dy, &axes)?;
            return cx.map([at.dy, at.y, total], |[dy, y, total]| dy - y.exp() * total).map(Some);
        }
        let total = cx.reduce(Reduction::Sum, &axes, [at.dy, at.y], |[dy, y]| dy * y)?;
        cx.map([at.dy, at.y, total], |[dy, y, total]| (dy - total) * y).map(Some)
    }
}

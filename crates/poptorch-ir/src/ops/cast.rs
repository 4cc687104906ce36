//! Elementwise ops whose operands and results may differ in type.

use poptorch_primitive::{self as primitive, Span, Term};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, counting_type, exactly};
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// `x` converted to `dtype`, as by [`DType::cast`].
    pub fn cast(&mut self, x: TensorId, dtype: DType) -> Result<TensorId, GraphError> {
        self.apply(Cast { to: dtype }, &[x])
    }

    /// `x` converted to the element type of `like`.
    pub fn cast_like(&mut self, x: TensorId, like: TensorId) -> Result<TensorId, GraphError> {
        self.apply(CastLike {}, &[x, like])
    }

    /// The bits of each element of `x` read as `dtype`, which has the same size.
    pub fn bit_cast(&mut self, x: TensorId, dtype: DType) -> Result<TensorId, GraphError> {
        self.apply(BitCast { to: dtype }, &[x])
    }

    /// `base` to the power `exponent`, in the type of `base`.
    pub fn pow(&mut self, base: TensorId, exponent: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Pow {}, &[base, exponent])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cast {
    pub(crate) to: DType,
}

impl Rules for Cast {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        super::broadcast_parts(operands, wanted)
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        one(cx.cast(x, self.to))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        cx.cast(at.dy, cx.dtype(at.x())).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CastLike {}

impl Rules for CastLike {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, like] = exactly(inputs)?;
        one(cx.cast(x, cx.dtype(like)))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        (at.input == 0).then(|| cx.cast(at.dy, cx.dtype(at.x()))).transpose()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BitCast {
    to: DType,
}

impl Rules for BitCast {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        if cx.dtype(x) == self.to { one(Ok(x)) } else { cx.primitive(primitive::BitCast::new(self.to), &[x]) }
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        if cx.dtype(at.x()) == self.to { Ok(Some(at.dy)) } else { Err(OpError::NoGradient) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pow {}

impl Pow {
    /// The exponent, if it is a constant 2 or 3, which products give much faster than the general function.
    fn small_exponent(cx: &Emitter, exponent: TensorId) -> Option<u8> {
        let value = cx.value(exponent).filter(|value| value.shape().elements() == 1)?.scalars().next()?.to_f64();
        [2, 3].into_iter().find(|&small| f64::from(small) == value)
    }
}

fn repeated(base: &Term, count: u8) -> Term {
    (1..count).fold(base.clone(), |product, _| product * base)
}

impl Rules for Pow {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        super::broadcast_parts(operands, wanted)
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [base, exponent] = exactly(inputs)?;
        let (dtype, small) = (cx.dtype(base), Self::small_exponent(cx, exponent));
        let is_mixed = dtype.is_integer() && cx.dtype(exponent).is_float();
        let working = if is_mixed { DType::F64 } else { counting_type(dtype) };
        one(cx.map([base, exponent], |[base, exponent]| match small {
            Some(count) => repeated(&base, count),
            None => base.cast(working).pow(exponent.cast(working)).cast(dtype),
        }))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [base, exponent] = exactly(at.inputs)?;
        let (wanted, small) = (cx.dtype(at.x()), Self::small_exponent(cx, exponent));
        let working = counting_type(cx.dtype(base));
        let wide = cx.map([base, exponent, at.y, at.dy], |[base, exponent, y, dy]| {
            let [base, exponent, y, dy] = [base, exponent, y, dy].map(|term| term.cast(working));
            match (at.input, small) {
                (0, Some(count)) => dy * f64::from(count) * repeated(&base, count - 1),
                (0, None) => exponent.equal(0.0).select(0.0, dy * &exponent * base.pow(&exponent - 1.0)),
                _ => base.equal(0.0).and(Term::from(0.0).less_equal(exponent)).select(0.0, dy * y * base.log()),
            }
            .cast(wanted)
        })?;
        cx.sum_to(wide, &cx.shape(at.x())).map(Some)
    }
}

//! Running totals.

use poptorch_primitive::{self as primitive, Combine, Iota, ScanKind, Scatter, Span, Term, View};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules};
use crate::emit::{Emitted, Emitter, axis_of, exactly};
use crate::{Builder, GraphError, OpError, TensorId};

macro_rules! scans {
    ($($what:literal $method:ident $Kind:ident,)*) => {
        impl Builder {$(
            #[doc = concat!($what, " of the values along `axis` up to each position, its own included.")]
            pub fn $method(&mut self, x: TensorId, axis: i64) -> Result<TensorId, GraphError> {
                self.apply(Scan { kind: ScanKind::$Kind, axis }, &[x])
            }
        )*}
    };
}

scans! {
    "The sum" cumsum Sum,
    "The product" cumprod Product,
    "The greatest" cummax Max,
    "The logarithm of the sum of the exponentials" log_cumsum_exp LogSumExp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scan {
    kind: ScanKind,
    axis: i64,
}

impl Rules for Scan {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        cx.primitive(primitive::Scan::new(self.kind, axis_of(self.axis, cx.shape(x).rank())?), &[x])
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let axis = axis_of(self.axis, cx.shape(at.x()).rank())?;
        match self.kind {
            ScanKind::Sum => from_the_end(cx, ScanKind::Sum, axis, at.dy),
            ScanKind::Product => product_gradient(cx, axis, at),
            ScanKind::Max => max_gradient(cx, axis, at),
            ScanKind::LogSumExp => log_sum_exp_gradient(cx, axis, at),
            _ => Err(OpError::NoGradient),
        }
        .map(Some)
    }
}

fn from_the_end(cx: &mut Emitter, kind: ScanKind, axis: usize, x: TensorId) -> Emitted {
    let mut spans = Span::whole(&cx.shape(x));
    spans[axis] = Span::new(spans[axis].count.saturating_sub(1), spans[axis].count, -1);
    let reversed = cx.single(View::Slice(spans.clone()), &[x])?;
    let totals = cx.single(primitive::Scan::new(kind, axis), &[reversed])?;
    cx.single(View::Slice(spans), &[totals])
}

/// `y / x` would be NaN at a zero. The first zero is left out of the products instead, and later values have no effect.
fn product_gradient(cx: &mut Emitter, axis: usize, at: &Backward) -> Emitted {
    let (x, dtype) = (at.x(), cx.dtype(at.x()));
    let is_zero = cx.map([x], |[x]| x.equal(0.0).cast(dtype))?;
    let zeros = cx.single(primitive::Scan::new(ScanKind::Sum, axis), &[is_zero])?;
    let is_first = |x: &Term, zeros: &Term| x.equal(0.0).and(zeros.equal(1.0));
    let others = cx.map([x, zeros], |[x, zeros]| is_first(&x, &zeros).select(1.0, &x))?;
    let without = cx.single(primitive::Scan::new(ScanKind::Product, axis), &[others])?;
    let [plain, at_zero] = [at.y, without].map(|products| {
        let terms = cx.map([at.dy, products], |[dy, product]| dy * product)?;
        from_the_end(cx, ScanKind::Sum, axis, terms)
    });
    cx.map([x, zeros, plain?, at_zero?], |[x, zeros, plain, at_zero]| {
        zeros.equal(0.0).select(plain / &x, is_first(&x, &zeros).select(at_zero, 0.0))
    })
}

/// Of equal values the latest has the gradient, as in PyTorch.
fn max_gradient(cx: &mut Emitter, axis: usize, at: &Backward) -> Emitted {
    let numbers = positions(cx, &cx.shape(at.x()), axis)?;
    let records = cx.map([at.x(), at.y, numbers], |[x, y, number]| x.equal(y).select(number, 0.0))?;
    let sources = cx.single(primitive::Scan::new(ScanKind::Max, axis), &[records])?;
    let zeros = cx.full(&cx.ty(at.dy).clone(), 0.0)?;
    cx.single(Scatter::new(axis, Combine::Add), &[zeros, sources, at.dy])
}

/// The sum of `dy * exp(x - y)` over later positions, kept as logarithms: one for each sign of `dy`.
fn log_sum_exp_gradient(cx: &mut Emitter, axis: usize, at: &Backward) -> Emitted {
    let [positive, negative] = [1.0, -1.0].map(|sign| {
        let terms =
            cx.map([at.dy, at.y], |[dy, y]| y.equal(f64::NEG_INFINITY).select(&y, (dy * sign).max(0.0).log() - &y))?;
        from_the_end(cx, ScanKind::LogSumExp, axis, terms)
    });
    cx.map([at.x(), positive?, negative?], |[x, positive, negative]| (&x + positive).exp() - (&x + negative).exp())
}

/// Each element's position along `axis` of `shape`.
pub(super) fn positions(cx: &mut Emitter, shape: &Shape, axis: usize) -> Emitted {
    let numbers = cx.single(Iota::new(DType::I64, shape[axis]), &[])?;
    let numbers = cx.reshape(numbers, &Shape::from(vec![1; shape.rank()]).with(axis, shape[axis]))?;
    cx.broadcast(numbers, shape)
}

//! Reading and writing single elements by index.

use poptorch_primitive::{self as primitive, Assemble, Combine, Scatter, Span, Term, View};
use poptorch_tensor::{DType, Shape, TensorType};
use serde::{Deserialize, Serialize};

use super::scan::positions;
use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitted, Emitter, axis_of, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// For each of `indices`, the element of `x` that lies where the index does, except along `axis`, where it lies at
    /// the index's value. Negative indices count from the end; one out of range stops the step with an error.
    pub fn gather_elements(&mut self, x: TensorId, indices: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.apply(GatherElements { axis }, &[x, indices])
    }

    /// `x` with each of `updates` made, in order, to the element that [`gather_elements`](Self::gather_elements) reads
    /// for its index. Under a maximum or a minimum, equal values share the gradient.
    pub fn scatter_elements(
        &mut self,
        x: TensorId,
        indices: TensorId,
        updates: TensorId,
        axis: i64,
        combine: Combine,
    ) -> Result<TensorId, GraphError> {
        self.apply(ScatterElements { axis, combine }, &[x, indices, updates])
    }
}

/// Indices into tensors of one shape. Along other axes than theirs they may reach only a corner of those.
struct Lines {
    indices: TensorId,
    axis: usize,
    shape: Shape,
    corner: Shape,
}

impl Lines {
    fn new(cx: &Emitter, x: TensorId, indices: TensorId, axis: i64) -> Result<Self, OpError> {
        let (shape, picks) = (cx.shape(x), cx.shape(indices));
        let axis = axis_of(axis, shape.rank())?;
        if picks.rank() != shape.rank() || (0..shape.rank()).any(|at| at != axis && picks[at] > shape[at]) {
            let problem = format!("{picks} must have the axes of {shape}, and be no larger except along axis {axis}");
            return Err(invalid("indices", problem));
        }
        if shape[axis] == 0 && picks.elements() > 0 {
            return Err(invalid("indices", format!("axis {axis} of {shape} is empty, so no index is in range")));
        }
        Ok(Self { indices, axis, corner: picks.with(axis, shape[axis]), shape })
    }

    fn corner_of(&self, cx: &mut Emitter, x: TensorId) -> Emitted {
        if self.corner == self.shape { Ok(x) } else { cx.single(View::Slice(Span::whole(&self.corner)), &[x]) }
    }

    fn gather(&self, cx: &mut Emitter, x: TensorId) -> Emitted {
        let corner = self.corner_of(cx, x)?;
        cx.single(primitive::GatherElements::new(self.axis), &[corner, self.indices])
    }

    fn scatter(&self, cx: &mut Emitter, x: TensorId, updates: TensorId, combine: Combine) -> Emitted {
        let corner = self.corner_of(cx, x)?;
        let updated = cx.single(Scatter::new(self.axis, combine), &[corner, self.indices, updates])?;
        if self.corner == self.shape {
            return Ok(updated);
        }
        let marks = cx.full(&TensorType::new(DType::Bool, &self.corner), 1.0)?;
        let padded = Assemble::new(self.shape.clone(), vec![Span::whole(&self.corner)]);
        let (is_inside, updated) = (cx.single(padded.clone(), &[marks])?, cx.single(padded, &[updated])?);
        cx.map([is_inside, updated, x], |[is_inside, updated, x]| is_inside.select(updated, x))
    }

    /// A scatter of one function of the values that meet, of which those of the data come first.
    fn combined<const N: usize>(
        &self,
        cx: &mut Emitter,
        combine: Combine,
        [data, updates]: [[TensorId; N]; 2],
        f: impl Fn([Term; N]) -> Term,
    ) -> Emitted {
        let (data, updates) = (cx.map(data, &f)?, cx.map(updates, &f)?);
        self.scatter(cx, data, updates, combine)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GatherElements {
    axis: i64,
}

impl Rules for GatherElements {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, indices] = exactly(inputs)?;
        one(Lines::new(cx, x, indices, self.axis)?.gather(cx, x))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let zeros = cx.full(&cx.ty(at.x()).clone(), 0.0)?;
        Lines::new(cx, at.x(), at.inputs[1], self.axis)?.scatter(cx, zeros, at.dy, Combine::Add).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScatterElements {
    axis: i64,
    pub(super) combine: Combine,
}

impl Rules for ScatterElements {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, indices, updates] = exactly(inputs)?;
        one(Lines::new(cx, x, indices, self.axis)?.scatter(cx, x, updates, self.combine))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [x, indices, updates] = exactly(at.inputs)?;
        let (lines, dtype) = (Lines::new(cx, x, indices, self.axis)?, cx.dtype(x));
        // A tensor of the output's shape, as the operand whose gradient is asked for meets it.
        let met = |cx: &mut Emitter, tensor| if at.input == 0 { Ok(tensor) } else { lines.gather(cx, tensor) };
        match self.combine {
            Combine::Add => met(cx, at.dy),
            Combine::Replace if at.input == 0 => {
                let zeros = cx.full(&cx.ty(updates).clone(), 0.0)?;
                lines.scatter(cx, at.dy, zeros, Combine::Replace)
            }
            // An update that a later one overwrites has no effect.
            Combine::Replace => {
                let numbers = positions(cx, &cx.shape(indices), lines.axis)?;
                let blank = cx.full(&TensorType::new(DType::I64, &lines.shape), 0.0)?;
                let last = lines.scatter(cx, blank, numbers, Combine::Replace)?;
                let (last, dy) = (met(cx, last)?, met(cx, at.dy)?);
                cx.map([numbers, last, dy], |[number, last, dy]| number.equal(last).select(dy, 0.0))
            }
            Combine::Max | Combine::Min => {
                let operands = [[x, at.y], [updates, lines.gather(cx, at.y)?]];
                let ties = lines.combined(cx, Combine::Add, operands, |[x, y]| x.equal(y).cast(dtype))?;
                let operands = [at.x(), met(cx, at.y)?, met(cx, at.dy)?, met(cx, ties)?];
                cx.map(operands, |[x, y, dy, ties]| x.equal(y).select(dy / ties, 0.0))
            }
            // `y / x` would be NaN at a zero.
            Combine::Mul => {
                let zeros = lines.combined(cx, Combine::Add, [[x], [updates]], |[x]| x.equal(0.0).cast(dtype))?;
                let others = lines.combined(cx, Combine::Mul, [[x], [updates]], |[x]| x.equal(0.0).select(1.0, &x))?;
                let operands = [at.x(), met(cx, at.dy)?, met(cx, zeros)?, met(cx, others)?];
                cx.map(operands, |[x, dy, zeros, others]| {
                    let is_zero = x.equal(0.0);
                    zeros.equal(is_zero.cast(dtype)).select(dy * others / is_zero.select(1.0, &x), 0.0)
                })
            }
            _ => Err(OpError::NoGradient),
        }
        .map(Some)
    }
}

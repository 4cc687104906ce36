//! Ops that take parts of tensors, or put parts together.

use poptorch_primitive::{self as primitive, Assemble, PrimitiveError, ScatterAdd, Span, View};
use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, axes_of, axis_of, check_shape, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, Ints, OpError, TensorId};

impl Builder {
    /// Python's `x[start:end:step]` along each of `axes`: negative positions count from the end, and all are clamped.
    ///
    /// No `axes` means the first few, and no `steps` means 1.
    pub fn slice(
        &mut self,
        x: TensorId,
        starts: impl Into<Ints>,
        ends: impl Into<Ints>,
        axes: impl Into<Ints>,
        steps: impl Into<Ints>,
    ) -> Result<TensorId, GraphError> {
        let inputs = [x, self.ints(starts)?, self.ints(ends)?, self.ints(axes)?, self.ints(steps)?];
        self.apply(Slice {}, &inputs)
    }

    /// `parts` joined along `axis`.
    pub fn concat(&mut self, parts: &[TensorId], axis: i64) -> Result<TensorId, GraphError> {
        self.apply(Concat { axis }, parts)
    }

    /// `x` with zeros around it. `amounts` holds the number before each axis, then the number after each.
    pub fn pad(&mut self, x: TensorId, amounts: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let amounts = self.ints(amounts)?;
        self.apply(Pad {}, &[x, amounts])
    }

    /// The slices of `x` along `axis` that `indices` name, whose shape takes that axis's place. Negative indices
    /// count from the end; one out of range stops the step with an error.
    pub fn gather(&mut self, x: TensorId, indices: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.apply(Gather { axis }, &[x, indices])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Slice {}

impl Slice {
    fn spans(cx: &Emitter, inputs: &[TensorId]) -> Result<Vec<Span>, OpError> {
        let [x, starts, ends, axes, steps] = exactly(inputs)?;
        let (shape, starts, ends) = (cx.shape(x), cx.ints("starts", starts)?, cx.ints("ends", ends)?);
        let or_else = |given: Vec<i64>, default: Vec<i64>| if given.is_empty() { default } else { given };
        let axes = or_else(cx.ints("axes", axes)?, (0..starts.len() as i64).collect());
        let steps = or_else(cx.ints("steps", steps)?, vec![1; starts.len()]);
        if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
            let lists = format!("starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?}");
            return Err(invalid("slice", format!("{lists} must be equally long, with no step of 0")));
        }
        let mut spans = Span::whole(&shape);
        for (at, axis) in axes_of(&axes, shape.rank())?.into_iter().enumerate() {
            spans[axis] = span(starts[at], ends[at], steps[at], shape[axis] as i64);
        }
        Ok(spans)
    }
}

fn span(start: i64, end: i64, step: i64, size: i64) -> Span {
    let from_start = |position: i64| if position < 0 { position + size } else { position };
    let (start, distance) = if step > 0 {
        let start = from_start(start).clamp(0, size);
        (start, from_start(end).clamp(0, size) - start)
    } else {
        let start = from_start(start).max(0).min(size - 1);
        (start, start - from_start(end).clamp(-1, size - 1))
    };
    match (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize {
        0 => Span::new(0, 0, 1),
        1 => Span::new(start as usize, 1, 1),
        count => Span::new(start as usize, count, step as isize),
    }
}

impl Rules for Slice {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        cx.primitive(View::Slice(Self::spans(cx, inputs)?), &inputs[..1])
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        cx.single(Assemble::new(cx.shape(at.x()), vec![Self::spans(cx, at.inputs)?]), &[at.dy]).map(Some)
    }
}

/// The gradient of one part of an assembled tensor.
fn part_gradient(cx: &mut Emitter, mut assemble: Assemble, at: &Backward) -> Gradient {
    cx.single(View::Slice(assemble.places.swap_remove(at.input)), &[at.dy]).map(Some)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Concat {
    axis: i64,
}

impl Concat {
    fn assemble(&self, cx: &Emitter, parts: &[TensorId]) -> Result<Assemble, OpError> {
        let first = cx.shape(*parts.first().ok_or(PrimitiveError::OperandCount { expected: 1, found: 0 })?);
        let (axis, mut end, mut places) = (axis_of(self.axis, first.rank())?, 0_usize, Vec::new());
        for shape in parts.iter().map(|&part| cx.shape(part)) {
            check_shape("each part", &shape, &first.with(axis, shape.get(axis).copied().unwrap_or(1)))?;
            let mut place = Span::whole(&shape);
            place[axis].start = end;
            end = end.saturating_add(shape[axis]);
            places.push(place);
        }
        Ok(Assemble::new(first.with(axis, end), places))
    }
}

impl Rules for Concat {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        cx.primitive(self.assemble(cx, inputs)?, inputs)
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        part_gradient(cx, self.assemble(cx, at.inputs)?, at)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pad {}

impl Pad {
    fn assemble(cx: &Emitter, inputs: &[TensorId]) -> Result<Assemble, OpError> {
        let [x, amounts] = exactly(inputs)?;
        let (mut shape, amounts) = (cx.shape(x), cx.ints("amounts", amounts)?);
        let (mut place, rank) = (Span::whole(&shape), shape.rank());
        if amounts.len() != 2 * rank || amounts.iter().any(|&amount| amount < 0) {
            return Err(invalid(
                "amounts",
                format!("{amounts:?} must hold {} numbers, none negative; slice to crop", 2 * rank),
            ));
        }
        for axis in 0..rank {
            place[axis].start = amounts[axis] as usize;
            shape[axis] = (shape[axis] + amounts[axis] as usize).saturating_add(amounts[rank + axis] as usize);
        }
        Ok(Assemble::new(shape, vec![place]))
    }
}

impl Rules for Pad {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        cx.primitive(Self::assemble(cx, inputs)?, &inputs[..1])
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        part_gradient(cx, Self::assemble(cx, at.inputs)?, at)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Gather {
    pub(crate) axis: i64,
}

impl Rules for Gather {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, indices] = exactly(inputs)?;
        let (shape, picks) = (cx.shape(x), cx.shape(indices));
        let axis = axis_of(self.axis, shape.rank())?;
        let indices = cx.reshape(indices, &[picks.elements()])?;
        let gathered = cx.single(primitive::Gather::new(axis), &[x, indices])?;
        one(cx.reshape(gathered, &Shape::from([&shape[..axis], &picks, &shape[axis + 1..]].concat())))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let (shape, count) = (cx.shape(at.x()), cx.shape(at.inputs[1]).elements());
        let axis = axis_of(self.axis, shape.rank())?;
        let (dy, indices) = (cx.reshape(at.dy, &shape.with(axis, count))?, cx.reshape(at.inputs[1], &[count])?);
        cx.single(ScatterAdd::new(axis, shape[axis]), &[dy, indices]).map(Some)
    }
}

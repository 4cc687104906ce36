use poptorch_tensor::{Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{exactly, invalid};
use crate::region::Index;
use crate::{Elements, Fault, Layout, PrimitiveError, Region};

/// Another way to index the same elements. Lowering folds it into a [`Layout`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum View {
    /// Axis `i` of the output is the `i`th of these axes of the input.
    Transpose(Vec<usize>),
    /// The same elements, in row-major order, under this shape.
    Reshape(Shape),
    /// Repeated to this shape under NumPy's rules.
    Broadcast(Shape),
    /// The positions that one span for each axis picks.
    Slice(Vec<Span>),
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// The number of positions.
    pub count: usize,
    /// The distance from each to the next; not zero.
    pub step: isize,
}

impl Span {
    /// `count` positions from `start`, `step` apart.
    pub fn new(start: usize, count: usize, step: isize) -> Self {
        Self { start, count, step }
    }

    /// One span for each axis that together pick all of `shape`.
    pub fn whole(shape: &[usize]) -> Vec<Self> {
        shape.iter().map(|&size| Self::new(0, size, 1)).collect()
    }

    /// Which of the span's positions `position` is, if any.
    pub(crate) fn find(&self, position: usize) -> Option<usize> {
        let distance = position as isize - self.start as isize;
        let number = usize::try_from(distance / self.step).ok()?;
        (distance % self.step == 0 && number < self.count).then_some(number)
    }

    /// The shape that `spans` pick from `shape`, if they lie inside it.
    pub(crate) fn check(spans: &[Self], shape: &Shape) -> Result<Shape, PrimitiveError> {
        let fits = |(span, &size): (&Self, &usize)| {
            let last = span.start as i128 + (span.count as i128 - 1) * span.step as i128;
            let inside = span.start < size && (0..size as i128).contains(&last);
            span.step != 0 && (inside || (span.count == 0 && span.start <= size))
        };
        if spans.len() != shape.rank() || !spans.iter().zip(shape.iter()).all(fits) {
            return Err(invalid("slice", format!("{spans:?} does not lie inside shape {shape}")));
        }
        Ok(spans.iter().map(|span| span.count).collect())
    }
}

impl View {
    /// The output's layout in the input's buffer, or `None` if the input must be made row-major first.
    ///
    /// # Panics
    /// May panic if the view does not apply to the layout's shape.
    pub fn apply(&self, input: &Layout) -> Option<Layout> {
        match self {
            Self::Transpose(permutation) => Some(input.transpose(permutation)),
            Self::Reshape(shape) => input.reshape(shape),
            Self::Broadcast(shape) => Some(input.broadcast(shape)),
            Self::Slice(spans) => Some(input.slice(spans)),
        }
    }

    fn shape(&self, input: &Shape) -> Result<Shape, PrimitiveError> {
        match self {
            Self::Transpose(order) => {
                if order.len() != input.rank() || !(0..input.rank()).all(|axis| order.contains(&axis)) {
                    return Err(invalid("permutation", format!("{order:?} must name each axis of {input} once")));
                }
                Ok(order.iter().map(|&axis| input[axis]).collect())
            }
            Self::Reshape(shape) if shape.elements() != input.elements() => {
                let (old, new) = (input.elements(), shape.elements());
                Err(invalid("shape", format!("{input} holds {old} elements but {shape} holds {new}; they must agree")))
            }
            Self::Broadcast(shape) if input.broadcast(shape).as_ref() != Some(shape) => {
                Err(invalid("shape", format!("{input} does not broadcast to {shape}; only axes of size 1 can grow")))
            }
            Self::Reshape(shape) | Self::Broadcast(shape) => Ok(shape.clone()),
            Self::Slice(spans) => Span::check(spans, input),
        }
    }
}

impl Rules for View {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        Ok(vec![TensorType::new(x.dtype, self.shape(&x.shape)?)])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        if operand == 0 { Region::whole(&operands[0].shape) } else { block.clone() }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let input = Layout::row_major(&operands[0].shape);
        let output = self.apply(&input).expect("every view of a row-major layout is a layout");
        block.for_each(|index| {
            let position = output.position(index);
            let axes = input.strides().iter().zip(input.shape().iter());
            let source: Index = axes.map(|(stride, size)| (position / stride) as usize % size).collect();
            data.write(1, index, data.read(0, &source));
        });
        Ok(())
    }
}

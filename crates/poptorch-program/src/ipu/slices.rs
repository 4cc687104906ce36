//! Parts and rearrangements of an operand. None moves any data.

use std::ops::Range;

use poptorch_primitive::{Primitive, Span, View};
use poptorch_tensor::{DType, Shape, TensorType};

use super::TileError;
use crate::Operand;

impl Operand {
    /// The size along each axis.
    pub fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    /// These `positions` along `axis`.
    pub fn slice(&self, axis: usize, positions: Range<usize>) -> Result<Self, TileError> {
        let shape = self.shape();
        let Some(&size) = shape.get(axis) else {
            return Err(TileError::View(format!("shape {shape} has no axis {axis}; axes are counted from 0")));
        };
        if positions.start > positions.end || positions.end > size {
            return Err(TileError::View(format!(
                "positions {positions:?} are not on axis {axis} of shape {shape}; keep them within 0..{size}"
            )));
        }
        let mut spans = Span::whole(shape);
        spans[axis] = Span::new(positions.start, positions.len(), 1);
        self.view(&View::Slice(spans))
    }

    /// One `position` along `axis`, without that axis.
    pub fn at(&self, axis: usize, position: usize) -> Result<Self, TileError> {
        let one = self.slice(axis, position..position.wrapping_add(1))?;
        let others = self.shape().iter().enumerate().filter(|&(other, _)| other != axis);
        one.view(&View::Reshape(others.map(|(_, &size)| size).collect()))
    }

    /// The operand transposed, reshaped, broadcast, or sliced with steps.
    pub fn view(&self, view: &View) -> Result<Self, TileError> {
        let ty = TensorType::new(DType::U8, self.shape());
        Primitive::View(view.clone()).infer(&[ty]).map_err(|error| TileError::View(error.to_string()))?;
        let layout = view.apply(&self.layout).ok_or_else(|| {
            TileError::View("its elements are not evenly spaced under that shape; copy them to a variable first".into())
        })?;
        Ok(Self::new(self.variable, layout))
    }
}

use poptorch_tensor::{Scalar, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_same_type, check_shape};
use crate::region::Index;
use crate::{Elements, Fault, PrimitiveError, Region, Span};

/// Places each input in a slice of a tensor of zeros: concatenation, padding, and the gradient of a slice.
///
/// Where slices overlap, the last wins.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Assemble {
    /// The output's shape.
    pub shape: Shape,
    /// Where each input goes.
    pub places: Vec<Vec<Span>>,
}

impl Assemble {
    /// A tensor of `shape` with one input in each of `places`.
    pub fn new(shape: impl Into<Shape>, places: Vec<Vec<Span>>) -> Self {
        Self { shape: shape.into(), places }
    }
}

impl Rules for Assemble {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        if inputs.is_empty() || inputs.len() != self.places.len() {
            return Err(PrimitiveError::OperandCount { expected: self.places.len().max(1), found: inputs.len() });
        }
        for (input, place) in inputs.iter().zip(&self.places) {
            check_same_type(inputs[0].dtype, input.dtype)?;
            check_shape("each part", &input.shape, &Span::check(place, &self.shape)?)?;
        }
        Ok(vec![TensorType::new(inputs[0].dtype, &self.shape)])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        if operand < self.places.len() { Region::whole(&operands[operand].shape) } else { block.clone() }
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.for_each(|index| {
            let placed = self.places.iter().enumerate().rev().find_map(|(input, place)| {
                let source: Option<Index> = place.iter().zip(index).map(|(span, &at)| span.find(at)).collect();
                Some(data.read(input, &source?))
            });
            data.write(self.places.len(), index, placed.unwrap_or(Scalar::Int(0)));
        });
        Ok(())
    }
}

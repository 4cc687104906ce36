//! Running totals along one axis.

use poptorch_tensor::{Scalar, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, check_float, exactly};
use crate::expr::{add, check_number, multiply};
use crate::region::moved;
use crate::{Axis, BinaryOp, Elements, Fault, PrimitiveError, Region};

/// What a [`Scan`] keeps as it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScanKind {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The greatest value, or NaN after one.
    Max,
    /// The logarithm of the sum of the exponentials.
    LogSumExp,
}

impl ScanKind {
    /// `total` with one more `value`, before any rounding to the element type.
    pub fn apply(self, total: Scalar, value: Scalar) -> Scalar {
        match self {
            Self::Sum => add(total, value),
            Self::Product => multiply(total, value),
            Self::Max => BinaryOp::Max.apply(total, value).unwrap_or(total),
            Self::LogSumExp => log_add_exp(total.to_f64(), value.to_f64()).into(),
        }
    }
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    // The difference of two equal infinities is NaN.
    if a == b { a + std::f64::consts::LN_2 } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// Gives each position the total of the values up to it along one axis, its own included.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Scan {
    /// How values combine.
    pub kind: ScanKind,
    /// The axis along which they do.
    pub axis: usize,
}

impl Scan {
    /// A scan along `axis`.
    pub fn new(kind: ScanKind, axis: usize) -> Self {
        Self { kind, axis }
    }
}

impl Rules for Scan {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        match self.kind {
            ScanKind::LogSumExp => check_float("the operand", x.dtype)?,
            _ => check_number(x.dtype)?,
        }
        check_axis(self.axis, x.shape.rank())?;
        Ok(vec![x.clone()])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        Axis::parallel_except(&operands[0].shape, self.axis)
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        block.with(self.axis, 0..1).for_each(|line| {
            let mut total = None;
            for index in block[self.axis].clone().map(|at| moved(line, self.axis, at)) {
                let value = data.read(0, &index);
                data.write(1, &index, *total.insert(total.map_or(value, |total| self.kind.apply(total, value))));
            }
        });
        Ok(())
    }
}

//! The positions that put values in order.

use poptorch_tensor::{DType, Scalar, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, exactly, invalid};
use crate::region::moved;
use crate::{Axis, Elements, Fault, PrimitiveError, Region};

/// Which values come first. NaN is greater than any number, and the two zeros are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Order {
    /// The least.
    Ascending,
    /// The greatest.
    Descending,
}

/// Gives, as `i64`, the positions of the first few values in sorted order along one axis. Equal values keep their
/// order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Argsort {
    /// The axis that is sorted.
    pub axis: usize,
    /// Which values come first.
    pub order: Order,
    /// How many positions are given.
    pub count: usize,
}

impl Argsort {
    /// The positions of the first `count` values along `axis`.
    pub fn new(axis: usize, order: Order, count: usize) -> Self {
        Self { axis, order, count }
    }
}

impl Rules for Argsort {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        check_axis(self.axis, x.shape.rank())?;
        if self.count > x.shape[self.axis] {
            let problem = format!("an axis of size {} has no {} values; ask for fewer", x.shape[self.axis], self.count);
            return Err(invalid("count", problem));
        }
        Ok(vec![TensorType::new(DType::I64, x.shape.with(self.axis, self.count))])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        Axis::parallel_except(&operands[1].shape, self.axis)
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        block.with(self.axis, 0..operands[operand].shape[self.axis])
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let is_nan = |value: Scalar| value.to_f64().is_nan();
        let ascending = |a: Scalar, b: Scalar| a.compare(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)));
        block.with(self.axis, 0..1).for_each(|line| {
            let read = |at: usize| (data.read(0, &moved(line, self.axis, at)), at);
            let mut values: Vec<_> = (0..operands[0].shape[self.axis]).map(read).collect();
            values.sort_by(|&(a, _), &(b, _)| match self.order {
                Order::Ascending => ascending(a, b),
                Order::Descending => ascending(b, a),
            });
            for (rank, &(_, at)) in values[..self.count].iter().enumerate() {
                data.write(1, &moved(line, self.axis, rank), (at as i64).into());
            }
        });
        Ok(())
    }
}

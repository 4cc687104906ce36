//! Pooling and its gradient.

use poptorch_tensor::{Scalar, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_float, check_same_type, check_shape, exactly};
use crate::expr::{add, check_number};
use crate::region::Index;
use crate::window::{covered, covering, slide, tapped, taps};
use crate::{Elements, Fault, PrimitiveError, Region, Rounding, Window};

/// What a pool makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pooling {
    /// The greatest value, or NaN if any is. The first such tap takes the gradient.
    Max,
    /// The mean of the taps that fall on the input.
    Average,
    /// The mean of the taps that fall on the input or its padding, which counts as zero.
    AverageWithPadding,
}

/// Slides windows over `[batch, channels, positions…]` and makes one value of each.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Pool {
    /// What is made of a window.
    pub pooling: Pooling,
    /// One window for each spatial axis.
    pub windows: Vec<Window>,
    /// Whether an overhanging last window is kept.
    pub rounding: Rounding,
}

impl Pool {
    /// A pool with every setting given.
    pub fn new(pooling: Pooling, windows: Vec<Window>, rounding: Rounding) -> Self {
        Self { pooling, windows, rounding }
    }

    /// The first tap that holds the window's maximum, with its value.
    fn winner(&self, input: &Shape, at: &[usize], data: &dyn Elements) -> Option<(Index, Scalar)> {
        let mut best: Option<(Index, Scalar)> = None;
        taps(&self.windows).for_each(|tap| {
            let Some(source) = tapped(&self.windows, input, at, tap) else { return };
            let value = data.read(0, &source);
            let beats = |old: Scalar| value.compare(old).map_or(!old.to_f64().is_nan(), |order| order.is_gt());
            if best.as_ref().is_none_or(|(_, old)| beats(*old)) {
                best = Some((source, value));
            }
        });
        best
    }

    fn divisor(&self, input: &Shape, at: &[usize]) -> f64 {
        let counted = (2..).zip(&self.windows).map(|(axis, window)| {
            let (before, after) = if self.pooling == Pooling::Average { (0, 0) } else { window.padding };
            let range = -(before as isize)..(input[axis] + after) as isize;
            (0..window.size).filter(|&tap| range.contains(&window.position(at[axis], tap))).count() as f64
        });
        counted.product()
    }
}

impl Rules for Pool {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x] = exactly(inputs)?;
        if self.pooling == Pooling::Max {
            check_number(x.dtype)?
        } else {
            check_float("the input", x.dtype)?
        }
        Ok(vec![TensorType::new(x.dtype, slide(&self.windows, &x.shape, self.rounding)?)])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        if operand == 0 { covered(&self.windows, &operands[0].shape, block) } else { block.clone() }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let input = &operands[0].shape;
        block.for_each(|at| {
            let value = if self.pooling == Pooling::Max {
                self.winner(input, at, data).map_or(operands[0].dtype.range().0, |(_, value)| value)
            } else {
                let mut sum = 0.0;
                taps(&self.windows).for_each(|tap| {
                    sum += tapped(&self.windows, input, at, tap).map_or(0.0, |source| data.read(0, &source).to_f64());
                });
                Scalar::Float(sum / self.divisor(input, at))
            };
            data.write(1, at, value);
        });
        Ok(())
    }
}

/// Takes a pool's input and its output's gradient, and gives the input's gradient.
///
/// Only a max pool reads the input, so for the others a broadcast scalar will do.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
#[non_exhaustive]
pub struct PoolGrad {
    /// The pool whose gradient this is.
    pub pool: Pool,
}

impl PoolGrad {
    /// The gradient of `pool`.
    pub fn new(pool: Pool) -> Self {
        Self { pool }
    }
}

impl Rules for PoolGrad {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [x, dy] = exactly(inputs)?;
        check_float("the input", x.dtype)?;
        check_same_type(x.dtype, dy.dtype)?;
        check_shape("the output's gradient", &dy.shape, &slide(&self.pool.windows, &x.shape, self.pool.rounding)?)?;
        Ok(vec![x.clone()])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        let outputs = || covering(&self.pool.windows, &operands[1].shape, block);
        match operand {
            0 => covered(&self.pool.windows, &operands[0].shape, &outputs()),
            1 => outputs(),
            _ => block.clone(),
        }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let (pool, input) = (&self.pool, &operands[0].shape);
        let credit = |data: &mut dyn Elements, target: Option<Index>, share: f64| {
            if let Some(target) = target.filter(|target| block.iter().zip(target).all(|(range, at)| range.contains(at)))
            {
                data.write(2, &target, add(data.read(2, &target), share.into()));
            }
        };
        block.for_each(|at| data.write(2, at, Scalar::Int(0)));
        self.region(operands, 1, block).for_each(|at| {
            let gradient = data.read(1, at).to_f64();
            if pool.pooling == Pooling::Max {
                let winner = pool.winner(input, at, data);
                credit(data, winner.map(|(source, _)| source), gradient);
            } else {
                let share = gradient / pool.divisor(input, at);
                taps(&pool.windows).for_each(|tap| credit(data, tapped(&pool.windows, input, at, tap), share));
            }
        });
        Ok(())
    }
}

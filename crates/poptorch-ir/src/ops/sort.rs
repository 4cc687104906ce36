//! Sorting, and finding the positions of values. Positions are `i64`.

use poptorch_primitive::{self as primitive, Order};
use poptorch_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, ReducedAxes, Rules};
use crate::compose::{Composed, Composer, Composite};
use crate::emit::{Emitter, axis_of, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, Ints, TensorId};

impl Builder {
    /// The positions that put the values along `axis` in `order`. Equal values keep their order.
    pub fn argsort(&mut self, x: TensorId, axis: i64, order: Order) -> Result<TensorId, GraphError> {
        self.apply(Argsort { axis, order }, &[x])
    }

    /// The values along `axis` in `order`, and their [positions](Self::argsort).
    pub fn sort(&mut self, x: TensorId, axis: i64, order: Order) -> Result<(TensorId, TensorId), GraphError> {
        let positions = self.argsort(x, axis, order)?;
        Ok((self.gather_elements(x, positions, axis)?, positions))
    }

    /// The first `k` of what [`sort`](Self::sort) gives, without sorting the rest.
    pub fn top_k(
        &mut self,
        x: TensorId,
        k: impl Into<Ints>,
        axis: i64,
        order: Order,
    ) -> Result<(TensorId, TensorId), GraphError> {
        let k = self.ints(k)?;
        let positions = self.apply(Argsort { axis, order }, &[x, k])?;
        Ok((self.gather_elements(x, positions, axis)?, positions))
    }

    /// The position along `axis` of the first NaN, or else of the first of the greatest values.
    pub fn argmax(&mut self, x: TensorId, axis: i64, reduced: ReducedAxes) -> Result<TensorId, GraphError> {
        self.apply(ArgExtreme { axis, order: Order::Descending, reduced }, &[x])
    }

    /// The position along `axis` of the first NaN, or else of the first of the least values.
    pub fn argmin(&mut self, x: TensorId, axis: i64, reduced: ReducedAxes) -> Result<TensorId, GraphError> {
        self.apply(ArgExtreme { axis, order: Order::Ascending, reduced }, &[x])
    }

    /// The positions of the elements that are not zero, in row-major order: a column for each, with a row for each axis.
    pub fn nonzero(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Nonzero {}, &[x])
    }

    /// The slices of `x` along `axis` for which the vector `mask` is true. Those beyond its end are left out.
    pub fn compress(&mut self, x: TensorId, mask: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        let positions = self.nonzero(mask)?;
        let positions = self.squeeze(positions, [0])?;
        self.gather(x, positions, axis)
    }
}

/// A second operand says how many positions are wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Argsort {
    axis: i64,
    order: Order,
}

impl Rules for Argsort {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let (x, k) = if let [x, k] = *inputs { (x, Some(cx.ints("k", k)?)) } else { (exactly::<1>(inputs)?[0], None) };
        let shape = cx.shape(x);
        let axis = axis_of(self.axis, shape.rank())?;
        let count = match k.as_deref() {
            None => shape[axis],
            Some(&[k]) if (0..=shape[axis] as i64).contains(&k) => k as usize,
            Some(k) => return Err(invalid("k", format!("{k:?} must be one number from 0 to {}", shape[axis]))),
        };
        cx.primitive(primitive::Argsort::new(axis, self.order, count), &[x])
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ArgExtreme {
    axis: i64,
    order: Order,
    reduced: ReducedAxes,
}

impl Composite for ArgExtreme {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x] = g.operands()?;
        if g.dims(x)[g.axis(x, self.axis)?] == 0 {
            return Err(g.refuse(format!("axis {} is empty, so no value is the greatest or least", self.axis)));
        }
        // Only a descending order puts NaN first.
        let (x, order) = match self.order {
            Order::Ascending if g.dtype(x).is_float() => (g.neg(x)?, Order::Descending),
            order => (x, order),
        };
        let one = g.ints([1])?;
        let first = g.apply(Argsort { axis: self.axis, order }, &[x, one])?;
        Ok(vec![if self.reduced == ReducedAxes::Keep { first } else { g.squeeze(first, [self.axis])? }])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nonzero {}

impl Composite for Nonzero {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x] = g.operands()?;
        let (shape, marks) = (g.dims(x), g.cast(x, DType::Bool)?);
        let marks = g.reshaped(marks, &[shape.elements()])?;
        let ones = g.cast(marks, DType::I64)?;
        let count = g.reduce_sum(ones, [], ReducedAxes::Keep)?;
        let flat = g.apply(Argsort { axis: 0, order: Order::Descending }, &[marks, count])?;
        if shape.rank() == 1 {
            return Ok(vec![g.unsqueeze(flat, [0])?]);
        }
        let mut column = |size: &dyn Fn(usize) -> usize| -> Result<_, GraphError> {
            let sizes: Vec<_> = (0..shape.rank()).map(|axis| size(axis).max(1) as i64).collect();
            Ok(g.constant(Tensor::new([sizes.len(), 1], &sizes)?))
        };
        let (pitches, sizes) = (column(&|axis| shape[axis + 1..].iter().product())?, column(&|axis| shape[axis])?);
        let turns = g.div(flat, pitches)?;
        Ok(vec![g.remainder(turns, sizes)?])
    }
}

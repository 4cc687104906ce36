//! Ops that change how a tensor is indexed and move no data.

use poptorch_tensor::{Shape, Tensor};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitter, axes_of, axis_of, broadcast_shapes, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, Ints, OpError, TensorId};

/// What a 0 in the shape given to [`Builder::reshape_with`] means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ZeroSize {
    /// An axis of size 0.
    Empty,
    /// The input's size along the same axis.
    Copied,
}

impl Builder {
    /// The same elements under `shape`, in which one size may be -1 for "whatever is left".
    pub fn reshape(&mut self, x: TensorId, shape: impl Into<Ints>) -> Result<TensorId, GraphError> {
        self.reshape_with(x, shape, ZeroSize::Empty)
    }

    /// [`reshape`](Self::reshape), with a choice of what a size of 0 means.
    pub fn reshape_with(
        &mut self,
        x: TensorId,
        shape: impl Into<Ints>,
        zero: ZeroSize,
    ) -> Result<TensorId, GraphError> {
        let shape = self.ints(shape)?;
        self.apply(Reshape { zero }, &[x, shape])
    }

    /// A matrix whose rows are the axes before `axis`, and whose columns are the rest.
    pub fn flatten(&mut self, x: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.apply(Flatten { axis }, &[x])
    }

    /// Axis `i` of the result is axis `order[i]` of `x`. An empty order reverses the axes.
    pub fn transpose(&mut self, x: TensorId, order: &[i64]) -> Result<TensorId, GraphError> {
        self.apply(Transpose { order: order.to_vec() }, &[x])
    }

    /// Removes `axes`, which must have size 1, or every axis of size 1 if none is named.
    pub fn squeeze(&mut self, x: TensorId, axes: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let axes = self.ints(axes)?;
        self.apply(Squeeze {}, &[x, axes])
    }

    /// Inserts axes of size 1, at `axes` of the result.
    pub fn unsqueeze(&mut self, x: TensorId, axes: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let axes = self.ints(axes)?;
        self.apply(Unsqueeze {}, &[x, axes])
    }

    /// `x` broadcast together with a tensor of `shape`.
    pub fn expand(&mut self, x: TensorId, shape: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let shape = self.ints(shape)?;
        self.apply(Expand {}, &[x, shape])
    }

    /// The sizes of `x` as a vector of `i64`. It becomes a constant when the graph is specialised.
    pub fn shape(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(ShapeOf {}, &[x])
    }

    /// `x`, through which no gradient flows.
    pub fn detach(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Detach {}, &[x])
    }
}

/// An op that only gives its first operand another shape.
trait Reshaping {
    fn shape(&self, cx: &Emitter, inputs: &[TensorId]) -> Result<Shape, OpError>;
}

macro_rules! reshaping_rules {
    ($($Op:ident),*) => {
        $(impl Rules for $Op {
            fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
                let shape = self.shape(cx, inputs)?;
                one(cx.reshape(inputs[0], &shape))
            }

            fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
                cx.reshape(at.dy, &cx.shape(at.x())).map(Some)
            }
        })*
    };
}

reshaping_rules!(Reshape, Flatten, Squeeze, Unsqueeze);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reshape {
    zero: ZeroSize,
}

impl Reshaping for Reshape {
    fn shape(&self, cx: &Emitter, inputs: &[TensorId]) -> Result<Shape, OpError> {
        let [x, sizes] = exactly(inputs)?;
        let (old, sizes) = (cx.shape(x), cx.ints("shape", sizes)?);
        let misfit = || {
            let cure = "if the shape holds a batch size, export the model with an open batch dimension";
            invalid(
                "shape",
                format!("the {} elements of {old} cannot take the shape {sizes:?}; {cure}", old.elements()),
            )
        };
        let free = sizes.iter().position(|&size| size == -1);
        let resolved = sizes.iter().enumerate().map(|(axis, &size)| match size {
            0 if self.zero == ZeroSize::Copied => old.get(axis).copied(),
            _ if Some(axis) == free => Some(1),
            _ => usize::try_from(size).ok(),
        });
        let mut shape: Shape = resolved.collect::<Option<_>>().ok_or_else(misfit)?;
        if let Some(axis) = free {
            shape[axis] = old.elements().checked_div(shape.elements()).ok_or_else(misfit)?;
        }
        if shape.elements() == old.elements() { Ok(shape) } else { Err(misfit()) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Flatten {
    pub(crate) axis: i64,
}

impl Reshaping for Flatten {
    fn shape(&self, cx: &Emitter, inputs: &[TensorId]) -> Result<Shape, OpError> {
        let [x] = exactly(inputs)?;
        let old = cx.shape(x);
        let (rows, columns) =
            old.split_at(if self.axis == old.rank() as i64 { old.rank() } else { axis_of(self.axis, old.rank())? });
        Ok([rows.iter().product(), columns.iter().product()].into())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Squeeze {}

impl Reshaping for Squeeze {
    fn shape(&self, cx: &Emitter, inputs: &[TensorId]) -> Result<Shape, OpError> {
        let [x, axes] = exactly(inputs)?;
        let old = cx.shape(x);
        let axes = axes_of(&cx.ints("axes", axes)?, old.rank())?;
        if let Some(&axis) = axes.iter().find(|&&axis| old[axis] != 1) {
            return Err(invalid("axes", format!("axis {axis} has size {}; only an axis of size 1 can go", old[axis])));
        }
        let stays = |axis: &usize| if axes.is_empty() { old[*axis] != 1 } else { !axes.contains(axis) };
        Ok((0..old.rank()).filter(stays).map(|axis| old[axis]).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unsqueeze {}

impl Reshaping for Unsqueeze {
    fn shape(&self, cx: &Emitter, inputs: &[TensorId]) -> Result<Shape, OpError> {
        let [x, axes] = exactly(inputs)?;
        let (mut sizes, axes) = (cx.shape(x).to_vec(), cx.ints("axes", axes)?);
        let mut axes = axes_of(&axes, sizes.len() + axes.len())?;
        axes.sort_unstable();
        axes.into_iter().for_each(|axis| sizes.insert(axis, 1));
        Ok(sizes.into())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Transpose {
    pub(crate) order: Vec<i64>,
}

impl Transpose {
    fn order(&self, rank: usize) -> Result<Vec<usize>, OpError> {
        if self.order.is_empty() { Ok((0..rank).rev().collect()) } else { axes_of(&self.order, rank) }
    }
}

impl Rules for Transpose {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        one(cx.transpose(x, self.order(cx.shape(x).rank())?))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let order = self.order(cx.shape(at.dy).rank())?;
        let mut inverse: Vec<_> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        cx.transpose(at.dy, inverse).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Expand {}

impl Rules for Expand {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, sizes] = exactly(inputs)?;
        let sizes = cx.ints("shape", sizes)?;
        let shape: Result<Shape, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
        let shape =
            shape.map_err(|_| invalid("shape", format!("{sizes:?} has a negative size; use 1 to keep an axis")))?;
        one(cx.broadcast(x, &broadcast_shapes(&cx.shape(x), &shape)?))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        cx.sum_to(at.dy, &cx.shape(at.x())).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShapeOf {}

impl Rules for ShapeOf {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        let sizes: Vec<_> = cx.shape(x).iter().map(|&size| size as i64).collect();
        one(Ok(cx.constant(Tensor::new([sizes.len()], &sizes)?)))
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Detach {}

impl Rules for Detach {
    fn expand(&self, _: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        one(exactly(inputs).map(|[x]| x))
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

//! Reductions.

use poptorch_primitive::Reduction;
use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitted, Emitter, axes_of, axis_of, exactly};
use crate::{Builder, GraphError, Ints, OpError, TensorId};

/// What a reduction leaves of the axes that it reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReducedAxes {
    /// They stay, with size 1.
    Keep,
    /// They go.
    Drop,
}

macro_rules! reductions {
    ($($what:literal $method:ident $Statistic:ident,)*) => {
        impl Builder {$(
            #[doc = concat!($what, " along `axes`, or along all axes if there are none.")]
            pub fn $method(
                &mut self,
                x: TensorId,
                axes: impl Into<Ints>,
                reduced: ReducedAxes,
            ) -> Result<TensorId, GraphError> {
                let axes = self.ints(axes)?;
                self.apply(Reduce { statistic: Statistic::$Statistic, reduced }, &[x, axes])
            }
        )*}
    };
}

reductions! {
    "The sum" reduce_sum Sum,
    "The mean" reduce_mean Mean,
    "The product" reduce_product Product,
    "The maximum, whose gradient ties share," reduce_max Max,
    "The minimum, whose gradient ties share," reduce_min Min,
}

impl Builder {
    /// The mean of each channel of `[batch, channels, positions…]`. The spatial axes stay, with size 1.
    pub fn global_average_pool(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(GlobalPool { statistic: Statistic::Mean }, &[x])
    }

    /// The maximum of each channel of `[batch, channels, positions…]`. The spatial axes stay, with size 1.
    pub fn global_max_pool(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.apply(GlobalPool { statistic: Statistic::Max }, &[x])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Statistic {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

fn count(shape: &Shape, axes: &[usize]) -> f64 {
    axes.iter().map(|&axis| shape[axis] as f64).product()
}

impl Statistic {
    /// The statistic, with the reduced axes kept.
    fn of(self, cx: &mut Emitter, x: TensorId, axes: &[usize]) -> Emitted {
        let reduction = match self {
            Self::Mean => return cx.mean(axes, [x], |[x]| x),
            Self::Sum => Reduction::Sum,
            Self::Product => Reduction::Product,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
        };
        cx.reduce(reduction, axes, [x], |[x]| x)
    }

    fn gradient(self, cx: &mut Emitter, at: &Backward, axes: &[usize]) -> Emitted {
        let (x, shape, dtype) = (at.x(), cx.shape(at.x()), cx.dtype(at.x()));
        let kept = axes.iter().fold(shape.clone(), |kept, &axis| kept.with(axis, 1));
        let (y, dy) = (cx.reshape(at.y, &kept)?, cx.reshape(at.dy, &kept)?);
        match self {
            Self::Sum => cx.broadcast(dy, &shape),
            Self::Mean => {
                let share = cx.share(dy, count(&shape, axes))?;
                cx.broadcast(share, &shape)
            }
            Self::Max | Self::Min => {
                let ties = cx.reduce(Reduction::Sum, axes, [x, y], |[x, y]| x.equal(y).cast(dtype))?;
                cx.map([x, y, dy, ties], |[x, y, dy, ties]| x.equal(y).cast(dtype) * (dy / ties))
            }
            // `y / x` would be NaN at a zero.
            Self::Product => {
                let zeros = cx.reduce(Reduction::Sum, axes, [x], |[x]| x.equal(0.0).cast(dtype))?;
                let others = cx.reduce(Reduction::Product, axes, [x], |[x]| x.equal(0.0).select(1.0, &x))?;
                cx.map([x, dy, zeros, others], |[x, dy, zeros, others]| {
                    dy * x
                        .equal(0.0)
                        .select(zeros.equal(1.0).select(&others, 0.0), zeros.equal(0.0).select(&others / &x, 0.0))
                })
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reduce {
    pub(crate) statistic: Statistic,
    pub(crate) reduced: ReducedAxes,
}

impl Reduce {
    fn axes(cx: &Emitter, inputs: &[TensorId]) -> Result<Vec<usize>, OpError> {
        let [x, axes] = exactly(inputs)?;
        let (axes, rank) = (cx.ints("axes", axes)?, cx.shape(x).rank());
        if axes.is_empty() { Ok((0..rank).collect()) } else { axes_of(&axes, rank) }
    }
}

impl Rules for Reduce {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let axes = Self::axes(cx, inputs)?;
        let kept = self.statistic.of(cx, inputs[0], &axes)?;
        let shape = cx.shape(kept);
        let stays = |axis: &usize| self.reduced == ReducedAxes::Keep || !axes.contains(axis);
        one(cx.reshape(kept, &(0..shape.rank()).filter(stays).map(|axis| shape[axis]).collect::<Shape>()))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        self.statistic.gradient(cx, at, &Self::axes(cx, at.inputs)?).map(Some)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GlobalPool {
    statistic: Statistic,
}

fn spatial_axes(cx: &Emitter, x: TensorId) -> Result<Vec<usize>, OpError> {
    let rank = cx.shape(x).rank();
    Ok((axis_of(2, rank)?..rank).collect())
}

impl Rules for GlobalPool {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        one(self.statistic.of(cx, x, &spatial_axes(cx, x)?))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        self.statistic.gradient(cx, at, &spatial_axes(cx, at.x())?).map(Some)
    }
}

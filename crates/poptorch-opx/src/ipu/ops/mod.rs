//! The [`Opx`] of every primitive but products, views, assembling and calls.

mod boxed;
mod elementwise;
mod follow;
mod gather;
mod groups;
mod halves;
mod pool;
mod reduce;
mod softmax;
mod spread;
mod table;
mod windows;
mod work;

use poptorch_primitive::Primitive;

pub(super) use halves::{narrow_types, separate};
pub(super) use spread::boxes;

use super::Opx;

/// The priority of an op that lays out an input like another of its inputs. Products go before it.
const LIKE_A_PEER: f64 = -1.0;
/// The priority of an op that follows almost any layout, but finds boxes easier than a linear mapping.
const LAST_RESORT: f64 = -2.0;

/// The Opx of `primitive`, if it is one of these.
pub(super) fn opx_for(primitive: &Primitive) -> Option<&'static dyn Opx> {
    Some(match primitive {
        Primitive::Map(_) | Primitive::FloatCheck(_) => &elementwise::ElementwiseOpx,
        Primitive::Random(_) => &elementwise::RandomOpx,
        Primitive::Reduce(_) => &reduce::ReduceOpx,
        Primitive::Gather(_) => &gather::GatherOpx,
        Primitive::ScatterAdd(_) => &gather::ScatterAddOpx,
        Primitive::Pool(_) | Primitive::PoolGrad(_) => &pool::PoolOpx,
        Primitive::Softmax(_) | Primitive::CrossEntropy(_) => &softmax::SoftmaxOpx,
        Primitive::Iota(_) | Primitive::Scan(_) | Primitive::Argsort(_) | Primitive::BitCast(_) => &boxed::BoxedOpx,
        Primitive::GatherElements(_) | Primitive::Scatter(_) => &boxed::BoxedOpx,
        _ => return None,
    })
}

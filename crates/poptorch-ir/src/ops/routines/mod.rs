//! Ops whose loops depend on their data, which no primitive describes. Each expands to a call of plain code.

mod determinant;
mod regions;
mod suppress;

use poptorch_primitive::{Function, PrimitiveError};
use poptorch_tensor::{DType, TensorType};
use serde::{Deserialize, Serialize};

pub(crate) use determinant::Determinant;
pub use regions::RegionPool;
pub use suppress::BoxFormat;
pub(crate) use suppress::{NonMaxSuppression, Suppress};

use super::Expansion;
use crate::calls::Callee;
use crate::emit::Emitter;
use crate::{OpError, TensorId};

const MISFIT: &str = "its operands are not those that it was made for";

/// The code that a call runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Routine {
    Determinant,
    Cofactors,
    PoolRegions(RegionPool),
    PoolRegionsGrad(RegionPool),
    Suppress(BoxFormat),
}

impl Routine {
    pub(crate) fn function(self) -> Function {
        Function::new(move |inputs, outputs| match (&self, inputs, outputs) {
            (Self::Determinant, [x], [y]) => determinant::determinants(x, y.values_mut()?),
            (Self::Cofactors, [x], [y]) => determinant::cofactors(x, y.values_mut()?),
            (Self::PoolRegions(pool), &[x, boxes, samples], [y]) => pool.run([x, boxes, samples], None, y),
            (Self::PoolRegionsGrad(pool), &[x, boxes, samples, dy], [dx]) => {
                pool.run([x, boxes, samples], Some(dy), dx)
            }
            (Self::Suppress(format), inputs, [kept, count]) => format.run(inputs.try_into()?, kept, count),
            _ => Err(MISFIT.into()),
        })
    }

    fn call(self, cx: &mut Emitter, name: &str, inputs: &[TensorId], outputs: &[TensorType]) -> Expansion {
        cx.primitive(Callee::Routine { routine: self }.call(name, outputs), inputs)
    }
}

fn check_float(cx: &Emitter, what: &'static str, x: TensorId) -> Result<DType, OpError> {
    match cx.dtype(x) {
        dtype if dtype.is_float() => Ok(dtype),
        found => Err(PrimitiveError::ElementType { what, expected: "a float", found }.into()),
    }
}

fn dims<const N: usize>(cx: &Emitter, what: &'static str, x: TensorId) -> Result<[usize; N], OpError> {
    let shape = cx.shape(x);
    Ok(shape[..].try_into().map_err(|_| PrimitiveError::Rank { what, expected: N, found: shape.rank() })?)
}

//! Tensors that follow a pattern: counting, repeating, and masks made by counting.

use poptorch_primitive as primitive;
use poptorch_tensor::{DType, Scalar, Tensor};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules};
use crate::compose::{Composed, Composer, Composite};
use crate::emit::{Emitter, counting_type};
use crate::{Builder, GraphError, Ints, TensorId};

impl Builder {
    /// The vector of the first `count` whole numbers, from 0.
    pub fn iota(&mut self, dtype: DType, count: usize) -> Result<TensorId, GraphError> {
        self.apply(Iota { dtype, count }, &[])
    }

    /// The vector that goes from `start` in steps of `delta` and stops before `limit`. All are scalars of one type.
    pub fn range(&mut self, start: TensorId, limit: TensorId, delta: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Range {}, &[start, limit, delta])
    }

    /// `x` laid side by side along each axis as often as `repeats` says.
    pub fn tile(&mut self, x: TensorId, repeats: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let repeats = self.ints(repeats)?;
        self.apply(Tile {}, &[x, repeats])
    }

    /// `x` with `axis` reversed.
    pub fn flip(&mut self, x: TensorId, axis: i64) -> Result<TensorId, GraphError> {
        self.slice(x, [-1], [i64::MIN], [axis], [-1])
    }

    /// Booleans with a new last axis of `classes`, true where the position along that is the index. An index that is
    /// negative or too large is nowhere true.
    pub fn one_hot(&mut self, indices: TensorId, classes: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let classes = self.ints(classes)?;
        self.apply(OneHot {}, &[indices, classes])
    }

    /// The matrices of `x` with zeros below a `diagonal`: 0 is the main one, and positive ones lie above it.
    pub fn triu(&mut self, x: TensorId, diagonal: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let diagonal = self.ints(diagonal)?;
        self.apply(Triangle { part: Part::Upper }, &[x, diagonal])
    }

    /// The matrices of `x` with zeros above a `diagonal`, which is counted as for [`triu`](Self::triu).
    pub fn tril(&mut self, x: TensorId, diagonal: impl Into<Ints>) -> Result<TensorId, GraphError> {
        let diagonal = self.ints(diagonal)?;
        self.apply(Triangle { part: Part::Lower }, &[x, diagonal])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Iota {
    dtype: DType,
    count: usize,
}

impl Rules for Iota {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        cx.primitive(primitive::Iota::new(self.dtype, self.count), inputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

/// The value of `x`, which has one element.
fn known_scalar(g: &mut Composer, what: &'static str, x: TensorId) -> Result<Scalar, GraphError> {
    if g.dims(x).elements() != 1 {
        return Err(g.refuse(format!("its {what} must be one number, but has shape {}", g.dims(x))));
    }
    Ok(g.known(what, x)?.scalars().next().expect("it has one element"))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Range {}

impl Composite for Range {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [start, limit, delta] = g.operands()?;
        let dtype = g.dtype(start);
        if g.dtype(limit) != dtype || g.dtype(delta) != dtype {
            return Err(g.refuse("its start, limit and step must have one type; cast them"));
        }
        let (from, to) = (known_scalar(g, "start", start)?, known_scalar(g, "limit", limit)?);
        let (step, wide) = (known_scalar(g, "step", delta)?, counting_type(dtype));
        let Some(count) = steps(from, to, step, wide) else {
            return Err(g.refuse(format!("steps of {step} from {from} to {to} never end; correct the step")));
        };
        let numbers = g.iota(wide, count)?;
        let [start, delta] = [start, delta].map(|x| g.reshaped(x, &[]).and_then(|x| g.cast(x, wide)));
        let distances = g.mul(numbers, delta?)?;
        let values = g.add(distances, start?)?;
        Ok(vec![g.cast(values, dtype)?])
    }
}

/// Floats are divided in their own type, where 0.3 is three steps of 0.1.
fn steps(from: Scalar, to: Scalar, step: Scalar, dtype: DType) -> Option<usize> {
    if dtype.is_float() {
        let rounded = |value: f64| dtype.cast(value.into()).to_f64();
        let count = rounded(rounded(to.to_f64() - from.to_f64()) / step.to_f64());
        return (step.is_true() && count < f64::INFINITY).then_some(count.ceil() as usize);
    }
    let (distance, step) = (to.to_i128() - from.to_i128(), step.to_i128());
    usize::try_from((distance + step - step.signum()).checked_div(step)?.max(0)).ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tile {}

impl Composite for Tile {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, repeats] = g.operands()?;
        let (shape, repeats) = (g.dims(x), g.known_ints("repeats", repeats)?);
        if repeats.len() != shape.rank() || repeats.iter().any(|&count| count < 0) {
            return Err(g.refuse(format!("its repeats {repeats:?} must hold {} numbers, none negative", shape.rank())));
        }
        // Each repeated axis gets a new one in front of it, along which it is broadcast.
        let (mut narrow, mut wide, mut merged) = (Vec::new(), Vec::new(), Vec::new());
        for (&size, &count) in shape.iter().zip(&repeats) {
            for (before, after) in [(1, count), (size, size as i64)].into_iter().filter(|&(_, after)| after != 1) {
                narrow.push(before);
                wide.push(after);
            }
            merged.push(size.saturating_mul(count as usize));
        }
        let spaced = g.reshaped(x, &narrow)?;
        let repeated = g.expand(spaced, &wide[..])?;
        Ok(vec![g.reshaped(repeated, &merged)?])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OneHot {}

impl Composite for OneHot {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [indices, classes] = g.operands()?;
        let classes = known_scalar(g, "number of classes", classes)?;
        let Ok(classes) = usize::try_from(classes.to_i128()) else {
            return Err(g.refuse(format!("it cannot have {classes} classes; give 0 or more")));
        };
        let dtype = comparing_type(classes);
        let (indices, numbers) = (g.cast(indices, DType::I64)?, g.iota(dtype, classes)?);
        let indices = g.cast(indices, dtype)?;
        let indices = g.unsqueeze(indices, [-1])?;
        Ok(vec![g.equal(indices, numbers)?])
    }
}

/// The fastest type that holds the numbers up to `greatest`. A mask made from `f32` fuses with what reads it.
fn comparing_type(greatest: usize) -> DType {
    if greatest < 1 << f32::MANTISSA_DIGITS { DType::F32 } else { DType::I64 }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Upper,
    Lower,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Triangle {
    part: Part,
}

impl Composite for Triangle {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, diagonal] = g.operands()?;
        let [.., rows, columns] = g.dims(x)[..] else {
            return Err(g.refuse("its operand must have at least two axes; reshape it"));
        };
        let dtype = comparing_type(rows.max(columns));
        let (row, column) = (g.iota(dtype, rows)?, g.iota(dtype, columns)?);
        let (row, diagonal) = (g.reshaped(row, &[rows, 1])?, g.reshaped(diagonal, &[])?);
        let (diagonal, zero) = (g.cast(diagonal, dtype)?, Tensor::scalar(g.dtype(x), 0.0));
        let (edge, zero) = (g.add(row, diagonal)?, g.constant(zero));
        let (low, high) = if self.part == Part::Upper { (edge, column) } else { (column, edge) };
        let is_kept = g.less_equal(low, high)?;
        Ok(vec![g.select(is_kept, x, zero)?])
    }
}

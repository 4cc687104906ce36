//! Reading and writing by index.

use poptorch_ir::{Builder, Combine, Composer, TensorId};
use poptorch_tensor::{DType, Shape, Tensor};

use super::functions::as_wide_float;
use super::patterns::positions_along;
use super::totals::whole_number;
use super::{Built, Outputs, Table, one};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("GatherElements", 11, gather_elements),
    ("GatherND", 11, gather_nd),
    ("ReverseSequence", 10, reverse_sequence),
    ("Scatter", 9, scatter_elements),
    ("ScatterElements", 11, scatter_elements),
    ("ScatterND", 11, |n| scatter(n, Indexing::Vectors)),
    ("TensorScatter", 24, tensor_scatter),
];

fn gather_elements(n: &mut Node) -> Outputs {
    let ([x, indices], axis) = (n.operands()?, n.int("axis")?.unwrap_or(0));
    one(n.gather_elements(x, indices, axis))
}

fn gather_nd(n: &mut Node) -> Outputs {
    let ([x, indices], batch) = (n.operands()?, if n.opset < 12 { None } else { n.int("batch_dims")? });
    let batch = usize::try_from(batch.unwrap_or(0)).map_err(|_| n.invalid("has a negative `batch_dims`"))?;
    one(n.gather_nd(x, indices, batch))
}

/// What a scatter's indices name.
#[derive(Clone, Copy)]
enum Indexing {
    ElementsAlong(i64),
    Vectors,
}

impl Indexing {
    fn gather(self, b: &mut Builder, x: TensorId, indices: TensorId) -> Built {
        match self {
            Self::ElementsAlong(axis) => b.gather_elements(x, indices, axis),
            Self::Vectors => b.gather_nd(x, indices, 0),
        }
    }

    fn scatter(self, b: &mut Builder, [x, indices, updates]: [TensorId; 3], combine: Combine) -> Built {
        match self {
            Self::ElementsAlong(axis) => b.scatter_elements(x, indices, updates, axis, combine),
            Self::Vectors => b.scatter_nd(x, indices, updates, combine),
        }
    }
}

fn scatter_elements(n: &mut Node) -> Outputs {
    let axis = n.int("axis")?.unwrap_or(0);
    scatter(n, Indexing::ElementsAlong(axis))
}

fn scatter(n: &mut Node, indexing: Indexing) -> Outputs {
    const REDUCTIONS: [&str; 6] = ["none", "add", "mul", "max", "min", "mean"];
    let (operands, reduction) = match n.opset {
        ..16 => (n.operands()?, "none"),
        16..18 => (n.operands()?, n.choice("reduction", &REDUCTIONS[..3])?),
        18..29 => (n.operands()?, n.choice("reduction", &REDUCTIONS[..5])?),
        _ => (n.operands()?, n.choice("reduction", &REDUCTIONS)?),
    };
    let combine = match reduction {
        "add" => Combine::Add,
        "mul" => Combine::Mul,
        "max" => Combine::Max,
        "min" => Combine::Min,
        "mean" => return n.later(operands, [], 1, move |g, operands, []| Ok(vec![mean(g, indexing, operands)?])),
        _ => Combine::Replace,
    };
    one(indexing.scatter(n, operands, combine))
}

/// Each value is divided before it is added, so that no sum overflows.
fn mean(g: &mut Composer, indexing: Indexing, [given, indices, updates]: [TensorId; 3]) -> Built {
    let dtype = g.dtype(given);
    if dtype == DType::Bool || g.dtype(updates) != dtype {
        return Err(g.refuse("a mean needs data and updates of one type of number; cast them"));
    }
    let widen = |g: &mut Composer, x| match dtype {
        _ if dtype.is_float() => as_wide_float(g, x),
        DType::U64 => Ok(x),
        _ => g.cast(x, DType::I64),
    };
    let (x, updates) = (widen(g, given)?, widen(g, updates)?);
    let wide = g.dtype(x);
    let [own, listed] = [x, updates].map(|like| g.shape(like).and_then(|shape| g.ones(wide, shape)));
    let counts = indexing.scatter(g, [own?, indices, listed?], Combine::Add)?;
    let shared_by = indexing.gather(g, counts, indices)?;
    let mut sum_of = |part: fn(&mut Builder, TensorId, TensorId) -> Built| {
        let operands = [part(g, x, counts)?, indices, part(g, updates, shared_by)?];
        indexing.scatter(g, operands, Combine::Add)
    };
    let mut mean = sum_of(Builder::div)?;
    if dtype.is_integer() {
        let rest = sum_of(Builder::remainder)?;
        let dropped = g.modulo(rest, counts)?;
        let whole = g.sub(rest, dropped)?;
        let carried = g.div(whole, counts)?;
        mean = g.add(mean, carried)?;
    }
    g.cast(mean, dtype)
}

fn tensor_scatter(n: &mut Node) -> Outputs {
    let (operands, starts, axis) = (n.operands()?, n.optional(2), n.int("axis")?.unwrap_or(-2));
    let is_circular = n.choice("mode", &["linear", "circular"])? == "circular";
    n.later(operands, [starts], 1, move |g, [cache, update], [starts]| {
        let (at, shape) = (g.axis(cache, axis)?, g.dims(cache));
        if at == 0 || g.dims(update).rank() != shape.rank() || g.dims(update).with(at, shape[at]) != shape {
            return Err(g.refuse("the update may differ from the cache only along `axis`, which cannot be the first"));
        }
        let (mut places, size) = (positions_along(g, update, at)?, whole_number(g, shape[at]));
        if let Some(starts) = starts {
            let starts = one_for_each(g, "write index", starts, &shape, 0)?;
            places = g.add(places, starts)?;
        }
        let places = if is_circular { g.modulo(places, size)? } else { failing_if_negative(g, places, places, size)? };
        let sizes = g.shape(update)?;
        let places = g.expand(places, sizes)?;
        Ok(vec![g.scatter_elements(cache, places, update, axis, Combine::Replace)?])
    })
}

fn reverse_sequence(n: &mut Node) -> Outputs {
    let (operands, batch, time) = (n.operands()?, n.int("batch_axis")?.unwrap_or(1), n.int("time_axis")?.unwrap_or(0));
    if !matches!((batch, time), (0, 1) | (1, 0)) {
        n.refuse(format!("batch_axis={batch} and time_axis={time}"));
        return Ok(vec![operands[0]]);
    }
    n.later(operands, [], 1, move |g, [x, lengths], []| {
        let (batch, at, shape) = (g.axis(x, batch)?, g.axis(x, time)?, g.dims(x));
        let (lengths, steps) = (one_for_each(g, "length", lengths, &shape, batch)?, positions_along(g, x, at)?);
        let (one, size) = (whole_number(g, 1), whole_number(g, shape[at]));
        let (last, is_inside) = (g.sub(lengths, one)?, g.less(steps, lengths)?);
        let mirrored = g.sub(last, steps)?;
        let sources = g.select(is_inside, mirrored, steps)?;
        let (sources, sizes) = (failing_if_negative(g, lengths, sources, size)?, g.shape(x)?);
        let sources = g.expand(sources, sizes)?;
        Ok(vec![g.gather_elements(x, sources, time)?])
    })
}

/// A vector with one `what` for each position along `axis` of `shape`, as `i64` and shaped to broadcast along that.
fn one_for_each(g: &mut Composer, what: &str, vector: TensorId, shape: &Shape, axis: usize) -> Built {
    if *g.dims(vector) != [shape[axis]] || !g.dtype(vector).is_integer() {
        return Err(g.refuse(format!("it needs one integer {what} for each of the {} sequences", shape[axis])));
    }
    let vector = g.cast(vector, DType::I64)?;
    g.reshaped(vector, &Shape::from(vec![1; shape.rank()]).with(axis, shape[axis]))
}

/// `indices`, but out of range for an axis of this `size` where `checked` is negative, which must not count from the end.
fn failing_if_negative(g: &mut Composer, checked: TensorId, indices: TensorId, size: TensorId) -> Built {
    let zero = g.constant(Tensor::scalar(DType::I64, 0_i64));
    let (is_negative, outside) = (g.less(checked, zero)?, g.sub(checked, size)?);
    g.select(is_negative, outside, indices)
}

//! Ops that rank values or find them.

use poptorch_ir::{Builder as B, Combine, Composer, Order, ReducedAxes, TensorId};
use poptorch_tensor::DType::I64;

use super::elementwise::{differs, unary};
use super::patterns::positions_along;
use super::totals::{reduced_axes, whole_number};
use super::{Built, Outputs, Table, one};
use crate::later::Late;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("ArgMax", 1, |n| extreme(n, B::argmax)),
    ("ArgMin", 1, |n| extreme(n, B::argmin)),
    ("Compress", 9, compress),
    ("Hardmax", 1, hardmax),
    ("NonZero", 9, |n| unary(n, B::nonzero)),
    ("TopK", 1, top_k),
    ("Unique", 11, unique),
];

fn extreme(n: &mut Node, find: fn(&mut B, TensorId, i64, ReducedAxes) -> Built) -> Outputs {
    let ([x], axis, reduced) = (n.operands()?, n.int("axis")?.unwrap_or(0), reduced_axes(n)?);
    if n.opset < 12 || !n.flag("select_last_index")? {
        return one(find(n, x, axis, reduced));
    }
    n.later([x], [], 1, move |g, [x], []| {
        let (size, reversed) = (g.dims(x)[g.axis(x, axis)?], g.flip(x, axis)?);
        let (from_the_end, last) = (find(g, reversed, axis, reduced)?, whole_number(g, size.saturating_sub(1)));
        Ok(vec![g.sub(last, from_the_end)?])
    })
}

fn hardmax(n: &mut Node) -> Outputs {
    let spans_later_axes = n.opset < 13;
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(if spans_later_axes { 1 } else { -1 }));
    n.later([x], [], 1, move |g, [x], []| {
        let (at, shape) = (g.axis(x, axis)?, g.dims(x));
        if shape.contains(&0) {
            return Ok(vec![x]);
        }
        let (lines, at) = if spans_later_axes { (g.flatten(x, axis)?, 1) } else { (x, at) };
        let (winners, positions) = (g.argmax(lines, at as i64, ReducedAxes::Keep)?, positions_along(g, lines, at)?);
        let marks = g.equal(positions, winners)?;
        let marks = g.reshaped(marks, &shape)?;
        Ok(vec![g.cast_like(marks, x)?])
    })
}

fn top_k(n: &mut Node) -> Outputs {
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(-1));
    let k = if n.opset < 10 { n.int("k")?.map(|k| n.vector(&[k])).transpose()? } else { n.optional(1) };
    let (k, mut order) = (n.given("k", k)?, Order::Descending);
    if n.opset >= 11 {
        // Unsorted results may come in any order, so sorted ones will do.
        n.flag("sorted")?;
        if !n.flag_or_true("largest")? {
            order = Order::Ascending;
        }
    }
    let (values, positions) = n.top_k(x, k, axis, order)?;
    Ok(vec![values, positions])
}

fn compress(n: &mut Node) -> Outputs {
    let ([x, mask], axis) = (n.operands()?, n.int("axis")?);
    let x = if axis.is_some() { x } else { n.reshape(x, [-1])? };
    one(n.compress(x, mask, axis.unwrap_or(0)))
}

fn unique(n: &mut Node) -> Outputs {
    let ([x], axis, is_sorted) = (n.operands()?, n.int("axis")?, n.flag_or_true("sorted")?);
    let x = if axis.is_some() { x } else { n.reshape(x, [-1])? };
    n.later([x], [], 4, move |g, [x], []| distinct_slices(g, x, axis.unwrap_or(0), is_sorted))
}

/// Results have a place for every slice until their number is known.
fn distinct_slices(g: &mut Composer, x: TensorId, axis: i64, is_sorted: bool) -> Late {
    let size = g.dims(x)[g.axis(x, axis)?];
    let (zeros, ones) = (g.zeros(I64, [size as i64])?, g.ones(I64, [size as i64])?);
    let mut groups = if g.dims(x).contains(&0) { zeros } else { slice_ranks(g, x, axis)? };
    let (numbers, beyond) = (g.iota(I64, size)?, whole_number(g, size));
    let unseen = g.expand(beyond, [size as i64])?;
    let mut firsts = g.scatter_elements(unseen, groups, numbers, 0, Combine::Min)?;
    if !is_sorted {
        let order;
        (firsts, order) = g.sort(firsts, 0, Order::Ascending)?;
        let renumbered = g.scatter_elements(zeros, order, numbers, 0, Combine::Replace)?;
        groups = g.gather(renumbered, groups, 0)?;
    }
    let counts = g.scatter_elements(zeros, groups, ones, 0, Combine::Add)?;
    let is_used = g.min(counts, ones)?;
    let count = g.reduce_sum(is_used, [], ReducedAxes::Keep)?;
    let (firsts, counts) = (g.slice(firsts, [0], count, [], [])?, g.slice(counts, [0], count, [], [])?);
    Ok(vec![g.gather(x, firsts, axis)?, firsts, groups, counts])
}

/// For each slice along `axis`, the number of distinct slices that come before it in dictionary order.
fn slice_ranks(g: &mut Composer, x: TensorId, axis: i64) -> Built {
    let (at, shape) = (g.axis(x, axis)?, g.dims(x));
    let order: Vec<_> = (0..shape.rank() as i64).filter(|&other| other != at as i64).chain([at as i64]).collect();
    let (size, values) = (shape[at], g.detach(x)?);
    let values = g.transpose(values, &order)?;
    let keys = g.reshape(values, [-1, size as i64])?;
    let mut ranks = row_ranks(g, keys)?;
    // Each round makes one key of two neighbouring ones.
    while let rows @ 2.. = g.dims(ranks)[0] as i64 {
        let (even, base) = (g.pad(ranks, [0, 0, rows % 2, 0])?, whole_number(g, size));
        let [major, minor] = [0, 1].map(|start| g.slice(even, [start], [i64::MAX], [0], [2]));
        let major = g.mul(major?, base)?;
        let keys = g.add(major, minor?)?;
        ranks = row_ranks(g, keys)?;
    }
    g.reshaped(ranks, &[size])
}

/// For each element of a matrix, the number of distinct lesser ones in its row. All NaNs count as one value.
fn row_ranks(g: &mut Composer, keys: TensorId) -> Built {
    let (sorted, order) = g.sort(keys, 1, Order::Ascending)?;
    let (before, after) = (g.slice(sorted, [0], [-1], [1], [])?, g.slice(sorted, [1], [i64::MAX], [1], [])?);
    let (changes, is_number) = (differs(g, before, after)?, g.equal(before, before)?);
    let rises = g.and(changes, is_number)?;
    let rises = g.cast(rises, I64)?;
    let rises = g.pad(rises, [0, 1, 0, 0])?;
    let ranks = g.cumsum(rises, 1)?;
    g.scatter_elements(ranks, order, ranks, 1, Combine::Replace)
}

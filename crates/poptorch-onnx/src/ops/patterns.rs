//! Ops that count, repeat, mask or cut.

use poptorch_ir::{Builder as B, Composer, TensorId};
use poptorch_tensor::{DType, Shape, Tensor};

use super::elementwise::binary;
use super::totals::whole_number;
use super::{Built, Outputs, Table, one};
use crate::node::Node;
use crate::tensor::element_type;

pub(super) const OPS: Table = &[
    ("EyeLike", 9, eye_like),
    ("OneHot", 9, one_hot),
    ("Range", 11, range),
    ("Split", 1, split),
    ("Tile", 6, |n| binary(n, B::tile)),
    ("Trilu", 14, trilu),
];

/// The positions along `axis` of `x`, as `i64` and shaped to broadcast along that axis.
pub(super) fn positions_along(g: &mut Composer, x: TensorId, axis: usize) -> Built {
    let shape = g.dims(x);
    let numbers = g.iota(DType::I64, shape[axis])?;
    g.reshaped(numbers, &Shape::from(vec![1; shape.rank()]).with(axis, shape[axis]))
}

fn eye_like(n: &mut Node) -> Outputs {
    let ([x], diagonal) = (n.operands()?, n.int("k")?.unwrap_or(0));
    let dtype = n.int("dtype")?.map(|code| element_type(code, n.proto.title())).transpose()?;
    n.later([x], [], 1, move |g, [x], []| {
        let [_, _] = g.dims_of("its operand", x)?;
        let (rows, columns) = (positions_along(g, x, 0)?, positions_along(g, x, 1)?);
        let (offsets, diagonal) = (g.sub(columns, rows)?, g.constant(Tensor::scalar(DType::I64, diagonal)));
        let (marks, dtype) = (g.equal(offsets, diagonal)?, dtype.unwrap_or(g.dtype(x)));
        Ok(vec![g.cast(marks, dtype)?])
    })
}

fn one_hot(n: &mut Node) -> Outputs {
    let (operands, axis, counts_from_the_end) = (n.operands()?, n.int("axis")?.unwrap_or(-1), n.opset >= 11);
    n.later(operands, [], 1, move |g, [indices, depth, values], []| {
        if *g.dims(values) != [2] || g.dims(depth).elements() != 1 {
            return Err(g.refuse("it needs one depth, and a vector of two values: that for off, then that for on"));
        }
        let (mut indices, depth) = (g.cast(indices, DType::I64)?, g.cast(depth, DType::I64)?);
        let (depth, zero, one) = (g.reshaped(depth, &[])?, whole_number(g, 0), whole_number(g, 1));
        if counts_from_the_end {
            let (is_negative, moved) = (g.less(indices, zero)?, g.add(indices, depth)?);
            indices = g.select(is_negative, moved, indices)?;
        }
        let marks = g.one_hot(indices, depth)?;
        let last = g.dims(indices).rank() as i64;
        let mut order: Vec<_> = (0..last).collect();
        order.insert(g.axis(marks, axis)?, last);
        let (marks, off, on) = (g.transpose(marks, &order)?, g.gather(values, zero, 0)?, g.gather(values, one, 0)?);
        Ok(vec![g.select(marks, on, off)?])
    })
}

fn range(n: &mut Node) -> Outputs {
    let operands = n.operands()?;
    let stash = if n.opset < 27 { None } else { n.int("stash_type")? };
    // It applies only to 16-bit floats, for which the builder counts in `f32`.
    if stash.map(|code| element_type(code, n.proto.title())).transpose()?.is_none_or(|dtype| dtype == DType::F32) {
        return one(n.range(operands[0], operands[1], operands[2]));
    }
    n.later(operands, [], 1, |g, [start, limit, delta], []| match g.dtype(start) {
        DType::F16 | DType::BF16 => Err(g.refuse("a range of 16-bit floats is counted in f32; set `stash_type` to 1")),
        _ => Ok(vec![g.range(start, limit, delta)?]),
    })
}

fn split(n: &mut Node) -> Outputs {
    let ([whole], axis, count) = (n.operands()?, n.int("axis")?.unwrap_or(0), n.proto.output.len());
    let (given, may_be_uneven) = (n.list("split", 1, 13)?, n.opset >= 18);
    if may_be_uneven && n.int("num_outputs")?.is_some_and(|stated| stated != count as i64) {
        return Err(n.invalid("has a `num_outputs` that is not its number of outputs"));
    }
    n.later([whole], [given], count, move |g, [whole], [given]| {
        let length = g.dims(whole)[g.axis(whole, axis)?];
        let sizes = match given {
            Some(sizes) => g.known_ints("sizes", sizes)?,
            None => vec![length.div_ceil(count) as i64; count],
        };
        let total = sizes.iter().try_fold(0_usize, |total, &size| total.checked_add(size.try_into().ok()?));
        if sizes.len() != count || (total != Some(length) && (given.is_some() || !may_be_uneven)) {
            return Err(
                g.refuse(format!("an axis of size {length} cannot be cut into {count} parts of sizes {sizes:?}"))
            );
        }
        let ends = sizes.iter().scan(0, |end, size| Some((std::mem::replace(end, *end + size), *end)));
        ends.map(|(start, end)| g.slice(whole, [start], [end], [axis], [])).collect()
    })
}

fn trilu(n: &mut Node) -> Outputs {
    let ([x], diagonal) = (n.operands()?, n.optional(1).map_or_else(|| n.vector(&[0]), Ok)?);
    one(if n.flag_or_true("upper")? { n.triu(x, diagonal) } else { n.tril(x, diagonal) })
}

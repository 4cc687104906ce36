//! Gemm, Einsum and GroupedMatMul.

use poptorch_ir::{Combine, Composer, Gemm, ReducedAxes, TensorId};
use poptorch_tensor::DType;

use super::{Built, Outputs, Table, one};
use crate::node::Node;
use crate::proto::AttributeKind;

pub(super) const OPS: Table = &[("Einsum", 12, einsum), ("Gemm", 1, gemm), ("GroupedMatMul", 29, grouped_matmul)];

fn einsum(n: &mut Node) -> Outputs {
    let (operands, equation) = (n.all_operands()?, n.attribute("equation", AttributeKind::String)?);
    let equation = String::from_utf8_lossy(n.given("equation", equation)?.s());
    one(n.einsum(&equation, &operands))
}

pub(super) fn gemm(n: &mut Node) -> Outputs {
    let ([a, b], c) = (n.operands()?, n.optional(2));
    let (alpha, beta) = (n.float("alpha")?.unwrap_or(1.0), n.float("beta")?.unwrap_or(1.0));
    let (turns_a, turns_b, mut gemm) =
        (n.is_nonzero("transA")?, n.is_nonzero("transB")?, Gemm::default().alpha(alpha).beta(beta));
    if turns_b {
        gemm = gemm.transpose_b();
    }
    if n.opset < 29 || n.known_shape(a).is_some_and(|shape| shape.len() == 2) {
        return one(n.gemm(a, b, c, if turns_a { gemm.transpose_a() } else { gemm }));
    }
    // Since opset 29 the first factor may have any rank.
    n.later([a, b], [c.filter(|_| beta != 0.0)], 1, move |g, [a, b], [mut c]| {
        let a = if turns_a { flipped(g, a)? } else { a };
        let (dims, columns) = (g.dims(a), g.dims_of::<2>("the second factor", b)?[usize::from(!turns_b)]);
        let (&depth, outer) = dims.split_last().ok_or_else(|| g.refuse("its first factor must not be a scalar"))?;
        let (rows, result) = (outer.iter().product(), [outer, &[columns]].concat());
        if let Some(addend) = c.filter(|&c| g.dims(c).rank() > 1) {
            if g.dims(addend).broadcast(&result).is_none_or(|both| *both != *result) {
                return Err(g.refuse(format!("its addend must broadcast to {result:?}")));
            }
            let wide = g.expand(addend, &signed(&result)[..])?;
            c = Some(g.reshaped(wide, &[rows, columns])?);
        }
        let a = g.reshaped(a, &[rows, depth])?;
        let product = g.gemm(a, b, c, gemm.clone())?;
        Ok(vec![g.reshaped(product, &result)?])
    })
}

pub(super) fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect()
}

/// `x` with its last two axes swapped, if it has two.
pub(super) fn flipped(g: &mut Composer, x: TensorId) -> Built {
    let rank = g.dims(x).rank() as i64;
    if rank < 2 { Ok(x) } else { g.transpose(x, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>()) }
}

fn grouped_matmul(n: &mut Node) -> Outputs {
    let (operands, bias, is_turned) = (n.operands()?, n.optional(3), n.is_nonzero("transB")?);
    n.later(operands, [bias], 1, move |g, [x, weights, indices], [bias]| {
        let (dtype, [tokens, depth]) = (g.dtype(x), g.dims_of("the input", x)?);
        let ([groups, first, second], [rows, choices]) =
            (g.dims_of("the weights", weights)?, g.dims_of("the indices", indices)?);
        let (width, count) = (if is_turned { first } else { second }, tokens * choices);
        if rows != tokens || bias.is_some_and(|bias| *g.dims(bias) != [groups, width]) {
            return Err(g.refuse(format!("it needs indices for {tokens} rows, and any bias as [{groups}, {width}]")));
        }
        // Looked up, so that an index out of range stops the step.
        let (every, indices) = (g.iota(DType::I64, groups)?, g.reshaped(indices, &[count])?);
        let (chosen, x) = (g.gather(every, indices, 0)?, g.widened(x)?);
        let x = g.reshaped(x, &[tokens, 1, depth])?;
        let x = g.expand(x, [1, choices as i64, 1])?;
        let x = g.reshaped(x, &[count, depth])?;
        let tiles = Tiles::of(g, chosen, groups)?;
        let blank = g.dtype(x);
        let blank = g.zeros(blank, &signed(&[tiles.count * tiles.height, depth])[..])?;
        let (packed, factors) =
            (g.scatter(blank, tiles.slots, x, 0, Combine::Add)?, g.gather(weights, tiles.groups, 0)?);
        let (packed, factors) = (g.reshaped(packed, &[tiles.count, tiles.height, depth])?, g.widened(factors)?);
        let factors = if is_turned { flipped(g, factors)? } else { factors };
        let products = g.matmul(packed, factors)?;
        let products = g.reshaped(products, &[tiles.count * tiles.height, width])?;
        let mut y = g.gather(products, tiles.slots, 0)?;
        if let Some(bias) = bias {
            let bias = g.gather(bias, chosen, 0)?;
            let bias = g.widened(bias)?;
            y = g.add(y, bias)?;
        }
        let y = g.cast(y, dtype)?;
        Ok(vec![g.reshaped(y, &[tokens, choices, width])?])
    })
}

/// Rows sorted into tiles that each serve one group. However they are shared out, twice as many tiles as groups are
/// enough, so the shapes are fixed and at most about half of the work is on padding.
struct Tiles {
    count: usize,
    height: usize,
    /// The group of each tile.
    groups: TensorId,
    /// Each row's place among those of all the tiles.
    slots: TensorId,
}

impl Tiles {
    fn of(g: &mut Composer, chosen: TensorId, groups: usize) -> Result<Self, poptorch_ir::GraphError> {
        let rows = g.dims(chosen)[0];
        if rows <= 2 * groups || groups == 0 {
            return Ok(Self { count: rows, height: 1, groups: chosen, slots: g.iota(DType::I64, rows)? });
        }
        let (count, height) = (2 * groups, rows.div_ceil(groups));
        let [unit, spare, tall] = [1, height - 1, height].map(|number| g.number(number as f64, chosen));
        let is_in = g.one_hot(chosen, [groups as i64])?;
        let is_in = g.cast(is_in, DType::I64)?;
        let (so_far, members) = (g.cumsum(is_in, 0)?, g.reduce_sum(is_in, [0], ReducedAxes::Drop)?);
        let rounded_up = g.add(members, spare)?;
        let tiles = g.div(rounded_up, tall)?;
        let ends = g.cumsum(tiles, 0)?;
        let starts = g.sub(ends, tiles)?;
        let (starts, places) = (g.mul(starts, tall)?, g.sub(so_far, unit)?);
        let (places, column) = (g.add(places, starts)?, g.reshaped(chosen, &[rows, 1])?);
        let slots = g.gather_elements(places, column, 1)?;
        let slots = g.reshaped(slots, &[rows])?;
        let (tile, blank) = (g.div(slots, tall)?, g.zeros(DType::I64, [count as i64])?);
        Ok(Self { count, height, groups: g.scatter(blank, tile, chosen, 0, Combine::Replace)?, slots })
    }
}

//! Rotary position embeddings.

use poptorch_ir::{Composer, TensorId};
use poptorch_tensor::DType;

use super::heads::{count, join_heads, nonzero, part, positions, refuse_flags, split_heads};
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs};

/// Which features of a head turn together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pairs {
    Halves,
    Neighbours,
}

impl Pairs {
    pub(super) fn read(n: &mut Node, interleaved: &'static str) -> Result<Self> {
        Ok(if n.flag(interleaved)? { Self::Neighbours } else { Self::Halves })
    }
}

#[derive(Clone, Copy)]
struct Rotary {
    pairs: Pairs,
    heads: Option<usize>,
    turned: Option<usize>,
}

pub(super) fn standard(n: &mut Node) -> Outputs {
    let (operands, ids, rotary) = (n.operands()?, n.optional(3), Rotary::read(n)?);
    n.later(operands, [ids], 1, move |g, [x, cos, sin], [ids]| {
        let [cos, sin] = [cos, sin].map(|table| ids.map_or(Ok(table), |ids| g.gather(table, ids, 0)));
        Ok(vec![rotary.apply(g, x, [cos?, sin?])?])
    })
}

pub(super) fn fused(n: &mut Node) -> Outputs {
    let (operands, rotary) = (n.operands()?, Rotary::read(n)?);
    refuse_flags(n, &["is_packed_batching"])?;
    if nonzero(n, "scale")?.is_some_and(|scale| scale != 1.0) {
        n.refuse("a scale other than 1");
    }
    n.later(operands, [], 1, move |g, [x, mut ids, cos, sin], []| {
        let ([_, half], dims) = (g.dims_of("cos_cache", cos)?, g.dims(x));
        // A single id is that of the first token.
        if let (0 | 1, &[.., length, _]) = (g.dims(ids).rank(), &dims[..]) {
            let (first, steps) = (g.reshaped(ids, &[1, 1])?, positions(g, &[1, length])?);
            ids = g.in_type(first, DType::I64).and_then(|first| g.add(first, steps))?;
        }
        let heads = rotary.heads.or_else(|| dims.last()?.checked_div(2 * half));
        let angles = [g.gather(cos, ids, 0)?, g.gather(sin, ids, 0)?];
        Ok(vec![Rotary { heads, ..rotary }.apply(g, x, angles)?])
    })
}

impl Rotary {
    fn read(n: &mut Node) -> Result<Self> {
        let pairs = Pairs::read(n, "interleaved")?;
        Ok(Self { pairs, heads: count(n, "num_heads")?, turned: count(n, "rotary_embedding_dim")? })
    }

    fn apply(self, g: &mut Composer, x: TensorId, angles: [TensorId; 2]) -> Built {
        let is_packed = g.dims(x).rank() == 3;
        let heads = match (is_packed, self.heads) {
            (true, Some(heads)) => split_heads(g, "the input", x, heads)?,
            (true, None) => return Err(g.refuse("an input of 3 axes needs the attribute `num_heads`")),
            (false, _) => x,
        };
        let [.., width] = g.dims_of::<4>("the input", heads)?;
        let turned = self.turned.unwrap_or(width);
        if g.dims(angles[0]).last().map(|half| 2 * half) != Some(turned) {
            return Err(
                g.refuse(format!("the caches must have an angle for each pair of the {turned} features to turn"))
            );
        }
        let y = rotate(g, heads, angles, self.pairs)?;
        if is_packed { join_heads(g, y) } else { Ok(y) }
    }
}

/// Turns the first features of `x`, `[batch, heads, length, width]`, by the angles whose cosines and sines are given,
/// `[batch, length, pairs]`.
pub(super) fn rotate(g: &mut Composer, x: TensorId, [cos, sin]: [TensorId; 2], pairs: Pairs) -> Built {
    let ([batch, heads, length, width], [.., half]) = (g.dims_of("the input", x)?, g.dims_of::<3>("the angles", cos)?);
    if 2 * half > width || g.dims(cos) != g.dims(sin) {
        return Err(g.refuse(format!("the two caches must be alike, with at most {} angles a token", width / 2)));
    }
    let [cos, sin] = [cos, sin].map(|angles| g.widened(angles).and_then(|angles| g.unsqueeze(angles, [1])));
    let (cos, sin, dtype, wide) = (cos?, sin?, g.dtype(x), g.widened(x)?);
    let (count, axes) = (half as i64, [-1]);
    let (a, b) = match pairs {
        Pairs::Halves => (part(g, wide, -1, 0..half)?, part(g, wide, -1, half..2 * half)?),
        Pairs::Neighbours => (g.slice(wide, [0], [2 * count], axes, [2])?, g.slice(wide, [1], [2 * count], axes, [2])?),
    };
    let [a_cos, b_sin, a_sin, b_cos] = [(a, cos), (b, sin), (a, sin), (b, cos)].map(|(x, factor)| g.mul(x, factor));
    let (a, b) = (g.sub(a_cos?, b_sin?)?, g.add(a_sin?, b_cos?)?);
    let sides = if pairs == Pairs::Halves { [a, b] } else { [g.unsqueeze(a, axes)?, g.unsqueeze(b, axes)?] };
    let turned = g.concat(&sides, -1).and_then(|turned| g.reshaped(turned, &[batch, heads, length, 2 * half]))?;
    let turned = g.in_type(turned, dtype)?;
    if 2 * half == width {
        return Ok(turned);
    }
    let rest = part(g, x, -1, 2 * half..width)?;
    g.concat(&[turned, rest], -1)
}

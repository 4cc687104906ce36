//! Pools that are made of the plain ones.

use poptorch_primitive::{Pooling, Window};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Built, affine, along, positions, signed, total};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, Padding, Pool, ReducedAxes, TensorId};

impl Builder {
    /// Where the first maximum of each window of `pool` lies in `x`, `[batch, channels, positions…]`: an `i64` that
    /// counts through the positions of one channel, in row-major order.
    pub fn max_pool_indices(&mut self, x: TensorId, pool: Pool) -> Result<TensorId, GraphError> {
        self.apply(MaxPoolIndices { pool }, &[x])
    }

    /// The `p`-norm of each window of `pool` over `x`, `[batch, channels, positions…]`. A norm of 0 has no gradient.
    pub fn lp_pool(&mut self, x: TensorId, p: f64, pool: Pool) -> Result<TensorId, GraphError> {
        self.apply(LpPool { p, pool }, &[x])
    }
}

/// The windows of `pool` over `x`, and the shape of its result.
fn geometry(g: &mut Composer, x: TensorId, pool: &Pool) -> Result<(Vec<Window>, Shape), GraphError> {
    let windows = pool.sliding.windows(&g.dims(x), &pool.size).map_err(|problem| g.fail(problem))?;
    let pooled = g.pool(x, Pool { pooling: Pooling::Max, ..pool.clone() })?;
    Ok((windows, g.dims(pooled)))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MaxPoolIndices {
    pool: Pool,
}

impl Composite for MaxPoolIndices {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x] = g.operands()?;
        let (dims, (windows, output)) = (g.dims(x), geometry(g, x, &self.pool)?);
        if output.contains(&0) {
            return Ok(vec![g.zeros(DType::I64, &signed(&output)[..])?]);
        }
        let (count, taps) = (output[2..].iter().product(), self.pool.size.iter().product());
        let tapped = tapped(g, &windows, &dims[2..], &output[2..])?;
        let tapped = g.reshaped(tapped, &[count * taps])?;
        let planes = g.reshaped(x, &[dims[0], dims[1], dims[2..].iter().product()])?;
        let values = g.gather(planes, tapped, 2)?;
        let values = g.reshaped(values, &[dims[0], dims[1], count, taps])?;
        let (winners, numbers) = (g.argmax(values, 3, ReducedAxes::Drop)?, g.iota(DType::I64, count)?);
        let firsts = affine(g, numbers, taps as f64, 0.0)?;
        let winners = g.add(winners, firsts)?;
        let indices = g.gather(tapped, winners, 0)?;
        Ok(vec![g.reshaped(indices, &output)?])
    }
}

/// The position that each tap of each window reads, `[windows…, taps…]`. A tap on padding reads the nearest real tap of
/// its window instead, which changes neither the maximum nor where it first occurs.
fn tapped(g: &mut Composer, windows: &[Window], input: &[usize], output: &[usize]) -> Built {
    let (rank, mut parts) = (windows.len(), Vec::new());
    for (axis, window) in windows.iter().enumerate() {
        let (stride, mut offsets) = (input[axis + 1..].iter().product::<usize>() as i64, Vec::new());
        g.check_table(&[output[axis], window.size])?;
        for at in 0..output[axis] {
            let all = (0..window.size).map(|tap| window.position(at, tap));
            let real = all.clone().filter(|position| (0..input[axis] as isize).contains(position));
            let (Some(first), Some(last)) = (real.clone().min(), real.max()) else {
                return Err(g.refuse("a window lies wholly on padding, so its maximum has no index; pad less"));
            };
            offsets.extend(all.map(|position| position.clamp(first, last) as i64 * stride));
        }
        let dims = [along(rank, axis, output[axis]), along(rank, axis, window.size)].concat();
        parts.push(positions(g, &dims, &offsets)?);
    }
    if parts.is_empty() { positions(g, &[], &[0]) } else { total(g, &parts) }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LpPool {
    p: f64,
    pool: Pool,
}

impl Composite for LpPool {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x] = g.operands()?;
        if !(self.p > 0.0 && self.p.is_finite()) {
            return Err(g.refuse(format!("p is {}, and must be finite and above 0", self.p)));
        }
        let (dims, (windows, output)) = (g.dims(x), geometry(g, x, &self.pool)?);
        // With a last window's overhang as padding, every mean has the same divisor.
        let padding = (2..).zip(&windows).map(|(axis, window)| {
            let end = output[axis].saturating_sub(1) * window.stride + window.span();
            (window.padding.0, end.saturating_sub(window.padding.0 + dims[axis]))
        });
        let average = Pool { sliding: self.pool.sliding.clone(), ..Pool::average(&self.pool.size) };
        let wide = g.widened_float(x)?;
        let sizes = g.abs(wide)?;
        let powers = power(g, sizes, self.p)?;
        let means = g.pool(powers, average.padding(Padding::Explicit(padding.collect())))?;
        let sums = affine(g, means, self.pool.size.iter().map(|&size| size as f64).product(), 0.0)?;
        let norms = power(g, sums, self.p.recip())?;
        Ok(vec![g.in_type_of(norms, x)?])
    }
}

/// A power of `x`, which is not negative. At 0 its gradient is 0, even for a root.
fn power(g: &mut Composer, x: TensorId, exponent: f64) -> Built {
    let [zero, one, power] = [0.0, 1.0, exponent].map(|value| g.number(value, x));
    if exponent >= 1.0 {
        return g.pow(x, power);
    }
    let is_zero = g.equal(x, zero)?;
    let base = g.select(is_zero, one, x)?;
    let root = g.pow(base, power)?;
    g.select(is_zero, zero, root)
}

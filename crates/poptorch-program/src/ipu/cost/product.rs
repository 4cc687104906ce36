//! Products on the matrix unit and on the vector unit, and the sums of their partial results.

use poptorch_primitive::{BinaryOp, Primitive, Product, Region};
use poptorch_tensor::DType;

use super::elementwise::{CAST_SLOTS, Lanes};
use crate::ipu::{Blocks, IpuTarget, IpuVersion, Method};

/// The slots in which a worker turns to another line of a convolution's field.
const LINE_SLOTS: f64 = 10.0;

/// The types that decide how fast a product runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ProductTypes {
    /// The types in which the two factors are kept.
    pub factors: [DType; 2],
    /// The type of the running sums.
    pub partials: DType,
}

impl ProductTypes {
    /// Factors kept as `factors`, with running sums in `partials` if they ask for a narrower type than usual.
    pub fn new(factors: [DType; 2], partials: Option<DType>) -> Self {
        let usual = if factors[0].is_float() && factors[0] != DType::F64 { DType::F32 } else { factors[0] };
        Self { factors, partials: partials.unwrap_or(usual) }
    }

    /// The terms that one pass of the matrix unit sums and the results that it gives, if it takes these types.
    ///
    /// It takes `f16` and `f32`. Any `bf16` is widened to `f32`; `f64` and integers are left to the vector unit.
    pub fn grains(&self, target: &IpuTarget) -> Option<(usize, usize)> {
        let units = if target.version == IpuVersion::Ipu1 { 8 } else { 16 };
        match self.lanes() {
            Lanes::Half if self.partials == DType::F16 => Some((16, units)),
            Lanes::Half => Some((16, 8)),
            Lanes::Single => Some((8, units)),
            Lanes::Double | Lanes::Integer(_) => None,
        }
    }

    fn lanes(&self) -> Lanes {
        match Lanes::of(self.factors[0]) {
            Lanes::Half | Lanes::Single => Lanes::of_floats(self.factors),
            other => other,
        }
    }
}

/// One vertex's share of a product, as `groups` matrix products of `[rows, depth * taps]` by `[depth * taps, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ProductBlock {
    /// The products that share nothing.
    pub groups: usize,
    /// The results that differ in the left factor: a convolution's batch and positions.
    pub rows: usize,
    /// The results that differ in the right factor: a convolution's filters.
    pub columns: usize,
    /// The terms of each sum that lie side by side: a convolution's channels.
    pub depth: usize,
    /// The places from which such terms are taken.
    pub taps: usize,
    /// The unbroken runs in which the rows lie.
    pub lines: usize,
}

impl ProductBlock {
    /// A plain matrix product.
    pub fn new(rows: usize, depth: usize, columns: usize) -> Self {
        Self { groups: 1, rows, columns, depth, taps: 1, lines: 1 }
    }

    /// The share that `block` is of `blocks`, if that is a contraction.
    pub(super) fn of(blocks: &Blocks, block: &Region) -> Option<Self> {
        let computation = &blocks.computation;
        let Primitive::Contraction(contraction) = computation.primitive() else { return None };
        let (left, right) = (&computation.inputs()[0].shape, &computation.inputs()[1].shape);
        let (size, rank) = (block.shape(), left.rank());
        let count = |sizes: &[usize]| sizes.iter().fold(1_usize, |total, &size| total.saturating_mul(size));
        let in_groups = |axis: usize, each: usize| {
            let groups = (block[axis].end.div_ceil(each.max(1)) - block[axis].start / each.max(1)).max(1);
            (groups, size[axis].div_ceil(groups))
        };
        let (conv, (groups, columns), depth) = match &contraction.product {
            Product::Conv(conv) => (conv, in_groups(1, right[0] / conv.groups), right[1]),
            Product::ConvInputGrad(conv, _) => (conv, in_groups(1, right[1]), right[0] / conv.groups),
            Product::ConvFilterGrad(conv) => {
                let (groups, columns) = in_groups(0, right[1] / conv.groups);
                return Some(Self { groups, ..Self::new(count(&size[1..rank]), count(&size[rank..]), columns) });
            }
            _ => {
                let mut product = Self::new(size[rank - 2], size[rank], size[rank - 1]);
                for axis in 0..rank - 2 {
                    // A batch axis that one factor lacks is more of the other.
                    let extent = match [0, 1].map(|factor| blocks.operands[factor].layout.strides()[axis]) {
                        [_, 0] => &mut product.rows,
                        [0, _] => &mut product.columns,
                        _ => &mut product.groups,
                    };
                    *extent = extent.saturating_mul(size[axis]);
                }
                return Some(product);
            }
        };
        let rows = size[0].saturating_mul(count(&size[2..]));
        let mut taps: usize = conv.windows.iter().map(|window| window.size).product();
        let lines = if taps == 1 { 1 } else { rows / size[rank - 1].max(1) };
        if matches!(contraction.product, Product::ConvInputGrad(..)) {
            // A stride leaves each position under only some of the taps.
            taps = conv.windows.iter().map(|window| window.size.div_ceil(window.stride)).product();
        }
        Some(Self { groups, rows, columns, depth, taps, lines })
    }

    /// The time of its vertex. A method that cannot take the types is charged as [`Method::Vector`].
    pub fn cycles(&self, target: &IpuTarget, types: ProductTypes, method: Method) -> u64 {
        let (groups, terms) = (self.groups as f64, self.depth as f64 * self.taps as f64);
        let lanes = types.lanes();
        let product = match (method, types.grains(target)) {
            (Method::Amp, Some(grains)) => self.on_matrix_unit(target, lanes, grains),
            (Method::AmpSwapped, Some(grains)) => {
                Self { rows: self.columns, columns: self.rows, lines: 1, ..*self }.on_matrix_unit(target, lanes, grains)
            }
            _ => self.on_vector_unit(target, lanes),
        };
        let is_widened = |dtype: DType| lanes == Lanes::Single && dtype != DType::F32;
        let factors = types.factors.into_iter().zip([self.rows, self.columns]);
        let widened: usize = factors.filter(|&(dtype, _)| is_widened(dtype)).map(|(_, count)| count).sum();
        (product + CAST_SLOTS * groups * terms * widened as f64) as u64
    }

    /// Each pass loads a grain of the right factor into the unit, then streams all the rows through it.
    fn on_matrix_unit(&self, target: &IpuTarget, lanes: Lanes, (terms, units): (usize, usize)) -> f64 {
        let workers = target.workers as f64;
        let (groups, across) = (self.groups as f64, self.columns.div_ceil(units) as f64);
        let share = self.rows.div_ceil(target.workers).max(3) as f64;
        let load = 25.0 + (32 * units / 8) as f64;
        let run = |passes: usize, lines: usize| {
            let (passes, turns) =
                (passes.max(1) as f64, LINE_SLOTS * (lines.max(1).div_ceil(target.workers) - 1) as f64);
            if lanes == Lanes::Half {
                let pass = load + workers * (19.0 + turns + 4.0 * share);
                83.0 + groups * (33.0 * passes - 6.0 * across + passes * across * pass)
            } else {
                let zeroing = workers * across * (2.0 + (units / 2) as f64 * share);
                let pass = load + workers * (22.0 + turns + 8.0 * share);
                59.0 + groups * (15.0 * passes + zeroing + passes * across * pass)
            }
        };
        // Too few channels to fill a pass are better copied out tap by tap, so that the taps fill it.
        let folded = self.depth.saturating_mul(self.taps);
        let folding = groups * self.rows as f64 * folded as f64 * lanes.accumulate() * 2.0;
        let sliding = run(self.taps.saturating_mul(self.depth.div_ceil(terms)), self.lines);
        sliding.min(folding + run(folded.div_ceil(terms), 1))
    }

    /// Dot products along the depth, or multiply-accumulates along the results where the depth is short.
    fn on_vector_unit(&self, target: &IpuTarget, lanes: Lanes) -> f64 {
        let workers = target.workers as f64;
        let results = (self.groups as f64 * self.rows as f64 * self.columns as f64 / workers).ceil();
        let (depth, taps) = (self.depth as f64, self.taps as f64);
        let term = match lanes {
            Lanes::Half | Lanes::Single => 2.0 * lanes.accumulate(),
            _ => lanes.binary(BinaryOp::Mul) + lanes.accumulate(),
        };
        let dots = results * (8.0 + taps * (4.0 + (depth * term).ceil()));
        let sweeps = depth * taps * (LINE_SLOTS + (results * term).ceil());
        60.0 + workers * (30.0 + dots.min(sweeps))
    }
}

/// A vertex that gives `results` sums, each of `depth` values of type `partials` that lie a result apart.
pub fn sum_cycles(target: &IpuTarget, partials: DType, results: usize, depth: usize) -> u64 {
    let lanes = Lanes::of(partials);
    let width = if lanes == Lanes::Half { 8 } else { 4 };
    let (trips, slots) = (results.div_ceil(target.workers * width) as f64, lanes.accumulate() * width as f64);
    (33.0 + target.workers as f64 * (20.0 + (slots * depth as f64 + 9.0) * trips)) as u64
}

//! Resizing, one axis at a time: a few gathers and their weighted sum.

mod taps;

use poptorch_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use self::taps::{Line, Taps};
use super::{Built, TABLE_LIMIT, along, clamped, numbers, positions, signed, total};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, Ints, ReducedAxes, TensorId};

/// With more taps than this, one gather and a reduction replace a gather for each.
const UNROLLED_TAPS: usize = 4;

impl Builder {
    /// `x` with its last axes stretched or shrunk to `sizes`. Interpolated integers are rounded to the nearest.
    ///
    /// ```
    /// # use poptorch_ir::{Alignment, Builder, Interpolation, Resize};
    /// # use poptorch_tensor::Tensor;
    /// let mut g = Builder::new();
    /// let x = g.constant(Tensor::new([2], &[0.0_f32, 4.0])?);
    /// let y = g.resize(x, [5], Resize::new(Interpolation::Linear).alignment(Alignment::Corners))?;
    /// g.output("y", y)?;
    /// assert_eq!(g.finish().evaluate(&[])?.outputs[0].1.values::<f32>()?, [0.0, 1.0, 2.0, 3.0, 4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn resize(&mut self, x: TensorId, sizes: impl Into<Ints>, resize: Resize) -> Result<TensorId, GraphError> {
        let sizes = self.ints(sizes)?;
        self.apply(resize, &[x, sizes])
    }
}

/// How a value between elements is made from them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Interpolation {
    /// It is one of them.
    Nearest(Nearest),
    /// From two along each axis.
    Linear,
    /// From four along each axis, by Keys's kernel with this coefficient. PyTorch's is -0.75, and Pillow's -0.5.
    Cubic(f64),
}

/// Which element stands for a position between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Nearest {
    /// The one before.
    Floor,
    /// The one after.
    Ceil,
    /// The nearer one, and on a tie the one before.
    HalfDown,
    /// The nearer one, and on a tie the one after.
    HalfUp,
    /// The nearer one, and on a tie the even one.
    HalfEven,
}

/// Where in the input element `i` of a resized axis lies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Alignment {
    /// At `(i + 0.5) / scale - 0.5`.
    HalfPixel,
    /// The same, but a lone element lies at 0.
    HalfPixelOrFirst,
    /// The same, shifted so that the centres meet even if the scale gives no whole size.
    HalfPixelCentred,
    /// At `(i + 0.5) / scale`.
    HalfPixelUnshifted,
    /// At `i / scale`.
    Origin,
    /// The first and last elements lie on the input's.
    Corners,
    /// The first and last elements lie at given fractions of the way from the input's first to its last.
    Crop {
        /// The two fractions for each resized axis.
        bounds: Vec<(f64, f64)>,
        /// The value of an element that lies outside the input.
        outside: f64,
    },
}

/// The settings of [`Builder::resize`]. By default pixels' centres are aligned, and the edge is repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    interpolation: Interpolation,
    alignment: Alignment,
    scales: Option<Vec<f64>>,
    antialias: bool,
    exclude_outside: bool,
}

impl Resize {
    /// A resize by `interpolation`.
    pub fn new(interpolation: Interpolation) -> Self {
        Self { interpolation, alignment: Alignment::HalfPixel, scales: None, antialias: false, exclude_outside: false }
    }

    /// Where the new elements lie among the old.
    pub fn alignment(self, alignment: Alignment) -> Self {
        Self { alignment, ..self }
    }

    /// The scale of each resized axis, where that is not the new size over the old.
    pub fn scales(self, scales: &[f64]) -> Self {
        Self { scales: Some(scales.to_vec()), ..self }
    }

    /// Widens a linear or cubic kernel along an axis that shrinks, so that every element counts.
    pub fn antialias(self) -> Self {
        Self { antialias: true, ..self }
    }

    /// Leaves out the taps beyond the edge, and scales the others' weights to a sum of 1.
    pub fn exclude_outside(self) -> Self {
        Self { exclude_outside: true, ..self }
    }

    /// The axes of `x` that change, in the order in which that is cheapest.
    fn lines(&self, g: &Composer, x: TensorId, sizes: &[i64]) -> Result<Vec<Line>, GraphError> {
        let dims = g.dims(x);
        let bounds = if let Alignment::Crop { bounds, .. } = &self.alignment { Some(bounds) } else { None };
        let counts = [self.scales.as_ref().map(Vec::len), bounds.map(Vec::len)];
        if sizes.len() > dims.rank() || counts.into_iter().flatten().any(|count| count != sizes.len()) {
            return Err(g.refuse(format!("the sizes {sizes:?} need an axis each, and as many scales and bounds")));
        }
        let mut lines = Vec::new();
        for (at, axis) in (dims.rank() - sizes.len()..dims.rank()).enumerate() {
            let from = dims[axis];
            let to = usize::try_from(sizes[at]).ok().filter(|&to| to <= TABLE_LIMIT && (to == 0 || from > 0));
            let to = to.ok_or_else(|| g.refuse(format!("{from} elements cannot be resized to {}", sizes[at])))?;
            let scale = self.scales.as_ref().map_or(to as f64 / from as f64, |scales| scales[at]);
            if to > 0 && !(scale.is_finite() && scale * TABLE_LIMIT as f64 >= to as f64) {
                return Err(g.refuse(format!("the scale {scale} cannot give {to} elements; give one above 0")));
            }
            let bounds = bounds.map_or((0.0, 1.0), |bounds| bounds[at]);
            if !(bounds.0.is_finite() && bounds.1.is_finite()) {
                return Err(g.refuse(format!("the bounds {bounds:?} must be finite")));
            }
            if to != from || (to > 0 && (scale != 1.0 || bounds != (0.0, 1.0))) {
                let line = Line { axis, from, to, scale, bounds };
                g.check_table(&[to, if to > 0 { line.tap_count(self) } else { 0 }])?;
                lines.push(line);
            }
        }
        // An inner axis is gathered in short runs, so its turn comes when the tensor is smallest.
        lines.sort_by_key(|line| if line.to < line.from { (0, line.axis) } else { (1, dims.rank() - line.axis) });
        Ok(lines)
    }

    fn pick(&self, g: &mut Composer, mut x: TensorId, lines: &[Line], nearest: Nearest) -> Built {
        let mut repeats = vec![1; g.dims(x).rank()];
        for line in lines {
            let (picks, times) = (line.nearest(&self.alignment, nearest), line.to / line.from);
            if line.to == times * line.from && (0..).zip(&picks).all(|(at, &pick)| pick == at / times as i64) {
                repeats[line.axis] = times;
            } else {
                let picks = positions(g, &[line.to], &picks)?;
                x = g.gather(x, picks, line.axis as i64)?;
            }
        }
        repeated(g, x, &repeats)
    }

    fn interpolate(&self, g: &mut Composer, x: TensorId, lines: &[Line]) -> Built {
        let dtype = g.dtype(x);
        let mut y = match dtype.is_integer() {
            true => g.cast(x, if dtype.size() < 4 { DType::F32 } else { DType::F64 })?,
            false => g.widened_float(x)?,
        };
        for line in lines {
            y = weighted(g, y, line, &line.taps(self))?;
        }
        if dtype.is_integer() {
            let ((low, high), whole) = (dtype.range(), g.round(y)?);
            y = clamped(g, whole, low.to_f64(), high.to_f64())?;
        }
        g.in_type_of(y, x)
    }
}

impl Composite for Resize {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, sizes] = g.operands()?;
        let sizes = g.known_ints("sizes", sizes)?;
        let lines = self.lines(g, x, &sizes)?;
        let shape = lines.iter().fold(g.dims(x), |shape, line| shape.with(line.axis, line.to));
        let dtype = g.dtype(x);
        let mut y = match self.interpolation {
            _ if lines.is_empty() => x,
            _ if shape.contains(&0) => g.zeros(dtype, &signed(&shape)[..])?,
            Interpolation::Nearest(nearest) => self.pick(g, x, &lines, nearest)?,
            _ => self.interpolate(g, x, &lines)?,
        };
        let Alignment::Crop { outside, .. } = self.alignment else { return Ok(vec![y]) };
        for line in &lines {
            let inside = line.inside(&self.alignment);
            if inside.contains(&false) {
                let inside = g.constant(Tensor::from_bools(along(shape.rank(), line.axis, line.to), &inside)?);
                let outside = g.number(outside, y);
                y = g.select(inside, y, outside)?;
            }
        }
        Ok(vec![y])
    }
}

/// `x` with each element so many times along each axis.
fn repeated(g: &mut Composer, x: TensorId, repeats: &[usize]) -> Built {
    let (mut spaced, mut spread, mut merged) = (Vec::new(), Vec::new(), Vec::new());
    for (&size, &times) in g.dims(x).iter().zip(repeats) {
        let axes = if times == 1 { 1 } else { 2 };
        spaced.extend(&[size, 1][..axes]);
        spread.extend(&[size, times][..axes]);
        merged.push(size * times);
    }
    let x = g.reshaped(x, &spaced)?;
    let x = g.expand(x, &signed(&spread)[..])?;
    g.reshaped(x, &merged)
}

fn weighted(g: &mut Composer, x: TensorId, line: &Line, taps: &Taps) -> Built {
    let (axis, dims) = (line.axis as i64, along(g.dims(x).rank(), line.axis, line.to));
    let count = taps.weights.len() / line.to;
    if count > UNROLLED_TAPS {
        let picks = positions(g, &[count, line.to], &taps.positions)?;
        let weights = numbers(g, &[&[count], &dims[line.axis..]].concat(), &taps.weights, x)?;
        let values = g.gather(x, picks, axis)?;
        let terms = g.mul(values, weights)?;
        return g.reduce_sum(terms, [axis], ReducedAxes::Drop);
    }
    let mut terms = Vec::new();
    for (picks, weights) in taps.positions.chunks(line.to).zip(taps.weights.chunks(line.to)) {
        let (picks, weights) = (positions(g, &[line.to], picks)?, numbers(g, &dims, weights, x)?);
        let values = g.gather(x, picks, axis)?;
        terms.push(g.mul(values, weights)?);
    }
    total(g, &terms)
}

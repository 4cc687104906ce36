//! Sampling an image at positions that the graph computes.

use poptorch_tensor::DType;
use serde::{Deserialize, Serialize};

use super::{Border, Built, Interpolation, Nearest, affine, clamped, signed, total};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, TensorId};

/// A cubic sample of this many axes takes 256 gathers.
const MOST_AXES: usize = 4;

impl Builder {
    /// The values of `x`, `[batch, channels, positions…]`, at the points of `grid`, `[batch, points…, coordinates]`,
    /// as `[batch, channels, points…]`. A point's first coordinate is along the last axis of `x`.
    pub fn grid_sample(&mut self, x: TensorId, grid: TensorId, sample: GridSample) -> Result<TensorId, GraphError> {
        self.apply(sample, &[x, grid])
    }
}

/// The settings of [`Builder::grid_sample`]. By default -1 and 1 are the image's outer edges, and zeros lie beyond.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GridSample {
    interpolation: Interpolation,
    border: Option<Border>,
    units: Units,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Units {
    Edges,
    Corners,
    Pixels,
}

/// An `i64` position for each point, and its weight unless that is 1.
type Tap = (TensorId, Option<TensorId>);

impl GridSample {
    /// Sampling by `interpolation`.
    pub fn new(interpolation: Interpolation) -> Self {
        Self { interpolation, border: None, units: Units::Edges }
    }

    /// What lies beyond the image in place of zeros. It is mirrored or wrapped at -1 and 1.
    pub fn border(self, border: Border) -> Self {
        Self { border: Some(border), ..self }
    }

    /// Puts -1 and 1 at the centres of the first and last pixels.
    pub fn align_corners(self) -> Self {
        Self { units: Units::Corners, ..self }
    }

    /// Takes coordinates in pixels, with 0 at the centre of the first.
    pub fn in_pixels(self) -> Self {
        Self { units: Units::Pixels, ..self }
    }

    /// The taps along an axis of `size`. With no border they count from a zero that is put before it.
    fn taps(&self, g: &mut Composer, coordinate: TensorId, size: usize) -> Result<Vec<Tap>, GraphError> {
        let last = size as f64 - 1.0;
        let mut at = coordinate;
        if self.units != Units::Pixels {
            let from_start = affine(g, coordinate, 1.0, 1.0)?;
            let (length, start) = if self.units == Units::Edges { (size as f64, -0.5) } else { (last, 0.0) };
            at = affine(g, from_start, length / 2.0, start)?;
        }
        at = match (self.border, self.interpolation) {
            // No tap reaches the image from further out, and an infinity would have no fraction.
            (None, _) | (Some(Border::Edge), Interpolation::Cubic(_)) => clamped(g, at, -3.0, last + 3.0)?,
            (_, Interpolation::Cubic(_)) | (Some(Border::Wrap), _) => at,
            _ => self.folded(g, at, size)?,
        };
        let mut taps = Vec::new();
        for (position, weight) in neighbours(g, at, self.interpolation)? {
            let (position, highest) = match self.border {
                None => (affine(g, position, 1.0, 1.0)?, last + 2.0),
                Some(_) => (self.folded(g, position, size)?, last),
            };
            // Clamping the integer also keeps a NaN in range.
            let position = g.cast(position, DType::I64)?;
            taps.push((clamped(g, position, 0.0, highest)?, weight));
        }
        Ok(taps)
    }

    /// The place in the image that holds what lies `at` a place beyond it.
    fn folded(&self, g: &mut Composer, mut at: TensorId, size: usize) -> Built {
        let (start, length) = if self.units == Units::Corners { (0.0, size as f64 - 1.0) } else { (-0.5, size as f64) };
        if length > 0.0 && self.border != Some(Border::Edge) {
            let is_mirrored = self.border == Some(Border::Reflect);
            let (period, from_start) = (if is_mirrored { 2.0 * length } else { length }, affine(g, at, 1.0, -start)?);
            let period = g.number(period, at);
            let turns = g.div(from_start, period)?;
            let turns = g.floor(turns)?;
            let passed = g.mul(turns, period)?;
            at = g.sub(at, passed)?;
            if is_mirrored {
                // A place inside is left as it is: rounded onto a pixel, it would get the next cell's gradient.
                let end = g.number(start + length, at);
                let (is_beyond, mirrored) = (g.less(end, at)?, affine(g, at, -1.0, 2.0 * (start + length))?);
                at = g.select(is_beyond, mirrored, at)?;
            }
        }
        clamped(g, at, 0.0, size as f64 - 1.0)
    }
}

impl Composite for GridSample {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, grid] = g.operands()?;
        let (dims, points) = (g.dims(x), g.dims(grid));
        let axes = dims.rank().saturating_sub(2);
        let (&[batch, ref points @ .., coordinates], 1..=MOST_AXES) = (&points[..], axes) else {
            return Err(g.refuse(format!("it needs an image of 1 to {MOST_AXES} spatial axes, and a grid of points")));
        };
        if batch != dims[0] || coordinates != axes || dims[2..].contains(&0) {
            let shape = format!("[{}, points…, {axes}]", dims[0]);
            return Err(g.refuse(format!("the grid must have the shape {shape}, and the image must not be empty")));
        }
        let (grid, count) = (g.widened_float(grid)?, points.iter().product());
        let grid = g.reshaped(grid, &[batch, count, axes])?;
        let mut image = match (g.dtype(x).is_float(), self.interpolation) {
            (true, _) => g.widened_float(x)?,
            (false, Interpolation::Nearest(_)) => x,
            (false, _) => g.in_type_of(x, grid)?,
        };
        // With the channels last, each tap is a gather of whole rows.
        image = g.transpose(image, &[0].into_iter().chain(2..dims.rank() as i64).chain([1]).collect::<Vec<_>>())?;
        if self.border.is_none() {
            image = g.pad(image, &[&[0][..], &vec![1; axes], &[0]].concat().repeat(2)[..])?;
        }
        let stored = g.dims(image);
        let rows = g.reshaped(image, &[stored[..=axes].iter().product(), dims[1]])?;

        let samples = g.iota(DType::I64, batch)?;
        let mut taps = vec![(g.reshaped(samples, &[batch, 1, 1])?, None)];
        for axis in 0..axes {
            let coordinate = (axes - 1 - axis) as i64;
            let coordinate = g.slice(grid, [coordinate], [coordinate + 1], [2], [])?;
            let inner = self.taps(g, coordinate, dims[axis + 2])?;
            taps = combined(g, &taps, &inner, stored[axis + 1])?;
        }
        let mut terms = Vec::new();
        for (row, weight) in taps {
            let row = g.reshaped(row, &[batch, count])?;
            let values = g.gather(rows, row, 0)?;
            let weight = weight.map(|weight| g.in_type_of(weight, values)).transpose()?;
            terms.push(weight.map_or(Ok(values), |weight| g.mul(values, weight))?);
        }
        let y = total(g, &terms)?;
        let y = g.in_type_of(y, x)?;
        let y = g.transpose(y, &[0, 2, 1])?;
        Ok(vec![g.reshape(y, &signed(&[&dims[..2], points].concat())[..])?])
    }
}

/// The whole positions around `at`, still as floats, with their weights.
fn neighbours(g: &mut Composer, at: TensorId, interpolation: Interpolation) -> Result<Vec<Tap>, GraphError> {
    let below = g.floor(at)?;
    let past = g.sub(at, below)?;
    let (short, above) = (affine(g, past, -1.0, 1.0)?, affine(g, below, 1.0, 1.0)?);
    Ok(match interpolation {
        Interpolation::Nearest(nearest) => {
            let (down, up) = (affine(g, at, 1.0, -0.5)?, affine(g, at, 1.0, 0.5)?);
            let position = match nearest {
                Nearest::Floor => below,
                Nearest::Ceil => g.ceil(at)?,
                Nearest::HalfDown => g.ceil(down)?,
                Nearest::HalfUp => g.floor(up)?,
                Nearest::HalfEven => g.round(at)?,
            };
            vec![(position, None)]
        }
        Interpolation::Linear => vec![(below, Some(short)), (above, Some(past))],
        Interpolation::Cubic(a) => {
            let (near, far) = ([a + 2.0, -a - 3.0, 0.0, 1.0], [a, -2.0 * a, a, 0.0]);
            let mut taps = Vec::new();
            for (offset, coefficients, t) in
                [(-1.0, far, past), (0.0, near, past), (1.0, near, short), (2.0, far, short)]
            {
                taps.push((affine(g, below, 1.0, offset)?, Some(cubic(g, t, coefficients)?)));
            }
            taps
        }
    })
}

/// The polynomial in `t` with these coefficients, the highest first.
fn cubic(g: &mut Composer, t: TensorId, [first, second, rest @ ..]: [f64; 4]) -> Built {
    let start = affine(g, t, first, second)?;
    rest.into_iter().try_fold(start, |sum, coefficient| {
        let product = g.mul(sum, t)?;
        affine(g, product, 1.0, coefficient)
    })
}

/// Each tap of the outer axes with each of the next axis, which has `size` positions.
fn combined(g: &mut Composer, outer: &[Tap], inner: &[Tap], size: usize) -> Result<Vec<Tap>, GraphError> {
    let mut taps = Vec::new();
    for &(row, outer_weight) in outer {
        let start = affine(g, row, size as f64, 0.0)?;
        for &(position, weight) in inner {
            let weight = outer_weight.zip(weight).map(|(outer, inner)| g.mul(outer, inner)).transpose()?.or(weight);
            taps.push((g.add(start, position)?, weight));
        }
    }
    Ok(taps)
}

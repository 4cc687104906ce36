//! Pooling boxes of an image to one size. Each box has its own number of taps, so no gather of a fixed shape serves.

use std::ops::{AddAssign, Mul};

use poptorch_primitive::{CallError, PrimitiveError};
use poptorch_tensor::{DType, Element, TensorType, TensorView, TensorViewMut};
use serde::{Deserialize, Serialize};

use super::{MISFIT, Routine, check_float, dims};
use crate::emit::{Emitted, Emitter, check_shape, exactly};
use crate::ops::{Backward, Expansion, Gradient, Rules, one};
use crate::{Builder, GraphError, OpError, TensorId};

/// The most samples along one side of a bin. More means a box far larger than any image.
const MOST_SAMPLES: f64 = 65_536.0;

impl Builder {
    /// Cuts each of `boxes`, `[boxes, 4]` as left, top, right and bottom, into bins, and pools `x`,
    /// `[batch, channels, height, width]`, over each. `samples`, `[boxes]`, says which image each box lies on.
    ///
    /// The result is `[boxes, channels, rows, columns]`. As in torchvision, the boxes get no gradient.
    pub fn pool_regions(
        &mut self,
        x: TensorId,
        boxes: TensorId,
        samples: TensorId,
        pool: RegionPool,
    ) -> Result<TensorId, GraphError> {
        self.apply(pool, &[x, boxes, samples])
    }
}

/// The settings of [`Builder::pool_regions`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegionPool {
    method: Method,
    bins: [usize; 2],
    scale: f64,
    samples: Option<usize>,
    half_pixel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Method {
    Align,
    AlignMax,
    Max,
}

/// Positions along one axis, each with its weight.
type Taps = Vec<(usize, f64)>;

impl RegionPool {
    /// The mean of bilinear samples in each of `[rows, columns]` bins: RoIAlign.
    pub fn align(bins: [usize; 2]) -> Self {
        Self { method: Method::Align, bins, scale: 1.0, samples: None, half_pixel: false }
    }

    /// The greatest term of any of those samples, which is a pixel times its bilinear weight.
    pub fn align_max(bins: [usize; 2]) -> Self {
        Self { method: Method::AlignMax, ..Self::align(bins) }
    }

    /// The greatest pixel in each bin of a box that is rounded to whole pixels: RoIPool. An empty bin gives 0.
    pub fn max(bins: [usize; 2]) -> Self {
        Self { method: Method::Max, ..Self::align(bins) }
    }

    /// The pixels to a unit of the boxes' coordinates. The default is 1.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// The samples along each side of a bin. By default there is one for each pixel.
    pub fn samples(self, count: usize) -> Self {
        Self { samples: Some(count), ..self }
    }

    /// Samples with the first pixel's centre at 0.5 and not at 0, and lets a box be smaller than a pixel.
    pub fn half_pixel(self) -> Self {
        Self { half_pixel: true, ..self }
    }

    /// The operands as the routine takes them, with the image's channels last.
    fn operands(cx: &mut Emitter, inputs: &[TensorId]) -> Result<[TensorId; 3], OpError> {
        let [x, boxes, samples] = exactly(inputs)?;
        dims::<4>(cx, "the image, as [batch, channels, height, width],", x)?;
        let [count] = dims(cx, "the boxes' samples", samples)?;
        check_shape("the boxes", &cx.shape(boxes), &[count, 4])?;
        if !cx.dtype(samples).is_integer() {
            let (what, found) = ("a box's sample", cx.dtype(samples));
            return Err(PrimitiveError::ElementType { what, expected: "an integer", found }.into());
        }
        Ok([channels_last(cx, x)?, cx.cast(boxes, DType::F64)?, cx.cast(samples, DType::I64)?])
    }

    /// Fills `output` with the pooled values or, given their gradient, with the image's.
    pub(super) fn run(
        &self,
        operands: [TensorView; 3],
        dy: Option<TensorView>,
        output: &mut TensorViewMut,
    ) -> Result<(), CallError> {
        output.bytes_mut().fill(0);
        match operands[0].dtype() {
            DType::F64 => self.run_in(operands, dy, output.values_mut()?, |weight| weight),
            _ => self.run_in(operands, dy, output.values_mut()?, |weight| weight as f32),
        }
    }

    fn run_in<T: Element + PartialOrd + AddAssign + Mul<Output = T>>(
        &self,
        [x, boxes, samples]: [TensorView; 3],
        dy: Option<TensorView>,
        output: &mut [T],
        narrow: fn(f64) -> T,
    ) -> Result<(), CallError> {
        let &[batch, height, width, channels] = x.shape() else { return Err(MISFIT.into()) };
        let (x, boxes, samples) = (x.values::<T>()?, boxes.values::<f64>()?.as_chunks().0, samples.values::<i64>()?);
        let dy = dy.map(|dy| dy.values::<T>()).transpose()?;
        let pooled = self.bins.iter().fold(boxes.len() * channels, |size, &bins| size.saturating_mul(bins));
        if dy.map_or(output.len() != pooled, |dy| dy.len() != pooled || output.len() != x.len()) {
            return Err(MISFIT.into());
        }
        // Adds a run of channels of a pixel to those of a bin, or sends their gradient back.
        let mut transfer = |bin: usize, pixel: usize, weight: T, count: usize| {
            let (to, from) = dy.map_or((bin, &x[pixel..]), |dy| (pixel, &dy[bin..]));
            output[to..to + count].iter_mut().zip(from).for_each(|(to, &from)| *to += weight * from);
        };
        let (mut bin, mut winners) = (0, vec![None::<(T, usize, T)>; channels]);
        for (&[left, top, right, bottom], &sample) in boxes.iter().zip(samples) {
            let image = usize::try_from(sample).ok().filter(|&sample| sample < batch);
            let image = image.ok_or_else(|| format!("a box lies on image {sample}, but the batch has {batch}"))?;
            let columns = self.taps(left, right, self.bins[1], width)?;
            for (rows, columns) in
                self.taps(top, bottom, self.bins[0], height)?.iter().flat_map(|rows| pairs(rows, &columns))
            {
                for (&(row, down), &(column, across)) in rows.iter().flat_map(|row| pairs(row, columns)) {
                    let (pixel, weight) = (((image * height + row) * width + column) * channels, narrow(down * across));
                    if self.method == Method::Align {
                        transfer(bin, pixel, weight, channels);
                        continue;
                    }
                    for (winner, &value) in winners.iter_mut().zip(&x[pixel..]) {
                        if winner.is_none_or(|(best, ..)| weight * value > best) {
                            *winner = Some((weight * value, pixel, weight));
                        }
                    }
                }
                for (channel, winner) in winners.iter_mut().enumerate().filter(|_| self.method != Method::Align) {
                    if let Some((_, pixel, weight)) = winner.take() {
                        transfer(bin + channel, pixel + channel, weight, 1);
                    }
                }
                bin += channels;
            }
        }
        Ok(())
    }

    /// The taps of each of `bins` from `start` to `end`, along an axis of `size`.
    ///
    /// Counts and bounds are worked out in `f32`, as they are where models are trained.
    fn taps(&self, start: f64, end: f64, bins: usize, size: usize) -> Result<Vec<Taps>, CallError> {
        let [first, last] = [start, end].map(|edge| edge as f32 * self.scale as f32);
        if self.method == Method::Max {
            let step = (last.round() - first.round() + 1.0).max(1.0) / bins as f32;
            let pixel = |offset: f32| ((first.round() + offset) as usize).min(size);
            let pixels = |bin: usize| pixel((bin as f32 * step).floor())..pixel(((bin + 1) as f32 * step).ceil());
            return Ok((0..bins).map(|bin| pixels(bin).map(|at| (at, 1.0)).collect()).collect());
        }
        let (shift, least) = if self.half_pixel { (0.5, f32::NEG_INFINITY) } else { (0.0, 1.0) };
        let adaptive = (((last - shift) - (first - shift)).max(least) / bins as f32).ceil();
        let count = self.samples.map_or(adaptive.into(), |count| count as f64);
        if count > MOST_SAMPLES || !(first.is_finite() && last.is_finite()) {
            return Err(format!("a box reaches from {start} to {end}; clip the boxes to the image").into());
        }
        let (origin, step) =
            (start * self.scale - f64::from(shift), ((end - start) * self.scale).max(least.into()) / bins as f64);
        let share = if self.method == Method::Align { count.recip() } else { 1.0 };
        let bin = |bin: usize| {
            let mut taps = Taps::new();
            for sample in (0..count as usize).filter(|_| size > 0) {
                let at = origin + (bin as f64 + (sample as f64 + 0.5) / count) * step;
                if (-1.0..=size as f64).contains(&at) {
                    let at = at.clamp(0.0, size as f64 - 1.0);
                    let (below, past) = (at as usize, at.fract());
                    taps.extend([(below, (1.0 - past) * share), ((below + 1).min(size - 1), past * share)]);
                } else if self.method == Method::AlignMax && !taps.contains(&(0, 0.0)) {
                    // A sample beyond the image is a zero, which may be the greatest.
                    taps.push((0, 0.0));
                }
            }
            taps
        };
        Ok((0..bins).map(bin).collect())
    }
}

fn pairs<'a, T>(first: &'a T, seconds: &'a [T]) -> impl Iterator<Item = (&'a T, &'a T)> {
    seconds.iter().map(move |second| (first, second))
}

fn channels_last(cx: &mut Emitter, x: TensorId) -> Emitted {
    let working = if check_float(cx, "the image", x)? == DType::F64 { DType::F64 } else { DType::F32 };
    let x = cx.cast(x, working)?;
    cx.transpose(x, vec![0, 2, 3, 1])
}

fn channels_first(cx: &mut Emitter, x: TensorId, like: TensorId) -> Emitted {
    let x = cx.cast(x, cx.dtype(like))?;
    cx.transpose(x, vec![0, 3, 1, 2])
}

impl Rules for RegionPool {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let operands = Self::operands(cx, inputs)?;
        let (image, [rows, columns]) = (cx.ty(operands[0]), self.bins);
        let ty = TensorType::new(image.dtype, [cx.shape(operands[2])[0], rows, columns, image.shape[3]]);
        let y = Routine::PoolRegions(self.clone()).call(cx, "pool_regions", &operands, &[ty])?[0];
        one(channels_first(cx, y, inputs[0]))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        if at.input != 0 {
            return Ok(None);
        }
        let ([x, boxes, samples], dy) = (Self::operands(cx, at.inputs)?, channels_last(cx, at.dy)?);
        let (routine, ty) = (Routine::PoolRegionsGrad(self.clone()), cx.ty(x).clone());
        let dx = routine.call(cx, "pool_regions_grad", &[x, boxes, samples, dy], &[ty])?[0];
        channels_first(cx, dx, at.x()).map(Some)
    }
}

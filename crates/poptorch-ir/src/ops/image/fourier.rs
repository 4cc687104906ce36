//! The discrete Fourier transform, as products with small matrices.
//!
//! A short transform is one product. A long one is split by a factor of its length (Cooley and Tukey), and one of a
//! large prime length is a convolution, done by transforms of a power of two (Bluestein).

use std::f64::consts::FRAC_PI_2;

use poptorch_tensor::{Shape, Tensor};
use serde::{Deserialize, Serialize};

use super::{Built, TABLE_LIMIT, affine, numbers};
use crate::compose::{Composed, Composite};
use crate::{Builder, Composer, GraphError, Ints, TensorId};

/// The longest transform that is one product. Its matrix takes 1 MB, and stays in the second-level cache.
const DIRECT: usize = 256;

impl Builder {
    /// The discrete Fourier transform of `length` points along `axis` of `x`, which is cut or padded with zeros to fit.
    ///
    /// The last axis holds a real part, and may hold an imaginary one. The result's holds both, unless it is real.
    pub fn dft(
        &mut self,
        x: TensorId,
        axis: i64,
        length: impl Into<Ints>,
        transform: Fourier,
    ) -> Result<TensorId, GraphError> {
        let length = self.ints(length)?;
        self.apply(Dft { axis, transform }, &[x, length])
    }
}

/// Which transform [`Builder::dft`] makes. The inverse ones divide by the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fourier {
    /// From a signal to its spectrum.
    Forward,
    /// From a signal to the first `length / 2 + 1` bins of its spectrum.
    ForwardOneSided,
    /// From a spectrum to its signal.
    Inverse,
    /// From the first `length / 2 + 1` bins of a spectrum to its real signal.
    InverseOneSided,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Dft {
    axis: i64,
    transform: Fourier,
}

impl Composite for Dft {
    fn compose(&self, g: &mut Composer, _: &[TensorId]) -> Composed {
        let [x, length] = g.operands()?;
        let (dims, axis) = (g.dims(x), g.axis(x, self.axis)?);
        let last = dims.rank() - 1;
        if axis == last || !matches!(dims[last], 1 | 2) {
            return Err(g.refuse("the last axis must hold the 1 or 2 parts of each number, and is not transformed"));
        }
        let length = match g.known_ints("length", length)?[..] {
            [length] if (1..=TABLE_LIMIT as i64).contains(&length) => length as usize,
            ref other => return Err(g.refuse(format!("the length is {other:?}; give one from 1 to {TABLE_LIMIT}"))),
        };
        // The longest of its tables has two parts for each point of a convolution, which is up to four times as long.
        g.check_table(&[length, 8])?;
        let (read, bins, sign) = match self.transform {
            Fourier::Forward => (length, length, -1.0),
            Fourier::ForwardOneSided => (length, length / 2 + 1, -1.0),
            Fourier::Inverse => (length, length, 1.0),
            Fourier::InverseOneSided => (length / 2 + 1, length, 1.0),
        };
        let others = (0..last).filter(|&other| other != axis);
        let batch: Shape = others.clone().map(|other| dims[other]).collect();
        let order: Vec<_> = others.chain([axis, last]).map(|axis| axis as i64).collect();

        let wide = g.widened_float(x)?;
        let rows = g.transpose(wide, &order)?;
        let rows = g.reshaped(rows, &[batch.elements(), dims[axis], dims[last]])?;
        let mut rows = fitted(g, rows, read)?;
        if self.transform == Fourier::InverseOneSided {
            // A bin also stands for its mirror image, unless it is its own.
            let counts: Vec<_> = (0..read).map(|bin| if 2 * bin % length == 0 { 1.0 } else { 2.0 }).collect();
            let counts = numbers(g, &[read, 1], &counts, rows)?;
            rows = g.mul(rows, counts)?;
        }
        let mut y = Transform { length, sign }.of(g, rows, bins)?;
        if self.transform == Fourier::InverseOneSided {
            y = g.slice(y, [0], [1], [2], [])?;
        }
        y = affine(g, y, if sign > 0.0 { 1.0 / length as f64 } else { 1.0 }, 0.0)?;
        y = g.in_type_of(y, x)?;
        let shape = [&batch[..], &g.dims(y)[1..]].concat();
        y = g.reshaped(y, &shape)?;
        let back: Vec<_> = (0..axis).chain([last - 1]).chain(axis..last - 1).chain([last]).map(|a| a as i64).collect();
        Ok(vec![g.transpose(y, &back)?])
    }
}

/// A transform with no scaling, of tensors `[rows, points, parts]`.
#[derive(Clone, Copy)]
struct Transform {
    length: usize,
    /// Of the exponent.
    sign: f64,
}

impl Transform {
    /// The first `bins` of the transform of `x`, whose missing points are zeros.
    fn of(self, g: &mut Composer, x: TensorId, bins: usize) -> Built {
        let [_, points, parts] = g.dims_of("a signal", x)?;
        // A real signal's half spectrum needs a quarter of the matrix, so it may be twice as long.
        if points * parts * bins <= 2 * DIRECT * (DIRECT + 1) {
            return self.direct(g, x, bins);
        }
        let x = fitted(g, x, self.length)?;
        let y = match (2..=self.length.isqrt()).rev().find(|&factor| self.length.is_multiple_of(factor)) {
            Some(factor) => self.split(g, x, factor)?,
            None => self.by_convolution(g, x)?,
        };
        fitted(g, y, bins)
    }

    fn direct(self, g: &mut Composer, x: TensorId, bins: usize) -> Built {
        let [rows, points, parts] = g.dims_of("a signal", x)?;
        let roots: Vec<_> = (0..self.length).map(|step| self.root(step)).collect();
        let mut matrix = Vec::with_capacity(points * parts * bins * 2);
        for point in 0..points {
            let row = (0..bins).map(|bin| roots[point * bin % self.length]);
            matrix.extend(row.clone().flatten());
            if parts == 2 {
                matrix.extend(row.flat_map(|[cos, sin]| [-sin, cos]));
            }
        }
        let matrix = numbers(g, &[points * parts, bins * 2], &matrix, x)?;
        let x = g.reshaped(x, &[rows, points * parts])?;
        let y = g.matmul(x, matrix)?;
        g.reshaped(y, &[rows, bins, 2])
    }

    fn split(self, g: &mut Composer, x: TensorId, outer: usize) -> Built {
        let (rows, inner) = (g.dims(x)[0], self.length / outer);
        let swapped = |g: &mut Composer, x, [first, second]: [usize; 2], dims: [usize; 2]| {
            let parts = g.dims(x).last().copied().unwrap_or(1);
            let x = g.reshaped(x, &[rows, first, second, parts])?;
            let x = g.transpose(x, &[0, 2, 1, 3])?;
            g.reshaped(x, &[dims[0], dims[1], parts])
        };
        let x = swapped(g, x, [outer, inner], [rows * inner, outer])?;
        let x = Self { length: outer, ..self }.of(g, x, outer)?;
        let x = g.reshaped(x, &[rows, self.length, 2])?;
        let twiddles: Vec<_> = (0..self.length).map(|at| self.root(at / outer * (at % outer))).collect();
        let x = times_constant(g, x, &twiddles)?;
        let x = swapped(g, x, [inner, outer], [rows * outer, inner])?;
        let x = Self { length: inner, ..self }.of(g, x, inner)?;
        swapped(g, x, [outer, inner], [rows, self.length])
    }

    fn by_convolution(self, g: &mut Composer, x: TensorId) -> Built {
        let (halves, length) = (Self { length: 2 * self.length, ..self }, (2 * self.length).next_power_of_two());
        let chirp: Vec<_> = (0..self.length).map(|at| halves.root(at * at)).collect();
        let tap = |at: usize| chirp.get(at.min(length - at)).map_or([0.0; 2], |&[cos, sin]| [cos, -sin]);
        let filter: Vec<_> = (0..length).flat_map(tap).map(|part| part / length as f64).collect();
        let (forward, filter) = (Self { length, sign: -1.0 }, numbers(g, &[1, length, 2], &filter, x)?);
        let x = times_constant(g, x, &chirp)?;
        let (spectrum, response) = (forward.of(g, x, length)?, forward.of(g, filter, length)?);
        let product = times(g, spectrum, response)?;
        let y = Self { length, sign: 1.0 }.of(g, product, self.length)?;
        times_constant(g, y, &chirp)
    }

    /// The root of unity `step / length` of the way round, exact on the axes.
    fn root(self, step: usize) -> [f64; 2] {
        let quarters = step % self.length * 4;
        let (sin, cos) = ((quarters % self.length) as f64 / self.length as f64 * FRAC_PI_2).sin_cos();
        let [real, imaginary] = [[cos, sin], [-sin, cos], [-cos, -sin], [sin, -cos]][quarters / self.length];
        [real, self.sign * imaginary]
    }
}

/// `x`, cut or padded with zeros to so many `points`.
fn fitted(g: &mut Composer, x: TensorId, points: usize) -> Built {
    match points as i64 - g.dims(x)[1] as i64 {
        0 => Ok(x),
        ..0 => g.slice(x, [0], [points as i64], [1], []),
        missing => g.pad(x, [0, 0, 0, 0, missing, 0]),
    }
}

fn times_constant(g: &mut Composer, x: TensorId, factors: &[[f64; 2]]) -> Built {
    let factors = numbers(g, &[1, factors.len(), 2], factors.as_flattened(), x)?;
    times(g, x, factors)
}

/// The product of `x` and the complex `factors`.
fn times(g: &mut Composer, x: TensorId, factors: TensorId) -> Built {
    let real = g.slice(x, [0], [1], [2], [])?;
    let of_real = g.mul(real, factors)?;
    if g.dims(x)[2] == 1 {
        return Ok(of_real);
    }
    let (order, signs) = (g.constant(Tensor::new([2], &[1_i64, 0])?), numbers(g, &[2], &[-1.0, 1.0], x)?);
    let (imaginary, swapped) = (g.slice(x, [1], [2], [2], [])?, g.gather(factors, order, 2)?);
    let turned = g.mul(swapped, signs)?;
    let of_imaginary = g.mul(imaginary, turned)?;
    g.add(of_real, of_imaginary)
}

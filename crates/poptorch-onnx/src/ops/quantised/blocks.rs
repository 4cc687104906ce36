//! DequantizePacked: the block formats of GGUF files. Every field is a matrix of `f32`, with a row for each block.

use std::ops::Range;

use poptorch_ir::{Composer, GraphError, TensorId};
use poptorch_tensor::{DType, Shape, Tensor};

use super::bits::planes;
use super::{Built, Outputs, floats, part};
use crate::node::Node;
use crate::proto::AttributeKind;
use crate::tensor::element_type;

type Decoder = fn(&mut Blocks) -> Built;

/// Each format's name, the elements and the bytes of a block, and its decoder.
const FORMATS: &[(&str, usize, usize, Decoder)] = &[
    ("gguf:q1_0", 128, 18, |b| {
        b.fields(2..18, 1, 1).and_then(|q| b.looked_up(q, &[-1.0, 1.0])).and_then(|q| b.scaled(q, 0))
    }),
    ("gguf:q2_0", 64, 18, |b| b.fields(2..18, 2, 1).and_then(|q| b.symmetric(q, 1.0, 0))),
    ("gguf:q4_0", 32, 18, |b| b.fields(2..18, 4, 16).and_then(|q| b.symmetric(q, 8.0, 0))),
    ("gguf:q4_1", 32, 20, |b| b.fields(4..20, 4, 16).and_then(|q| b.affine(q))),
    ("gguf:q5_0", 32, 22, |b| b.joined((6..22, 4, 16), (2..6, 1, 1)).and_then(|q| b.symmetric(q, 16.0, 0))),
    ("gguf:q5_1", 32, 24, |b| b.joined((8..24, 4, 16), (4..8, 1, 1)).and_then(|q| b.affine(q))),
    ("gguf:q8_0", 32, 34, |b| b.numbers(2..34, DType::I8).and_then(|q| b.scaled(q, 0))),
    ("gguf:q8_1", 32, 36, |b| b.numbers(4..36, DType::I8).and_then(|q| b.scaled(q, 0))),
    ("gguf:q2_k", 256, 84, q2_k),
    ("gguf:q3_k", 256, 110, q3_k),
    ("gguf:q4_k", 256, 144, |b| b.fields(16..144, 4, 32).and_then(|q| with_six_bit_scales(b, q))),
    ("gguf:q5_k", 256, 176, |b| b.joined((48..176, 4, 32), (16..48, 1, 32)).and_then(|q| with_six_bit_scales(b, q))),
    ("gguf:q6_k", 256, 210, q6_k),
    ("gguf:q8_k", 256, 292, q8_k),
    ("gguf:iq4_nl", 32, 18, |b| b.fields(2..18, 4, 16).and_then(|q| b.looked_up(q, &IQ4)).and_then(|q| b.scaled(q, 0))),
    ("gguf:iq4_xs", 256, 136, iq4_xs),
    ("gguf:tq2_0", 256, 66, |b| b.fields(0..64, 2, 32).and_then(|q| b.symmetric(q, 1.0, 64))),
    ("gguf:mxfp4", 32, 17, mxfp4),
];

/// The levels of the non-linear 4-bit formats.
const IQ4: [f32; 16] = [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

pub(super) fn dequantize_packed(n: &mut Node) -> Outputs {
    let (operands, dims, format) = (n.operands()?, n.ints("shape")?, n.attribute("format", AttributeKind::String)?);
    let dtype = element_type(n.int("output_dtype")?.unwrap_or(1), n.proto.title())?;
    let (dims, format) = (n.given("shape", dims)?, String::from_utf8_lossy(n.given("format", format)?.s()));
    let Some(&(_, elements, bytes, decode)) = FORMATS.iter().find(|(name, ..)| *name == format) else {
        n.refuse(format!("format={format}"));
        return Ok(Vec::new());
    };
    let shape: Option<Shape> = dims.iter().map(|&size| usize::try_from(size).ok()).collect();
    let shape = shape.filter(|shape| dtype.is_float() && shape.last().is_some_and(|last| last % elements == 0));
    let shape = shape.ok_or_else(|| n.invalid(format!("must give floats, in rows of a multiple of {elements}")))?;
    n.later(operands, [], 1, move |g, [x], []| {
        let count = shape.elements() / elements;
        if g.dtype(x) != DType::U8 || *g.dims(x) != [count.saturating_mul(bytes)] {
            return Err(g.refuse(format!("it needs a vector of u8 with {count} blocks of {bytes} bytes")));
        }
        let (stored, wide) = (g.reshaped(x, &[count, bytes])?, floats(g, x)?);
        let bytes = g.reshaped(wide, &[count, bytes])?;
        let y = decode(&mut Blocks { g, stored, bytes, count })?;
        let y = g.cast(y, dtype)?;
        Ok(vec![g.reshaped(y, &shape)?])
    })
}

fn q2_k(b: &mut Blocks) -> Built {
    let (codes, both) = (b.fields(16..80, 2, 32)?, b.fields(0..16, 4, 16)?);
    let (scales, minima) = (part(b.g, both, 1, 0..16)?, part(b.g, both, 1, 16..32)?);
    b.above_minima(codes, [scales, minima], 80)
}

fn q3_k(b: &mut Blocks) -> Built {
    let (codes, scales) = (b.joined((32..96, 2, 32), (0..32, 1, 32))?, b.joined((96..104, 4, 8), (104..108, 2, 4))?);
    let (steps, scales) = (b.less(codes, 4.0)?, b.symmetric(scales, 32.0, 108)?);
    b.in_runs(steps, scales, None)
}

/// Eight scales and eight minima share 12 bytes: the last four of each borrow the top bits of the first four.
fn with_six_bit_scales(b: &mut Blocks, codes: TensorId) -> Built {
    let (pairs, nibbles) = (b.fields(4..12, 2, 8)?, b.fields(12..16, 4, 4)?);
    let (tops, bytes) = (part(b.g, pairs, 1, 24..32)?, part(b.g, b.bytes, 1, 4..12)?);
    let (early, late) = (b.plus(bytes, tops, -64.0)?, b.plus(nibbles, tops, 16.0)?);
    let mut eight = |range: Range<usize>| {
        let halves = [part(b.g, early, 1, range.clone())?, part(b.g, late, 1, range)?];
        b.g.concat(&halves, 1)
    };
    let both = [eight(0..4)?, eight(4..8)?];
    b.above_minima(codes, both, 0)
}

fn q6_k(b: &mut Blocks) -> Built {
    let (codes, scales) = (b.joined((0..128, 4, 64), (128..192, 2, 32))?, b.numbers(192..208, DType::I8)?);
    let (steps, scales) = (b.less(codes, 32.0)?, b.scaled(scales, 208)?);
    b.in_runs(steps, scales, None)
}

fn q8_k(b: &mut Blocks) -> Built {
    let (codes, scale) = (b.numbers(4..260, DType::I8)?, b.float(0, DType::F32)?);
    b.g.mul(codes, scale)
}

fn iq4_xs(b: &mut Blocks) -> Built {
    let (codes, scales) = (b.fields(8..136, 4, 16)?, b.joined((4..8, 4, 1), (2..4, 2, 1))?);
    let (levels, scales) = (b.looked_up(codes, &IQ4)?, b.symmetric(scales, 32.0, 0)?);
    b.in_runs(levels, scales, None)
}

fn mxfp4(b: &mut Blocks) -> Built {
    // The levels are doubled and the powers halved, so that the greatest power is finite.
    let levels = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];
    let powers: Vec<_> = (-128..128).map(|exponent| 2_f64.powi(exponent) as f32).collect();
    let (codes, exponent) = (b.fields(1..17, 4, 16)?, part(b.g, b.stored, 1, 0..1)?);
    let (levels, scale) = (b.looked_up(codes, &levels)?, b.looked_up(exponent, &powers)?);
    b.g.mul(levels, scale)
}

struct Blocks<'a, 'b> {
    g: &'a mut Composer<'b>,
    /// As `u8`.
    stored: TensorId,
    /// As `f32`.
    bytes: TensorId,
    count: usize,
}

/// The arguments of [`Blocks::fields`].
type Fields = (Range<usize>, usize, usize);

impl Blocks<'_, '_> {
    /// The fields of so many `bits` in a `range` of bytes. Each `run` of bytes gives its lowest fields, then its next.
    fn fields(&mut self, range: Range<usize>, bits: usize, run: usize) -> Built {
        let (length, bytes) = (range.len(), part(self.g, self.bytes, 1, range)?);
        let runs = self.g.reshaped(bytes, &[self.count, length / run, run])?;
        let fields = planes(self.g, runs, bits)?;
        self.g.reshaped(fields, &[self.count, length * 8 / bits])
    }

    /// Numbers whose `low` and `high` bits are stored apart.
    fn joined(&mut self, low: Fields, high: Fields) -> Built {
        let unit = f64::from(1 << low.1);
        let (low, high) = (self.fields(low.0, low.1, low.2)?, self.fields(high.0, high.1, high.2)?);
        self.plus(low, high, unit)
    }

    /// A `range` of bytes, each read as `dtype`.
    fn numbers(&mut self, range: Range<usize>, dtype: DType) -> Built {
        let bytes = part(self.g, self.stored, 1, range)?;
        let numbers = self.g.bit_cast(bytes, dtype)?;
        floats(self.g, numbers)
    }

    /// The little-endian `f16` or `f32` that starts `at` a byte.
    fn float(&mut self, at: usize, dtype: DType) -> Built {
        let unsigned = if dtype == DType::F16 { DType::U16 } else { DType::U32 };
        let mut bits = self.g.constant(Tensor::scalar(unsigned, 0.0));
        for byte in (at..at + dtype.size()).rev() {
            let byte = part(self.g, self.stored, 1, byte..byte + 1)?;
            let byte = self.g.cast(byte, unsigned)?;
            bits = self.plus(byte, bits, 256.0)?;
        }
        let value = self.g.bit_cast(bits, dtype)?;
        floats(self.g, value)
    }

    /// `x` times the `f16` that starts `at` a byte.
    fn scaled(&mut self, x: TensorId, at: usize) -> Built {
        let scale = self.float(at, DType::F16)?;
        self.g.mul(x, scale)
    }

    fn symmetric(&mut self, codes: TensorId, zero: f64, scale_at: usize) -> Built {
        let steps = self.less(codes, zero)?;
        self.scaled(steps, scale_at)
    }

    /// For blocks that start with a scale and a minimum.
    fn affine(&mut self, codes: TensorId) -> Built {
        let (scaled, minimum) = (self.scaled(codes, 0)?, self.float(2, DType::F16)?);
        self.g.add(scaled, minimum)
    }

    /// For runs whose scales and minima are themselves scaled, by the two `f16` that start `at` a byte.
    fn above_minima(&mut self, codes: TensorId, [scales, minima]: [TensorId; 2], at: usize) -> Built {
        let (scales, minima) = (self.scaled(scales, at)?, self.scaled(minima, at + 2)?);
        self.in_runs(codes, scales, Some(minima))
    }

    /// `codes * scales - minima`, where equal runs of codes share each of those.
    fn in_runs(&mut self, codes: TensorId, scales: TensorId, minima: Option<TensorId>) -> Built {
        let ([_, length], [_, runs]) = (self.dims(codes)?, self.dims(scales)?);
        let (codes, scales) =
            (self.g.reshaped(codes, &[self.count, runs, length / runs])?, self.g.unsqueeze(scales, [2])?);
        let scaled = self.g.mul(codes, scales)?;
        let Some(minima) = minima else { return Ok(scaled) };
        let minima = self.g.unsqueeze(minima, [2])?;
        self.g.sub(scaled, minima)
    }

    fn looked_up(&mut self, codes: TensorId, levels: &[f32]) -> Built {
        let (levels, indices) =
            (self.g.constant(Tensor::new([levels.len()], levels)?), self.g.cast(codes, DType::I32)?);
        self.g.gather(levels, indices, 0)
    }

    fn less(&mut self, x: TensorId, amount: f64) -> Built {
        let amount = self.g.number(amount, x);
        self.g.sub(x, amount)
    }

    /// `x + y * factor`.
    fn plus(&mut self, x: TensorId, y: TensorId, factor: f64) -> Built {
        let factor = self.g.number(factor, y);
        let product = self.g.mul(y, factor)?;
        self.g.add(x, product)
    }

    fn dims(&self, field: TensorId) -> Result<[usize; 2], GraphError> {
        self.g.dims_of("a field", field)
    }
}

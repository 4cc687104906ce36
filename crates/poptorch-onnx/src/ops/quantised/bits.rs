//! Codes of a few bits, packed into bytes or words.

use poptorch_ir::{Composer, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::{Built, Outputs, floats, padded, part};
use crate::error::Result;
use crate::node::Node;
use crate::ops::products::flipped;

/// Groups of `size` digits in base `radix`, each of which takes `width` bits, along `axis`.
#[derive(Clone, Copy)]
struct Packing {
    radix: u64,
    size: usize,
    width: usize,
    axis: i64,
}

impl Packing {
    fn read(n: &mut Node) -> Result<Self> {
        let (radix, size) = match (n.int("bits")?, n.int("radix")?, n.int("group_size")?) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(size @ 1..=62)) if radix.checked_pow(size as u32).is_some() => {
                (radix, size)
            }
            _ => return Err(n.invalid("needs `bits` from 1 to 8, or a `radix` and a `group_size` that fit 63 bits")),
        };
        let (width, axis) = ((radix.pow(size as u32) - 1).ilog2() as usize + 1, n.int("axis")?.unwrap_or(-1));
        Ok(Self { radix: radix as u64, size: size as usize, width, axis })
    }

    /// `change` of the rows of `x` along the axis, which it sees as a matrix of `u64`.
    fn of_rows(self, g: &mut Composer, x: TensorId, change: impl FnOnce(&mut Composer, TensorId) -> Built) -> Built {
        let (axis, last) = (g.axis(x, self.axis)?, g.dims(x).rank().saturating_sub(1));
        let mut order: Vec<_> = (0..=last as i64).collect();
        order.swap(axis, last);
        let x = g.transpose(x, &order)?;
        let (dims, x) = (g.dims(x), g.cast(x, DType::U64)?);
        let rows = g.reshaped(x, &[dims[..last].iter().product(), dims[last]])?;
        let rows = change(g, rows)?;
        let length = g.dims(rows)[1];
        let y = g.reshaped(rows, &dims.with(last, length))?;
        g.transpose(y, &order)
    }

    fn place_values(self, g: &mut Composer) -> Built {
        vector(g, (0..self.size).map(|digit| self.radix.pow(digit as u32)))
    }
}

pub(super) fn pack(n: &mut Node) -> Outputs {
    let (operands, packing) = (n.operands()?, Packing::read(n)?);
    let dtype = match n.int("output_type")? {
        None | Some(2) => DType::U8,
        Some(12) => DType::U32,
        Some(_) => return Err(n.invalid("must give u8 or u32")),
    };
    n.later(operands, [], 1, move |g, [x], []| {
        let words = packing.of_rows(g, x, |g, codes| {
            let ([rows, count], word) = (g.dims_of("its rows", codes)?, 8 * dtype.size());
            let groups = count.div_ceil(packing.size);
            let codes = padded(g, codes, 1, groups * packing.size)?;
            let (digits, places) = (g.reshaped(codes, &[rows, groups, packing.size])?, packing.place_values(g)?);
            let terms = g.mul(digits, places)?;
            let numbers = g.reduce_sum(terms, [2], ReducedAxes::Drop)?;
            regroup(g, numbers, packing.width, word, (groups * packing.width).div_ceil(word))
        })?;
        Ok(vec![g.cast(words, dtype)?])
    })
}

pub(super) fn unpack(n: &mut Node) -> Outputs {
    let (operands, packing) = (n.operands()?, Packing::read(n)?);
    n.later(operands, [], 1, move |g, [x, count], []| {
        let (&[count @ 0..=i64::MAX], DType::U8 | DType::U32) = (&g.known_ints("count", count)?[..], g.dtype(x)) else {
            return Err(g.refuse("it needs u8 or u32, and one count that is not negative"));
        };
        let (groups, word) = ((count as usize).div_ceil(packing.size), 8 * g.dtype(x).size());
        let codes = packing.of_rows(g, x, |g, words| {
            let ([rows, given], needed) =
                (g.dims_of("its rows", words)?, groups.saturating_mul(packing.width).div_ceil(word));
            if given != needed {
                return Err(g.refuse(format!("{count} codes take {needed} words, but its rows have {given}")));
            }
            let numbers = regroup(g, words, word, packing.width, groups)?;
            let (numbers, places) = (g.reshaped(numbers, &[rows, groups, 1])?, packing.place_values(g)?);
            let (shifted, radix) = (g.div(numbers, places)?, g.number(packing.radix as f64, numbers));
            let digits = g.remainder(shifted, radix)?;
            let digits = g.reshaped(digits, &[rows, groups * packing.size])?;
            part(g, digits, 1, 0..count as usize)
        })?;
        Ok(vec![g.cast(codes, DType::U8)?])
    })
}

/// Reads each row as a stream of numbers of `from` bits, the lowest first, and cuts it into `count` of `to` bits.
fn regroup(g: &mut Composer, rows: TensorId, from: usize, to: usize, count: usize) -> Built {
    g.check_table(&[count])?;
    let spanned = (0..count.min(from)).map(|at| (at * to % from + to).div_ceil(from)).max().unwrap_or(1);
    let rows = padded(g, rows, 1, count.saturating_sub(1) * to / from + spanned)?;
    let mut joined = g.number(0.0, rows);
    for piece in 0..spanned {
        let sources = vector(g, (0..count).map(|at| (at * to / from + piece) as u64))?;
        // No result is wider than 63 bits, so a shift by that many loses everything.
        let shifts = vector(g, (0..count).map(|at| (piece * from).abs_diff(at * to % from).min(63) as u64))?;
        let bits = g.gather(rows, sources, 1)?;
        let bits = if piece == 0 { g.shift_right(bits, shifts)? } else { g.shift_left(bits, shifts)? };
        joined = g.bitwise_or(joined, bits)?;
    }
    let mask = vector(g, [(1 << to) - 1].into_iter())?;
    g.bitwise_and(joined, mask)
}

fn vector(g: &mut Composer, values: impl ExactSizeIterator<Item = u64>) -> Built {
    Ok(g.constant(Tensor::new([values.len()], &values.collect::<Vec<_>>())?))
}

/// The fields of so many `bits` in `bytes`, which are `f32[…, n]`, as `[…, 8 / bits, n]`: the lowest field first.
pub(super) fn planes(g: &mut Composer, bytes: TensorId, bits: usize) -> Built {
    let shifts: Vec<_> = (0..8).step_by(bits).map(|shift| 1.0 / f32::from(1_u8 << shift)).collect();
    let (shifts, bytes) = (g.constant(Tensor::new([shifts.len(), 1], &shifts)?), g.unsqueeze(bytes, [-2])?);
    if bits == 8 {
        return Ok(bytes);
    }
    let count = f64::from(1 << bits);
    let (count, inverse, shifted) = (g.number(count, bytes), g.number(1.0 / count, bytes), g.mul(bytes, shifts)?);
    let (whole, above) = (g.floor(shifted)?, g.mul(shifted, inverse)?);
    let above = g.floor(above)?;
    let above = g.mul(above, count)?;
    g.sub(whole, above)
}

/// MatMulNBits: floats times a matrix that is quantised in blocks along its depth.
pub(super) fn matmul(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(3), n.optional(5)]);
    let bits = n.int("bits")?.unwrap_or(4);
    let mut size = |name| -> Result<usize> {
        let size = n.int(name)?;
        let size = u32::try_from(n.given(name, size)?).ok().filter(|&size| size > 0);
        size.map(|size| size as usize).ok_or_else(|| n.invalid(format!("has a `{name}` that is out of range")))
    };
    let (depth, width, block) = (size("K")?, size("N")?, size("block_size")?);
    // It only permits a product that is less accurate.
    n.int("accuracy_level")?;
    if n.optional(4).is_some() {
        n.refuse("`g_idx`");
    }
    if ![2, 4, 8].contains(&bits) || block % 8 != 0 {
        n.refuse(format!("bits={bits} and block_size={block}"));
        return Ok(Vec::new());
    }
    let (bits, fields, blocks) = (bits as usize, 8 / bits as usize, depth.div_ceil(block));
    n.later(operands, optional, 1, move |g, [x, packed, scales], [zeros, bias]| {
        let dims = g.dims(x);
        let (Some(outer), DType::U8) = (dims.strip_suffix(&[depth]), g.dtype(packed)) else {
            return Err(g.refuse(format!("it needs an input whose last axis has size {depth}, and weights of u8")));
        };
        let shaped = |g: &mut Composer, x, dims: &[usize]| floats(g, x).and_then(|x| g.reshaped(x, dims));
        let (bytes, per_block) = (shaped(g, packed, &[width, blocks, block / fields])?, [width, blocks, 1, 1]);
        let zeros = match zeros {
            Some(zeros) if g.dtype(zeros) == DType::U8 => {
                let zeros = shaped(g, zeros, &[width, blocks.div_ceil(fields), 1])?;
                let zeros = planes(g, zeros, bits)?;
                let zeros = g.reshaped(zeros, &[width, blocks.next_multiple_of(fields), 1, 1])?;
                part(g, zeros, 1, 0..blocks)?
            }
            Some(zeros) => shaped(g, zeros, &per_block)?,
            None => g.number(f64::from(1 << (bits - 1)), bytes),
        };
        let (codes, scales) = (planes(g, bytes, bits)?, shaped(g, scales, &per_block)?);
        let steps = g.sub(codes, zeros)?;
        let weights = g.mul(steps, scales)?;
        let weights = g.reshaped(weights, &[width, blocks * block])?;
        // The weights stay in planes, which unpack in long runs, and the smaller input takes their order.
        let rows = outer.iter().product();
        let input = shaped(g, x, &[rows, depth])?;
        let input = padded(g, input, 1, blocks * block)?;
        let input = g.reshaped(input, &[rows, blocks, block / fields, fields])?;
        let input = flipped(g, input)?;
        let (input, bias) =
            (g.reshaped(input, &[rows, blocks * block])?, bias.map(|bias| floats(g, bias)).transpose()?);
        let y = g.gemm(input, weights, bias, poptorch_ir::Gemm::default().transpose_b())?;
        let y = g.cast_like(y, x)?;
        Ok(vec![g.reshaped(y, &[outer, &[width]].concat())?])
    })
}

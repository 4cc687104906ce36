//! Scans, sorts and counting, which work on one line of any element type at a time.

use poptorch_primitive::{Argsort, Order, Scan, ScanKind};
use poptorch_tensor::{DType, Scalar};

use crate::Scratch;
use crate::call::Call;
use crate::nest::{Level, Nest};
use crate::words::{CHUNK, Line, Word, from_scalar, to_scalar};

pub(crate) fn iota(call: Call) {
    let (dtype, mut words) = (call.types[0].dtype, [0; CHUNK]);
    let line = Line::new(call.address(0, []), dtype, call.strides(0)[0]);
    for first in call.block[0].clone().step_by(CHUNK) {
        let words = &mut words[..CHUNK.min(call.block[0].end - first)];
        for (number, word) in (first as Word..).zip(&mut *words) {
            *word = if dtype.is_float() { from_scalar(Scalar::Float(number as f64)) } else { number };
        }
        // SAFETY: the chunk lies in the block.
        unsafe { line.skip(first).store(words) };
    }
}

pub(crate) fn scan(scan: &Scan, call: Call) {
    let dtype = call.types[0].dtype;
    let float = |word: Word| to_scalar(DType::F64, word).to_f64();
    match (scan.kind, dtype.is_float()) {
        (ScanKind::Sum, false) => scan_with(scan.axis, &call, Word::wrapping_add),
        (ScanKind::Sum, true) => scan_with(scan.axis, &call, |a, b| from_scalar((float(a) + float(b)).into())),
        (kind, _) => {
            scan_with(scan.axis, &call, |a, b| from_scalar(kind.apply(to_scalar(dtype, a), to_scalar(dtype, b))))
        }
    }
}

fn scan_with(axis: usize, call: &Call, combine: impl Fn(Word, Word) -> Word) {
    let (length, mut words) = (call.block[axis].len(), [0; CHUNK]);
    for_each_line(call, axis, |from, to| {
        let mut total = None;
        for first in (0..length).step_by(CHUNK) {
            let words = &mut words[..CHUNK.min(length - first)];
            // SAFETY: the chunk lies in the block, which is the region of both operands.
            unsafe { from.skip(first).load(words) };
            for word in &mut *words {
                *word = total.map_or(*word, |total| combine(total, *word));
                total = Some(*word);
            }
            // SAFETY: as above.
            unsafe { to.skip(first).store(words) };
        }
    });
}

/// The scratch for sorting lines of this `length`.
pub(crate) fn argsort_scratch_bytes(length: usize) -> usize {
    Scratch::bytes_of::<u128>(length)
}

/// Sorts keys that hold a value's rank above its position, so that none are equal and any sort is stable.
pub(crate) fn argsort(sort: &Argsort, mut call: Call) {
    let (dtype, length, mut words) = (call.types[0].dtype, call.types[0].shape[sort.axis], [0; CHUNK]);
    // SAFETY: scratch is initialised and this call's own, and any bits are a key.
    let keys = unsafe { std::slice::from_raw_parts_mut(call.scratch.take::<u128>(length), length) };
    let reversal = if sort.order == Order::Descending { u64::MAX } else { 0 };
    for_each_line(&call, sort.axis, |from, to| {
        for (first, keys) in (0..).step_by(CHUNK).zip(keys.chunks_mut(CHUNK)) {
            // SAFETY: the input's region holds whole lines.
            unsafe { from.skip(first).load(&mut words[..keys.len()]) };
            for ((at, key), &word) in (first..).zip(keys).zip(&words) {
                *key = u128::from(rank(dtype, word) ^ reversal) << 64 | at as u128;
            }
        }
        if sort.count < length {
            keys.select_nth_unstable(sort.count - 1);
        }
        keys[..sort.count].sort_unstable();
        for (first, keys) in (0..).step_by(CHUNK).zip(keys[..sort.count].chunks(CHUNK)) {
            words.iter_mut().zip(keys).for_each(|(word, &key)| *word = key as Word);
            // SAFETY: the output's region holds whole lines.
            unsafe { to.skip(first).store(&words[..keys.len()]) };
        }
    });
}

/// A number that rises with the value.
#[inline(always)]
fn rank(dtype: DType, word: Word) -> u64 {
    const SIGN: u64 = 1 << 63;
    match to_scalar(dtype, word) {
        Scalar::Float(value) if value.is_nan() => u64::MAX,
        Scalar::Float(value) if value < 0.0 => !value.to_bits(),
        Scalar::Float(value) => value.to_bits() | SIGN,
        _ if dtype == DType::U64 => word as u64,
        _ => word as u64 ^ SIGN,
    }
}

/// Visits each line along `axis` of the one input, with that of the one output, unless the block is empty.
fn for_each_line(call: &Call, axis: usize, mut visit: impl FnMut(Line, Line)) {
    if call.block.elements() == 0 {
        return;
    }
    let level = |at: usize| Level::new(call.block[at].len(), [call.strides(0)[at], call.strides(1)[at]]);
    let nest: Nest<2> = (0..call.block.len()).filter(|&at| at != axis).map(level).collect();
    let [from, to] =
        [0, 1].map(|at| Line::new(call.corner(at, call.block), call.types[at].dtype, call.strides(at)[axis]));
    for [read, written] in (0..nest.count()).map(|turn| nest.offsets(turn)) {
        visit(from.moved(read), to.moved(written));
    }
}

//! Scans, sorts and counting, which work on one line of any element type at a time.

use poptorch_primitive::{Argsort, Order, Scan, ScanKind};
use poptorch_tensor::{DType, Scalar};

use crate::Scratch;
use crate::call::Call;
use crate::nest::{Level, Nest};
use crate::words::{CHUNK, Line, Word, from_scalar, to_scalar};

/// The fewest neighbouring lines that are quicker to scan together.
const SIDE_BY_SIDE: usize = 8;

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
    let (length, mut words, mut nest) = (call.block[axis].len(), [0; CHUNK], other_axes(call, axis));
    let is_inner =
        |level: &Level<2>| level.size >= SIDE_BY_SIDE && level.strides[0].abs() < call.strides(0)[axis].abs();
    if let Some(inner) = nest.levels().iter().rposition(is_inner) {
        let across = nest.remove(inner);
        return scan_side_by_side(axis, call, (&nest, &across), combine);
    }
    for_each_line(call, axis, &nest, |from, to| {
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

/// Takes one step along a chunk of neighbouring lines at a time, which reads memory in its own order.
fn scan_side_by_side(
    axis: usize,
    call: &Call,
    (nest, across): (&Nest<2>, &Level<2>),
    combine: impl Fn(Word, Word) -> Word,
) {
    let (mut words, mut totals) = ([0; CHUNK], [0; CHUNK]);
    for_each_line(call, axis, nest, |from, to| {
        for first in (0..across.size).step_by(CHUNK) {
            let count = CHUNK.min(across.size - first);
            let (words, totals) = (&mut words[..count], &mut totals[..count]);
            for step in 0..call.block[axis].len() {
                let row = |line: Line, operand: usize| line.skip(step).turned(across.strides[operand]).skip(first);
                // SAFETY: the chunk lies in the block, which is the region of both operands.
                unsafe { row(from, 0).load(words) };
                for (total, &word) in totals.iter_mut().zip(&*words) {
                    *total = if step == 0 { word } else { combine(*total, word) };
                }
                // SAFETY: as above.
                unsafe { row(to, 1).store(totals) };
            }
        }
    });
}

/// The scratch for sorting lines of this `length`.
pub(crate) fn argsort_scratch_bytes(sort: &Argsort, length: usize) -> usize {
    Scratch::bytes_of::<u128>(most_keys(sort, length))
}

/// Enough room that choosing the best keys, whenever it is full, takes a constant time for each.
fn most_keys(sort: &Argsort, length: usize) -> usize {
    length.min(sort.count.saturating_mul(2).saturating_add(16))
}

/// Sorts keys that hold a value's rank above its position, so that none are equal and any sort is stable.
pub(crate) fn argsort(sort: &Argsort, mut call: Call) {
    let (dtype, length, mut words) = (call.types[0].dtype, call.types[0].shape[sort.axis], [0; CHUNK]);
    let (room, reversal) = (most_keys(sort, length), if sort.order == Order::Descending { u64::MAX } else { 0 });
    // SAFETY: scratch is initialised and this call's own, and any bits are a key.
    let keys = unsafe { std::slice::from_raw_parts_mut(call.scratch.take::<u128>(room), room) };
    for_each_line(&call, sort.axis, &other_axes(&call, sort.axis), |from, to| {
        // No value of a rank above `worst` can be among the first few.
        let (mut kept, mut worst) = (0, u64::MAX);
        for first in (0..length).step_by(CHUNK) {
            let words = &mut words[..CHUNK.min(length - first)];
            // SAFETY: the input's region holds whole lines.
            unsafe { from.skip(first).load(words) };
            to_ranks(dtype, words);
            for (at, rank) in words.iter().map(|&word| word as u64 ^ reversal).enumerate() {
                if rank > worst {
                    continue;
                }
                if kept == room {
                    (kept, worst) = (sort.count, (*keys.select_nth_unstable(sort.count - 1).1 >> 64) as u64);
                }
                keys[kept] = u128::from(rank) << 64 | (first + at) as u128;
                kept += 1;
            }
        }
        keys[..kept].select_nth_unstable(sort.count - 1);
        keys[..sort.count].sort_unstable();
        for (first, keys) in (0..).step_by(CHUNK).zip(keys[..sort.count].chunks(CHUNK)) {
            words.iter_mut().zip(keys).for_each(|(word, &key)| *word = key as Word);
            // SAFETY: the output's region holds whole lines.
            unsafe { to.skip(first).store(&words[..keys.len()]) };
        }
    });
}

/// Turns each value into an unsigned number that rises with it.
fn to_ranks(dtype: DType, words: &mut [Word]) {
    if dtype.is_float() {
        for word in words {
            let (size, sign) = (*word & Word::MAX, *word >> 63);
            let is_nan = size > f64::INFINITY.to_bits() as Word;
            *word = if is_nan { Word::MAX } else { (size ^ sign).wrapping_sub(sign) } ^ Word::MIN;
        }
    } else if dtype != DType::U64 {
        words.iter_mut().for_each(|word| *word ^= Word::MIN);
    }
}

/// The loops over the block's lines along `axis`, in the one input and the one output.
fn other_axes(call: &Call, axis: usize) -> Nest<2> {
    let level = |at: usize| Level::new(call.block[at].len(), [call.strides(0)[at], call.strides(1)[at]]);
    (0..call.block.len()).filter(|&at| at != axis).map(level).collect()
}

/// Visits the lines along `axis` of both operands at each turn of `nest`, unless the block is empty.
fn for_each_line(call: &Call, axis: usize, nest: &Nest<2>, mut visit: impl FnMut(Line, Line)) {
    if call.block.elements() == 0 {
        return;
    }
    let [from, to] =
        [0, 1].map(|at| Line::new(call.corner(at, call.block), call.types[at].dtype, call.strides(at)[axis]));
    for [read, written] in (0..nest.count()).map(|turn| nest.offsets(turn)) {
        visit(from.moved(read), to.moved(written));
    }
}

//! Softmax and cross-entropy, a line of scores at a time.

use poptorch_primitive::{CrossEntropy, Elements, Fault, Scores, Softmax, SoftmaxKind};

use crate::call::Call;
use crate::gemm::parts;
use crate::nest::{Level, Nest};
use crate::plain::RawElements;
use crate::simd::{Several, Simd, math, memory};

/// A short line's three passes each wait for the one before. Those of other lines fill the waits.
const LINES_AT_ONCE: usize = 4;

pub(crate) fn softmax<S: Simd>(simd: S, softmax: &Softmax, call: Call) {
    let strides = |axis: usize| [call.strides(0)[axis], call.strides(1)[axis]];
    let others = (0..call.block.len()).filter(|&axis| axis != softmax.axis);
    let mut lines: Nest<2> = others.map(|axis| Level::new(call.block[axis].len(), strides(axis))).collect();
    let (corners, along) = ([0, 1].map(|operand| call.corner::<f32>(operand, call.block)), strides(softmax.axis));
    if softmax.kind == SoftmaxKind::Plain && along == [1, 1] {
        let down = lines.pop();
        for offsets in (0..lines.count()).map(|turn| lines.offsets(turn)) {
            for rows in parts(0..down.size, LINES_AT_ONCE) {
                let first =
                    |at: usize| corners[at].wrapping_offset(offsets[at] + rows.start as isize * down.strides[at]);
                let [scores, results] = [0, 1].map(|at| (first(at), down.strides[at]));
                // SAFETY: whole lines of the block lie in both regions.
                unsafe { probabilities(simd, scores, results, [rows.len(), call.block[softmax.axis].len()]) };
            }
        }
        return;
    }
    for offsets in (0..lines.count()).map(|turn| lines.offsets(turn)) {
        let [scores, results] = [0, 1].map(|at| (corners[at].wrapping_offset(offsets[at]), along[at]));
        // SAFETY: a whole line of the block lies in both regions.
        unsafe { normalise(simd, softmax.kind, scores, results, call.block[softmax.axis].len()) };
    }
}

pub(crate) fn cross_entropy<S: Simd>(simd: S, loss: &CrossEntropy, call: Call) -> Result<(), Fault> {
    let (classes, labels) = (call.block[1].len(), RawElements::new(&call));
    for row in call.block[0].clone() {
        let label = loss.class(labels.read(1, &[row]), row, classes)?;
        let [scores, slopes] = [0, 3].map(|at| (call.address::<f32>(at, [row]), call.strides(at)[1]));
        let of_class = |(line, stride): (*mut f32, isize), class: usize| line.wrapping_offset(class as isize * stride);
        // SAFETY: the row lies in every region, and the label is one of its classes.
        unsafe {
            let (greatest, rest) = if label.is_some() && loss.scores == Scores::Logits {
                normalise(simd, SoftmaxKind::Plain, scores, slopes, classes)
            } else {
                (0..classes).for_each(|class| *of_class(slopes, class) = 0.0);
                (0.0, 0.0)
            };
            *call.address::<f32>(2, [row]) = label.map_or(0.0, |label| {
                *of_class(slopes, label) -= 1.0;
                rest.ln_1p() - (*of_class(scores, label) - greatest)
            });
        }
    }
    Ok(())
}

/// Writes the softmax of up to [`LINES_AT_ONCE`] `lines` of `count` neighbours.
///
/// # Safety
/// Both operands, each a start and the distance between lines, are valid for them.
unsafe fn probabilities<S: Simd>(
    simd: S,
    (scores, from): (*mut f32, isize),
    (results, to): (*mut f32, isize),
    [lines, count]: [usize; 2],
) {
    simd.compile(
        #[inline(always)]
        // SAFETY: promised by the caller.
        move || unsafe {
            // Missing lines repeat the last.
            let line = |number: usize| number.min(lines - 1) as isize;
            let scores: [_; LINES_AT_ONCE] = std::array::from_fn(|number| scores.offset(line(number) * from));
            let results: [_; LINES_AT_ONCE] = std::array::from_fn(|number| results.offset(line(number) * to));
            let lowest = simd.splat(f32::NEG_INFINITY);
            let (mut greatest, mut sums) = ([lowest; LINES_AT_ONCE], [simd.splat(0.0); LINES_AT_ONCE]);
            macro_rules! each_vector {
                (|$at:ident, $lanes:ident| $work:expr) => {
                    memory::for_each_vector::<S, 0>(
                        count,
                        [],
                        #[inline(always)]
                        |$at, $lanes, []| $work,
                    )
                };
            }
            macro_rules! loaded {
                ($lines:ident, $at:ident, $lanes:ident) => {{
                    let mut vectors = [lowest; LINES_AT_ONCE];
                    for (vector, line) in vectors.iter_mut().zip($lines) {
                        *vector =
                            math::keep_first(simd, memory::load(simd, line.offset($at), 1, $lanes), $lanes, lowest);
                    }
                    vectors
                }};
            }
            let several = Several(simd);
            each_vector!(|at, lanes| greatest = several.at_least(greatest, loaded!(scores, at, lanes)));
            for vector in &mut greatest {
                *vector = simd.splat(math::fold_lanes(simd, *vector, |a, b| if a < b { b } else { a }));
            }
            each_vector!(|at, lanes| {
                let weights = several.exp_of_moderate(several.sub(loaded!(scores, at, lanes), greatest));
                sums = several.add(sums, weights);
                for (line, weight) in results.into_iter().zip(weights) {
                    memory::store(simd, line.offset(at), 1, lanes, weight);
                }
            });
            for vector in &mut sums {
                *vector = simd.splat(1.0 / math::fold_lanes(simd, *vector, |a, b| a + b));
            }
            each_vector!(|at, lanes| {
                for (line, share) in results.into_iter().zip(several.mul(loaded!(results, at, lanes), sums)) {
                    memory::store(simd, line.offset(at), 1, lanes, share);
                }
            });
        },
    );
}

/// Writes one line's softmax. Returns the greatest score, and the sum of exponentials measured from it, less 1.
///
/// # Safety
/// Both lines, each a start and a stride, are valid for `count` values.
unsafe fn normalise<S: Simd>(
    simd: S,
    kind: SoftmaxKind,
    (scores, from): (*mut f32, isize),
    (results, to): (*mut f32, isize),
    count: usize,
) -> (f32, f32) {
    simd.compile(
        #[inline(always)]
        // SAFETY: promised by the caller.
        || unsafe {
            let (lowest, zero) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0));
            let (mut greatest, mut sum) = (lowest, zero);
            memory::for_each_vector::<S, 1>(
                count,
                [from],
                #[inline(always)]
                |at, lanes, [from]| {
                    let score = memory::load(simd, scores.offset(at * from), from, lanes);
                    let score = math::keep_first(simd, score, lanes, lowest);
                    greatest = simd.at_least(greatest, score);
                },
            );
            let greatest = math::fold_lanes(simd, greatest, f32::max);
            // Each greatest score adds exactly 1. Counting those apart keeps terms that are too small to change that.
            let mut ties = zero;
            memory::for_each_vector::<S, 2>(
                count,
                [from, to],
                #[inline(always)]
                |at, lanes, [from, to]| {
                    let shifted =
                        simd.sub(memory::load(simd, scores.offset(at * from), from, lanes), simd.splat(greatest));
                    let [weight] = Several(simd).exp_of_moderate([shifted]);
                    let (is_greatest, term) = (simd.equal(shifted, zero), math::keep_first(simd, weight, lanes, zero));
                    ties = simd.add(ties, simd.select(is_greatest, term, zero));
                    sum = simd.add(sum, simd.select(is_greatest, zero, term));
                    let stored = if kind == SoftmaxKind::Log { shifted } else { weight };
                    memory::store(simd, results.offset(at * to), to, lanes, stored);
                },
            );
            let rest = math::fold_lanes(simd, sum, |a, b| a + b) + (math::fold_lanes(simd, ties, |a, b| a + b) - 1.0);
            let total = simd.splat(if kind == SoftmaxKind::Log { rest.ln_1p() } else { 1.0 + rest });
            memory::for_each_vector::<S, 1>(
                count,
                [to],
                #[inline(always)]
                |at, lanes, [to]| {
                    let stored = memory::load(simd, results.offset(at * to), to, lanes);
                    let result =
                        if kind == SoftmaxKind::Log { simd.sub(stored, total) } else { simd.div(stored, total) };
                    memory::store(simd, results.offset(at * to), to, lanes, result);
                },
            );
            (greatest, rest)
        },
    )
}

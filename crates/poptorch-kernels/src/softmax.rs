//! Softmax and cross-entropy, a line of scores at a time.

use poptorch_primitive::{CrossEntropy, Elements, Fault, Scores, Softmax, SoftmaxKind};

use crate::call::Call;
use crate::nest::{Level, Nest};
use crate::plain::RawElements;
use crate::simd::{Several, Simd, math, memory};

pub(crate) fn softmax<S: Simd>(simd: S, softmax: &Softmax, call: Call) {
    let strides = |axis: usize| [call.strides(0)[axis], call.strides(1)[axis]];
    let others = (0..call.block.len()).filter(|&axis| axis != softmax.axis);
    let lines: Nest<2> = others.map(|axis| Level::new(call.block[axis].len(), strides(axis))).collect();
    let (corners, along) = ([0, 1].map(|operand| call.corner::<f32>(operand, call.block)), strides(softmax.axis));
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
                    greatest = simd.select(simd.less(greatest, score), score, greatest);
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
                    let [weight] = Several(simd).exp([shifted]);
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

//! Sums of rows of `f32`, in which adding to the running sums is the routine's last instruction.

use poptorch_primitive::{Expr, Term};
use poptorch_tensor::DType;

use crate::Scratch;
use crate::gemm::parts;
use crate::lanes::{Machine, PAIRS, Plane, Routine, Walk};
use crate::simd::{Simd, math, memory};

/// The running sums. They stay in the first-level cache.
const RUNNING: usize = 4096;
/// The terms of a running sum before it joins its total, which keeps rounding errors small.
const TERMS: usize = 64;

const LONGEST_ROW: usize = 16 << 10;

/// The routine that adds `expr` to a last argument.
pub(super) fn adder(expr: &Expr) -> Option<Routine> {
    let args: Vec<_> = (0..=expr.args().len()).map(Term::arg).collect();
    let sum = expr.apply(&args).pop()? + args.last()?;
    Routine::new(&Expr::new(&[expr.args(), &[DType::F32]].concat(), &[sum]).ok()?)
}

pub(super) struct Adder<'a> {
    machine: Machine<'a>,
    running: *mut f32,
}

impl<'a> Adder<'a> {
    pub(super) fn scratch_bytes(routine: &Routine) -> usize {
        Machine::scratch_bytes(routine) + Scratch::bytes_of::<f32>(RUNNING)
    }

    pub(super) fn new<S: Simd>(routine: &'a Routine, scratch: &mut Scratch) -> Self {
        Self { machine: Machine::new::<S>(routine, scratch), running: scratch.take(RUNNING) }
    }

    /// Adds what it can of the plane to the operand `totals`, which follows the arguments. Returns how many of the
    /// first rows and columns that is.
    ///
    /// # Safety
    /// The plane of each argument is valid to read, and of the totals to read and write.
    pub(super) unsafe fn add<S: Simd>(&mut self, simd: S, plane: Plane, totals: usize) -> [usize; 2] {
        let (down, across, pair) = (plane.rows.strides[totals], plane.columns.strides[totals], 2 * S::LANES);
        let (tall, columns) = (plane.rows.size / PAIRS * PAIRS, plane.columns.size / pair * pair);
        // A row's own sum must not depend on its neighbours, so one that is left over fills a run by itself.
        let rows = if across == 0 && (down != 0 || plane.rows.size == 1) { plane.rows.size } else { tall };
        // One long row is faster in chunks than four times over.
        let is_long_line = across == 0 && plane.columns.size > LONGEST_ROW;
        if rows == 0
            || columns == 0
            || is_long_line
            || (down != 0 && across != 0)
            || !self.machine.lies_in_rows(plane, totals)
        {
            return [0, 0];
        }
        let (tallest, widest) =
            if across == 0 { (RUNNING / pair, TERMS * pair) } else { (TERMS * PAIRS, RUNNING / PAIRS) };
        let (running, corner) = (self.running, plane.corners[totals].cast::<f32>());
        for rows in parts(0..tall, tallest).chain(parts(tall..rows, 1)) {
            let (turns, is_alone) = (rows.len().div_ceil(PAIRS), rows.len() == 1);
            for columns in parts(0..columns, widest) {
                // Each row has a pair of vectors of its own, or else each row of a run has a row of them.
                let (step, hop, turn, count) = match across {
                    0 => (0, pair, PAIRS * pair, turns * PAIRS * pair),
                    _ => (S::LANES, columns.len(), 0, PAIRS * columns.len()),
                };
                let sums = Walk { start: running, step, hop: hop as isize, turn: turn as isize, is_repeated: false };
                let first = [rows.start, columns.start];
                let walk = |operand| match (operand < totals).then(|| Walk::of::<S>(plane, operand, first, PAIRS)) {
                    Some(walk) if is_alone => Walk { hop: 0, ..walk },
                    walk => walk.unwrap_or(sums),
                };
                let to = corner.wrapping_offset(rows.start as isize * down + columns.start as isize * across);
                // SAFETY: the runs lie in the plane, and the running sums, which only the last instruction reads, fit.
                unsafe {
                    running.write_bytes(0, count);
                    self.machine.sweep(simd, walk, [turns, columns.len()], PAIRS);
                    match across {
                        0 => add_across(simd, running, rows.len(), (to, down)),
                        _ => add_down(simd, running, columns.len(), (to, across)),
                    }
                }
            }
        }
        [rows, columns]
    }
}

/// Adds each row's pair of vectors to its total.
unsafe fn add_across<S: Simd>(simd: S, running: *const f32, rows: usize, (totals, stride): (*mut f32, isize)) {
    simd.compile(
        #[inline(always)]
        move || {
            for row in 0..rows {
                // SAFETY: promised by the caller.
                unsafe {
                    let pair = running.add(row * 2 * S::LANES);
                    let sum = simd.add(simd.load(pair), simd.load(pair.add(S::LANES)));
                    *totals.offset(row as isize * stride) += math::fold_lanes(simd, sum, |a, b| a + b);
                }
            }
        },
    );
}

/// Adds the rows of a run to the totals of their columns.
unsafe fn add_down<S: Simd>(simd: S, running: *const f32, columns: usize, (totals, stride): (*mut f32, isize)) {
    simd.compile(
        #[inline(always)]
        move || {
            for column in (0..columns).step_by(S::LANES) {
                // SAFETY: promised by the caller.
                unsafe {
                    let (place, mut sum) = (totals.offset(column as isize * stride), simd.splat(0.0));
                    for row in 0..PAIRS {
                        sum = simd.add(sum, simd.load(running.add(row * columns + column)));
                    }
                    let total = simd.add(memory::load(simd, place, stride, S::LANES), sum);
                    memory::store(simd, place, stride, S::LANES, total);
                }
            }
        },
    );
}

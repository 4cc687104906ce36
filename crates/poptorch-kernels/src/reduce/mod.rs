//! Reductions of an expression's results.

mod sums;

use poptorch_primitive::{Layout, Reduce, Reduction};
use poptorch_tensor::{DType, Shape};

use crate::call::Call;
use crate::lanes::{Chunk, Loop, Machine, Part, Plane, Routine, Values};
use crate::nest::{Level, MAX_OPERANDS, Nest};
use crate::simd::{Simd, math, memory};
use sums::Adder;

#[derive(Debug)]
pub(crate) struct ReduceKernel {
    routine: Routine,
    /// For a sum: adds the expression to one more argument, after the others.
    adder: Option<Routine>,
    reduction: Reduction,
    axes: Vec<usize>,
    order: Shape,
}

impl ReduceKernel {
    pub(crate) fn new(reduce: &Reduce, layouts: &[Layout]) -> Option<Self> {
        use Reduction::{Max, Min, Product, Sum};
        if reduce.expr.output_types().ne([DType::F32]) || !matches!(reduce.reduction, Sum | Product | Max | Min) {
            return None;
        }
        let inputs = &layouts[..layouts.len() - 1];
        let order = inputs.iter().find(|input| input.is_injective()).unwrap_or(&inputs[0]).order();
        Some(Self {
            routine: Routine::new(&reduce.expr)?,
            adder: (reduce.reduction == Sum).then(|| sums::adder(&reduce.expr)).flatten(),
            reduction: reduce.reduction,
            axes: reduce.axes.clone(),
            order,
        })
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Machine::scratch_bytes(&self.routine) + self.adder.as_ref().map_or(0, Adder::scratch_bytes)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, mut call: Call) {
        let output = call.layouts.len() - 1;
        let is_kept = |axis: &usize| !self.axes.contains(axis);
        let mut corners = crate::map::corners(&call, call.block);
        let origin = call.block.iter().enumerate().map(|(axis, range)| if is_kept(&axis) { range.start } else { 0 });
        corners[output] = call.address(output, origin);
        let identity = self.reduction.identity(DType::F32).to_f64() as f32;

        let kept = self.order.iter().copied().filter(is_kept);
        let mut totals: Nest<1> =
            kept.map(|axis| Level::new(call.block[axis].len(), [call.strides(output)[axis]])).collect();
        let line = totals.pop();
        for [start] in (0..totals.count()).map(|turn| totals.offsets(turn)) {
            // SAFETY: the kept axes of the block are the output's region.
            (0..line.size as isize).for_each(|at| unsafe {
                *corners[output].cast::<f32>().offset(start + at * line.strides[0]) = identity
            });
        }

        let level = |axis: usize| {
            let mut level = Loop::new(call.block[axis].len(), call.layouts.iter().map(|layout| layout.strides()[axis]));
            level.strides[output] *= isize::from(is_kept(&axis));
            level
        };
        let mut nest: Nest<MAX_OPERANDS> = self.order.iter().map(|&axis| level(axis)).collect();
        let (columns, rows) = (nest.pop(), nest.pop());
        let mut machine = Machine::new::<S>(&self.routine, &mut call.scratch);
        let mut adder = self.adder.as_ref().map(|adder| Adder::new::<S>(adder, &mut call.scratch));
        for turn in 0..nest.count() {
            let corners = self.routine.moved(&corners, &nest.offsets(turn));
            let totals = Totals {
                corner: corners[output].cast(),
                row_stride: rows.strides[output],
                column_stride: columns.strides[output],
                identity,
            };
            let plane = Plane { corners: &corners, rows: &rows, columns: &columns };
            // SAFETY: the nest visits the block, which is the region of every input.
            let done = adder.as_mut().map_or([0; 2], |adder| unsafe { adder.add(simd, plane, output) });
            let right = Part { rows: 0..done[0], columns: done[1]..columns.size };
            let below = Part { rows: done[0]..rows.size, columns: 0..columns.size };
            for part in [right, below].into_iter().filter(|part| !part.is_empty()) {
                simd.compile(
                    #[inline(always)]
                    // SAFETY: as above.
                    || unsafe {
                        machine.scan_plane(
                            simd,
                            plane,
                            part,
                            #[inline(always)]
                            |values, chunk| totals.take(simd, self.reduction, values, chunk),
                        )
                    },
                );
            }
        }
    }
}

/// The outputs of one plane. A stride is 0 along an axis that is reduced.
struct Totals {
    corner: *mut f32,
    row_stride: isize,
    column_stride: isize,
    identity: f32,
}

impl Totals {
    /// # Safety
    /// `values` holds the chunk, and the chunk's totals are valid to read and write.
    #[inline(always)]
    unsafe fn take<S: Simd>(&self, simd: S, reduction: Reduction, values: Values, chunk: Chunk) {
        macro_rules! fold {
            (|$a:ident, $b:ident| $vectors:expr, $scalars:expr) => {
                // SAFETY: promised by the caller.
                unsafe {
                    self.fold(
                        simd,
                        values,
                        chunk,
                        #[inline(always)]
                        |$a, $b| $vectors,
                        |$a, $b| $scalars,
                    )
                }
            };
        }
        match reduction {
            Reduction::Sum => fold!(|a, b| simd.add(a, b), a + b),
            Reduction::Product => fold!(|a, b| simd.mul(a, b), a * b),
            Reduction::Max => fold!(|a, b| math::max(simd, a, b), if a < b || b.is_nan() { b } else { a }),
            _ => fold!(|a, b| math::min(simd, a, b), if b < a || b.is_nan() { b } else { a }),
        }
    }

    /// Each chunk is combined on its own before it joins the total, which keeps rounding errors small.
    #[inline(always)]
    unsafe fn fold<S: Simd>(
        &self,
        simd: S,
        values: Values,
        chunk: Chunk,
        vectors: impl Fn(S::Vector, S::Vector) -> S::Vector,
        scalars: impl Fn(f32, f32) -> f32,
    ) {
        let identity = simd.splat(self.identity);
        let rows_at_once = if self.row_stride == 0 { chunk.height } else { 1 };
        for first_row in (0..chunk.height).step_by(rows_at_once) {
            let offset =
                (chunk.row + first_row) as isize * self.row_stride + chunk.column as isize * self.column_stride;
            // SAFETY: promised to `take`.
            unsafe {
                let (totals, mut across) = (self.corner.offset(offset), identity);
                for column in (0..chunk.width).step_by(S::LANES) {
                    let (count, mut down) = (S::LANES.min(chunk.width - column), identity);
                    for row in first_row..first_row + rows_at_once {
                        down = vectors(
                            down,
                            simd.load(values.start.add((row * chunk.pitch + column) / S::LANES * values.step)),
                        );
                    }
                    if self.column_stride == 0 {
                        across = vectors(
                            across,
                            if count < S::LANES { math::keep_first(simd, down, count, identity) } else { down },
                        );
                    } else {
                        let totals = totals.offset(column as isize * self.column_stride);
                        let total = vectors(memory::load(simd, totals, self.column_stride, count), down);
                        memory::store(simd, totals, self.column_stride, count, total);
                    }
                }
                if self.column_stride == 0 {
                    *totals = scalars(*totals, math::fold_lanes(simd, across, &scalars));
                }
            }
        }
    }
}

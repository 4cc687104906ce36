//! Stacks of matrix products.

use poptorch_primitive::{Layout, Region};

use crate::Cpu;
use crate::call::Call;
use crate::gemm::{Epilogue, Factor, Gemm};
use crate::lanes::{Machine, Routine};
use crate::nest::Offsets;
use crate::simd::Simd;

/// Beside a block of more rows, packing takes no time worth the memory.
const MOST_ROWS_TO_GAIN: usize = 512;

#[derive(Debug)]
pub(crate) struct MatmulKernel {
    pub(crate) gemm: Gemm,
    epilogue: Routine,
    /// Which factor gives the rows: 0, or 1 to compute the transposed product, which has the same bits.
    left: usize,
    /// Whether it is faster with its right factor packed already, which is then never the one to give the rows.
    pub(crate) gains_by_packing: bool,
}

impl MatmulKernel {
    pub(crate) fn new(gemm: Gemm, epilogue: Routine, layouts: &[Layout], block: &[usize], cpu: &Cpu) -> Self {
        let [(plain, packing), (transposed, _)] = [0, 1].map(|left| estimate(left, layouts, block, cpu));
        let left = usize::from(transposed < plain);
        let [a, b] = [0, 1].map(|factor| &layouts[factor].shape()[block.len() - 3..]);
        let gemm = gemm.rounding_for(cpu, [a[0], b[1], a[1]]);
        // A part of the depth might end in the middle of a packed pair.
        let gains_by_packing = block.len() == 3
            && block[0] <= MOST_ROWS_TO_GAIN
            && plain - packing <= transposed
            && layouts[layouts.len() - 1].strides()[1] == 1
            && (!gemm.is_in_pairs() || block[2] == a[1]);
        let is_upright = |factor: usize| layouts[factor].strides()[block.len() - 3 + factor] != 1;
        let gemm = if is_upright(0) && is_upright(left) { gemm.for_upright_left() } else { gemm };
        Self { gemm: if block.len() > 3 { gemm.skipping_zeros() } else { gemm }, epilogue, left, gains_by_packing }
    }

    pub(crate) fn scratch_bytes(&self, block: &[usize]) -> usize {
        let [rows, columns, depth] = [3, 2, 1].map(|from_end| block[block.len() - from_end]);
        let transposed = if self.left == 1 { self.gemm.scratch_bytes(columns, rows, depth) } else { 0 };
        self.gemm.scratch_bytes(rows, columns, depth).max(transposed) + Machine::scratch_bytes(&self.epilogue)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) {
        let (stacked, depth) = (call.block.len() - 3, &call.block[call.block.len() - 1]);
        let mut corners = Region::from(&call.block[..stacked + 2]);
        if corners.elements() == 0 {
            return;
        }
        corners[stacked..].iter_mut().for_each(|range| range.end = range.start + 1);
        let packed = call.packed_from(&call.block[stacked + 1], depth.start);
        let first = if packed.is_some() { 0 } else { self.left };
        corners.for_each(|corner| {
            let mut scratch = call.scratch;
            let [left, right] = [first, 1 - first].map(|factor| {
                let (outer, inner, strides) = (stacked + factor, stacked + 1 - factor, call.strides(factor));
                let index = corner.iter().enumerate().map(|(axis, &at)| if axis == inner { depth.start } else { at });
                // SAFETY: the lists last only as long as this product.
                unsafe {
                    let outer = Offsets::new([(call.block[outer].len(), strides[outer])], &mut scratch);
                    let depth = Offsets::new([(depth.len(), strides[inner])], &mut scratch);
                    Factor { start: call.address(factor, index), outer, depth }
                }
            });
            let (rows, columns) = ([(stacked + first, left.outer.len(), 1)], stacked + 1 - first);
            let mut epilogue = Epilogue::new::<S>(&self.epilogue, &call, corner, rows, columns, &mut scratch);
            // SAFETY: the factors and the epilogue cover one matrix of the block.
            unsafe { self.gemm.multiply(simd, left, (right, packed), &mut epilogue, scratch) };
        });
    }
}

/// Roughly the cycles that one matrix of a block takes, if factor `left` gives the rows; and those of them that go on
/// packing the right factor.
fn estimate(left: usize, layouts: &[Layout], block: &[usize], cpu: &Cpu) -> (f64, f64) {
    let (row_axis, column_axis) = (block.len() - 3 + left, block.len() - 2 - left);
    let [rows, columns, depth] = [row_axis, column_axis, block.len() - 1].map(|axis| block[axis] as f64);
    let lanes = cpu.instruction_set().lanes() as f64;
    let is_along = |operand: usize, axis: usize| {
        layouts[operand].strides()[axis].abs() <= 1 || layouts[operand].shape()[axis] == 1
    };
    // A narrow tile waits for each sum, and so takes as long as one of a vector and a half.
    let arithmetic = rows.max(4.0) * (columns / lanes).ceil().max(1.5) * depth / 2.0;
    let pack_right = columns * depth * if is_along(1 - left, column_axis) { 0.3 } else { 0.6 };
    let pack_left = rows * depth * if is_along(left, column_axis) { 0.0 } else { 0.5 };
    let crosswise = (2..layouts.len()).filter(|&operand| !is_along(operand, column_axis)).count();
    (arithmetic + pack_right + pack_left + rows * columns * 0.5 * crosswise as f64, pack_right)
}

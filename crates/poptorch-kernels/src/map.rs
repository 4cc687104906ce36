//! Elementwise maps.

use std::ops::Range;

use poptorch_primitive::{Layout, Map};
use poptorch_tensor::Shape;

use crate::call::Call;
use crate::lanes::{Loop, Machine, Routine};
use crate::nest::{MAX_OPERANDS, Nest};
use crate::simd::Simd;

#[derive(Debug)]
pub(crate) struct MapKernel {
    routine: Routine,
    order: Shape,
}

impl MapKernel {
    pub(crate) fn new(map: &Map, layouts: &[Layout]) -> Option<Self> {
        Some(Self { routine: Routine::new(&map.expr)?, order: layouts.last()?.order() })
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Machine::scratch_bytes(&self.routine)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, mut call: Call) {
        let mut machine = Machine::new::<S>(&self.routine, &mut call.scratch);
        // SAFETY: the nest visits the block, which is the region of every operand.
        unsafe { machine.map(simd, &corners(&call, call.block), nest(&call, &self.order)) };
    }
}

/// The first element of `region` in each operand.
pub(crate) fn corners(call: &Call, region: &[Range<usize>]) -> [*mut u8; MAX_OPERANDS] {
    let mut corners = [std::ptr::null_mut(); MAX_OPERANDS];
    (0..call.layouts.len()).for_each(|operand| corners[operand] = call.corner(operand, region));
    corners
}

fn nest(call: &Call, order: &[usize]) -> Nest<MAX_OPERANDS> {
    let strides = |axis: usize| call.layouts.iter().map(move |layout| layout.strides()[axis]);
    order.iter().map(|&axis| Loop::new(call.block[axis].len(), strides(axis))).collect()
}

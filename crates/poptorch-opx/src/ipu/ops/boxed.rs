//! Primitives whose iteration space is their one output, and which run in boxes of whole lines.

use poptorch_primitive::AxisKind;
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Mapping};

use super::spread::{Turns, even_parts, tiles_for};
use super::work::result;
use crate::ipu::{GrowCx, Opx, OpxError};

/// Lowers a scan, a sort, an iota, a bit cast, or a gather or scatter of elements.
pub(super) struct BoxedOpx;

impl Opx for BoxedOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let computation = cx.site().computation();
        let shape = &computation.outputs()[0].shape;
        if shape.contains(&0) {
            return Ok(vec![result(cx, 0, Mapping::new([]))]);
        }
        let space = computation.space().iter();
        let cuttable: Vec<_> = space.map(|axis| if axis.kind == AxisKind::Parallel { axis.size } else { 1 }).collect();
        let elements = computation.operands().iter().map(|ty| ty.shape.elements()).max().unwrap_or(0);
        let grid = cx.grid(shape, &even_parts(&cuttable, tiles_for(cx, elements), 1));
        let output = result(cx, 0, grid.clone());
        let operands = cx.inputs().iter().chain([&output]).cloned().collect();
        cx.compute([Blocks::new(computation.clone(), operands, grid)]);
        Ok(vec![output])
    }
}

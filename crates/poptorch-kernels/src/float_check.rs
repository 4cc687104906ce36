//! A copy that stops at a NaN or an infinity.

use poptorch_primitive::Fault;
use poptorch_tensor::{DType, TensorType};

use crate::call::Call;
use crate::half;
use crate::nest::{Level, Nest};

pub(crate) fn supports(operands: &[TensorType]) -> bool {
    matches!(operands[0].dtype, DType::F32 | DType::F16 | DType::BF16) && operands[1].dtype == DType::F32
}

pub(crate) fn run(call: Call) -> Result<(), Fault> {
    match call.types[0].dtype {
        DType::F16 => copy(call, half::from_f16),
        DType::BF16 => copy(call, half::from_bf16),
        _ => copy(call, |x: f32| x),
    }
}

fn copy<T: Copy>(call: Call, widen: impl Fn(T) -> f32) -> Result<(), Fault> {
    let level = |axis: usize| Level::new(call.block[axis].len(), (0..3).map(|operand| call.strides(operand)[axis]));
    let mut nest: Nest<3> = (0..call.block.len()).map(level).collect();
    let line = nest.pop();
    let (from, origins) = (call.corner::<T>(0, call.block), call.corner::<f32>(1, call.block));
    let to = call.corner::<T>(2, call.block);
    for starts in (0..nest.count()).map(|turn| nest.offsets(turn)) {
        for at in 0..line.size as isize {
            let offset = |operand: usize| starts[operand] + at * line.strides[operand];
            // SAFETY: the nest and the line visit the block, which is the region of every operand.
            unsafe {
                let x = *from.offset(offset(0));
                if !widen(x).is_finite() {
                    match *origins.offset(offset(1)) {
                        origin if widen(x).is_nan() && !origin.is_nan() => return Err(Fault::NotANumber),
                        origin if origin.is_finite() => return Err(Fault::Infinity),
                        _ => {}
                    }
                }
                *to.offset(offset(2)) = x;
            }
        }
    }
    Ok(())
}

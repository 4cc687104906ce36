//! Pools and their gradients, which run where their input is and fetch only a halo.

use poptorch_primitive::{Computation, Pooling, Primitive, Window};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping, Split};

use super::follow::{best_grid, grid_behind};
use super::spread::{Turns, boxes, even_parts, tiles_for};
use super::windows;
use super::work::Value;
use crate::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// Lowers a pool or its gradient.
pub(super) struct PoolOpx;

impl Opx for PoolOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (primitive, inputs) = (cx.site().computation().primitive(), Value::inputs(cx));
        let output = match primitive {
            Primitive::Pool(pool) if windows::are_large(cx, pool) => windows::pool(cx, pool, &inputs[0]),
            // The gradient of an average reads no window.
            Primitive::PoolGrad(grad) if grad.pool.pooling == Pooling::Max && windows::are_large(cx, &grad.pool) => {
                windows::max_gradient(cx, &grad.pool, &inputs[0], &inputs[1])
            }
            _ => whole_windows(cx, primitive.clone(), &inputs, windows::output),
        };
        Ok(vec![output?])
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        if op.input_view(input).is_injective() { CreatorType::Create } else { CreatorType::DeadEnd }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        super::LAST_RESORT
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        Ok(boxes(cx, &cx.computation().inputs()[input].shape, &[]).into())
    }
}

/// Emits a pool or its gradient in one step. `place` gets the grid of the results, and says where they go.
pub(super) fn whole_windows(
    cx: &mut GrowCx,
    primitive: Primitive,
    inputs: &[Value],
    place: impl FnOnce(&mut GrowCx, &Grid) -> Operand,
) -> Result<Operand, OpxError> {
    let computation = Computation::new(primitive, inputs.iter().map(Value::ty).collect())?;
    let (shape, behind) = (&computation.outputs()[0].shape, |input: usize| grid_behind(cx, &inputs[input].operand));
    let followed = match computation.primitive() {
        Primitive::Pool(pool) => {
            behind(0).and_then(|x| best_grid(cx, [x])).map(|x| moved(&x, &pool.windows, shape, first_window))
        }
        Primitive::PoolGrad(grad) => {
            let of_gradient = behind(1).map(|dy| moved(&dy, &grad.pool.windows, shape, first_position));
            best_grid(cx, behind(0)).or_else(|| best_grid(cx, of_gradient))
        }
        _ => return Err(OpxError::NoOpx),
    };
    let elements = shape.elements().max(computation.inputs()[0].shape.elements());
    let grid = followed.unwrap_or_else(|| cx.grid(shape, &even_parts(shape, tiles_for(cx, elements), 1)));
    let output = place(cx, &grid);
    let operands = inputs.iter().map(|input| &input.operand).chain([&output]).cloned().collect();
    cx.compute([Blocks::new(computation, operands, grid)]);
    Ok(output)
}

/// `grid` over another `shape`, with each boundary along a spatial axis where `boundary` puts it.
fn moved(grid: &Grid, windows: &[Window], shape: &[usize], boundary: fn(&Window, usize) -> usize) -> Grid {
    let spatial = grid.splits()[2..].iter().zip(windows).zip(&shape[2..]).map(|((split, window), &size)| {
        let at = |position: usize| match position {
            0 => 0,
            _ if position == split.size() => size,
            _ => boundary(window, position).min(size),
        };
        let parts = split.parts().map(|(part, offset)| (at(part.start)..at(part.end), offset));
        Split::listed(size, parts).expect("boundaries keep their order")
    });
    grid.with_splits(grid.splits()[..2].iter().cloned().chain(spatial))
}

/// The first window whose middle is not before `position`.
fn first_window(window: &Window, position: usize) -> usize {
    (position + window.padding.0).saturating_sub((window.span() - 1) / 2).div_ceil(window.stride)
}

/// The middle of a window.
fn first_position(window: &Window, number: usize) -> usize {
    (number * window.stride + (window.span() - 1) / 2).saturating_sub(window.padding.0)
}

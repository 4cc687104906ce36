//! The [`Opx`] of every primitive but products, views, assembling and calls.

use poptorch_ir::Graph;
use poptorch_primitive::Primitive;
use poptorch_tensor::DType;

use super::Opx;

/// The Opx of `primitive`, if it is one of these.
pub(super) fn opx_for(_primitive: &Primitive) -> Option<&'static dyn Opx> {
    None
}

/// For each tensor, by index, the 16-bit type in which it is kept although the graph says `f32`.
pub(super) fn narrow_types(graph: &Graph) -> Vec<Option<DType>> {
    vec![None; graph.tensor_count()]
}

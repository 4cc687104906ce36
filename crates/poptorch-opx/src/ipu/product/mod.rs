//! The [`Opx`] of matmuls and convolutions.

use poptorch_primitive::Primitive;

use super::Opx;

/// The Opx of `primitive`, if it is a contraction.
pub(super) fn opx_for(_primitive: &Primitive) -> Option<&'static dyn Opx> {
    None
}

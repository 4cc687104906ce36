//! What the options on tensor locations mean for one tensor.

use poptorch_ir::{Role, State};
use poptorch_options::{Options, TensorClass};
use poptorch_tensor::TensorType;

/// Where a tensor is between the parts that use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::ipu) enum Keeping {
    #[default]
    OnComputeTiles,
    OnIoTiles,
    /// Each flag says whether it passes through the IO tiles that way.
    OffChip {
        loads_by_io: bool,
        stores_by_io: bool,
    },
}

impl Keeping {
    pub(in crate::ipu) fn of(class: Option<TensorClass>, ty: &TensorType, options: &Options) -> Self {
        let (Some(class), elements @ 1..) = (class, ty.shape.elements()) else { return Self::OnComputeTiles };
        let location = options.tensor_location(class);
        let is_large = class == TensorClass::Accumulator || elements >= location.min_elements_for_off_chip;
        if !location.on_chip && is_large {
            Self::OffChip { loads_by_io: location.io_tiles_to_load, stores_by_io: location.io_tiles_to_store }
        } else if location.on_chip && location.io_tiles_to_store {
            Self::OnIoTiles
        } else {
            Self::OnComputeTiles
        }
    }
}

/// `None` for hyper-parameters, counters and the random state, which stay on the tiles.
pub(in crate::ipu) fn class_of(state: &State) -> Option<TensorClass> {
    match state.role {
        Role::Weight | Role::Buffer => Some(TensorClass::Weight),
        Role::Optimizer if state.accumulated_weight().is_some() => Some(TensorClass::Accumulator),
        Role::Optimizer if state.name.starts_with("Accl") => Some(TensorClass::Optimizer),
        _ => None,
    }
}

/// Whether each replica keeps only its shard of `state`. Buffers may differ between replicas, so they stay whole.
pub(super) fn is_sharded(state: &State, options: &Options) -> bool {
    let Some(class) = class_of(state).filter(|_| state.role != Role::Buffer) else { return false };
    let location = options.tensor_location(class);
    let least =
        if class == TensorClass::Accumulator { 0 } else { location.min_elements_for_replicated_tensor_sharding };
    location.replicated_tensor_sharding && options.replication_factor() > 1 && state.ty.shape.elements() >= least.max(2)
}

//! Lowering for IPUs: which tile keeps each element, and which does each piece of work.
//!
//! Start at [`lower`]. Each primitive has an [`Opx`], which emits its steps and has a say in how the tensors that it
//! reads are laid out.

mod context;
mod emit;
mod ops;
mod opx;
mod product;
mod settings;
mod site;

use poptorch_ir::Graph;
use poptorch_program::ipu::{IpuTarget, TileProgram};

pub use context::{CreateCx, GrowCx};
pub use opx::{CreatorType, Opx, OpxError, ViewChanger};
pub use settings::{Calls, Settings};
pub use site::Site;

use crate::LowerError;

/// Lowers scheduled, expanded graphs, which share their state by name, to a program with one routine for each.
pub fn lower<E: From<LowerError>>(
    routines: &[(&str, &Graph)],
    _target: &IpuTarget,
    _settings: &Settings,
    _calls: Calls<'_, E>,
) -> Result<TileProgram, E> {
    let primitives = routines.iter().flat_map(|(_, graph)| graph.nodes()).filter_map(|(_, node)| node.primitive());
    let _ = primitives.map(|primitive| product::opx_for(primitive).or_else(|| ops::opx_for(primitive)));
    Err(LowerError::Opx { op: "the graph".into(), problem: OpxError::NoOpx.into() }.into())
}

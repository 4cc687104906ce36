//! Lowering for IPUs: which tile keeps each element, and which does each piece of work.
//!
//! Start at [`lower`]. Each primitive has an [`Opx`], which emits its steps and has a say in how the tensors that it
//! reads are laid out. A custom op can have one too:
//!
//! ```
//! use poptorch_opx::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Settings, Site};
//! use poptorch_program::Operand;
//! use poptorch_program::ipu::{Grid, Mapping};
//!
//! /// Lowers a custom op that gives its input back, and wants that on the last tile.
//! struct Identity;
//!
//! impl Opx for Identity {
//!     fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
//!         let x = cx.inputs()[0].clone();
//!         Ok(vec![if cx.input_dies(0) { x } else { cx.clone_and_copy(&x)? }])
//!     }
//!
//!     fn creator_type(&self, _: &Site, _input: usize) -> CreatorType {
//!         CreatorType::Create
//!     }
//!
//!     fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
//!         Ok(Grid::on_tile(&cx.computation().inputs()[input].shape, cx.tiles().end - 1).into())
//!     }
//! }
//!
//! let settings = Settings::default().with_opx("com.example.identity", Identity);
//! ```

mod allocate;
mod assemble;
mod checks;
mod choose;
mod context;
mod control;
mod driver;
mod emit;
mod follow;
mod function;
mod ops;
mod opx;
mod product;
mod results;
mod scope;
mod settings;
mod site;
mod view;
mod walk;

use std::borrow::Cow;

use poptorch_ir::Graph;
use poptorch_program::ipu::{IpuTarget, TileProgram, TileProgramBuilder};

pub use context::{CreateCx, GrowCx};
pub use opx::{CreatorType, Opx, OpxError, ViewChanger};
pub use settings::{Calls, Settings};
pub use site::Site;

use crate::LowerError;
use driver::Lowering;
use scope::{Scope, Unit, Units};
use site::Shared;

/// Lowers scheduled, expanded graphs, which share their state by name, to a program with one routine for each.
///
/// A state has one variable in the whole program; inputs, outputs and the loss have one in each routine. Within a
/// routine, no state changes before the last node that can fault has run.
pub fn lower<E: From<LowerError>>(
    routines: &[(&str, &Graph)],
    target: &IpuTarget,
    settings: &Settings,
    calls: Calls<'_, E>,
) -> Result<TileProgram, E> {
    let (mut units, mut numbered) = (Units::new(calls), Vec::new());
    for &(name, graph) in routines {
        numbered.push((name, units.add(Cow::Borrowed(graph))?));
    }
    Ok(lower_units(&units.units, &numbered, target, settings)?)
}

fn lower_units(
    units: &[Unit],
    routines: &[(&str, usize)],
    target: &IpuTarget,
    settings: &Settings,
) -> Result<TileProgram, LowerError> {
    if !(0.0..=1.0).contains(&settings.available_memory_proportion) {
        return Err(LowerError::MemoryProportion { found: settings.available_memory_proportion });
    }
    let program = TileProgramBuilder::new(target.clone())?;
    let shared = Shared { target, settings, caches: Default::default() };
    let scopes = units.iter().map(|unit| Scope::new(unit, &shared)).collect::<Result<Vec<_>, _>>()?;
    let mut lowering = Lowering::new(&scopes, settings, program)?;
    for &(name, scope) in routines {
        let steps = lowering.routine(scope)?;
        lowering.emitter.program.routine(name, steps);
    }
    Ok(lowering.emitter.program.finish()?)
}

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
mod collective;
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
mod spread;
mod transfers;
mod view;
mod walk;

use poptorch_ir::Graph;
use poptorch_program::ipu::{Action, IpuTarget, Lane, Step, TileProgram, TileProgramBuilder};

pub use context::{CreateCx, GrowCx};
pub use opx::{CreatorType, Opx, OpxError, ViewChanger};
pub use settings::{Calls, Settings};
pub use site::Site;

use crate::LowerError;
use driver::Lowering;
use scope::{Scope, Unit, Units};
use site::Shared;
use spread::Plan;

/// Lowers scheduled, expanded graphs, which share their state by name, to a program with one routine for each. In a
/// [pipeline](Settings::with_execution) the first graph has one for each stage.
///
/// A state has one variable in the whole program, or one on each IPU if nothing writes it. Inputs, outputs and the loss
/// have one for each graph. On one IPU, no state on the tiles changes before the last node that can fault has run.
pub fn lower<E: From<LowerError>>(
    routines: &[(&str, &Graph)],
    target: &IpuTarget,
    settings: &Settings,
    calls: Calls<'_, E>,
) -> Result<TileProgram, E> {
    let (plan, graphs) = Plan::new(routines, &settings.execution)?;
    let (mut units, mut numbered) = (Units::new(calls), Vec::new());
    for (graph, part) in graphs.into_iter().zip(&plan.parts) {
        numbered.push(units.add(graph, part)?);
    }
    Ok(lower_units(&units.units, &numbered, &plan, target, settings)?)
}

/// `parts` has the unit of each of the plan's.
fn lower_units(
    units: &[Unit],
    parts: &[usize],
    plan: &Plan,
    target: &IpuTarget,
    settings: &Settings,
) -> Result<TileProgram, LowerError> {
    if !(0.0..=1.0).contains(&settings.available_memory_proportion) {
        return Err(LowerError::MemoryProportion { found: settings.available_memory_proportion });
    }
    let program = TileProgramBuilder::new(target.clone())?;
    let (io_tiles, tiles) = (settings.execution.options.io_tiles(), target.tiles_per_ipu);
    if io_tiles >= tiles {
        return Err(LowerError::TooManyIoTiles { io_tiles, tiles });
    }
    let shared = Shared { target, settings, caches: Default::default() };
    let scopes = units.iter().map(|unit| Scope::new(unit, &shared)).collect::<Result<Vec<_>, _>>()?;
    let (mut lowering, mut steps) = (Lowering::new(&scopes, plan, settings, program)?, Vec::new());
    for (number, (part, &scope)) in plan.parts.iter().zip(parts).enumerate() {
        let (own, preloads) = (lowering.part(scope)?, std::mem::take(&mut lowering.preloads));
        let in_lane = |mut step: Step| {
            if step.lane == Lane::All && target.ipus > 1 {
                step.lane = Lane::Compute(part.ipu);
            }
            step
        };
        steps.extend(preloads.into_iter().map(in_lane));
        steps.extend(
            (part.waits && target.ipus > 1).then(|| Step::new("all IPUs", "sync", Action::Compute(Vec::new()))),
        );
        steps.extend(own.into_iter().map(in_lane));
        if part.is_stage {
            lowering.emitter.program.stage(&part.name, part.ipu, std::mem::take(&mut steps));
        } else if plan.parts.get(number + 1).is_none_or(|next| next.routine != part.routine) {
            lowering.emitter.program.routine(&part.name, std::mem::take(&mut steps));
        }
    }
    Ok(lowering.emitter.program.finish()?)
}

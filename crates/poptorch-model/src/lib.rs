//! An open model of the IPU: what a tile program costs in memory and cycles, and a simulator that runs it.
//!
//! Start at [`Profile`]. This crate knows nothing of graphs.
//!
//! ```
//! use poptorch_model::Profile;
//! use poptorch_primitive::{Computation, Expr, Map, Term};
//! use poptorch_program::Storage;
//! use poptorch_program::ipu::{Action, Blocks, Grid, IpuTarget, Step, TileProgramBuilder};
//! use poptorch_tensor::{DType, TensorType};
//!
//! let ty = TensorType::new(DType::F32, [100]);
//! let on_tile = |tile| Grid::on_tile(&[100], tile);
//! let mut program = TileProgramBuilder::new(IpuTarget::default())?;
//! let x = program.variable("x", Storage::Input("x".into()), ty.clone(), on_tile(0).into());
//! let y = program.variable("y", Storage::Output("y".into()), ty.clone(), on_tile(1).into());
//! let relu = Map::new([100], Expr::new(&[DType::F32], &[Term::arg(0).max(0.0)])?);
//! let work = Blocks::new(Computation::new(relu.into(), vec![ty])?, vec![x, y], on_tile(1));
//! program.routine("main", vec![Step::new("layer", "relu", Action::Compute(vec![work.into()]))]);
//!
//! let profile = Profile::new(&program.finish()?);
//! assert!(profile.fits());
//! assert_eq!(profile.exchange_bytes(), 400);
//! // Tile 1 holds `y`, and a buffer for `x`.
//! assert_eq!(profile.data_bytes()[..3], [400, 800, 0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod profile;
mod sim;

pub use profile::{Advice, Cost, Memory, MemoryKind, Moment, OpCost, PipelineCost, Profile, StageCost, TensorMemory};
pub use profile::{RoutineCost, Runs, Span};
pub use sim::{Counts, Sim, SimError};

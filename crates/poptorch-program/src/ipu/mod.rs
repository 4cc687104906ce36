//! Programs for IPUs: variables that are mapped to tiles, and bulk-synchronous steps.
//!
//! Start at [`TileProgramBuilder`]. A [`Grid`] deals out boxes to tiles, of a variable or of a primitive's iteration
//! space, so its size does not grow with theirs. Exchanges are implied: whatever a vertex needs from other tiles
//! arrives before it runs, as [`Work`] describes.

mod codelet;
mod collective;
pub mod cost;
mod error;
mod grid;
pub mod helpers;
mod liveness;
mod mapping;
mod placement;
mod program;
mod slices;
mod split;
mod step;
mod strided;
mod target;
mod text;
mod verify;
mod view;
mod work;

pub use codelet::{Codelet, Field, Fields};
pub use collective::{Collective, CollectiveKind};
pub use error::TileError;
pub use grid::Grid;
pub use liveness::Lifetime;
pub use mapping::Mapping;
pub use program::{Routine, TileProgram, TileProgramBuilder, TileVariable};
pub use split::Split;
pub use step::{Action, Lane, Step};
pub use target::{IpuTarget, IpuVersion};
pub use work::{Blocks, Method, Vertex, Work};

//! What vertices and transfers cost, in cycles and in bytes of code.
//!
//! The planner and the model share these formulas, so a plan is chosen by the figures that its profile shows. The
//! vertex formulas restate the cycle estimators that Graphcore published with PopLibs. Work that those do not cover is
//! charged as the loops that it would take.
//!
//! A tile's workers take turns, so one instruction *slot* of a worker lasts as many cycles as there are workers.

mod code;
mod elementwise;
mod product;
#[cfg(test)]
mod tests;
mod transfer;
mod vertex;

pub use code::{
    CONTROL_CODE_BYTES, EXCHANGE_CODE_BYTES, HOST_CODE_BYTES, TILE_BASE_BYTES, VertexCode, custom_code, vertex_code,
    vertex_state_bytes,
};
pub use product::{ProductBlock, ProductTypes, sum_cycles};
pub use transfer::{Traffic, exchange_cycles, host_cycles, link_cycles, off_chip_cycles};
pub use vertex::{block_cycles, flops, useful_flops};

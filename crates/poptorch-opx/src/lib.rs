//! Lowers a graph of primitives to a program: where each tensor lies, and how each piece of work is cut.
//!
//! Start at [`lower`]. Views cost nothing: they become layouts that the next kernel reads through. Results are written
//! straight into the caller's buffers, and state in place, wherever that is safe. This crate never runs anything.
//!
//! ```
//! use poptorch_ir::Builder;
//! use poptorch_program::{CpuTarget, Target};
//! use poptorch_tensor::DType;
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", DType::F32, [2, 3])?;
//! let flipped = builder.transpose(x, &[1, 0])?;
//! let y = builder.matmul(x, flipped)?;
//! builder.output("y", y)?;
//! let target = Target::Cpu(CpuTarget::new(2, (6, 16), 512 << 10));
//! let program = poptorch_opx::lower(&builder.finish().expand()?, &target)?;
//! assert_eq!(program.to_string(), "y[2:2,2:1] = matmul x[2:3,3:1] x[3:1,2:3]\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod chains;
mod emit;
pub mod ipu;
mod layout;
mod lower;
mod partition;
mod uses;
mod winograd;

pub use lower::{LowerError, lower};

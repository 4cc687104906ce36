//! Static programs: variables, and compute sets that are cut into blocks.
//!
//! Start at [`Program`]. A [`ComputeSet`] is one primitive, the places of its operands and a [`Partition`] of its
//! iteration space; its blocks may run in any order, or all at once. This crate describes work and never runs it, and
//! knows nothing of graphs or kernels.
//!
//! ```
//! use poptorch_primitive::{Computation, Expr, Layout, Map, Term};
//! use poptorch_program::{ComputeSet, Cut, Operand, Partition, ProgramBuilder, Storage};
//! use poptorch_tensor::{DType, TensorType};
//!
//! let ty = TensorType::new(DType::F32, [100]);
//! let mut program = ProgramBuilder::default();
//! let x = program.variable(Storage::Input("x".into()), ty.clone());
//! let y = program.variable(Storage::Output("y".into()), ty.clone());
//! let relu = Map::new([100], Expr::new(&[DType::F32], &[Term::arg(0).max(0.0)])?);
//! let operands = [x, y].map(|variable| Operand::new(variable, Layout::row_major(&[100])));
//! let halves = Partition::new([Cut::new(100, 2, 16)]);
//! program.push(ComputeSet::new("relu", Computation::new(relu.into(), vec![ty])?, operands.into(), halves));
//! assert_eq!(program.finish()?.sets()[0].block(1).region[0], 48..100);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod chain;
mod compute_set;
pub mod ipu;
mod partition;
mod program;
mod target;
mod verify;

pub use chain::Chain;
pub use compute_set::{Block, ComputeSet, Operand};
pub use partition::{Cut, Partition};
/// What a program built by hand needs to describe work, so that it need not depend on that crate itself.
pub use poptorch_primitive as primitive;
/// Likewise, for element types, shapes and host tensors.
pub use poptorch_tensor as tensor;
pub use program::{Program, ProgramBuilder, Storage, Variable, VariableId};
pub use target::{CpuTarget, Target};
pub use verify::ProgramError;

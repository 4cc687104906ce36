//! Plans a program's memory and runs it on host threads.
//!
//! An [`Engine`] keeps the threads. It loads a program as an [`Executable`], in which kernels are bound and every
//! scratch variable has its place in one arena; a [`Step`] then lends it the other buffers and runs it, allocating
//! nothing. [`Iterations`] repeats a step over the micro-batches of larger buffers, and combines
//! gradients with other processes through [`Collectives`]. This crate knows nothing of graphs, or of what a program computes.
//!
//! ```
//! use std::num::NonZeroUsize;
//!
//! use poptorch_engine::Engine;
//! use poptorch_kernels::Cpu;
//! use poptorch_primitive::{Computation, Expr, Layout, Map, Term};
//! use poptorch_program::{ComputeSet, Cut, Operand, Partition, ProgramBuilder, Storage};
//! use poptorch_tensor::{DType, Tensor};
//!
//! let given = Tensor::new([4], &[-1.0_f32, 2.0, -3.0, 4.0])?;
//! let mut program = ProgramBuilder::default();
//! let x = program.variable(Storage::Input("x".into()), given.ty().clone());
//! let y = program.variable(Storage::Output("y".into()), given.ty().clone());
//! let relu = Map::new([4], Expr::new(&[DType::F32], &[Term::arg(0).max(0.0)])?);
//! let relu = Computation::new(relu.into(), vec![given.ty().clone()])?;
//! let operands = [x, y].map(|variable| Operand::new(variable, Layout::row_major(&[4])));
//! program.push(ComputeSet::new("relu", relu, operands.into(), Partition::new([Cut::new(4, 2, 1)])));
//!
//! let engine = Engine::new(NonZeroUsize::new(2).unwrap(), Cpu::detect())?;
//! let executable = engine.load(program.finish()?)?;
//! let mut result = Tensor::zeros(given.ty().clone())?;
//! let mut step = executable.step()?;
//! step.bind(x, given.bytes())?;
//! step.bind_mut(y, result.bytes_mut())?;
//! step.run()?;
//! assert_eq!(result.values::<f32>()?, [0.0, 2.0, 0.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arenas;
mod call;
mod chain;
mod collectives;
mod engine;
mod error;
mod exchange;
mod executable;
mod float_mode;
mod iterations;
mod packs;
mod pages;
mod plan;
mod reuse;
mod run;
mod step;
mod stream;
mod team;
mod workspace;

pub use collectives::{Bucket, Collectives, RankError, ThreadCollectives};
pub use engine::Engine;
pub use error::EngineError;
pub use exchange::{Combined, Exchange, Tally};
pub use executable::Executable;
pub use float_mode::in_step_float_mode;
pub use iterations::Iterations;
pub use packs::Packs;
pub use step::Step;

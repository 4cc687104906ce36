//! The search for options under which a model fits on IPUs, or in a CPU's memory, and is fastest.
//!
//! Start at [`Fit`]. Every plan that it weighs is compiled and accounted for as a session would, so what it finds is
//! what the same options give later. It knows nothing of files or datasets.
//!
//! ```
//! use poptorch_compiler::{AdamW, Builder, Compiler, DType, Dim, Mode, Options, TensorType};
//! use poptorch_fit::{Fit, Step};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [Dim::open("batch"), 128.into()])?;
//! let y = (0..4).try_fold(x, |y, layer| g.linear(&format!("fc{layer}"), y, 128, 128))?;
//! let loss = g.mse(y, x)?;
//! g.set_loss(loss)?;
//! let compiler = Compiler::new(g.finish()).optimizer(AdamW::new(0.01));
//!
//! // An IPU of one tile has no room for these weights and their moments.
//! let step = Step::new(compiler, Mode::Training, [("x", TensorType::new(DType::F32, [8, 128]))]);
//! let found = Fit::new(step).options(Options::default().with_tiles_per_ipu(1)).on_ipus()?;
//! assert!(found.best().fits());
//! assert_eq!(found.best().options().num_ipus(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod boundaries;
mod budget;
mod choice;
mod error;
mod fit;
mod found;
mod moves;
mod probe;
mod search;
mod step;
mod trials;

pub use budget::MemoryPlan;
pub use error::FitError;
pub use fit::{Fit, Progress};
pub use found::{Found, Plan};
pub use step::Step;

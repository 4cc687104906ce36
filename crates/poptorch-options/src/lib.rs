//! Session options: typed settings, and the table of their string keys.
//!
//! Rust programs use the methods of [`Options`]. Command lines and files use [`Options::set`] and
//! [`Options::from_toml`], which take PopTorch's keys; [`Key::all`] lists those, each with its [`Status`]. This crate
//! holds settings and knows nothing of what acts on them.
//!
//! ```
//! use poptorch_options::{Key, Options, OutputMode, Status};
//!
//! let mut options = Options::default().with_device_iterations(8);
//! options.set("output_mode", "Sum")?;
//! options.set("accumulationFactor", "4")?;
//! assert_eq!((options.output_mode(), options.gradient_accumulation()), (Some(OutputMode::Sum), 4));
//! assert_eq!(options.get("enableGradientAccumulation")?, "true");
//! assert_eq!(Options::from_toml(&options.to_toml())?, options);
//! options.check()?;
//!
//! let message = options.set("treads", "1").unwrap_err().to_string();
//! assert_eq!(message, "there is no option `treads`; did you mean `threads`?");
//!
//! // What cannot be honoured is refused, never ignored.
//! assert_eq!(Key::find("gclOptions")?.status(), Status::ClosedSdk);
//! options.set("gclOptions.method", "ring")?;
//! assert!(options.check().is_err());
//! # Ok::<(), poptorch_options::OptionError>(())
//! ```
#![forbid(unsafe_code)]

mod check;
mod domain;
mod error;
mod file;
mod key;
mod options;
mod table;
mod typed;
mod value;

pub use error::OptionError;
pub use key::{Key, Kind, Status};
pub use options::Options;
pub use typed::MatmulPieces;
pub use typed::{
    ConnectionType, DeviceKind, DotCheck, Fusion, InputGrouping, InstructionSet, LocationField, MeanStrategy,
    OutputMode, PartialsType, PatternsLevel, ProductPrecision, Reduction, SyncPattern, SyntheticData, TensorClass,
    TrackedGradients,
};
pub use typed::{ExecutionMode, Liveness, Overlap, Recomputation, TensorLocation, UpdateSchedule, VirtualGraphMode};

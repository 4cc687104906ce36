//! Session options: typed settings, and the table of their string keys.
//!
//! Rust programs use the methods of [`Options`]. Command lines and files use [`Options::set`], which [`Key::all`]
//! drives. This crate holds settings and knows nothing of what acts on them.
//!
//! ```
//! use poptorch_options::Options;
//!
//! let mut options = Options::default().with_threads(2);
//! options.set("max_cached_programs", "4")?;
//! assert_eq!((options.threads(), options.max_cached_programs()), (Some(2), 4));
//!
//! let message = options.set("treads", "1").unwrap_err().to_string();
//! assert_eq!(message, "there is no option `treads`; did you mean `threads`?");
//! # Ok::<(), poptorch_options::OptionError>(())
//! ```
#![forbid(unsafe_code)]

mod error;
mod key;
mod options;
mod table;

pub use error::OptionError;
pub use key::Key;
pub use options::{Fusion, InstructionSet, Options};

//! Reports for people to look at: self-contained pages, and traces that Perfetto opens.
//!
//! Start at [`Page`] and [`Trace`]. A page is its figures as JSON, and the style sheet and scripts in `web/` that draw
//! them. This crate changes no model and chooses no option.
//!
//! ```
//! use poptorch_compiler::{Builder, Compiler, DType, DeviceKind, Mode, Options};
//! use poptorch_report::{Page, Table, Trace};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [4, 16])?;
//! let y = g.linear("head", x, 16, 2)?;
//! g.output("y", y)?;
//! let session = Compiler::new(g.finish()).options(Options::default().with_device(DeviceKind::IpuModel)).build()?;
//! let profile = session.ipu_profile(Mode::Inference, &[])?;
//!
//! let tried = Table::new("Batch sizes", ["Rows", "Verdict"]).with_row(["4", "<b>fits</b>"]);
//! let html = Page::of_profile("my model", &profile).with_table(tried).to_string();
//! assert!(html.contains("head") && html.contains("Verdict") && !html.contains("<b>fits"));
//! assert!(Trace::of_profile(&profile).to_string().contains("IPU 0"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod ceilings;
mod cpu;
mod curves;
mod ipu;
mod names;
mod page;
mod trace;

pub use ceilings::Ceilings;
pub use curves::Curves;
pub use page::{Page, Table};
pub use trace::Trace;

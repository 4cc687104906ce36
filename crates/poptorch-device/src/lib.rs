//! The devices that run programs.
//!
//! A [`Device`] is chosen by the options. It says what [`Target`](poptorch_program::Target) to lower a program for, and
//! loads the result. This crate knows nothing of graphs.
//!
//! ```
//! use poptorch_device::Device;
//! use poptorch_options::{InstructionSet, Options};
//!
//! let device = Device::open(&Options::default().with_threads(2).with_instruction_set(InstructionSet::Portable))?;
//! assert_eq!(device.to_string(), "cpu (portable, 2 threads)");
//! # Ok::<(), poptorch_device::DeviceError>(())
//! ```
#![forbid(unsafe_code)]

mod device;

pub use device::{Device, DeviceError};

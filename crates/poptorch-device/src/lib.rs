//! The devices that run programs, and the manager that lists, creates and acquires them.
//!
//! A session's [`Device`] is chosen by its options. It says what [`Target`](poptorch_program::Target) to lower a
//! program for, and loads the result. Beneath it, the [`DeviceManager`] gets devices from [`Provider`]s, such as a
//! driver, and gives each out as a [`Handle`]. This crate knows nothing of graphs.
//!
//! ```
//! use poptorch_device::{Device, DeviceError, DeviceKind, DeviceManager, Environment, Request};
//! use poptorch_options::{InstructionSet, Options};
//!
//! let device = Device::open(&Options::default().with_threads(2).with_instruction_set(InstructionSet::Portable))?;
//! assert_eq!(device.to_string(), "cpu (portable, 2 threads)");
//! let model = Device::open(&Options::default().with_device(DeviceKind::IpuModel).with_ipu_version("bow"))?;
//! assert_eq!(model.to_string(), "ipu-model (1 x bow, 1472 tiles)");
//!
//! let manager = DeviceManager::new(Environment::fixed([]));
//! assert_eq!(manager.acquire(&Request::ipus(2)).unwrap_err(), DeviceError::NoDriver);
//! # Ok::<(), DeviceError>(())
//! ```
#![forbid(unsafe_code)]

mod access_log;
mod choice;
mod description;
mod device;
mod environment;
mod error;
mod fallback;
mod handle;
mod host;
mod manager;
mod provider;
mod request;
mod settings;
mod simulated;
mod version;

pub use description::Description;
pub use device::Device;
pub use environment::Environment;
pub use error::DeviceError;
pub use handle::Handle;
pub use manager::DeviceManager;
pub use poptorch_options::{ConnectionType, DeviceKind, SyncPattern};
pub use poptorch_program::ipu::IpuTarget;
pub use provider::{Attachment, Provider};
pub use request::{Request, Selection, round_up_ipus};

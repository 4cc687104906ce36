//! The streams between the host's buffers and a running program.
//!
//! [`StepIo`] lends a step its inputs, and [`Outputs`] or [`OutputBuffers`] take what it gives back. A step may run
//! many micro-batches; [`Batching`] says which chunk of those buffers each one reads and writes. [`Weights`] and
//! [`WeightsIo`] carry a model's state in and out. This crate knows tensors by name alone, and nothing of graphs or
//! programs.
//!
//! ```
//! use poptorch_hostio::{Batching, Buffer, Returned, StepIo};
//!
//! // Four device iterations, whose program doubles two values; every second result is returned.
//! let (batching, returned) = (Batching::new(4, 1, 1)?, Returned::Every(2));
//! let io = StepIo::new().input("x", Buffer::new(&[8], &[1_u8, 2, 3, 4, 5, 6, 7, 8])?);
//! let x = io.get("x").unwrap();
//! let chunk = batching.input_chunk_type("x", &x.ty(), 1)?;
//! assert_eq!(chunk.to_string(), "u8[2]");
//!
//! let mut y = vec![0; batching.output_type("y", &chunk, returned)?.bytes()?];
//! for turn in batching.turns() {
//!     let (from, to) = (2 * batching.input_chunk(turn), 2 * batching.delivery(turn, returned).chunk);
//!     (0..2).for_each(|at| y[to + at] = 2 * x.bytes()[from + at]);
//! }
//! assert_eq!(y, [6, 8, 14, 16]);
//! # Ok::<(), poptorch_hostio::StreamError>(())
//! ```
#![forbid(unsafe_code)]

mod batching;
mod buffer;
mod destination;
mod error;
mod named;
mod step;
mod sum;
mod synthetic;
mod table;
mod timestamps;
mod weights;

pub use batching::{Batching, Delivery, Returned, Turn};
pub use buffer::{Buffer, BufferMut};
pub use destination::{Destination, OutputBuffers};
pub use error::StreamError;
pub use named::{Outputs, Weights};
pub use step::{Interrupt, StepIo};
pub use sum::add_elements;
pub use synthetic::synthetic_input;
pub use timestamps::{Timestamps, Transfer};
pub use weights::WeightsIo;

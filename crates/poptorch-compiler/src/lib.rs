//! Compiles a model, with its gradients and optimizer, into one static program, and runs it.
//!
//! Make a [`Graph`] with a [`Builder`] or an importer, and give it to a [`Compiler`], which makes a [`Session`]. This
//! crate composes the layers below it and holds no algorithm. It knows nothing of datasets or epochs.
//!
//! ```
//! use poptorch_compiler::{AdamW, Builder, Compiler, DType, Dim, StepIo, Tensor};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
//! let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
//! let hidden = g.linear("hidden", x, 2, 16)?;
//! let hidden = g.relu(hidden)?;
//! let logits = g.linear("head", hidden, 16, 2)?;
//! let loss = g.cross_entropy(logits, labels)?;
//! g.output("logits", logits)?;
//! g.set_loss(loss)?;
//! let mut session = Compiler::new(g.finish()).optimizer(AdamW::new(0.05)).build()?;
//!
//! let x = Tensor::new([4, 2], &[0.0_f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
//! let labels = Tensor::new([4], &[0_i64, 1, 1, 0])?;
//! for _ in 0..50 {
//!     session.train(&StepIo::new().input("x", &x).input("labels", &labels))?;
//! }
//! let outputs = session.infer(&StepIo::new().input("x", &x))?;
//! assert!(outputs["logits"].values::<f32>()?.chunks(2).map(|row| row[1] > row[0]).eq([false, true, true, false]));
//! # Ok::<(), poptorch_compiler::Error>(())
//! ```
#![forbid(unsafe_code)]

mod anchor;
mod attachment;
mod cache;
mod calls;
mod compilation;
mod compiled;
mod compiler;
mod diagnostics;
mod error;
mod executable;
mod handover;
mod inspect;
mod ipu;
mod optimizer;
mod random;
mod ranks;
mod replica_groups;
mod report;
mod segments;
mod serialise;
mod session;
mod state;
mod task;
mod uneven;
mod weights;
mod weights_file;

pub use anchor::Anchor;
pub use compiler::Compiler;
pub use error::Error;
pub use executable::{ExecutableError, Identity, executable_metadata};
pub use poptorch_device::{ConnectionType, Device, DeviceError, DeviceKind, SyncPattern};
pub use poptorch_engine::{Bucket, Collectives, EngineError, RankError, ThreadCollectives};
pub use poptorch_hostio::{
    Buffer, BufferMut, Destination, OutputBuffers, Outputs, Returned, StepIo, StreamError, Timestamps, Transfer,
    Weights, WeightsIo,
};
pub use poptorch_ir::{
    AttributeValue, Attributes, CallError, ConvPart, ConvPlan, Custom, CustomGradient, CustomOp, Location, MultiConv,
    OpVersion, Registry,
};
pub use poptorch_ir::{
    BatchNorm, Builder, Conv, Dim, Gemm, Graph, GraphError, Input, Ints, OpError, Padding, Pool, ReducedAxes,
    RunningVariance, TensorId, ZeroSize,
};
pub use poptorch_ir::{Combine, Order, Placement, Serialisation, SerialisationMode};
pub use poptorch_model::{Counts, Profile, SimError};
pub use poptorch_optim::{
    Adam, AdamW, Attribute, Lamb, Optimizer, OptimizerError, OptimizerType, ParameterGroup, RmsProp, Sgd,
};
pub use poptorch_options::{
    DotCheck, Fusion, InputGrouping, InstructionSet, LocationField, MeanStrategy, OptionError, Options, OutputMode,
    PartialsType, PatternsLevel, ProductPrecision, Reduction, SyntheticData, TensorClass, TrackedGradients,
};
pub use poptorch_options::{ExecutionMode, Liveness, Overlap, Recomputation, UpdateSchedule, VirtualGraphMode};
pub use poptorch_opx::LowerError;
pub use poptorch_passes::{Layer, PassError, PlacementError};
pub use poptorch_primitive::Fault;
pub use poptorch_program::ipu::TileProgram;
pub use poptorch_tensor::{
    DType, Element, Scalar, Shape, Tensor, TensorError, TensorType, TensorView, TensorViewMut, bf16, f16,
};
pub use random::{RandomState, formulas};
pub use replica_groups::ReplicaGroups;
pub use report::{Evaluation, OpProfile, Prepared};
pub use session::Session;
pub use task::Mode;
pub use weights_file::WeightsFileError;

//! The graph: its ops and their rules, the builder, specialisation, the verifier and the text form.
//!
//! Start at [`Builder`], which makes a [`Graph`]. This crate describes computation, and runs it only by the
//! primitives' plain loops, so it may not depend on kernels, the engine, devices or file formats.
//!
//! ```
//! use poptorch_ir::{Builder, Dim};
//! use poptorch_tensor::{DType, Tensor};
//!
//! let mut g = Builder::new();
//! let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
//! let y = g.relu(x)?;
//! g.output("y", y)?;
//! let graph = g.finish();
//! assert_eq!(graph.to_string(), "%x = input f32[batch,2]\n%1 = relu %x\noutput \"y\" %1\n");
//!
//! let results = graph.evaluate(&[("x", Tensor::new([1, 2], &[-1.0_f32, 3.0])?)])?;
//! assert_eq!(results.outputs[0].1.values::<f32>()?, [0.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod builder;
mod calls;
mod compose;
mod emit;
mod error;
mod evaluate;
mod faults;
mod flow;
mod fuse;
mod graph;
mod inline;
mod json;
mod layers;
mod limits;
mod multi_conv;
mod narrow;
mod node;
mod ops;
mod origin;
mod parts;
mod placement;
mod replicas;
mod rewrite;
mod segments;
mod specialise;
mod text;
mod tracing;
mod verify;

pub use builder::{Builder, Ints};
pub use calls::{
    AttributeValue, Attributes, Called, Custom, CustomGradient, CustomOp, OpVersion, Registry, VersionPolicy,
};
pub use compose::Composer;
pub use error::{GraphError, OpError};
pub use evaluate::Evaluation;
pub use graph::{Graph, NodeId, TensorId};
pub use multi_conv::{ConvPart, ConvPlan, MultiConv};
pub use node::{Dim, Input, Node, NodeKind, Role, State};
pub use ops::{Activation, LossSettings, Recurrent, RecurrentOperands};
pub use ops::{Alignment, Border, ConvTranspose, Fourier, GridSample, Interpolation, Nearest, Resize};
pub use ops::{Attention, LayerNorm, ScoreStage};
pub use ops::{BatchNorm, Conv, Gemm, Op, Padding, Pool, RANDOM_STATE, ReducedAxes, RunningVariance, ZeroSize};
pub use ops::{BoxFormat, Formulas, RegionPool, Serialisation};
pub use origin::Location;
pub use placement::Placement;
pub use poptorch_primitive::{CallError, Combine, Order, SerialisationMode};
pub use replicas::REPLICA_NUMBER;
pub use rewrite::Rewriter;
pub use segments::{Segment, Segmented};
pub use text::Dot;

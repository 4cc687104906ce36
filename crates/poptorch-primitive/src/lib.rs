//! The primitives that every layer agrees on.
//!
//! A [`Primitive`] describes a piece of work. Applied to operand types it becomes a [`Computation`], which knows its
//! iteration space, the [`Region`] of each operand that a block of that space needs, and its meaning as plain loops.
//! Those loops fold constants, run what has no tuned kernel, and are the yardstick for what has. This crate knows
//! nothing of graphs, instruction sets or threads.
//!
//! ```
//! use poptorch_primitive::{Contraction, Expr, Product, Primitive, Term};
//! use poptorch_tensor::{DType, Tensor};
//!
//! let relu = Expr::new(&[DType::F32], &[Term::arg(0).max(0.0)])?;
//! let matmul = Primitive::Contraction(Contraction::new(Product::Matmul, relu));
//! let a = Tensor::new([2, 2], &[1.0_f32, 2.0, -3.0, 1.0])?;
//! let b = Tensor::new([2, 1], &[1.0_f32, 1.0])?;
//! assert_eq!(matmul.evaluate(&[a, b])?[0].values::<f32>()?, [3.0, 0.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod argsort;
mod assemble;
mod bit_cast;
mod call;
mod computation;
mod contraction;
mod conv;
mod elements;
mod error;
mod expr;
mod float_check;
mod gather;
mod iota;
mod layout;
mod map;
mod pool;
mod random;
mod region;
mod runs;
mod scan;
mod serial;
mod softmax;
mod view;
mod window;

pub use argsort::{Argsort, Order};
pub use assemble::Assemble;
pub use bit_cast::BitCast;
pub use call::{Call, CallError, Function};
pub use computation::{Axis, AxisKind, Computation, Elements, Primitive};
pub use contraction::{Contraction, Product};
pub use conv::Conv;
pub use elements::{Combine, GatherElements, Scatter};
pub use error::{Fault, PrimitiveError};
pub use expr::{BinaryOp, Expr, ExprNode, Term, UnaryOp};
pub use float_check::FloatCheck;
pub use gather::{Gather, ScatterAdd};
pub use iota::Iota;
pub use layout::Layout;
pub use map::{Map, Reduce, Reduction};
pub use pool::{Pool, PoolGrad, Pooling};
pub use random::{Distribution, Draws, Random};
pub use region::Region;
pub use runs::Runs;
pub use scan::{Scan, ScanKind};
pub use serial::{Serial, SerialisationMode};
pub use softmax::{CrossEntropy, Scores, Softmax, SoftmaxKind};
pub use view::{Span, View};
pub use window::{Rounding, Window};

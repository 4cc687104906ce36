//! Vectorised CPU code for each primitive.
//!
//! A [`Kernel`] binds a computation and its operands' layouts to code for one [`Cpu`], and then runs any block of it,
//! touching only the block's regions of the operands. The bits of a result never depend on how the parallel axes are
//! cut, except in a `Reduce`, and in a 3x3 convolution whose positions are not cut at multiples of four. What has no
//! tuned code, such as a product of `f64`, runs as the primitive's plain loops. This crate knows nothing of graphs or
//! threads.
//!
//! ```
//! use poptorch_kernels::{Cpu, Kernel};
//! use poptorch_primitive::{Computation, Contraction, Expr, Layout, Product};
//! use poptorch_tensor::{DType, Tensor};
//!
//! let a = Tensor::new([1, 2], &[1.0_f32, 2.0])?;
//! let b = Tensor::new([2, 1], &[3.0_f32, 4.0])?;
//! let matmul = Contraction::new(Product::Matmul, Expr::identity(DType::F32));
//! let matmul = Computation::new(matmul.into(), vec![a.ty().clone(), b.ty().clone()])?;
//! let layouts: Vec<_> = matmul.operands().iter().map(|ty| Layout::row_major(&ty.shape)).collect();
//! let (block, mut c) = (matmul.whole(), [Tensor::zeros(matmul.outputs()[0].clone())?]);
//! Kernel::new(&matmul, &layouts, &block.shape(), &Cpu::detect())?.run_on(&block, &[a, b], &mut c)?;
//! assert_eq!(c[0].values::<f32>()?, [11.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod call;
mod code;
mod conv;
mod cpu;
mod float_check;
mod gemm;
mod half;
mod indexed;
mod kernel;
mod lanes;
mod lines;
mod map;
mod matmul;
mod nest;
mod packing;
mod plain;
mod pool;
mod random;
mod reduce;
mod scratch;
mod simd;
mod small;
mod softmax;
mod words;

pub use cpu::{Cpu, InstructionSet};
pub use kernel::{Kernel, KernelError};
pub use packing::Packing;
use scratch::Scratch;

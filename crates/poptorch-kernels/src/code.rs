//! Which code runs a computation.

use poptorch_primitive::{
    Argsort, Computation, CrossEntropy, Fault, Layout, Primitive, Product, Scan, Scores, Softmax, SoftmaxKind,
};
use poptorch_tensor::DType;

use crate::call::Call;
use crate::conv::winograd::WinogradKernel;
use crate::conv::{ConvKernel, DepthwiseKernel};
use crate::gemm::Gemm;
use crate::indexed::IndexedKernel;
use crate::lanes::Routine;
use crate::map::MapKernel;
use crate::matmul::MatmulKernel;
use crate::nest::MAX_RANK;
use crate::pool::PoolKernel;
use crate::random::RandomKernel;
use crate::reduce::ReduceKernel;
use crate::simd::Simd;
use crate::words::WordKernel;
use crate::{Cpu, float_check, lines, softmax};

/// The tuned kernels.
#[derive(Debug)]
pub(crate) enum Code {
    Map(MapKernel),
    Reduce(ReduceKernel),
    Matmul(MatmulKernel),
    Conv(ConvKernel),
    Depthwise(DepthwiseKernel),
    Winograd(WinogradKernel),
    Pool(PoolKernel),
    PoolGrad(PoolKernel),
    Softmax(Softmax),
    CrossEntropy(CrossEntropy),
    Random(RandomKernel),
    FloatCheck,
    Words(WordKernel),
    Indexed(IndexedKernel),
    Iota,
    Scan(Scan),
    Argsort(Argsort),
}

impl Code {
    /// `None` if only the plain loops can run it.
    pub(crate) fn choose(computation: &Computation, layouts: &[Layout], block: &[usize], cpu: &Cpu) -> Option<Self> {
        if computation.operands().iter().any(|operand| operand.shape.rank() > MAX_RANK) {
            return None;
        }
        let indexed = || IndexedKernel::new(computation.primitive(), layouts).map(Self::Indexed);
        Some(match computation.primitive() {
            Primitive::Map(map) => MapKernel::new(map, layouts)
                .map(Self::Map)
                .or_else(indexed)
                .or_else(|| WordKernel::map(&map.expr, layouts).map(Self::Words))?,
            Primitive::Reduce(reduce) => ReduceKernel::new(reduce, layouts)
                .map(Self::Reduce)
                .or_else(|| WordKernel::reduce(reduce, layouts).map(Self::Words))?,
            Primitive::Gather(_) | Primitive::GatherElements(_) | Primitive::BitCast(_) => indexed()?,
            Primitive::Scatter(_) | Primitive::ScatterAdd(_) => indexed()?,
            Primitive::Iota(_) => Self::Iota,
            Primitive::Scan(scan) => Self::Scan(scan.clone()),
            Primitive::Argsort(sort) => Self::Argsort(sort.clone()),
            Primitive::Random(random) => Self::Random(RandomKernel::new(random)?),
            Primitive::FloatCheck(_) if float_check::supports(computation.operands()) => Self::FloatCheck,
            _ if computation.operands()[0].dtype != DType::F32 => return None,
            Primitive::Contraction(contraction) => {
                if let Some(winograd) = WinogradKernel::new(computation, contraction, block, cpu) {
                    return Some(Self::Winograd(winograd));
                }
                let (gemm, epilogue) = (Gemm::new(cpu, contraction.partials)?, Routine::new(&contraction.epilogue)?);
                match &contraction.product {
                    Product::Matmul => Self::Matmul(MatmulKernel::new(gemm, epilogue, layouts, block, cpu)),
                    product => match DepthwiseKernel::new(computation, contraction, layouts) {
                        Some(depthwise) => Self::Depthwise(depthwise),
                        None => {
                            Self::Conv(ConvKernel::new(product, computation.operands(), layouts, gemm, epilogue, cpu)?)
                        }
                    },
                }
            }
            Primitive::Pool(pool) => Self::Pool(PoolKernel::new(pool)?),
            Primitive::PoolGrad(gradient) => Self::PoolGrad(PoolKernel::new(&gradient.pool)?),
            Primitive::Softmax(softmax) if matches!(softmax.kind, SoftmaxKind::Plain | SoftmaxKind::Log) => {
                Self::Softmax(softmax.clone())
            }
            Primitive::CrossEntropy(loss) if matches!(loss.scores, Scores::Logits | Scores::LogProbabilities) => {
                Self::CrossEntropy(loss.clone())
            }
            _ => return None,
        })
    }

    /// Its product, if that is faster with its right factor packed already.
    pub(crate) fn gains_by_packing(&self) -> Option<&Gemm> {
        match self {
            Self::Conv(conv) => Some(&conv.gemm),
            Self::Matmul(matmul) if matmul.gains_by_packing => Some(&matmul.gemm),
            _ => None,
        }
    }

    pub(crate) fn scratch_bytes(&self, computation: &Computation, block: &[usize]) -> usize {
        match self {
            Self::Map(map) => map.scratch_bytes(),
            Self::Reduce(reduce) => reduce.scratch_bytes(),
            Self::Matmul(matmul) => matmul.scratch_bytes(block),
            Self::Conv(conv) => conv.scratch_bytes(computation.operands(), block),
            Self::Depthwise(depthwise) => depthwise.scratch_bytes(),
            Self::Winograd(winograd) => winograd.scratch_bytes(),
            Self::Pool(pool) | Self::PoolGrad(pool) => pool.scratch_bytes(),
            Self::Softmax(_) | Self::CrossEntropy(_) | Self::Random(_) | Self::FloatCheck => 0,
            Self::Words(words) => words.scratch_bytes(),
            Self::Argsort(sort) => lines::argsort_scratch_bytes(sort, computation.inputs()[0].shape[sort.axis]),
            Self::Indexed(_) | Self::Iota | Self::Scan(_) => 0,
        }
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: Call) -> Result<(), Fault> {
        match self {
            Self::Map(map) => map.run(simd, call),
            Self::Reduce(reduce) => reduce.run(simd, call),
            Self::Matmul(matmul) => matmul.run(simd, call),
            Self::Conv(conv) => conv.run(simd, call),
            Self::Depthwise(depthwise) => depthwise.run(simd, call),
            Self::Winograd(winograd) => winograd.run(simd, call),
            Self::Pool(pool) => pool.forward(simd, call),
            Self::PoolGrad(pool) => pool.backward(simd, call),
            Self::Softmax(kind) => softmax::softmax(simd, kind, call),
            Self::CrossEntropy(loss) => softmax::cross_entropy(simd, loss, call)?,
            Self::Random(random) => random.run(simd, call),
            Self::FloatCheck => float_check::run(call)?,
            Self::Words(words) => words.run(simd, call)?,
            Self::Indexed(indexed) => indexed.run(call)?,
            Self::Iota => lines::iota(call),
            Self::Scan(scan) => lines::scan(scan, call),
            Self::Argsort(sort) => lines::argsort(sort, call),
        }
        Ok(())
    }
}

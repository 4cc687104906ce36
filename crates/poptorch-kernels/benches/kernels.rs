//! The kernels on one core, as shares of this core's peak in `f32`; with the feature `bench-gemm`, the `gemm` crate too.
//!
//! A machine's speed drifts, so each run follows a run of the peak, and a share is the median over such pairs.

use std::hint::black_box;
use std::time::Instant;

use poptorch_kernels::{Cpu, InstructionSet, Kernel};
use poptorch_primitive::{Computation, Contraction, Conv, Expr, Layout, Product, Window};
use poptorch_tensor::{DType, Tensor, TensorType};

const PAIRS: usize = 31;

fn main() {
    let sets = [InstructionSet::Avx512, InstructionSet::Avx2].map(Cpu::with_instruction_set);
    let mut cpus: Vec<_> = sets.into_iter().flatten().collect();
    if cpus.is_empty() {
        return eprintln!("the peak is measured only with AVX2 or AVX-512");
    }
    cpus.extend(cpus[0].with_bf16_products());
    for cpu in &cpus {
        let products = if cpu.has_bf16_products() { " with bf16 products" } else { "" };
        let peak = (0..PAIRS).map(|_| peak(cpu)).fold(0.0, f64::max);
        println!("{}{products}, whose peak in f32 is {:.0} GFLOPS", cpu.instruction_set(), peak / 1e9);
        matmuls(|layouts, work| share(cpu, work, runner(&Product::Matmul, layouts, cpu)));
        convolutions(cpu);
    }
    #[cfg(feature = "bench-gemm")]
    {
        println!("the gemm crate");
        matmuls(|layouts, work| share(&cpus[0], work, gemm_crate(layouts)));
    }
}

/// The operations a second of independent multiply-adds in registers: more than any core has in flight.
#[cfg(target_arch = "x86_64")]
fn peak(cpu: &Cpu) -> f64 {
    use std::arch::x86_64::*;
    const TURNS: usize = 1 << 19;
    macro_rules! measure {
        ($features:literal, $lanes:literal, $splat:ident, $fma:ident) => {{
            #[target_feature(enable = $features)]
            fn chains() {
                let (factor, mut sums) = (black_box($splat(0.5)), black_box([$splat(1.0); 12]));
                for _ in 0..TURNS {
                    for sum in &mut sums {
                        *sum = $fma(*sum, factor, factor);
                    }
                }
                black_box(sums);
            }
            // SAFETY: `cpu` proves the instructions.
            rate(TURNS * 12 * $lanes * 2, || unsafe { chains() })
        }};
    }
    match cpu.instruction_set() {
        InstructionSet::Avx512 => measure!("avx512f", 16, _mm512_set1_ps, _mm512_fmadd_ps),
        _ => measure!("avx2,fma", 8, _mm256_set1_ps, _mm256_fmadd_ps),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn peak(_: &Cpu) -> f64 {
    unreachable!("no other processor has AVX2")
}

fn rate(operations: usize, run: impl FnOnce()) -> f64 {
    let start = Instant::now();
    run();
    operations as f64 / start.elapsed().as_secs_f64()
}

/// In per cent, for a `run` of so many floating-point operations.
fn share(cpu: &Cpu, operations: usize, mut run: impl FnMut()) -> f64 {
    let mut shares = [(); PAIRS].map(|()| 100.0 / peak(cpu) * rate(operations, &mut run));
    shares.sort_by(f64::total_cmp);
    shares[PAIRS / 2]
}

fn filled(shape: &[usize]) -> Tensor {
    let values: Vec<_> =
        (0..shape.iter().product()).map(|at: usize| (at * 7919 % 2001) as f32 / 1000.0 - 1.0).collect();
    Tensor::new(shape, &values).unwrap()
}

/// A closure that runs the whole product as one block.
fn runner(product: &Product, layouts: &[Layout; 3], cpu: &Cpu) -> impl FnMut() + use<> {
    let mut tensors = layouts.each_ref().map(|layout| filled(layout.shape()));
    let contraction = Contraction::new(product.clone(), Expr::identity(DType::F32));
    let computation =
        Computation::new(contraction.into(), vec![tensors[0].ty().clone(), tensors[1].ty().clone()]).unwrap();
    let block = computation.whole();
    let kernel = Kernel::new(&computation, layouts, &block.shape(), cpu).unwrap();
    let mut scratch = Tensor::zeros(TensorType::new(DType::U8, [kernel.scratch_bytes()])).unwrap();
    move || {
        let pointers = tensors.each_mut().map(|tensor| tensor.bytes_mut().as_mut_ptr());
        // SAFETY: each dense layout fills a tensor of its own, and tensors are aligned to 64 bytes.
        unsafe { kernel.run(&block, &pointers, scratch.bytes_mut().as_mut_ptr()) }.unwrap();
    }
}

fn matmuls(share: impl Fn(&[Layout; 3], usize) -> f64) {
    println!("  {:24}  A·B A·Bᵀ Aᵀ·B Aᵀ·Bᵀ", "rows, depth, columns");
    let sizes = [
        [2048; 3],
        [1024; 3],
        [1024, 256, 1024],
        [1024, 1536, 384],
        [197, 768, 3072],
        [128, 1024, 1024],
        [32, 784, 128],
    ];
    for [m, k, n] in sizes {
        let shares = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[a, b]| {
            let (a, b) = (Layout::dense(&[m, k], &[a, 1 - a]), Layout::dense(&[k, n], &[b, 1 - b]));
            format!("{:4.0}%", share(&[a, b, Layout::row_major(&[m, n])], 2 * m * k * n))
        });
        println!("  {:24}{}", format!("{m}×{k}×{n}"), shares.concat());
    }
}

#[cfg(feature = "bench-gemm")]
fn gemm_crate(layouts: &[Layout; 3]) -> impl FnMut() {
    let mut tensors = layouts.each_ref().map(|layout| filled(layout.shape()));
    let [m, k, n] = [layouts[0].shape()[0], layouts[0].shape()[1], layouts[1].shape()[1]];
    let ([sa, sb, sc], alone, no) = (layouts.each_ref().map(Layout::strides), gemm::Parallelism::None, false);
    move || {
        let [a, b, c] = tensors.each_mut().map(|tensor| tensor.values_mut::<f32>().unwrap().as_mut_ptr());
        // SAFETY: each dense layout fills its tensor.
        unsafe {
            gemm::gemm(m, n, k, c, sc[1], sc[0], no, a, sa[1], sa[0], b, sb[1], sb[0], 0.0, 1.0, no, no, no, alone)
        };
    }
}

fn convolutions(cpu: &Cpu) {
    println!("  {:24} forward, input's and filters' gradients", "3×3 convolution");
    for [batch, channels, side, filters] in [[8, 32, 14, 64], [1, 64, 56, 64], [4, 256, 14, 256]] {
        let conv = Conv::new(vec![Window::new(3, 1, 1, (1, 1)); 2], 1);
        let [x, y] = [channels, filters].map(|channels| Layout::dense(&[batch, channels, side, side], &[0, 2, 3, 1]));
        let (w, work) = (Layout::row_major(&[filters, channels, 3, 3]), 2 * y.shape().elements() * channels * 9);
        let products = [
            (Product::Conv(conv.clone()), [&x, &w, &y]),
            (Product::ConvInputGrad(conv.clone(), x.shape().clone()), [&y, &w, &x]),
            (Product::ConvFilterGrad(conv), [&x, &y, &w]),
        ];
        let shares = products.map(|(product, layouts)| {
            format!("{:4.0}%", share(cpu, work, runner(&product, &layouts.map(Layout::clone), cpu)))
        });
        println!("  {:24}{}", format!("{batch}×{channels}×{side}×{side} to {filters}"), shares.concat());
    }
}

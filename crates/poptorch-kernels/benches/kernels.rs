//! The kernels on one core, beside this core's measured peak and, with the feature `bench-gemm`, the `gemm` crate.
//!
//! An "element" of throughput is one floating-point operation, so `Gelem/s` reads as GFLOPS.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use poptorch_kernels::{Cpu, InstructionSet, Kernel};
use poptorch_primitive::{Computation, Contraction, Conv, Expr, Layout, Product, Window};
use poptorch_tensor::{DType, Tensor, TensorType};

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    peak(&mut criterion);
    matmul(&mut criterion);
    convolution(&mut criterion);
    criterion.final_summary();
}

/// The instruction sets that are worth timing here.
fn cpus() -> Vec<Cpu> {
    let sets = [InstructionSet::Avx512, InstructionSet::Avx2].map(Cpu::with_instruction_set);
    let native: Vec<_> = sets.into_iter().flatten().collect();
    if native.is_empty() { vec![Cpu::detect()] } else { native }
}

/// Independent chains of multiply-adds in registers: more than any core has in flight.
#[cfg(target_arch = "x86_64")]
fn peak(criterion: &mut Criterion) {
    use std::arch::x86_64::*;
    const TURNS: u64 = 1 << 20;
    macro_rules! measure {
        ($set:expr, $features:literal, $lanes:literal, $splat:ident, $fma:ident) => {
            if $set.is_available() {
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
                let mut group = criterion.benchmark_group("peak");
                group.throughput(Throughput::Elements(TURNS * 12 * $lanes * 2));
                // SAFETY: the instructions were found above.
                group.bench_function($set.name(), |bencher| bencher.iter(|| unsafe { chains() }));
            }
        };
    }
    measure!(InstructionSet::Avx512, "avx512f", 16, _mm512_set1_ps, _mm512_fmadd_ps);
    measure!(InstructionSet::Avx2, "avx2,fma", 8, _mm256_set1_ps, _mm256_fmadd_ps);
}

#[cfg(not(target_arch = "x86_64"))]
fn peak(_: &mut Criterion) {
    eprintln!("the peak is measured only on x86-64");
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

fn matmul(criterion: &mut Criterion) {
    let transposes = [("nn", [0, 1], [0, 1]), ("nt", [0, 1], [1, 0]), ("tn", [1, 0], [0, 1])];
    for [m, k, n] in [[1024, 1024, 1024], [128, 1024, 1024], [1024, 128, 1024], [32, 784, 128]] {
        for (name, of_a, of_b) in transposes {
            let layouts = [Layout::dense(&[m, k], &of_a), Layout::dense(&[k, n], &of_b), Layout::row_major(&[m, n])];
            let mut group = criterion.benchmark_group(format!("matmul/{m}x{k}x{n}/{name}"));
            group.throughput(Throughput::Elements((2 * m * k * n) as u64));
            for cpu in cpus() {
                let mut run = runner(&Product::Matmul, &layouts, &cpu);
                group.bench_function(cpu.instruction_set().name(), |bencher| bencher.iter(&mut run));
            }
            #[cfg(feature = "bench-gemm")]
            group.bench_function("gemm crate", |bencher| gemm_crate(bencher, [m, k, n], &layouts));
        }
    }
}

#[cfg(feature = "bench-gemm")]
fn gemm_crate(bencher: &mut criterion::Bencher, [m, k, n]: [usize; 3], layouts: &[Layout; 3]) {
    let [a, b, mut c] = layouts.each_ref().map(|layout| filled(layout.shape()));
    let [a, b] = [&a, &b].map(|factor| factor.values::<f32>().unwrap().as_ptr());
    let (c, [sa, sb, sc]) = (c.values_mut::<f32>().unwrap().as_mut_ptr(), layouts.each_ref().map(Layout::strides));
    let (alone, no) = (gemm::Parallelism::None, false);
    // SAFETY: each dense layout fills its tensor.
    bencher.iter(|| unsafe {
        gemm::gemm(m, n, k, c, sc[1], sc[0], no, a, sa[1], sa[0], b, sb[1], sb[0], 0.0, 1.0, no, no, no, alone);
    });
}

fn convolution(criterion: &mut Criterion) {
    for [batch, channels, side, filters] in [[8, 32, 14, 64], [1, 64, 56, 64], [4, 256, 14, 256]] {
        let conv = Conv::new(vec![Window::new(3, 1, 1, (1, 1)); 2], 1);
        let [x, y] = [channels, filters].map(|channels| Layout::dense(&[batch, channels, side, side], &[0, 2, 3, 1]));
        let w = Layout::row_major(&[filters, channels, 3, 3]);
        for (name, product, layouts) in [
            ("forward", Product::Conv(conv.clone()), [&x, &w, &y]),
            ("input_grad", Product::ConvInputGrad(conv.clone(), x.shape().clone()), [&y, &w, &x]),
            ("filter_grad", Product::ConvFilterGrad(conv.clone()), [&x, &y, &w]),
        ] {
            let mut group =
                criterion.benchmark_group(format!("conv3x3/{batch}x{channels}x{side}x{side}-{filters}/{name}"));
            group.throughput(Throughput::Elements((2 * y.shape().elements() * channels * 9) as u64));
            for cpu in cpus() {
                let mut run = runner(&product, &layouts.map(Layout::clone), &cpu);
                group.bench_function(cpu.instruction_set().name(), |bencher| bencher.iter(&mut run));
            }
        }
    }
}

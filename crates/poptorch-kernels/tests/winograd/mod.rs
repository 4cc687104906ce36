//! Convolutions in Winograd's tiles. Their transforms round, so unlike other products they are not exact on eighths.

use poptorch_kernels::{Cpu, Kernel};
use poptorch_primitive::{Computation, Contraction, Conv, Expr, Layout, Product, Term, Window};
use poptorch_tensor::DType::F32;
use poptorch_tensor::{Shape, Tensor, TensorType};
use rand::Rng;

use crate::support::{Random, check, cpus, for_seeds, tensor};

/// The three products of a convolution, each with its factors' shapes. `windows` says how many axes count.
fn products(windows: Vec<Window>, input: &[usize], filters: usize) -> [(Product, [Shape; 2]); 3] {
    let input = Shape::from(&input[..2 + windows.len()]);
    let weights: Shape = [filters, input[1]].into_iter().chain(windows.iter().map(|window| window.size)).collect();
    let conv = Conv::new(windows, 1);
    let output = Product::Conv(conv.clone()).shape(&input, &weights).unwrap();
    [
        (Product::Conv(conv.clone()), [input.clone(), weights.clone()]),
        (Product::ConvInputGrad(conv.clone(), input.clone()), [output.clone(), weights]),
        (Product::ConvFilterGrad(conv), [input, output]),
    ]
}

fn three_by_three(random: &mut Random) -> Vec<Window> {
    (0..2).map(|_| Window::new(3, 1, 1, (random.random_range(0..4), random.random_range(0..3)))).collect()
}

#[test]
fn any_layout_and_any_block() {
    for_seeds(10, |random| {
        let [channels, filters, height, width] = [16..20, 16..20, 7..10, 7..12].map(|sizes| random.random_range(sizes));
        let input = [random.random_range(1..3), channels, height, width];
        for (product, [a, b]) in products(three_by_three(random), &input, filters) {
            let shape = product.shape(&a, &b).unwrap();
            let mut inputs = [&a[..], &b, &[1, shape[1], 1, 1]].map(|shape| tensor(random, F32, shape));
            // This brings the sums near 1, the least against which their errors are measured.
            inputs[1].values_mut::<f32>().unwrap().iter_mut().for_each(|value| *value /= 32.0);
            let biased = Term::arg(0) + Term::arg(1);
            let epilogue = Expr::new(&[F32, F32], &[biased.max(0.0), biased * 0.5]).unwrap();
            check(random, Contraction::new(product, epilogue), &inputs, &[&a, &b, &shape], 2e-5);
        }
    });
}

/// Runs a product with every operand's second axis innermost, in two blocks if `cut` gives an axis and a position.
fn run(product: &Product, shapes: &[Shape; 2], values: &[Tensor; 2], cut: Option<[usize; 2]>, cpu: &Cpu) -> Vec<f32> {
    let types = shapes.iter().map(|shape| TensorType::new(F32, shape)).collect();
    let product = Computation::new(Contraction::new(product.clone(), Expr::identity(F32)).into(), types).unwrap();
    let order: Vec<_> = [0].into_iter().chain(2..shapes[0].rank()).chain([1]).collect();
    let layouts: Vec<_> = product.operands().iter().map(|ty| Layout::dense(&ty.shape, &order)).collect();
    let mut blocks = vec![product.whole()];
    if let Some([axis, at]) = cut {
        blocks.push(product.whole());
        (blocks[0][axis].end, blocks[1][axis].start) = (at, at);
    }
    let mut outputs = [Tensor::zeros(product.outputs()[0].clone()).unwrap()];
    for block in blocks {
        Kernel::new(&product, &layouts, &block.shape(), cpu).unwrap().run_on(&block, values, &mut outputs).unwrap();
    }
    outputs[0].values::<f32>().unwrap().to_vec()
}

/// The reference is the direct kernel, which takes over when there is a third axis, and is exact on eighths.
#[test]
fn sizes_past_every_cache_block_and_cuts_between_tiles() {
    for_seeds(1, |random| {
        for (case, [images, channels, height, width], filters) in [
            ("one band, several stretches", [1, 133, 11, 9], 83),
            ("bands that span images", [7, 32, 13, 14], 70),
            ("wider than a band", [1, 17, 9, 263], 24),
            ("several groups", [19, 460, 6, 6], 66),
        ] {
            let (windows, input) = (three_by_three(random), [images, channels, height, width, 1]);
            let with_third = [&windows[..], &[Window::new(1, 1, 1, (0, 0))]].concat();
            let pairs = products(windows, &input, filters).into_iter().zip(products(with_third, &input, filters));
            for ((product, shapes), (direct, direct_shapes)) in pairs {
                let values = [0, 1].map(|at| tensor(random, F32, &shapes[at]));
                let exact = run(&direct, &direct_shapes, &values, None, &Cpu::detect());
                let largest = exact.iter().fold(0.0, |largest, value| value.abs().max(largest));
                for cpu in cpus() {
                    let found = run(&product, &shapes, &values, None, &cpu);
                    assert!(found != exact, "{case}: {product:?} must be computed in tiles");
                    let is_near = |(found, exact): (&f32, &f32)| (found - exact).abs() <= 1e-5 * largest;
                    assert!(found.iter().zip(&exact).all(is_near), "{case}: {product:?} on {cpu:?}");
                    let axes = if matches!(product, Product::ConvFilterGrad(_)) { 0..2 } else { 1..4 };
                    let axis = random.random_range(axes);
                    let cut = run(&product, &shapes, &values, Some([axis, 4]), &cpu);
                    assert!(cut == found, "{case}: {product:?} on {cpu:?}, cut along {axis}");
                }
            }
        }
    });
}

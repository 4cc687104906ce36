//! Every tuned kernel, at odd sizes and in odd layouts, on every instruction set that this processor has.

mod support;
mod winograd;

use poptorch_kernels::{Cpu, Kernel, KernelError};
use poptorch_primitive::{
    BinaryOp, Computation, Contraction, Conv, CrossEntropy, Expr, Fault, Layout, Map, Pool, PoolGrad, Pooling,
    Primitive, Product, Reduce, Reduction, Rounding, Scores, Softmax, SoftmaxKind, Term, UnaryOp, Window,
};
use poptorch_tensor::DType::{BF16, Bool, F16, F32, F64, I64, U8};
use poptorch_tensor::{Shape, Tensor, TensorType};
use rand::Rng;
use rand::seq::IndexedRandom;
use support::{Random, check, cpus, cpus_of_every_precision, for_seeds, odd_size, tensor};

const EXACT: f64 = 0.0;

/// `shape` with some axes of size 1.
fn broadcast_from(random: &mut Random, shape: &[usize]) -> Vec<usize> {
    shape.iter().map(|&size| if random.random_bool(0.3) { 1 } else { size }).collect()
}

fn shape(random: &mut Random) -> Vec<usize> {
    let limits: &[usize] =
        [&[][..], &[1030], &[130, 130], &[7, 33, 33], &[3, 33, 5, 9], &[3, 1030]].choose(random).unwrap();
    limits.iter().map(|&limit| if random.random_bool(0.02) { 0 } else { odd_size(random, limit) }).collect()
}

/// Checks a product, bare or with a bias, an activation and a second output.
fn check_product(random: &mut Random, product: Product, a: &[usize], b: &[usize]) {
    let shape = product.shape(&a.into(), &b.into()).unwrap();
    let mut inputs = vec![tensor(random, F32, a), tensor(random, F32, b)];
    let mut epilogue = Expr::identity(F32);
    if random.random() {
        let (biased, bias) = (Term::arg(0) + Term::arg(1), broadcast_from(random, &shape));
        epilogue = Expr::new(&[F32, F32], &[biased.max(0.0), biased * 2.0]).unwrap();
        inputs.push(tensor(random, F32, &bias));
    }
    check(random, Contraction::new(product, epilogue), &inputs, &[a, b, &shape], EXACT);
}

/// Chains of the steps that tiles can take in their registers, in that order or another.
#[test]
fn simple_epilogues() {
    for_seeds(300, |random| {
        let [m, k, n] = [17, 33, 97].map(|limit| odd_size(random, limit));
        let mut inputs = vec![tensor(random, F32, &[m, k]), tensor(random, F32, &[k, n])];
        let mut steps: Vec<_> = (0..random.random_range(1..4)).map(|_| random.random_range(0..6)).collect();
        steps.sort_by_key(|&step| if m % 2 == 0 { 0 } else { step });
        let mut operand = |random: &mut Random| {
            let shape = *[[1, n], [1, n], [m, n], [m, 1], [1, 1]].choose(random).unwrap();
            inputs.push(tensor(random, F32, &shape));
            Term::arg(inputs.len() - 2)
        };
        let result = steps.into_iter().fold(Term::arg(0), |x, step| match step {
            0 => x * operand(random) + operand(random),
            1 => x * operand(random),
            2 => x + operand(random),
            3 => operand(random).binary(BinaryOp::LessEqual, 0.0).select(Term::constant(F32, 0.0), x),
            4 => x.max(0.0),
            _ => x.binary(BinaryOp::Min, 6.0),
        });
        let epilogue = Expr::new(&vec![F32; inputs.len() - 1], &[result]).unwrap();
        let shapes = [[m, k], [k, n]].into_iter().chain([[m, n]; 6]).collect::<Vec<_>>();
        let shapes: Vec<_> = shapes.iter().map(|shape| &shape[..]).collect();
        check(random, Contraction::new(Product::Matmul, epilogue), &inputs, &shapes, 1e-5);
    });
}

/// Products that are large enough for a processor to take them in `bf16`.
#[test]
fn products_with_no_short_side() {
    for_seeds(10, |random| {
        let [m, k, n] = [80, 300, 80].map(|limit| random.random_range(48..limit));
        check_product(random, Product::Matmul, &[m, k], &[k, n]);
        let [size, stride] = [2, 2].map(|limit| random.random_range(1..=limit));
        let conv = Conv::new(vec![Window::new(size, stride, 1, (size - 1, 0)); 2], 1);
        let (input, weights): (Shape, Shape) =
            ([1, m.min(51), 7 * stride, 7 * stride].into(), [n, m.min(51), size, size].into());
        let output = Product::Conv(conv.clone()).shape(&input, &weights).unwrap();
        check_product(random, Product::Conv(conv.clone()), &input, &weights);
        check_product(random, Product::ConvInputGrad(conv.clone(), input.clone()), &output, &weights);
        check_product(random, Product::ConvFilterGrad(conv), &input, &output);
    });
}

#[test]
fn matmul() {
    for_seeds(300, |random| {
        let limits =
            *[[2, 65, 65], [17, 3, 17], [65, 65, 65], [130, 9, 130], [9, 1030, 33], [1030, 17, 9], [7, 17, 1030]]
                .choose(random)
                .unwrap();
        let [m, k, n] = limits.map(|limit| if random.random_bool(0.02) { 0 } else { odd_size(random, limit) });
        let stack: &[usize] = [&[][..], &[], &[], &[2], &[2, 1]].choose(random).unwrap();
        check_product(random, Product::Matmul, &[stack, &[m, k]].concat(), &[stack, &[k, n]].concat());
    });
}

#[test]
fn matmul_with_narrow_partial_sums() {
    for_seeds(40, |random| {
        let [m, k, n] = [17, 515, 65].map(|limit| odd_size(random, limit));
        let (partials, inputs) =
            (*[F16, BF16].choose(random).unwrap(), [tensor(random, F32, &[m, k]), tensor(random, F32, &[k, n])]);
        check(
            random,
            Contraction::new(Product::Matmul, Expr::identity(F32)).with_partials(partials),
            &inputs,
            &[],
            EXACT,
        );
    });
}

/// Blocks that are whole panels read the packed factor, and others the plain one.
#[test]
fn a_packed_factor_gives_the_same_bits() {
    for_seeds(60, |random| {
        let (m, k, n) = (odd_size(random, 65), *[150, 333, 1030].choose(random).unwrap(), 6 + odd_size(random, 130));
        let inputs = [tensor(random, F32, &[m, k]), tensor(random, F32, &[k, n])];
        let matmul = Contraction::new(Product::Matmul, Expr::identity(F32));
        let matmul = Computation::new(matmul.into(), inputs.iter().map(|input| input.ty().clone()).collect()).unwrap();
        let right = Layout::dense(&[k, n], [[0, 1], [1, 0]].choose(random).unwrap());
        let layouts = [Layout::row_major(&[m, k]), right, Layout::row_major(&[m, n])];
        let mut block = matmul.whole();
        block[1] = [0..n, 0..n.min(64), (n - 1) / 64 * 64..n, 0..n - 5].choose(random).unwrap().clone();
        block[2].start = *[0, 0, 70].choose(random).unwrap();
        for cpu in cpus_of_every_precision() {
            let kernel = Kernel::new(&matmul, &layouts, &block.shape(), &cpu).unwrap();
            let Some(packing) = kernel.packing() else { continue };
            let zeros = |bytes: usize| Tensor::zeros(TensorType::new(U8, [bytes])).unwrap();
            let (mut packed, mut scratch) = (zeros(packing.bytes()), zeros(kernel.scratch_bytes()));
            let [mut plain, mut found] = [(); 2].map(|()| Tensor::zeros(matmul.outputs()[0].clone()).unwrap());
            kernel.run_on(&block, &inputs, std::slice::from_mut(&mut plain)).unwrap();
            let [a, b] = [0, 1].map(|at| inputs[at].bytes().as_ptr().cast_mut());
            let (operands, packed) = ([a, b, found.bytes_mut().as_mut_ptr()], packed.bytes_mut().as_mut_ptr());
            // SAFETY: `run_on` has checked the block on buffers of these sizes, and tensors are aligned to 64 bytes.
            unsafe {
                packing.fill(b, packed);
                kernel.run_packed(&block, &operands, scratch.bytes_mut().as_mut_ptr(), Some(packed)).unwrap();
            }
            assert!(found.bytes() == plain.bytes(), "{cpu:?} on {block:?} in {layouts:?}");
        }
    });
}

/// Sizes past every cache block, against a direct loop, in all four transposes.
#[test]
fn large_matmul() {
    for_seeds(1, |random| {
        for [m, k, n] in [[1100, 1100, 70], [50, 400, 1100], [70, 2100, 300]] {
            let inputs = [tensor(random, F32, &[m, k]), tensor(random, F32, &[k, n])];
            let (a, b) = (inputs[0].values::<f32>().unwrap(), inputs[1].values::<f32>().unwrap());
            let matmul = Contraction::new(Product::Matmul, Expr::identity(F32));
            let matmul =
                Computation::new(matmul.into(), inputs.iter().map(|input| input.ty().clone()).collect()).unwrap();
            for (of_a, of_b) in [([0, 1], [0, 1]), ([0, 1], [1, 0]), ([1, 0], [0, 1]), ([1, 0], [1, 0])] {
                let layouts =
                    [Layout::dense(&[m, k], &of_a), Layout::dense(&[k, n], &of_b), Layout::row_major(&[m, n])];
                let [[a0, a1], [b0, b1]] = [0, 1].map(|at| [0, 1].map(|axis| layouts[at].strides()[axis] as usize));
                let sum = |at: usize| (0..k).map(|p| a[at / n * a0 + p * a1] * b[p * b0 + at % n * b1]).sum();
                let (expected, block): (Vec<f32>, _) = ((0..m * n).map(sum).collect(), matmul.whole());
                for cpu in cpus_of_every_precision() {
                    let mut outputs = [Tensor::zeros(matmul.outputs()[0].clone()).unwrap()];
                    Kernel::new(&matmul, &layouts, &block.shape(), &cpu)
                        .unwrap()
                        .run_on(&block, &inputs, &mut outputs)
                        .unwrap();
                    assert!(outputs[0].values::<f32>().unwrap() == expected, "{cpu:?} {layouts:?}");
                }
            }
        }
    });
}

/// Windows over one to three axes, and sizes that they fit.
fn windows(random: &mut Random) -> (Vec<Window>, Vec<usize>) {
    let axes = *[1, 2, 2, 2, 3].choose(random).unwrap();
    let one = |_| {
        let [size, stride, dilation] = [4 - axes / 2, 3, 2].map(|limit| random.random_range(1..=limit));
        let padding = if random.random() { (random.random_range(0..3), random.random_range(0..3)) } else { (0, 0) };
        let window = Window::new(size, stride, dilation, padding);
        (
            window,
            window.span().saturating_sub(padding.0 + padding.1).max(1) + random.random_range(0..[30, 7, 3][axes - 1]),
        )
    };
    (0..axes).map(one).unzip()
}

#[test]
fn convolution_and_its_gradients() {
    for_seeds(120, |random| {
        let ((windows, sizes), groups) = (windows(random), *[1, 1, 2, 3].choose(random).unwrap());
        let limits = *[[5, 5], [17, 17], [65, 3], [3, 65]].choose(random).unwrap();
        let ([channels, filters], batch) =
            (limits.map(|limit| odd_size(random, limit)), *[0, 1, 1, 1, 2, 2, 3].choose(random).unwrap());
        let input: Shape = [batch, channels * groups].into_iter().chain(sizes).collect();
        let weights: Shape =
            [filters * groups, channels].into_iter().chain(windows.iter().map(|window| window.size)).collect();
        check_convolution(random, Conv::new(windows, groups), &input, &weights);
    });
}

#[test]
fn depthwise_convolution_and_its_gradients() {
    for_seeds(40, |random| {
        let (windows, sizes) = windows(random);
        let limit = *[5, 40, 40, 300].choose(random).filter(|_| sizes.len() < 3).unwrap_or(&20);
        let (channels, batch) = (1 + odd_size(random, limit), random.random_range(0..4));
        let input: Shape = [batch, channels].into_iter().chain(sizes).collect();
        let weights: Shape = [channels, 1].into_iter().chain(windows.iter().map(|window| window.size)).collect();
        check_convolution(random, Conv::new(windows, channels), &input, &weights);
    });
}

#[test]
fn convolution_in_narrow_groups_and_its_gradients() {
    for_seeds(90, |random| {
        let ((windows, sizes), groups) = (windows(random), random.random_range(2..10));
        let channels = *[1, 2, 3, 4, 4, 5, 8, 8, 16].choose(random).unwrap();
        let filters = if random.random() { channels } else { odd_size(random, 16) };
        let input: Shape = [random.random_range(0..4), channels * groups].into_iter().chain(sizes).collect();
        let weights: Shape =
            [filters * groups, channels].into_iter().chain(windows.iter().map(|window| window.size)).collect();
        check_convolution(random, Conv::new(windows, groups), &input, &weights);
    });
    // More positions, and more taps, than go through the epilogue at once.
    for_seeds(6, |random| {
        for (window, side) in [(Window::new(2, 1, 1, (1, 0)), 17), (Window::new(9, 1, 1, (0, 1)), 9)] {
            let (input, weights) = ([1, 12, side, side].into(), [9, 4, window.size, window.size].into());
            check_convolution(random, Conv::new(vec![window; 2], 3), &input, &weights);
        }
    });
}

fn check_convolution(random: &mut Random, conv: Conv, input: &Shape, weights: &Shape) {
    let output = Product::Conv(conv.clone()).shape(input, weights).unwrap();
    check_product(random, Product::Conv(conv.clone()), input, weights);
    check_product(random, Product::ConvInputGrad(conv.clone(), input.clone()), &output, weights);
    check_product(random, Product::ConvFilterGrad(conv), input, &output);
}

/// Turns a few elements into NaN or an infinity.
fn with_specials(random: &mut Random, mut x: Tensor) -> Tensor {
    for value in x.values_mut::<f32>().unwrap() {
        if random.random_bool(0.02) {
            *value = *[f32::NAN, f32::INFINITY, f32::NEG_INFINITY].choose(random).unwrap();
        }
    }
    x
}

#[test]
fn pooling_and_its_gradient() {
    for_seeds(200, |random| {
        let (windows, sizes) = windows(random);
        let pooling =
            *[Pooling::Max, Pooling::Max, Pooling::Average, Pooling::AverageWithPadding].choose(random).unwrap();
        let pool = Pool::new(pooling, windows, *[Rounding::Floor, Rounding::Ceil].choose(random).unwrap());
        let input: Shape = [random.random_range(1..3), odd_size(random, 33)].into_iter().chain(sizes).collect();
        let x = tensor(random, F32, &input);
        let x = with_specials(random, x);
        let output = Primitive::from(pool.clone()).infer(&[x.ty().clone()]).unwrap();
        let dy = tensor(random, F32, &output[0].shape);
        check(random, pool.clone(), std::slice::from_ref(&x), &[], 1e-6);
        check(random, PoolGrad::new(pool), &[x, dy], &[], 1e-6);
    });
}

/// A few random steps on two floats, a boolean and arguments that need converting.
fn expression(random: &mut Random, outputs: usize) -> Expr {
    let mut terms =
        vec![Term::arg(0), Term::arg(1), Term::arg(2).cast(F32), Term::arg(3).cast(F32), Term::arg(4).cast(F32)];
    terms.extend([Term::arg(5).cast(F32), Term::constant(F32, 0.5)]);
    for _ in 0..random.random_range(0..8) {
        let [a, b, c] = [(); 3].map(|()| terms.choose(random).unwrap().clone());
        terms.push(match random.random_range(0..10) {
            0 => a + b,
            1 => a - b,
            2 => a * 0.5,
            6 => a / b.binary(BinaryOp::Less, &c).select(Term::constant(F32, 2.0), -1.0),
            7 => a * Term::arg(3).cast(F32) + b,
            8 => a - b * Term::arg(4).cast(F32),
            3 => a.max(b),
            4 => a.binary(BinaryOp::Less, &b).select(&c, &a),
            5 => Term::arg(2).binary(BinaryOp::And, a.cast(Bool).unary(UnaryOp::Not)).select(&b, &c),
            _ => a.binary(BinaryOp::LessEqual, &b).binary(BinaryOp::Or, b.binary(BinaryOp::Equal, &c)).cast(F32),
        });
    }
    let mut results: Vec<_> = (1..outputs).map(|_| terms.choose(random).unwrap().clone()).collect();
    results.iter_mut().filter(|_| random.random_bool(0.3)).for_each(|result| *result = result.cast(Bool));
    results.extend(terms.pop());
    Expr::new(&[F32, F32, Bool, U8, I64, F64], &results).unwrap()
}

fn arguments(random: &mut Random, expr: &Expr, shape: &[usize]) -> Vec<Tensor> {
    let argument = |&dtype| {
        let own = broadcast_from(random, shape);
        tensor(random, dtype, &own)
    };
    expr.args().iter().map(argument).collect()
}

#[test]
fn fused_maps() {
    for_seeds(300, |random| {
        let (shape, outputs) = (shape(random), random.random_range(1..4));
        let expr = expression(random, outputs);
        let inputs = arguments(random, &expr, &shape);
        check(random, Map::new(&shape[..], expr), &inputs, &[&shape[..]; 6], EXACT);
    });
}

#[test]
fn fused_reductions() {
    for_seeds(300, |random| {
        let (shape, expr) = (shape(random), expression(random, 1));
        let axes: Vec<_> = (0..shape.len()).filter(|_| random.random()).collect();
        let reduction = *[Reduction::Sum, Reduction::Sum, Reduction::Max, Reduction::Min].choose(random).unwrap();
        let mut inputs = arguments(random, &expr, &shape);
        if reduction != Reduction::Sum {
            inputs[0] = with_specials(random, inputs[0].clone());
        }
        check(random, Reduce::new(reduction, &axes, expr), &inputs, &[&shape[..]; 6], EXACT);

        let near_one = Expr::new(&[F32], &[Term::arg(0) * 0.001 + 1.0]).unwrap();
        let x = tensor(random, F32, &shape);
        check(random, Reduce::new(Reduction::Product, &axes, near_one), &[x], &[], 1e-4);
    });
}

#[test]
fn functions_are_within_four_units_in_the_last_place() {
    let sweep =
        (0..1 << 16).map(|step| f32::from_bits(step * 65_537)).chain((-12_000..12_000).map(|step| step as f32 / 113.0));
    let xs: Vec<f32> = sweep.chain([0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]).collect();
    let ys: Vec<f32> = xs.iter().cycle().step_by(7919).take(xs.len()).copied().collect();
    let inputs = [&xs, &ys].map(|values| Tensor::new([xs.len()], values).unwrap());
    let unary = UnaryOp::ALL.iter().map(|&op| Term::arg(0).unary(op));
    let binary = BinaryOp::ALL.iter().map(|&op| Term::arg(0).binary(op, Term::arg(1)).cast(F32));
    let exprs: Vec<_> = unary.chain(binary).filter_map(|term| Expr::new(&[F32, F32], &[term]).ok()).collect();
    assert_eq!(exprs.len(), UnaryOp::ALL.len() + BinaryOp::ALL.len() - 9, "all but those of booleans and of bits");
    for expr in exprs {
        let map = Primitive::from(Map::new([xs.len()], expr));
        let (expected, map) =
            (map.evaluate(&inputs).unwrap(), Computation::new(map, vec![inputs[0].ty().clone(); 2]).unwrap());
        for cpu in cpus() {
            let kernel = Kernel::new(&map, &vec![Layout::row_major(&[xs.len()]); 3], &[xs.len()], &cpu).unwrap();
            let mut outputs = [Tensor::zeros(inputs[0].ty().clone()).unwrap()];
            kernel.run_on(&map.whole(), &inputs, &mut outputs).unwrap();
            let pairs = outputs[0].values::<f32>().unwrap().iter().zip(expected[0].values::<f32>().unwrap());
            for (x, (found, expected)) in xs.iter().zip(pairs) {
                let is_near = found == expected || found.to_bits().abs_diff(expected.to_bits()) <= 4;
                assert!(
                    if expected.is_nan() { found.is_nan() } else { is_near },
                    "{map:?} {cpu:?} of {x}: {found}, not {expected}"
                );
            }
        }
    }
}

#[test]
fn activations_that_run_as_one_instruction() {
    let x = Term::arg(0);
    let sigmoid = 1.0 / (x.unary(UnaryOp::Neg).unary(UnaryOp::Exp) + 1.0);
    let cubic = (&x + &x * &x * &x * 0.044_715) * (2.0 / std::f64::consts::PI).sqrt();
    let terms = [
        &sigmoid * &x,
        &x * (((&x * 0.5_f64.sqrt()).unary(UnaryOp::Erf) + 1.0) * 0.5),
        &x * 0.5 * (cubic.unary(UnaryOp::Tanh) + 1.0),
        &x * (&x + 3.0).max(0.0).min(6.0) / 6.0,
        &x * &sigmoid + &sigmoid,
        sigmoid,
    ];
    let edges = [f32::INFINITY, f32::NAN, 1e30, 1e10, 88.5, 87.5, 0.0].into_iter().flat_map(|x| [x, -x]);
    let xs: Vec<_> = (-2000..2000).map(|step| step as f32 / 19.0).chain(edges).collect();
    for_seeds(3, |random| {
        for term in &terms {
            let expr = Expr::new(&[F32], std::slice::from_ref(term)).unwrap();
            check(random, Map::new([xs.len()], expr.clone()), &[Tensor::new([xs.len()], &xs).unwrap()], &[], 1e-6);
            let factors = [tensor(random, F32, &[11, 5]), tensor(random, F32, &[5, 112])];
            check(random, Contraction::new(Product::Matmul, expr), &factors, &[], 1e-6);
        }
    });
}

#[test]
fn softmax_and_cross_entropy() {
    for_seeds(100, |random| {
        let shape = [odd_size(random, 7), odd_size(random, 130), odd_size(random, 17)];
        let mut scores = tensor(random, F32, &shape);
        let scale = *[1.0, 100.0].choose(random).unwrap();
        scores.values_mut::<f32>().unwrap().iter_mut().for_each(|score| *score *= scale);
        let scores = if random.random_bool(0.3) { with_specials(random, scores) } else { scores };
        let softmax =
            Softmax::new(*[SoftmaxKind::Plain, SoftmaxKind::Log].choose(random).unwrap(), random.random_range(0..3));
        check(random, softmax, &[scores], &[], 1e-6);

        let inputs = [tensor(random, F32, &[shape[2], shape[1] + 2]), tensor(random, I64, &shape[2..])];
        let kind = *[Scores::Logits, Scores::LogProbabilities].choose(random).unwrap();
        let loss = CrossEntropy::new(kind, random.random::<bool>().then_some(1));
        check(random, loss, &inputs, &[], 1e-6);
    });
}

#[test]
fn bad_labels_blocks_and_buffers_are_refused() {
    let inputs = [Tensor::new([2, 3], &[0.0_f32; 6]).unwrap(), Tensor::new([2], &[0_i64, 3]).unwrap()];
    let types = inputs.iter().map(|input| input.ty().clone()).collect();
    let loss = Computation::new(CrossEntropy::new(Scores::Logits, None).into(), types).unwrap();
    let layouts: Vec<_> = loss.operands().iter().map(|ty| Layout::row_major(&ty.shape)).collect();
    let kernel = Kernel::new(&loss, &layouts, &[2, 3], &Cpu::detect()).unwrap();
    let mut outputs: Vec<_> = loss.outputs().iter().map(|ty| Tensor::zeros(ty.clone()).unwrap()).collect();
    let fault = Fault::Label { label: 3, row: 1, classes: 3 };
    assert_eq!(kernel.run_on(&loss.whole(), &inputs, &mut outputs), Err(fault.into()));
    assert_eq!(kernel.run_on(&[0..2, 0..2][..].into(), &inputs, &mut outputs), Err(KernelError::Block));
    outputs.swap(0, 1);
    assert!(matches!(
        kernel.run_on(&loss.whole(), &inputs, &mut outputs),
        Err(KernelError::Operand { operand: 3, .. })
    ));
}

#[test]
fn random_numbers() {
    use poptorch_primitive::Distribution::{Normal, Uniform};
    for_seeds(60, |random| {
        let (shape, distribution) = (shape(random), *[Uniform, Normal].choose(random).unwrap());
        let state = Tensor::new([2], &[random.random::<u64>(), random.random()]).unwrap();
        let draws = poptorch_primitive::Random::new(shape, distribution, random.random());
        check(random, draws, &[state], &[], EXACT);
    });
}

#[test]
fn sixteen_bit_floats_are_loaded_rounded_and_stored() {
    use poptorch_tensor::DType::{BF16, F16};
    for_seeds(120, |random| {
        let (shape, [from, to]) = (shape(random), [(); 2].map(|()| *[F16, BF16].choose(random).unwrap()));
        let narrow = broadcast_from(random, &shape);
        let inputs = [tensor(random, from, &shape), tensor(random, to, &narrow)];
        let (a, b) = (Term::arg(0).cast(F32), Term::arg(1));
        let (third, seventh) = ((&a / 3.0).cast(to), (&a / 7.0).cast(from));
        let outputs = [(seventh.cast(F32) * b.cast(F32)).cast(to), seventh, a.less(0.0).select(third, b)];
        let expr = Expr::new(&[from, to], &outputs[..random.random_range(1..=3)]).unwrap();
        check(random, Map::new(&shape[..], expr), &inputs, &[&shape, &shape], EXACT);
    });
}

#[test]
fn float_checks_copy_what_is_finite() {
    use poptorch_tensor::DType::{BF16, F16};
    for_seeds(40, |random| {
        let (shape, dtype) = (shape(random), *[F32, F16, BF16].choose(random).unwrap());
        let inputs = [tensor(random, dtype, &shape), tensor(random, F32, &[])];
        check(random, poptorch_primitive::FloatCheck::default(), &inputs, &[&shape, &shape], EXACT);
    });
}

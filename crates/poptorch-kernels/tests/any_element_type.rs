//! The kernels that take every element type, against the plain loops.

#[allow(dead_code, reason = "the other tests use the rest")]
mod support;

use poptorch_kernels::{Cpu, Kernel, KernelError};
use poptorch_primitive::{
    Argsort, BinaryOp, BitCast, Combine, Computation, Expr, Fault, Gather, GatherElements, Iota, Layout, Map, Order,
    Primitive, Reduce, Reduction, Scan, ScanKind, Scatter, ScatterAdd, Term, UnaryOp,
};
use poptorch_tensor::{DType, Scalar, Shape, Tensor, TensorType};
use rand::Rng;
use rand::seq::IndexedRandom;
use support::{Random, check, for_seeds, odd_size, tensor};

const EXACT: f64 = 0.0;

fn shape(random: &mut Random) -> Shape {
    let limits: &[usize] = [&[1030][..], &[33, 33], &[3, 9, 17], &[3, 515], &[515, 3]].choose(random).unwrap();
    limits.iter().map(|&limit| if random.random_bool(0.02) { 0 } else { odd_size(random, limit) }).collect()
}

fn narrowed(random: &mut Random, shape: &[usize]) -> Shape {
    shape.iter().map(|&size| if random.random_bool(0.3) { 1 } else { size }).collect()
}

fn any_type(random: &mut Random) -> DType {
    *DType::ALL.choose(random).unwrap()
}

fn number_type(random: &mut Random) -> DType {
    *DType::ALL[1..].choose(random).unwrap()
}

/// Small values, of which many are equal, among the extremes of the type.
fn awkward(random: &mut Random, dtype: DType, shape: &[usize]) -> Tensor {
    let (least, greatest) = dtype.range();
    let values = (0..shape.iter().product()).map(|_: usize| match random.random_range(0..16) {
        0 => least,
        1 => greatest,
        2 => f64::NAN.into(),
        3 => (-0.0).into(),
        4 => 1e19.into(),
        _ => (f64::from(random.random_range(-20..=20)) / 2.0).into(),
    });
    Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap()
}

fn indices(random: &mut Random, shape: &[usize], size: usize) -> Tensor {
    let dtype = *[DType::I16, DType::I32, DType::I64].choose(random).unwrap();
    let values = (0..shape.iter().product()).map(|_: usize| random.random_range(-(size as i64)..size as i64).into());
    Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap()
}

#[test]
fn every_function_of_every_type() {
    for_seeds(2, |random| {
        for &dtype in DType::ALL {
            let [a, b] = [0, 1].map(Term::arg);
            let never_zero = b.equal(0.0).select(3.0, &b);
            let binary = BinaryOp::ALL.iter().map(|&op| match op {
                BinaryOp::Div | BinaryOp::Rem => a.binary(op, &never_zero),
                BinaryOp::Pow => never_zero.pow(&a),
                _ => a.binary(op, &b),
            });
            let terms = UnaryOp::ALL.iter().map(|&op| a.unary(op)).chain(binary);
            for term in terms.chain(DType::ALL.iter().map(|&to| a.cast(to))) {
                // The second output shows how a value was rounded before any store.
                let Ok(expr) = Expr::new(&[dtype, dtype], &[term.clone(), term.cast(DType::F64)]) else { continue };
                let (shape, other) = ([3, 37], narrowed(random, &[3, 37]));
                let inputs = [awkward(random, dtype, &shape), awkward(random, dtype, &other)];
                check(random, Map::new(shape, expr), &inputs, &[&shape, &shape], EXACT);
            }
        }
    });
}

#[test]
fn long_maps_copies_and_reductions() {
    for_seeds(200, |random| {
        let (shape, dtype) = (shape(random), *[DType::I8, DType::U32, DType::I64, DType::F64].choose(random).unwrap());
        let other = narrowed(random, &shape);
        let inputs = [tensor(random, dtype, &shape), tensor(random, dtype, &other)];
        let expr = Expr::new(&[dtype, dtype], &[Term::arg(0) * 50.0 - Term::arg(1)]).unwrap();
        check(random, Map::new(&shape, expr.clone()), &inputs, &[&shape, &shape], EXACT);
        check(random, Map::new(&shape, Expr::identity(dtype)), &inputs[1..], &[&shape], EXACT);

        let axes: Vec<_> = (0..shape.rank()).filter(|_| random.random()).collect();
        let reductions = [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product];
        let reduction = *reductions[..if dtype.is_float() { 3 } else { 4 }].choose(random).unwrap();
        check(random, Reduce::new(reduction, &axes, expr), &inputs, &[&shape, &shape], EXACT);
    });
}

#[test]
fn gathers_and_scatters() {
    for_seeds(300, |random| {
        let (listed, dtype, size) = (shape(random), any_type(random), odd_size(random, 17));
        let axis = random.random_range(0..listed.rank());
        let (data, updates) = (tensor(random, dtype, &listed.with(axis, size)), tensor(random, dtype, &listed));
        let distinct = narrowed(random, &listed);
        let (vector, each) = (indices(random, &[listed[axis]], size), indices(random, &distinct, size));
        check(random, Gather::new(axis), &[data.clone(), vector.clone()], &[], EXACT);
        if dtype != DType::Bool {
            check(random, ScatterAdd::new(axis, size), &[updates.clone(), vector], &[], EXACT);
        }
        let inputs = [data, each, updates];
        check(random, GatherElements::new(axis), &inputs[..2], &[inputs[0].shape(), &listed], EXACT);
        for combine in [Combine::Replace, Combine::Add, Combine::Mul, Combine::Max, Combine::Min] {
            check(random, Scatter::new(axis, combine), &inputs, &[inputs[0].shape(), &listed], EXACT);
        }
    });
}

#[test]
fn an_index_out_of_range_is_a_fault() {
    let data = Tensor::new([3], &[1.0_f32; 3]).unwrap();
    for (dtype, index) in [(DType::I64, 3), (DType::I8, -4), (DType::I64, i64::MIN.into()), (DType::U64, (1 << 64) - 1)]
    {
        let indices =
            Tensor::from_scalars(TensorType::new(dtype, [3]), [0, index, 0].into_iter().map(Scalar::Int)).unwrap();
        let operands = [data.clone(), indices, data.clone()];
        let primitives: [(Primitive, _); 4] = [
            (Gather::new(0).into(), 2),
            (GatherElements::new(0).into(), 2),
            (ScatterAdd::new(0, 3).into(), 2),
            (Scatter::new(0, Combine::Replace).into(), 3),
        ];
        for (primitive, count) in primitives {
            let work = Computation::new(primitive, operands[..count].iter().map(|x| x.ty().clone()).collect()).unwrap();
            let kernel = Kernel::new(&work, &vec![Layout::row_major(&[3]); count + 1], &[3], &Cpu::detect()).unwrap();
            let result = kernel.run_on(&work.whole(), &operands[..count], &mut [data.clone()]);
            assert_eq!(result, Err(KernelError::Fault(Fault::Index { index, size: 3 })), "{work:?}");
        }
    }
}

#[test]
fn scans_and_sorts() {
    for_seeds(200, |random| {
        let (shape, dtype) = (shape(random), number_type(random));
        let axis = random.random_range(0..shape.rank());
        let x = [if random.random() { awkward(random, dtype, &shape) } else { tensor(random, dtype, &shape) }];
        let kinds = [ScanKind::Sum, ScanKind::Product, ScanKind::Max, ScanKind::LogSumExp];
        for &kind in &kinds[..if dtype.is_float() { 4 } else { 3 }] {
            check(random, Scan::new(kind, axis), &x, &[], EXACT);
        }
        let count = *[1.min(shape[axis]), shape[axis] / 3, shape[axis]].choose(random).unwrap();
        let order = *[Order::Ascending, Order::Descending].choose(random).unwrap();
        check(random, Argsort::new(axis, order, count), &x, &[], EXACT);
    });
}

#[test]
fn counting_and_bit_casts() {
    for_seeds(100, |random| {
        let (shape, from) = (shape(random), number_type(random));
        check(random, Iota::new(from, shape.elements()), &[], &[], EXACT);
        let x = [tensor(random, from, &shape)];
        for &to in DType::ALL[1..].iter().filter(|to| to.size() == from.size()) {
            check(random, BitCast::new(to), &x, &[], EXACT);
        }
    });
}

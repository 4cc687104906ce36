//! Compares a kernel with the primitive's plain loops, on whole tensors and on private copies of a block's regions.

use poptorch_kernels::{Cpu, InstructionSet, Kernel};
use poptorch_primitive::{AxisKind, Computation, Elements, Layout, Primitive, Region, Span, View};
use poptorch_tensor::{DType, Scalar, Tensor, TensorType};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) type Random = ChaCha8Rng;

/// Runs `case` once for each seed.
pub(crate) fn for_seeds(count: u64, case: impl Fn(&mut Random)) {
    for seed in 0..count {
        println!("seed {seed}");
        case(&mut Random::seed_from_u64(seed));
    }
}

pub(crate) fn cpus() -> impl Iterator<Item = Cpu> {
    InstructionSet::ALL.iter().filter_map(|&set| Cpu::with_instruction_set(set).ok())
}

/// The [`cpus`], and those with products in `bf16`, which holds the values of a [`tensor`] exactly.
pub(crate) fn cpus_of_every_precision() -> impl Iterator<Item = Cpu> {
    cpus().chain(cpus().filter_map(Cpu::with_bf16_products))
}

/// A size that is likely to sit at the edge of a vector or a tile.
pub(crate) fn odd_size(random: &mut Random, limit: usize) -> usize {
    let sizes = [1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 47, 49, 63, 64, 65, 97, 130, 257, 515, 1030];
    sizes[random.random_range(0..sizes.partition_point(|&size| size <= limit))]
}

/// Floats are eighths, so that sums are exact in any order and ties are common. Integers are 0, 1 or 2.
pub(crate) fn tensor(random: &mut Random, dtype: DType, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_: usize| match dtype.is_float() {
        true => Scalar::Float(f64::from(random.random_range(-16..=16)) / 8.0),
        false => Scalar::Int(random.random_range(0..3)),
    });
    Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap()
}

/// Buffers, each with the layout that says where its tensor's elements are.
#[derive(Clone)]
struct Operands(Vec<(Tensor, Layout)>);

impl Elements for Operands {
    fn read(&self, operand: usize, index: &[usize]) -> Scalar {
        let (buffer, layout) = &self.0[operand];
        let size = buffer.dtype().size();
        buffer.dtype().read(&buffer.bytes()[layout.position(index) as usize * size..][..size])
    }

    fn write(&mut self, operand: usize, index: &[usize], value: Scalar) {
        let (buffer, layout) = &mut self.0[operand];
        let (dtype, size) = (buffer.dtype(), buffer.dtype().size());
        dtype.write(value, &mut buffer.bytes_mut()[layout.position(index) as usize * size..][..size]);
    }
}

/// What fills memory that a kernel must neither read nor write.
fn poisoned(dtype: DType, elements: usize) -> Tensor {
    let poison = if dtype.is_float() { Scalar::Float(f64::NAN) } else { Scalar::Int(99) };
    Tensor::from_scalars(TensorType::new(dtype, [elements]), (0..elements).map(|_| poison)).unwrap()
}

fn order(random: &mut Random, rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    match random.random_range(0..3) {
        0 => order.shuffle(random),
        1 if rank > 2 => order[1..].rotate_left(1),
        _ => {}
    }
    order
}

/// A layout with its axes in any order, now and then spread out or reversed, and the size of its buffer.
fn layout(random: &mut Random, shape: &[usize]) -> (Layout, usize) {
    let steps: Vec<isize> =
        shape.iter().map(|_| [2, -1].get(random.random_range(0..16)).copied().unwrap_or(1)).collect();
    let stored: Vec<_> = shape.iter().zip(&steps).map(|(size, step)| size * step.unsigned_abs()).collect();
    let span = |(&size, &step): (&usize, &isize)| Span::new(if step < 0 { size.max(1) - 1 } else { 0 }, size, step);
    let spans: Vec<_> = shape.iter().zip(&steps).map(span).collect();
    (Layout::dense(&stored, &order(random, shape.len())).slice(&spans), stored.iter().product())
}

fn block(random: &mut Random, computation: &Computation) -> Region {
    let cuts_sums = computation.partial_reduction().is_some() && random.random();
    let part = |axis: &poptorch_primitive::Axis| {
        let may_cut = axis.kind == AxisKind::Parallel || (axis.kind == AxisKind::Reduced && cuts_sums);
        if !may_cut || axis.size == 0 || random.random() {
            return 0..axis.size;
        }
        let start = random.random_range(0..axis.size);
        start..random.random_range(start + 1..=axis.size)
    };
    computation.space().iter().map(part).collect()
}

/// Checks every instruction set. An input that is smaller than `shapes` says is broadcast to it.
pub(crate) fn check(
    random: &mut Random,
    primitive: impl Into<Primitive>,
    inputs: &[Tensor],
    shapes: &[&[usize]],
    tolerance: f64,
) {
    let shape_of = |at: usize| shapes.get(at).copied().unwrap_or(inputs[at].shape());
    let types = (0..inputs.len()).map(|at| TensorType::new(inputs[at].dtype(), shape_of(at))).collect();
    let computation = Computation::new(primitive.into(), types).unwrap();
    let mut whole = Operands(Vec::new());
    for (at, ty) in computation.operands().iter().enumerate() {
        let (own, elements) = layout(random, inputs.get(at).map_or(&ty.shape[..], |input| input.shape()));
        whole.0.push((poisoned(ty.dtype, elements), own.clone()));
        if let Some(input) = inputs.get(at) {
            let mut values = input.scalars();
            Region::whole(input.shape()).for_each(|index| whole.write(at, index, values.next().unwrap()));
            whole.0[at].1 = View::Broadcast(ty.shape.clone()).apply(&own).unwrap();
        }
    }
    compare(&computation, &computation.whole(), &whole, tolerance);

    let block = block(random, &computation);
    compare(&computation, &block, &whole, tolerance);
    let mut private = Operands(Vec::new());
    for (at, ty) in computation.operands().iter().enumerate() {
        let region = computation.region(at, &block);
        let layout = Layout::holding(&ty.shape, &region, &order(random, region.len()));
        // A poisoned margin shows any access just outside the region.
        private.0.push((poisoned(ty.dtype, region.elements() + 32), layout));
        region.for_each(|index| private.write(at, index, whole.read(at, index)));
    }
    compare(&computation, &block, &private, tolerance);
}

fn compare(computation: &Computation, block: &Region, operands: &Operands, tolerance: f64) {
    let (mut expected, inputs) = (operands.clone(), computation.inputs().len());
    computation.evaluate_block(block, &mut expected).unwrap();
    let (buffers, layouts): (Vec<_>, Vec<_>) = operands.0.iter().cloned().unzip();
    for cpu in cpus_of_every_precision() {
        let case = || format!("{cpu:?}: {computation:?} on {block:?} in {layouts:?}");
        let (kernel, mut outputs) =
            (Kernel::new(computation, &layouts, &block.shape(), &cpu).unwrap(), buffers[inputs..].to_vec());
        assert!(kernel.is_tuned(), "plain loops would be compared with themselves: {}", case());
        kernel.run_on(block, &buffers[..inputs], &mut outputs).unwrap();
        for (found, (expected, _)) in outputs.iter().zip(&expected.0[inputs..]) {
            for (at, (found, expected)) in found.scalars().zip(expected.scalars()).enumerate() {
                let (found, expected) = (found.to_f64(), expected.to_f64());
                let is_same = found == expected || (found.is_nan() && expected.is_nan());
                let is_near = expected.is_finite() && (found - expected).abs() <= tolerance * expected.abs().max(1.0);
                assert!(is_same || is_near, "element {at} is {found}, not {expected}: {}", case());
            }
        }
    }
}

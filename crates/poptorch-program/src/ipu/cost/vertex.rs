//! The time of one vertex of each primitive.

use poptorch_primitive::{
    AxisKind, BinaryOp, Computation, Distribution, Expr, ExprNode, Pool, Primitive, Reduce, Region, ScanKind, UnaryOp,
};
use poptorch_tensor::DType;

use super::elementwise::{CAST_SLOTS, Lanes, Slots, cast_cycles, copy_cycles, loop_cycles};
use super::{ProductBlock, ProductTypes, sum_cycles};
use crate::ipu::{Blocks, IpuTarget, Method};

/// The time of the vertex that runs `block` of `blocks`. `stored` is the type of each operand's variable.
///
/// A [`Method::Copy`] is charged as a copy within the tile, which only the part of it that is already there needs.
///
/// # Panics
/// May panic unless there is a type for each operand and the computation admits the block.
pub fn block_cycles(target: &IpuTarget, blocks: &Blocks, stored: &[DType], block: &Region) -> u64 {
    let vertex = Costed { target, blocks, stored, block };
    let (elements, lanes) = (block.elements(), vertex.floats());
    let each = |each: f64| loop_cycles(target, lanes, elements, Slots { each, once: 0.0 });
    let (add, max) = (lanes.binary(BinaryOp::Add), lanes.binary(BinaryOp::Max));
    // The greatest, a subtraction, the exponentials, their sum and a scaling.
    let normalise = 2.0 * lanes.accumulate() + 2.0 * add + lanes.unary(UnaryOp::Exp);
    let cycles = match blocks.computation.primitive() {
        _ if elements == 0 && !matches!(blocks.computation.primitive(), Primitive::Contraction(_)) => 0.0,
        Primitive::Map(map) => vertex.map(&map.expr),
        Primitive::Reduce(reduce) => vertex.reduce(reduce),
        Primitive::Contraction(contraction) => {
            let types = ProductTypes::new([stored[0], stored[1]], contraction.partials);
            let product = ProductBlock::of(blocks, block);
            let product = product.map_or(0, |product| product.cycles(target, types, blocks.method));
            product as f64 + vertex.epilogue(&contraction.epilogue, types.partials)
        }
        Primitive::Gather(gather) => vertex.copy(block[..=gather.axis].iter().map(|range| range.len()).product()),
        Primitive::ScatterAdd(scatter) => {
            let updates = vertex.region(0);
            let lines: usize = updates[..=scatter.axis].iter().map(|range| range.len()).product();
            let slots = Slots { each: add, once: 8.0 * lines.div_ceil(target.workers) as f64 };
            vertex.copy(1) + loop_cycles(target, lanes, updates.elements(), slots)
        }
        Primitive::GatherElements(_) => vertex.copy(elements),
        Primitive::Scatter(_) => vertex.copy(1 + vertex.region(1).elements()) + vertex.in_lines(1, add),
        Primitive::Scan(scan) if scan.kind == ScanKind::LogSumExp => {
            vertex.in_lines(0, max + add + lanes.unary(UnaryOp::Exp) + lanes.unary(UnaryOp::Log1p))
        }
        Primitive::Scan(_) => vertex.in_lines(0, add),
        // Each value passes through a heap of those that are kept.
        Primitive::Argsort(sort) => vertex.in_lines(0, 2.0 * max * f64::from(1 + sort.count.ilog2())),
        Primitive::Iota(_) => each(add),
        Primitive::Pool(pool) => each(taps(pool) * max),
        Primitive::PoolGrad(grad) => {
            let windows: f64 =
                grad.pool.windows.iter().map(|window| window.size.div_ceil(window.stride) as f64).product();
            each(windows * (max + add))
        }
        Primitive::Softmax(softmax) => each(normalise) + vertex.line_ends(softmax.axis),
        Primitive::CrossEntropy(_) => each(normalise + add) + vertex.line_ends(1),
        // Each worker has a generator that gives a vector in one instruction.
        Primitive::Random(random) if random.distribution == Distribution::Uniform => each(add),
        Primitive::Random(_) => each(2.0 * add),
        Primitive::FloatCheck(_) => each(2.0 * max),
        // A function of the user's own is unknown, and is charged for touching each operand once.
        Primitive::Call(_) => {
            let touched = blocks.computation.operands().iter().map(|ty| ty.shape.elements()).sum();
            loop_cycles(target, lanes, touched, Slots { each: add, once: 0.0 })
        }
        _ => vertex.copy(1),
    };
    cycles as u64
}

/// The share of its computation's [arithmetic](useful_flops) that is in the blocks.
pub fn flops(blocks: &Blocks) -> u64 {
    let space: f64 = blocks.computation.space().iter().map(|axis| axis.size as f64).product();
    (useful_flops(&blocks.computation) as f64 * (blocks.grid.covered() as f64 / space.max(1.0))).round() as u64
}

/// The floating-point arithmetic that a computation asks for, however it is cut: two operations for each term of a
/// product, and one for each other.
pub fn useful_flops(computation: &Computation) -> u64 {
    let operations = |expr: &Expr| {
        let is_arithmetic = |node: &ExprNode| matches!(node, ExprNode::Unary(..) | ExprNode::Binary(..));
        expr.nodes().iter().filter(|(node, dtype)| is_arithmetic(node) && dtype.is_float()).count() as f64
    };
    let space: f64 = computation.space().iter().map(|axis| axis.size as f64).product();
    let elements = |operand: usize| computation.operands()[operand].shape.elements() as f64;
    let gives_floats = computation.outputs().iter().any(|ty| ty.dtype.is_float());
    let whole = match computation.primitive() {
        Primitive::Map(map) => space * operations(&map.expr),
        Primitive::Reduce(reduce) => space * (operations(&reduce.expr) + f64::from(gives_floats)),
        _ if !computation.inputs().first().is_some_and(|ty| ty.dtype.is_float()) => 0.0,
        Primitive::Contraction(contraction) => {
            use poptorch_primitive::Product::{Conv, ConvInputGrad};
            let (filters, results) = (&computation.inputs()[1].shape, elements(computation.inputs().len()));
            let terms = match contraction.product {
                Conv(_) => results * elements(1) / filters[0].max(1) as f64,
                ConvInputGrad(..) => elements(0) * elements(1) / filters[0].max(1) as f64,
                _ => space,
            };
            2.0 * terms + results * operations(&contraction.epilogue)
        }
        Primitive::ScatterAdd(_) | Primitive::Scan(_) => elements(0),
        Primitive::Pool(pool) => space * taps(pool),
        Primitive::PoolGrad(_) => space,
        Primitive::Softmax(_) | Primitive::CrossEntropy(_) => 5.0 * space,
        _ => 0.0,
    };
    whole.round() as u64
}

fn taps(pool: &Pool) -> f64 {
    pool.windows.iter().map(|window| window.size as f64).product()
}

struct Costed<'a> {
    target: &'a IpuTarget,
    blocks: &'a Blocks,
    stored: &'a [DType],
    block: &'a Region,
}

impl Costed<'_> {
    fn map(&self, expr: &Expr) -> f64 {
        let (lanes, elements) = (self.floats(), self.block.elements());
        let slots = Slots::of(expr, lanes, |arg| self.is_uniform(arg));
        match self.conversions(0, lanes) {
            conversions if slots.each > 0.0 => {
                loop_cycles(self.target, lanes, elements, Slots { each: slots.each + conversions, ..slots })
            }
            0.0 => self.copy(1),
            _ if self.blocks.method == Method::Copy => self.copy(1),
            _ => cast_cycles(self.target, elements),
        }
    }

    fn reduce(&self, reduce: &Reduce) -> f64 {
        let (output, elements) = (self.stored.len() - 1, self.block.elements());
        let results = self.region(output).elements();
        let (depth, workers) = (elements / results, self.target.workers);
        let floats = Lanes::of_floats(self.streamed(0).filter(|&(at, _)| at < output).map(|(_, dtype)| dtype));
        let summed = match self.blocks.computation.outputs()[0].dtype {
            DType::F32 | DType::F16 | DType::BF16 if floats == Lanes::Half => DType::F16,
            dtype => dtype,
        };
        let mut cycles = sum_cycles(self.target, summed, results, depth) as f64;
        let innermost = self.block.iter().rposition(|range| range.len() > 1);
        if innermost.is_some_and(|axis| reduce.axes.contains(&axis)) {
            // Values that lie side by side are summed a vector at a time; the workers share a lone sum.
            let ending = if self.stored[output] == DType::F32 { 17.0 } else { 22.0 };
            let sums = ending * results.div_ceil(workers) as f64;
            let slots = sums + Lanes::of(summed).accumulate() * elements.div_ceil(workers) as f64;
            cycles = cycles.min(33.0 + workers as f64 * (20.0 + slots));
        }
        let slots = Slots::of(&reduce.expr, floats, |arg| self.is_uniform(arg));
        cycles + workers as f64 * (slots.once + slots.each * elements.div_ceil(workers) as f64)
    }

    /// A second loop over the sums, unless they are stored as they are.
    fn epilogue(&self, expr: &Expr, partials: DType) -> f64 {
        let lanes = Lanes::of_floats(self.streamed(2).map(|(_, dtype)| dtype));
        let slots = Slots::of(expr, lanes, |arg| arg > 0 && self.is_uniform(arg + 1));
        let each = slots.each + self.conversions(2, lanes) + conversion(partials, lanes);
        let results = self.region(self.stored.len() - 1).elements();
        if each == 0.0 { 0.0 } else { loop_cycles(self.target, lanes, results, Slots { each, ..slots }) }
    }

    fn copy(&self, pieces: usize) -> f64 {
        let outputs = self.blocks.inputs().len()..self.stored.len();
        let bytes = outputs.map(|output| self.region(output).elements() * self.stored[output].size()).sum();
        copy_cycles(self.target, bytes, pieces)
    }

    /// Work that takes the elements of `operand` one at a time, with a worker for each line along the whole axis.
    fn in_lines(&self, operand: usize, slots_in_a_vector: f64) -> f64 {
        let (space, workers) = (self.blocks.computation.space(), self.target.workers);
        let cut = self.block.iter().zip(space).filter(|(_, axis)| axis.kind == AxisKind::Parallel);
        let lines: usize = cut.map(|(range, _)| range.len()).product();
        let elements = lines.next_multiple_of(workers) * (self.region(operand).elements() / lines);
        loop_cycles(self.target, self.floats(), elements, Slots { each: 2.0 * slots_in_a_vector, once: 0.0 })
    }

    /// Finishing the two reductions of each line along `axis`, and dividing.
    fn line_ends(&self, axis: usize) -> f64 {
        let lines = self.block.elements() / self.block[axis].len();
        (lines.next_multiple_of(self.target.workers) * (2 * 17 + 10)) as f64
    }

    fn floats(&self) -> Lanes {
        Lanes::of_floats(self.streamed(0).map(|(_, dtype)| dtype))
    }

    /// The slots for each element that go on converting the operands from `first` on.
    fn conversions(&self, first: usize, lanes: Lanes) -> f64 {
        self.streamed(first).map(|(_, dtype)| conversion(dtype, lanes)).sum()
    }

    /// The operands from `first` on that are more than one value, with their stored types.
    fn streamed(&self, first: usize) -> impl Iterator<Item = (usize, DType)> {
        self.stored.iter().copied().enumerate().skip(first).filter(|&(operand, _)| !self.is_uniform(operand))
    }

    fn is_uniform(&self, operand: usize) -> bool {
        let layout = &self.blocks.operands[operand].layout;
        let is_still = |(&size, &stride): (&usize, &isize)| size == 1 || stride == 0;
        layout.shape().elements() > 1 && layout.shape().iter().zip(layout.strides()).all(is_still)
    }

    fn region(&self, operand: usize) -> Region {
        self.blocks.computation.region(operand, self.block)
    }
}

fn conversion(stored: DType, lanes: Lanes) -> f64 {
    let is_converted = match stored {
        DType::BF16 => true,
        DType::F16 | DType::F32 => Lanes::of(stored) != lanes,
        _ => false,
    };
    if is_converted { CAST_SLOTS } else { 0.0 }
}

//! Runs the expressions that `f32` lanes cannot hold: those with integers or `f64`.
//!
//! Every value is a 64-bit word, an `i64` or an `f64`, and each node of the expression works on a chunk of them. The
//! results are those of the plain loops.

mod arithmetic;
mod transfer;

use poptorch_primitive::{Expr, ExprNode, Fault, Layout, Reduce, Reduction};
use poptorch_tensor::{DType, Shape};

pub(crate) use arithmetic::{from_scalar, to_scalar};
pub(crate) use transfer::{Line, Word};

use crate::Scratch;
use crate::call::Call;
use crate::nest::{Level, MAX_OPERANDS, Nest};
use crate::simd::Simd;

/// The words in one chunk.
pub(crate) const CHUNK: usize = 256;
/// A map runs along a shorter axis only if it has no other.
const SHORTEST_CHUNK: usize = 16;

/// A map or a reduction on words.
#[derive(Debug)]
pub(crate) struct WordKernel {
    expr: Expr,
    order: Shape,
    /// With the axes that it reduces.
    reduction: Option<(Reduction, Vec<usize>)>,
}

impl WordKernel {
    pub(crate) fn map(expr: &Expr, layouts: &[Layout]) -> Option<Self> {
        Some(Self {
            expr: arithmetic::supports(expr).then(|| expr.clone())?,
            order: layouts.last()?.order(),
            reduction: None,
        })
    }

    pub(crate) fn reduce(reduce: &Reduce, layouts: &[Layout]) -> Option<Self> {
        let (order, reduction) = (layouts[0].order(), Some((reduce.reduction, reduce.axes.clone())));
        Some(Self { order, reduction, ..Self::map(&reduce.expr, layouts)? })
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Scratch::bytes_of::<Word>((self.expr.nodes().len() + 1) * CHUNK)
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, mut call: Call) -> Result<(), Fault> {
        let count = self.expr.nodes().len() + 1;
        // SAFETY: scratch is initialised and this call's own, and any bits are a word.
        let slots = unsafe { std::slice::from_raw_parts_mut(call.scratch.take::<[Word; CHUNK]>(count), count) };
        let (totals, slots) = slots.split_first_mut().expect("there is a slot for the totals");
        for (slot, &(node, dtype)) in slots.iter_mut().zip(self.expr.nodes()) {
            if let ExprNode::Constant(bytes) = node {
                slot.fill(from_scalar(dtype.read(&bytes[..dtype.size()])));
            }
        }
        let compute = |offsets: &Offsets, along: &Level<MAX_OPERANDS>, count: usize, slots: &mut [[Word; CHUNK]]| {
            simd.compile(
                #[inline(always)]
                || self.compute(&call, offsets, along, count, slots),
            )
        };
        match &self.reduction {
            None => self.run_map(&call, slots, &compute),
            Some((reduction, axes)) => self.run_reduce(&call, (*reduction, axes), totals, slots, &compute),
        }
    }

    fn run_map(&self, call: &Call, slots: &mut [[Word; CHUNK]], compute: Compute) -> Result<(), Fault> {
        let mut nest = self.nest(call, |_| true);
        // Starting a chunk costs more than striding through a few elements.
        let along = match nest.levels().iter().rposition(|level| level.size >= SHORTEST_CHUNK) {
            Some(level) => nest.remove(level),
            None => nest.pop(),
        };
        for_each_chunk(&nest, &along, corners(call, &[]), |offsets, count| {
            compute(offsets, &along, count, slots)?;
            for (operand, &node) in (self.expr.args().len()..).zip(self.expr.outputs()) {
                // SAFETY: the chunk lies in the block, which is every operand's region.
                unsafe { line(call, operand, offsets, &along).store(&slots[node][..count]) };
            }
            Ok(())
        })
    }

    /// Chunks lie along the innermost axis. If that is reduced each gives one total, and otherwise one for each word.
    fn run_reduce(
        &self,
        call: &Call,
        (reduction, axes): (Reduction, &[usize]),
        totals: &mut [Word; CHUNK],
        slots: &mut [[Word; CHUNK]],
        compute: Compute,
    ) -> Result<(), Fault> {
        let (output, result) = (self.expr.args().len(), self.expr.outputs()[0]);
        let (dtype, op) = (call.types[output].dtype, reduction.op());
        let mut kept = self.nest(call, |axis| !axes.contains(&axis));
        let mut reduced = self.nest(call, |axis| axes.contains(&axis));
        let is_across =
            self.order.iter().rfind(|&&axis| call.block[axis].len() > 1).is_some_and(|at| axes.contains(at));
        let once = Level::new(1, []);
        let (along, across) = if is_across { (once, reduced.pop()) } else { (kept.pop(), once) };
        for_each_chunk(&kept, &along, corners(call, axes), |start, width| {
            let totals = &mut totals[..width];
            totals.fill(from_scalar(reduction.identity(dtype)));
            for_each_chunk(&reduced, &across, *start, |offsets, depth| {
                compute(offsets, if is_across { &across } else { &along }, depth * width, slots)?;
                arithmetic::accumulate(op, dtype, totals, &slots[result][..depth * width])
            })?;
            arithmetic::round(dtype, totals);
            // SAFETY: the chunk lies in the output's region.
            unsafe { line(call, output, start, &along).store(totals) };
            Ok(())
        })
    }

    fn nest(&self, call: &Call, has: impl Fn(usize) -> bool) -> Nest<MAX_OPERANDS> {
        let strides = |axis: usize| call.layouts.iter().map(move |layout| layout.strides()[axis]);
        let axes = self.order.iter().filter(|&&axis| has(axis));
        axes.map(|&axis| Level::new(call.block[axis].len(), strides(axis))).collect()
    }

    /// Fills the first `count` words of each node's slot.
    #[inline(always)]
    fn compute(
        &self,
        call: &Call,
        offsets: &Offsets,
        along: &Level<MAX_OPERANDS>,
        count: usize,
        slots: &mut [[Word; CHUNK]],
    ) -> Result<(), Fault> {
        let nodes = self.expr.nodes();
        for (at, &(node, dtype)) in nodes.iter().enumerate() {
            let (earlier, later) = slots.split_at_mut(at);
            let (to, of) = (&mut later[0][..count], |operand: usize| &earlier[operand][..count]);
            match node {
                // SAFETY: callers give chunks of the block, which is the region of every argument.
                ExprNode::Arg(operand) => unsafe { line(call, operand, offsets, along).load(to) },
                ExprNode::Unary(op, x) => arithmetic::unary(op, dtype, to, of(x)),
                ExprNode::Binary(op, a, b) => arithmetic::binary(op, nodes[a].1, to, of(a), of(b))?,
                ExprNode::Select(condition, a, b) => arithmetic::select(to, of(condition), of(a), of(b)),
                ExprNode::Cast(x) => arithmetic::cast(nodes[x].1, dtype, to, of(x)),
                _ => {}
            }
            if matches!(node, ExprNode::Unary(..) | ExprNode::Binary(..) | ExprNode::Cast(_)) && dtype != DType::Bool {
                arithmetic::round(dtype, to);
            }
        }
        Ok(())
    }
}

/// A position in each operand, in elements from its pointer.
type Offsets = [isize; MAX_OPERANDS];
type Compute<'a> = &'a dyn Fn(&Offsets, &Level<MAX_OPERANDS>, usize, &mut [[Word; CHUNK]]) -> Result<(), Fault>;

/// Where the block starts. The last operand has one position along the `reduced` axes.
fn corners(call: &Call, reduced: &[usize]) -> Offsets {
    let mut corners = [0; MAX_OPERANDS];
    for (operand, layout) in call.layouts.iter().enumerate() {
        let moves = |axis: &usize| operand + 1 < call.layouts.len() || !reduced.contains(axis);
        let steps = (0..call.block.len()).filter(moves).map(|at| call.block[at].start as isize * layout.strides()[at]);
        corners[operand] = layout.offset() + steps.sum::<isize>();
    }
    corners
}

/// Visits the start and the length of each chunk of `along`, at each turn of `nest`.
fn for_each_chunk(
    nest: &Nest<MAX_OPERANDS>,
    along: &Level<MAX_OPERANDS>,
    corners: Offsets,
    mut visit: impl FnMut(&Offsets, usize) -> Result<(), Fault>,
) -> Result<(), Fault> {
    for offsets in (0..nest.count()).map(|turn| nest.offsets(turn)) {
        for first in (0..along.size).step_by(CHUNK) {
            let start = std::array::from_fn(|at| corners[at] + offsets[at] + first as isize * along.strides[at]);
            visit(&start, CHUNK.min(along.size - first))?;
        }
    }
    Ok(())
}

#[inline(always)]
fn line(call: &Call, operand: usize, offsets: &Offsets, along: &Level<MAX_OPERANDS>) -> Line {
    Line::new(call.pointers[operand], call.types[operand].dtype, along.strides[operand]).moved(offsets[operand])
}

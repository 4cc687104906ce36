//! Cuts neighbouring compute sets alike, so that one thread can take each block through all of them.
//!
//! What they hand on then stays in that core's cache, and is never stored whole: a norm's centred input, attention's
//! scores, an embedding's gradient, the wide middle of an inverted residual block. No such cut changes a bit, so the
//! number of threads may decide.

use std::collections::{HashMap, VecDeque};

use poptorch_primitive::{AxisKind, Contraction, Conv, Primitive, Product};
use poptorch_program::{Chain, ComputeSet, CpuTarget, Cut, Operand, Partition, ProgramBuilder, VariableId};

use crate::winograd;

/// Work on fewer elements than this stays in the cache anyway.
const LEAST_ELEMENTS: usize = 16 << 10;
/// A block's largest operand should take this share of the second-level cache, which leaves room for the others.
const CACHE_SHARE: usize = 6;
/// The same after a convolution, whose other operands are small, and whose small blocks cost more.
const CONV_CACHE_SHARE: usize = 2;
/// The rows of a product that outweigh packing its right factor again.
const LEAST_ROWS: usize = 128;
/// The same for the positions of a convolution with small filters.
const LEAST_POSITIONS: usize = 48;
/// Bounds the time that checking a chain takes.
const MAX_BLOCKS: usize = 1024;
/// Everything that a chain uses is live for all of it.
const MAX_SETS: usize = 12;

/// Appends the `sets`, of which those that are marked may join chains.
pub(crate) fn push_all(program: &mut ProgramBuilder, sets: Vec<(ComputeSet, bool)>, cpu: &CpuTarget) {
    let mut uses = HashMap::<VariableId, usize>::new();
    sets.iter().flat_map(|(set, _)| set.operands()).for_each(|operand| *uses.entry(operand.variable).or_default() += 1);
    let mut sets = VecDeque::from(sets);
    while let Some((first, _)) = sets.front() {
        let free = || sets.iter().take(MAX_SETS).map_while(|(set, may_chain)| may_chain.then_some(set));
        let counts = if free().nth(1).is_some() { block_counts(first, cpu) } else { Vec::new() };
        let is_handed_on = |output: &Operand| uses[&output.variable] == 2 && program.is_scratch(output.variable);
        let with_halo = first.outputs().iter().all(is_handed_on).then(|| into_depthwise(free(), cpu)).flatten();
        let plain =
            || counts.into_iter().map(|blocks| chain_of(Vec::new(), free(), blocks, cpu)).rev().max_by_key(Vec::len);
        match with_halo.or_else(plain).filter(|chain| chain.len() > 1) {
            Some(chain) => {
                sets.drain(..chain.len());
                program.push_chain(chain);
            }
            None => sets.pop_front().into_iter().for_each(|(set, _)| program.push(set)),
        }
    }
}

/// A chain that starts with a convolution whose result would leave the cache on its way to a depthwise one. Each block
/// computes the lines that its windows share with its neighbours' for itself.
fn into_depthwise<'a>(
    mut sets: impl Iterator<Item = &'a ComputeSet> + Clone,
    cpu: &CpuTarget,
) -> Option<Vec<ComputeSet>> {
    let first = sets.next().filter(|first| conv_of(first).is_some() && cuttable(first, None, cpu).is_some())?;
    let second = sets.clone().next().filter(|second| is_depthwise(second))?;
    let elements = second.inputs()[0].layout.shape().elements();
    if first.outputs() != &second.inputs()[..1] || elements * size_of::<f32>() <= cpu.cache_bytes {
        return None;
    }
    let (axes, by_cache) = (
        cuttable(second, None, cpu)?,
        (elements * size_of::<f32>()).div_ceil((cpu.cache_bytes / CONV_CACHE_SHARE).max(1)),
    );
    let blocks = counts_near(by_cache.next_multiple_of(cpu.threads), &axes, cpu).into_iter().next()?;
    let cut = recut(second, deal(second, &axes, blocks)?);
    let regions: Vec<_> = (0..blocks).map(|number| cut.computation().region(0, &cut.block(number).region)).collect();
    let is_cheap = regions.iter().map(|region| region.elements()).sum::<usize>() <= elements + elements / 3;
    (is_cheap && is_balanced(blocks, cpu))
        .then(|| chain_of(vec![first.clone().overlapping(regions)], sets, blocks, cpu))
        .filter(|chain| chain.len() > 1)
}

fn conv_of(set: &ComputeSet) -> Option<&Conv> {
    match set.computation().primitive() {
        Primitive::Contraction(Contraction { product: Product::Conv(conv), .. }) => Some(conv),
        _ => None,
    }
}

/// Or in any other groups, which also do little work on each element.
fn is_depthwise(set: &ComputeSet) -> bool {
    conv_of(set).is_some_and(|conv| conv.groups > 1)
}

fn recut(set: &ComputeSet, partition: Partition) -> ComputeSet {
    ComputeSet::new(set.label(), set.computation().clone(), set.operands().to_vec(), partition)
}

/// `members` and the first of `sets`, as a chain of so many blocks, up to the last that reads what an earlier one wrote.
fn chain_of<'a>(
    mut members: Vec<ComputeSet>,
    sets: impl Iterator<Item = &'a ComputeSet>,
    blocks: usize,
    cpu: &CpuTarget,
) -> Vec<ComputeSet> {
    let (mut chain, mut connected) = (Chain::default(), 0);
    let mut sets = sets.peekable();
    while let Some(set) = sets.next() {
        // What feeds a depthwise convolution gains more at the head of that one's chain.
        if !members.is_empty() && !is_depthwise(set) && sets.peek().is_some_and(|next| is_depthwise(next)) {
            break;
        }
        let is_made = |variable| members.iter().flat_map(ComputeSet::outputs).any(|made| made.variable == variable);
        let handed_on = set.inputs().iter().position(|input| is_made(input.variable) && input.layout.is_injective());
        let is_connected = set.inputs().iter().any(|input| is_made(input.variable));
        let Some(partition) = cuttable(set, handed_on, cpu).and_then(|axes| deal(set, &axes, blocks)) else { break };
        members.push(recut(set, partition));
        if !chain.takes_last(&members) {
            break;
        }
        connected = if is_connected { members.len() } else { connected };
        // A chain starts with two sets that gain by it.
        if members.len() > 2 && connected == 0 {
            break;
        }
    }
    members.truncate(connected);
    members
}

/// The axes that a chain may cut, outermost first, each with its most parts. `guide` is an operand to follow.
fn cuttable(set: &ComputeSet, guide: Option<usize>, cpu: &CpuTarget) -> Option<Vec<(usize, usize)>> {
    let space = set.computation().space();
    let stored = |operand: usize| -> Vec<_> {
        let order = set.operands()[operand].layout.order();
        order.iter().map(|&axis| (axis, space[axis].size)).filter(|&(_, size)| size > 1).collect()
    };
    let (mut axes, whole) = match set.computation().primitive() {
        Primitive::Contraction(it) if it.product == Product::Matmul && space.len() > 3 => {
            let rows = space.len() - 3;
            let stack = (0..rows).map(|axis| (axis, space[axis].size));
            return Some(stack.chain([(rows, space[rows].size / LEAST_ROWS)]).filter(|&(_, most)| most > 1).collect());
        }
        Primitive::Contraction(Contraction { product: Product::Conv(conv), .. }) => {
            // Every block reads all the filters, which must stay in the cache beside it.
            let filter_bytes = set.inputs()[1].layout.shape().elements() * size_of::<f32>();
            if conv.windows.len() != 2 || winograd::applies(set.computation()) || filter_bytes > cpu.cache_bytes / 8 {
                return None;
            }
            let lines = space[2].size / LEAST_POSITIONS.div_ceil(space[3].size.max(1));
            return Some([(0, space[0].size), (2, lines)].into_iter().filter(|&(_, most)| most > 1).collect());
        }
        Primitive::ScatterAdd(scatter) if scatter.axis == 0 => {
            // Each block reads all the indices, which should cost less than its zeros.
            let elements = set.outputs()[0].layout.shape().elements();
            let most = space[0].size.min(elements / 16 / set.inputs()[1].layout.shape().elements().max(1));
            return Some([(0, most)].into_iter().filter(|_| most > 1).collect());
        }
        Primitive::Map(_) => return Some(stored(guide.unwrap_or(set.operands().len() - 1))),
        Primitive::Softmax(softmax) => (stored(0), softmax.axis),
        // Only sums along rows are the same however those are dealt out.
        Primitive::Reduce(_) => {
            let (axes, first) = (stored(0), &set.inputs()[0].layout);
            let inner = axes.last()?.0;
            let is_in_rows = first.is_injective()
                && first.shape().elements() >= LEAST_ELEMENTS
                && set.inputs().iter().all(|it| matches!(it.layout.strides()[inner], 0 | 1));
            (axes, Some(inner).filter(|&inner| is_in_rows && space[inner].kind == AxisKind::Reduced)?)
        }
        _ => return None,
    };
    axes.pop_if(|(axis, _)| *axis == whole)?;
    axes.iter().all(|&(axis, _)| space[axis].kind == AxisKind::Parallel).then_some(axes)
}

/// Exactly so many `blocks`: the first `axes` cut into single positions, and the next into what is left.
fn deal(set: &ComputeSet, axes: &[(usize, usize)], blocks: usize) -> Option<Partition> {
    let mut cuts: Vec<_> = set.computation().space().iter().map(|axis| Cut::whole(axis.size)).collect();
    let mut left = blocks;
    for &(axis, most) in axes {
        let parts = left.min(most);
        left = left.is_multiple_of(parts).then_some(left / parts)?;
        cuts[axis] = Cut::new(cuts[axis].size(), parts, 1);
    }
    (left == 1).then(|| Partition::new(cuts).outermost(&axes.iter().map(|&(axis, _)| axis).collect::<Vec<_>>()))
}

/// The numbers of blocks that are worth trying for a chain that starts with `set`, the best first.
fn block_counts(set: &ComputeSet, cpu: &CpuTarget) -> Vec<usize> {
    let stored = set.operands().iter().filter(|operand| operand.layout.is_injective());
    let elements = stored.map(|operand| operand.layout.shape().elements()).max().unwrap_or(0);
    let Some(axes) = cuttable(set, None, cpu).filter(|_| elements >= LEAST_ELEMENTS) else { return Vec::new() };
    let share = if conv_of(set).is_some() { CONV_CACHE_SHARE } else { CACHE_SHARE };
    let by_cache = (elements * size_of::<f32>()).div_ceil((cpu.cache_bytes / share).max(1));
    let by_threads = (if conv_of(set).is_some() { 1 } else { 4 } * cpu.threads)
        .min(elements / (LEAST_ELEMENTS / 4))
        .max(set.blocks().min(cpu.threads));
    let counts = counts_near(by_cache.max(by_threads), &axes, cpu).into_iter();
    counts.filter(|&blocks| is_balanced(blocks, cpu) || set.blocks() < cpu.threads).take(2).collect()
}

/// Numbers of blocks that the `axes` can be dealt into, from the nearest to `ideal` down.
fn counts_near(ideal: usize, axes: &[(usize, usize)], cpu: &CpuTarget) -> Vec<usize> {
    let (ideal, mut counts, mut outer) = (ideal.clamp(2, MAX_BLOCKS / 2), Vec::new(), 1);
    for &(_, most) in axes {
        // Sets that see the tensor in other shapes can follow only an even cut.
        let wanted = ideal.div_ceil(outer).min(most);
        let even = (wanted..=most.min(wanted + wanted / 2))
            .find(|&parts| most.is_multiple_of(parts) && is_balanced(outer * parts, cpu));
        counts.insert(0, outer * even.unwrap_or(wanted.next_multiple_of(cpu.threads).min(most)));
        if ideal <= outer * most {
            break;
        }
        outer *= most;
    }
    counts.retain(|blocks| (2..=MAX_BLOCKS).contains(blocks));
    counts
}

/// Whether no thread is left idle for long.
fn is_balanced(blocks: usize, cpu: &CpuTarget) -> bool {
    10 * blocks >= 9 * blocks.next_multiple_of(cpu.threads)
}

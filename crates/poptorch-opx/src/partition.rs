//! How work is cut into blocks on a CPU.
//!
//! Whatever changes the order of a sum depends on shapes alone. Only cuts that cannot change a bit look at the number
//! of threads.

use poptorch_primitive::{AxisKind, Computation, Primitive, Product};
use poptorch_program::{CpuTarget, Cut, Operand, Partition};

use crate::winograd;

/// Elementwise work on this many elements outweighs handing it to another thread.
const BLOCK_ELEMENTS: usize = 16 << 10;
/// The same for the multiply-adds of a product.
const BLOCK_PRODUCTS: usize = 256 << 10;
/// Packing an element of a factor costs about as much as this many multiply-adds.
const PACKING_COST: f64 = 16.0;
/// The same for fetching an element from another core's cache.
const MOVING_COST: f64 = 8.0;
/// The elements in a cache line, which two blocks should not share.
const LINE: usize = 16;
/// The most partial results of one reduction.
const MAX_PARTIALS: usize = 64;

/// The number of parts into which the reduced axes should be cut: many, when few outputs each take a long sum.
pub(crate) fn reduction_parts(computation: &Computation, inputs: &[Operand]) -> usize {
    let depth: usize = axes(computation, AxisKind::Reduced).map(|axis| computation.space()[axis].size).product();
    let outputs = computation.outputs()[0].shape.elements().max(1);
    let parts = match computation.primitive() {
        Primitive::Reduce(_) => {
            let outer = inputs[0].layout.order().iter().copied().find(|&axis| computation.space()[axis].size > 1);
            let is_outer_kept = outer.is_some_and(|axis| computation.space()[axis].kind == AxisKind::Parallel);
            let by_work = depth.saturating_mul(outputs) / BLOCK_ELEMENTS;
            (if is_outer_kept { by_work / outputs } else { by_work }).min(depth / 64)
        }
        Primitive::Contraction(contraction) if contraction.partials.is_some() => 1,
        // Writing and adding a partial result must cost little beside computing it.
        Primitive::Contraction(contraction) => match contraction.product {
            Product::Matmul => (depth / 1024).min((32 << 10) / outputs),
            _ if winograd::applies(computation) => (depth / winograd::PARTIAL_TERMS).min((1 << 20) / outputs),
            _ => (depth / 512).min((1 << 20) / outputs),
        },
        _ => 1,
    };
    1 << parts.clamp(1, MAX_PARTIALS).ilog2()
}

/// The number of partial results that asking for `parts` gives.
pub(crate) fn partials(computation: &Computation, inputs: &[Operand], parts: usize) -> usize {
    Cutter::reduced(computation, inputs, parts).blocks()
}

pub(crate) fn choose(computation: &Computation, operands: &[Operand], parts: usize, cpu: &CpuTarget) -> Partition {
    let mut cutter = Cutter::reduced(computation, operands, parts);
    let positions = computation.space().iter().fold(1_usize, |count, axis| count.saturating_mul(axis.size));
    let mut outermost: Vec<_> = axes(computation, AxisKind::Reduced).collect();
    match computation.primitive() {
        Primitive::Contraction(contraction) if winograd::applies(computation) => {
            let channels = if outermost.is_empty() { computation.inputs()[0].shape[1] * 9 } else { 1 };
            // Winograd's tiles take about a third of the time of their multiply-adds.
            let worthwhile = positions.saturating_mul(channels) / (3 * BLOCK_PRODUCTS);
            let most = share(worthwhile, 4, cpu).div_ceil(cutter.blocks());
            winograd::cut(&contraction.product, &mut cutter.cuts, most, cpu);
        }
        Primitive::Contraction(contraction) => cutter.product(&contraction.product, positions, cpu),
        Primitive::Reduce(_) => {
            let blocks = (positions / BLOCK_ELEMENTS).min(MAX_PARTIALS) / cutter.blocks();
            cutter.spread(&operands[0].layout.order(), AxisKind::Parallel, blocks, LINE);
        }
        primitive => {
            let weight = match primitive {
                Primitive::Map(map) if map.expr.fits_f32_lanes() => map.expr.nodes().len().div_ceil(6),
                Primitive::Pool(pool) => pool.windows.iter().map(|window| window.size).fold(1, usize::saturating_mul),
                Primitive::Argsort(sort) => 4 * operands[0].layout.shape()[sort.axis] / sort.count.max(1),
                _ => 2,
            };
            outermost = operands[operands.len() - 1].layout.order().to_vec();
            // Each part of a scatter's axis reads all the indices, which is cheap only beside long slices.
            if let Primitive::ScatterAdd(scatter) = primitive {
                outermost
                    .retain(|&axis| axis != scatter.axis || positions / computation.space()[axis].size.max(1) >= LINE);
            }
            let blocks = share(positions.saturating_mul(weight) / BLOCK_ELEMENTS, 4, cpu);
            cutter.spread(&outermost, AxisKind::Parallel, blocks, LINE);
        }
    }
    Partition::new(cutter.cuts).outermost(&outermost)
}

fn axes(computation: &Computation, kind: AxisKind) -> impl Iterator<Item = usize> + '_ {
    (0..computation.space().len()).filter(move |&axis| computation.space()[axis].kind == kind)
}

/// How many blocks to make of work that is worth `worthwhile`: the same number for each thread, up to `each`.
fn share(worthwhile: usize, each: usize, cpu: &CpuTarget) -> usize {
    match worthwhile / cpu.threads {
        _ if cpu.threads == 1 => 1,
        0 => worthwhile.max(1),
        per_thread => per_thread.min(each) * cpu.threads,
    }
}

struct Cutter<'a> {
    computation: &'a Computation,
    cuts: Vec<Cut>,
}

impl<'a> Cutter<'a> {
    fn reduced(computation: &'a Computation, operands: &[Operand], parts: usize) -> Self {
        let mut cutter =
            Self { computation, cuts: computation.space().iter().map(|axis| Cut::whole(axis.size)).collect() };
        let order = match computation.primitive() {
            Primitive::Reduce(_) => operands[0].layout.order(),
            _ => (0..cutter.cuts.len()).collect(),
        };
        cutter.spread(&order, AxisKind::Reduced, parts, 1);
        if winograd::applies(computation) {
            // A cut through a tile of the summed positions would make two of it.
            cutter.cuts.iter_mut().skip(5).for_each(|cut| *cut = Cut::new(cut.size(), cut.parts(), winograd::SIDE));
        }
        cutter
    }

    fn blocks(&self) -> usize {
        self.cuts.iter().map(Cut::parts).product()
    }

    fn size(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.cuts[axis].size()).product()
    }

    /// Makes about `parts` parts along those of `order` that are of `kind`, outermost first. Returns how many it made.
    fn spread(&mut self, order: &[usize], kind: AxisKind, parts: usize, inner_grain: usize) -> usize {
        let (space, mut made) = (self.computation.space(), 1);
        let inner = order.iter().rfind(|&&axis| space[axis].size > 1);
        for axis in order.iter().filter(|&&axis| space[axis].kind == kind) {
            let (size, wanted) = (space[*axis].size, parts.div_ceil(made));
            self.cuts[*axis] = Cut::new(size, wanted, if Some(axis) == inner { inner_grain } else { 1 });
            made *= self.cuts[*axis].parts();
        }
        made
    }

    /// Cuts a product, seen as a stack of matrices, so that its factors are read the fewest times.
    fn product(&mut self, product: &Product, positions: usize, cpu: &CpuTarget) {
        let [a, b, ..] = self.computation.inputs() else { unreachable!("a contraction has two factors") };
        let rank = a.shape.rank();
        let all_but_channels = || (0..rank).filter(|&axis| axis != 1).collect::<Vec<_>>();
        let (stack, rows, columns, depth, groups) = match product {
            Product::Conv(conv) => (vec![], all_but_channels(), 1, b.shape[1..].iter().product(), conv.groups),
            Product::ConvInputGrad(conv, _) => {
                (vec![], all_but_channels(), 1, b.shape.with(1, 1).elements() / conv.groups, conv.groups)
            }
            Product::ConvFilterGrad(conv) => (vec![], (1..rank).collect(), 0, 1, conv.groups),
            _ => ((0..rank - 2).collect(), vec![rank - 2], rank - 1, 1, 1),
        };
        // A depthwise product's time goes on moving its elements, and a small block of it packs nothing twice.
        let is_depthwise = groups > 1 && groups == a.shape[1];
        let (depth, fewest_rows) = if is_depthwise { (depth * 8, 32) } else { (depth, 512) };
        let worthwhile = positions.saturating_mul(depth) / BLOCK_PRODUCTS;
        let mut least_row_parts = 1;
        if matches!(product, Product::Conv(_) | Product::ConvInputGrad(..)) {
            // A block copies its input to pad it, and the copy should stay in cache.
            let by_cache = (a.shape.elements() * a.dtype.size()).div_ceil((cpu.cache_bytes / 4).max(1));
            least_row_parts = by_cache.min(self.size(&rows) / fewest_rows).max(1);
        }
        let stacked = self.spread(&stack, AxisKind::Parallel, share(worthwhile, 4, cpu), 1).max(self.blocks());

        let (height, width) = (self.size(&rows), self.size(&[columns]));
        let (row_grain, column_grain) = (if rows.len() == 1 { cpu.tile.0 } else { 1 }, cpu.tile.1);
        let cost = |&(row_parts, column_parts): &(usize, usize)| {
            let tall = Cut::new(height, row_parts, row_grain).longest();
            let wide = Cut::new(width, column_parts, column_grain).longest();
            // What follows a convolution is mostly cut by positions, and would fetch its input from other cores.
            let moved = if rows.len() > 1 && column_parts > 1 && columns == 1 {
                MOVING_COST / depth.max(1) as f64
            } else {
                0.0
            };
            (row_parts * column_parts) as f64
                * (tall as f64 * wide as f64 * (1.0 + moved) + PACKING_COST * (tall + wide.min(width / groups)) as f64)
        };
        let cheapest = |each: usize| {
            let blocks = least_row_parts.next_multiple_of(share(worthwhile / each.pow(3), each, cpu)).div_ceil(stacked);
            let grids = (least_row_parts..=blocks)
                .filter(|&rows| blocks.is_multiple_of(rows))
                .map(|rows| (rows, blocks / rows));
            grids.rev().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or((least_row_parts, 1))
        };
        // More blocks let an early thread help a late one, which is worth a little more packing.
        let (fewest, size) = (cheapest(1), |grid: &(usize, usize)| grid.0 * grid.1);
        let finer = [2, 3, 4].map(cheapest).into_iter().filter(|grid| cost(grid) <= 1.015 * cost(&fewest));
        let (row_parts, column_parts) = finer.chain([fewest]).max_by_key(size).unwrap_or(fewest);
        self.cuts[columns] = Cut::new(width, column_parts, column_grain);
        self.spread(
            &rows,
            AxisKind::Parallel,
            (row_parts * column_parts).div_ceil(self.cuts[columns].parts()),
            row_grain,
        );
    }
}

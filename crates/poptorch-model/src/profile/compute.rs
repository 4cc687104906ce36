//! What one compute step costs.

use std::rc::Rc;

use poptorch_primitive::{Computation, Layout, Primitive, Region};
use poptorch_program::ipu::cost::{self, VertexCode};
use poptorch_program::ipu::{Blocks, Grid, IpuTarget, Mapping, Method, TileProgram, Work};
use poptorch_tensor::DType;
use rustc_hash::FxHashMap;

use super::Cost;
use super::cache::Cache;
use super::memory::padding;
use super::traffic::{Exchange, Exchanges};

/// One run of a compute step, and the memory that it needs.
pub(super) struct Compute {
    pub(super) cost: Cost,
    /// For each tile that takes part.
    pub(super) tiles: Vec<(usize, TileNeeds)>,
    /// The code that its vertices run, and their tiles.
    pub(super) code: Vec<(VertexCode, Vec<u32>)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct TileNeeds {
    pub(super) buffers: u64,
    pub(super) padding: u32,
    pub(super) vertex_state: u32,
    pub(super) messages: u64,
}

/// All that the cost of some blocks depends on.
type Key<'a> = (&'a Computation, &'a Grid, Method, Vec<(&'a Layout, DType, &'a Mapping)>);

/// Works out compute steps, once for all that are alike.
pub(super) struct Computes<'a> {
    program: &'a TileProgram,
    known: Cache<Vec<Key<'a>>, Compute>,
}

impl<'a> Computes<'a> {
    pub(super) fn new(program: &'a TileProgram) -> Self {
        Self { program, known: Cache::new() }
    }

    pub(super) fn of(&mut self, works: &'a [Work]) -> Rc<Compute> {
        let program = self.program;
        let key = |work: &'a Work| {
            let Work::Blocks(blocks) = work else { return None };
            let operands = blocks.operands.iter().map(|operand| {
                let variable = program.variable(operand.variable);
                (&operand.layout, variable.ty.dtype, &variable.mapping)
            });
            Some((&blocks.computation, &blocks.grid, blocks.method, operands.collect()))
        };
        let Some(key) = works.iter().map(key).collect() else { return Rc::new(Compute::new(program, works)) };
        self.known.get(key, || {
            let compute = Compute::new(program, works);
            let bytes = size_of_val(&compute.tiles[..]);
            (compute, bytes)
        })
    }
}

impl Compute {
    fn new(program: &TileProgram, works: &[Work]) -> Self {
        let target = program.target();
        let (mut exchanges, mut cost, mut code) = (Exchanges::new(program), Cost::default(), Vec::new());
        let (mut busy, mut needs) = (vec![0_u64; target.tiles()], vec![TileNeeds::default(); target.tiles()]);
        for work in works {
            let (own_code, vertices) = match work {
                Work::Blocks(work) => {
                    let stored: Vec<_> = work.operands.iter().map(|x| program.variable(x.variable).ty.dtype).collect();
                    let blocks = blocks_of(&work.grid);
                    exchanges.add_blocks(work, &blocks);
                    let mut vertices = vertex_cycles(target, work, &stored, &blocks);
                    spare_copies(&blocks, &std::mem::take(&mut exchanges.copied), &mut vertices);
                    cost.flops = cost.flops.saturating_add(cost::flops(work));
                    (cost::vertex_code(work, &stored), vertices)
                }
                Work::Vertex(vertex) => {
                    exchanges.add_vertex(vertex);
                    (cost::custom_code(&vertex.name), vec![(vertex.tile, vertex.cycles)])
                }
                other => unreachable!("the model has no cost for {other:?}"),
            };
            let state = cost::vertex_state_bytes(work.inputs().len() + work.outputs().len()) as u32;
            for &(tile, cycles) in &vertices {
                busy[tile] = busy[tile].saturating_add(cycles);
                needs[tile].vertex_state = needs[tile].vertex_state.saturating_add(state);
            }
            code.push((own_code, vertices.iter().map(|&(tile, _)| tile as u32).collect()));
        }

        cost.compute_cycles = busy.into_iter().max().unwrap_or(0);
        for exchange in [&exchanges.before, &exchanges.after] {
            cost.add(&exchange_cost(target, exchange), 1);
            for (needs, traffic) in needs.iter_mut().zip(&exchange.tiles) {
                needs.messages += traffic.sent_messages + traffic.received_messages;
            }
        }
        for &(tile, bytes) in &exchanges.buffers {
            needs[tile].buffers = needs[tile].buffers.saturating_add(bytes);
            needs[tile].padding = needs[tile].padding.saturating_add(padding(bytes) as u32);
        }
        let tiles = needs.into_iter().enumerate().filter(|(_, needs)| *needs != TileNeeds::default()).collect();
        Self { cost, tiles, code }
    }
}

/// What [`Grid::blocks`] gives, with each part worked out only once.
fn blocks_of(grid: &Grid) -> Vec<(Region, usize)> {
    let parts: Vec<Vec<_>> = grid.splits().iter().map(|split| split.parts().collect()).collect();
    let mut choice = vec![0; parts.len()];
    let block = |_| {
        let chosen = || parts.iter().zip(&choice).map(|(parts, &number)| &parts[number]);
        let block = (chosen().map(|part| part.0.clone()).collect(), grid.tile(chosen().map(|part| part.1).sum()));
        if let Some(axis) = (0..parts.len()).rfind(|&axis| choice[axis] + 1 < parts[axis].len()) {
            choice[axis] += 1;
            choice[axis + 1..].fill(0);
        }
        block
    };
    (0..grid.count()).map(block).collect()
}

/// The tile and the cycles of each block.
fn vertex_cycles(target: &IpuTarget, work: &Blocks, stored: &[DType], blocks: &[(Region, usize)]) -> Vec<(usize, u64)> {
    // Windows and groups make a block's cost depend on where it lies; these depend only on its shape.
    let is_by_shape = matches!(work.computation.primitive(), Primitive::Map(_) | Primitive::Reduce(_));
    let mut known = FxHashMap::default();
    let vertex = |(block, tile): &(Region, usize)| {
        let cycles = || cost::block_cycles(target, work, stored, block);
        (*tile, if is_by_shape { *known.entry(block.shape()).or_insert_with(cycles) } else { cycles() })
    };
    blocks.iter().map(vertex).collect()
}

/// A copy's vertices move only the share that the exchange has not `brought`.
fn spare_copies(blocks: &[(Region, usize)], brought: &[(usize, usize)], vertices: &mut [(usize, u64)]) {
    if brought.is_empty() {
        return;
    }
    let mut shares = FxHashMap::<usize, [u128; 2]>::default();
    for (block, tile) in blocks {
        shares.entry(*tile).or_default().iter_mut().for_each(|count| *count += block.elements() as u128);
    }
    for (tile, elements) in brought {
        shares.entry(*tile).and_modify(|[local, _]| *local = local.saturating_sub(*elements as u128));
    }
    for (tile, cycles) in vertices {
        let [local, all] = shares[tile];
        *cycles = (u128::from(*cycles) * local).div_ceil(all.max(1)) as u64;
    }
}

fn exchange_cost(target: &IpuTarget, exchange: &Exchange) -> Cost {
    if exchange.tiles.is_empty() {
        return Cost::default();
    }
    let on_chip = exchange.tiles.iter().map(|traffic| cost::exchange_cycles(target, traffic));
    let between_chips = exchange.ipus.iter().flatten().map(|&bytes| cost::link_cycles(target, bytes));
    Cost {
        exchange_cycles: on_chip.chain(between_chips).max().unwrap_or(0),
        sync_cycles: target.sync_cycles,
        exchange_bytes: exchange.bytes,
        link_bytes: exchange.ipus.iter().map(|&[sent, _]| sent).fold(0, u64::saturating_add),
        ..Cost::default()
    }
}

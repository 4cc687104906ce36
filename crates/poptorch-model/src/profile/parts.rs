//! The vertices and the operands of some blocks.

use std::cell::LazyCell;

use poptorch_primitive::{Computation, Layout, Primitive, Region};
use poptorch_program::ipu::{Blocks, Grid, IpuTarget, Mapping, Method, TileProgram, cost};
use poptorch_tensor::DType;
use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::overlaps::{Overlaps, blocks_of};
use super::traffic::{Exchanges, Use};
use super::turn::Turn;

/// What steps share even if they start at different tiles, for grids and mappings that start at their first.
pub(super) struct Parts<'a> {
    overlaps: Cache<(&'a Computation, Grid, usize, &'a Layout, Mapping), Overlaps>,
    vertices: Cache<VerticesKey<'a>, Vec<VertexCost>>,
}

type VerticesKey<'a> = (&'a Computation, Grid, Method, Vec<&'a Layout>, Vec<DType>);

#[derive(Clone, Copy)]
pub(super) struct VertexCost {
    pub(super) tile: usize,
    pub(super) cycles: u64,
    /// The size of its block.
    pub(super) elements: usize,
}

impl<'a> Parts<'a> {
    pub(super) fn new() -> Self {
        Self { overlaps: Cache::new(), vertices: Cache::new() }
    }

    /// Adds the operands of `work` to `exchanges`, and returns its vertices. `stored` has its variables' types.
    pub(super) fn add(
        &mut self,
        program: &TileProgram,
        work: &'a Blocks,
        stored: &[DType],
        exchanges: &mut Exchanges,
    ) -> Vec<VertexCost> {
        let (grid, turn) = Turn::of_grid(&work.grid);
        let blocks = LazyCell::new(|| blocks_of(&grid));
        for (at, operand) in work.operands.iter().enumerate() {
            let (mapping, kept_turn) = Turn::of_mapping(&program.variable(operand.variable).mapping);
            let key = (&work.computation, grid.clone(), at, &operand.layout, mapping.clone());
            let overlaps = self.overlaps.get(key, || {
                let overlaps = Overlaps::of_blocks(work, at, &blocks, &mapping);
                let bytes = overlaps.bytes();
                (overlaps, bytes)
            });
            let used = match work.method {
                _ if at >= work.inputs().len() => Use::Written,
                Method::Copy => Use::Copied,
                _ => Use::Read,
            };
            exchanges.add(&overlaps, [&turn, &kept_turn], stored[at], used);
        }

        let layouts = work.operands.iter().map(|operand| &operand.layout).collect();
        let key = (&work.computation, grid.clone(), work.method, layouts, stored.to_vec());
        let vertices = self.vertices.get(key, || {
            (vertex_costs(program.target(), work, stored, &blocks), blocks.len() * size_of::<VertexCost>())
        });
        let mut vertices: Vec<_> = vertices.iter().map(|&it| VertexCost { tile: turn.apply(it.tile), ..it }).collect();
        spare_copies(&std::mem::take(&mut exchanges.copied), &mut vertices);
        vertices
    }
}

fn vertex_costs(target: &IpuTarget, work: &Blocks, stored: &[DType], blocks: &[(Region, usize)]) -> Vec<VertexCost> {
    // Windows and groups make a block's cost depend on where it lies; these depend only on its shape.
    let is_by_shape = matches!(work.computation.primitive(), Primitive::Map(_) | Primitive::Reduce(_));
    let mut known = FxHashMap::default();
    let vertex = |(block, tile): &(Region, usize)| {
        let cycles = || cost::block_cycles(target, work, stored, block);
        let cycles = if is_by_shape { *known.entry(block.shape()).or_insert_with(cycles) } else { cycles() };
        let elements = block.iter().map(ExactSizeIterator::len).fold(1, usize::saturating_mul);
        VertexCost { tile: *tile, cycles, elements }
    };
    blocks.iter().map(vertex).collect()
}

/// A copy's vertices move only the share that the exchange has not `brought` to their tile.
fn spare_copies(brought: &[(usize, usize)], vertices: &mut [VertexCost]) {
    if brought.is_empty() {
        return;
    }
    let mut shares = FxHashMap::<usize, [u128; 2]>::default();
    for vertex in vertices.iter() {
        shares.entry(vertex.tile).or_default().iter_mut().for_each(|count| *count += vertex.elements as u128);
    }
    for (tile, elements) in brought {
        shares.entry(*tile).and_modify(|[local, _]| *local = local.saturating_sub(*elements as u128));
    }
    for vertex in vertices {
        let [local, all] = shares[&vertex.tile];
        vertex.cycles = (u128::from(vertex.cycles) * local).div_ceil(all.max(1)) as u64;
    }
}

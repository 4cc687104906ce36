//! What each tile sends and receives around one compute step.

use std::ops::Range;

use poptorch_primitive::Region;
use poptorch_program::Operand;
use poptorch_program::ipu::cost::Traffic;
use poptorch_program::ipu::{Blocks, Method, TileProgram, Vertex};
use rustc_hash::FxHashMap;

use super::owners::Owners;
use super::tally::Tally;

/// The two exchanges of a compute step, and the buffers that they fill and empty.
pub(super) struct Exchanges<'a> {
    program: &'a TileProgram,
    /// Of inputs, before the vertices run.
    pub(super) before: Exchange,
    /// Of outputs, after they have run.
    pub(super) after: Exchange,
    /// The tile and the bytes of each buffer.
    pub(super) buffers: Vec<(usize, u64)>,
    /// The tile, and the elements that the exchange brings to it, for each input of a [`Method::Copy`].
    pub(super) copied: Vec<(usize, usize)>,
    keepers: Tally,
    users: Tally,
}

/// One exchange. Both lists are empty until something moves.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) tiles: Vec<Traffic>,
    /// The bytes that each IPU sends to others, and receives from them.
    pub(super) ipus: Vec<[u64; 2]>,
    /// The bytes that arrive, in all.
    pub(super) bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Read,
    /// Read straight into the output.
    Copied,
    Written,
}

/// The boxes of a view that vertices use, and those vertices' tiles.
#[derive(Default)]
struct Needs {
    rank: usize,
    /// The boxes, one after another.
    ranges: Vec<Range<usize>>,
    /// The number of a box and the tile of a vertex, in order of box.
    users: Vec<(usize, usize)>,
}

impl<'a> Exchanges<'a> {
    pub(super) fn new(program: &'a TileProgram) -> Self {
        let tiles = program.target().tiles();
        let (before, after, buffers, copied) = Default::default();
        Self { program, before, after, buffers, copied, keepers: Tally::new(tiles), users: Tally::new(tiles) }
    }

    /// Adds the operands of `work`, whose grid has these `blocks`.
    pub(super) fn add_blocks(&mut self, work: &Blocks, blocks: &[(Region, usize)]) {
        let (inputs, has_partials) = (work.inputs().len(), work.partials() > 1);
        for (at, operand) in work.operands.iter().enumerate() {
            let used = match work.method {
                _ if at >= inputs => Use::Written,
                Method::Copy => Use::Copied,
                _ => Use::Read,
            };
            let mut strides = operand.layout.strides().to_vec();
            // The choice of a partial result is one more axis.
            let is_shifted = used == Use::Written && has_partials;
            let partial_stride = if is_shifted { work.computation.outputs()[0].shape.elements() } else { 0 };
            strides.extend(is_shifted.then_some(partial_stride as isize));
            let is_broadcast =
                strides.iter().zip(operand.layout.shape().iter()).any(|(&by, &size)| by == 0 && size > 1);
            let is_own = work.computation.is_elementwise_in(at) && !is_broadcast && !has_partials;
            let may_share = used != Use::Written && !is_own;

            let (mut needs, mut known) = (Needs { rank: strides.len(), ..Needs::default() }, FxHashMap::default());
            let mut boxes = 0;
            for (number, (block, tile)) in blocks.iter().enumerate() {
                let region = work.distinct_region(at, block);
                if region.iter().any(Range::is_empty) {
                    continue;
                }
                let found = if may_share { *known.entry(region.clone()).or_insert(boxes) } else { boxes };
                if found == boxes {
                    let partial = is_shifted.then(|| work.output_shift(number) / partial_stride);
                    needs.ranges.extend_from_slice(&region);
                    needs.ranges.extend(partial.map(|partial| partial..partial + 1));
                    boxes += 1;
                }
                needs.users.push((found, *tile));
            }
            needs.users.sort_unstable();
            self.add(operand, &strides, &needs, used);
        }
    }

    pub(super) fn add_vertex(&mut self, vertex: &Vertex) {
        for (fields, used) in [(&vertex.inputs, Use::Read), (&vertex.outputs, Use::Written)] {
            for (_, operand) in fields.iter().filter(|(_, operand)| operand.layout.shape().elements() > 0) {
                let (shape, strides) = (operand.layout.shape(), operand.layout.strides());
                let ranges = shape.iter().zip(strides).map(|(&size, &stride)| 0..if stride == 0 { 1 } else { size });
                let needs = Needs { rank: strides.len(), ranges: ranges.collect(), users: vec![(0, vertex.tile)] };
                self.add(operand, strides, &needs, used);
            }
        }
    }

    fn add(&mut self, operand: &Operand, strides: &[isize], needs: &Needs, used: Use) {
        if needs.users.is_empty() {
            return;
        }
        let variable = self.program.variable(operand.variable);
        let mut owners = Owners::new(&variable.mapping, operand.layout.offset(), strides, &needs.hull());
        for users in needs.users.chunk_by(|a, b| a.0 == b.0) {
            let region = &needs.ranges[users[0].0 * needs.rank..][..needs.rank];
            self.keepers.clear();
            owners.visit(region, |tile, elements| self.keepers.add(tile, elements));
            let elements = region.iter().map(Range::len).product();
            if users.iter().any(|&(_, tile)| self.keepers.of(tile) < elements) {
                self.users.clear();
                users.iter().for_each(|&(_, tile)| self.users.add(tile, 1));
                self.transfer(elements, variable.ty.dtype.size(), used);
            }
        }
    }

    /// Moves one box of `elements`, each of `size` bytes, between its keepers and its users.
    fn transfer(&mut self, elements: usize, size: usize, used: Use) {
        let (target, keepers, users) = (self.program.target(), &self.keepers, &self.users);
        let bytes = |elements: usize| elements as u64 * size as u64;
        let exchange = if used == Use::Written { &mut self.after } else { &mut self.before };
        exchange.tiles.resize(target.tiles(), Traffic::default());
        let is_read = used != Use::Written;

        for (tile, vertices) in users.iter().filter(|&(tile, _)| keepers.of(tile) < elements) {
            let (own, traffic) = (keepers.of(tile), &mut exchange.tiles[tile]);
            let (moved, messages) = (bytes(elements - own), keepers.iter().len() - usize::from(own > 0));
            let moved = moved.saturating_mul(vertices as u64);
            note(traffic, is_read, moved, messages * vertices);
            exchange.bytes = exchange.bytes.saturating_add(moved);
            if is_read && (tile ^ 1) / target.tiles_per_ipu == tile / target.tiles_per_ipu {
                let pairs = vertices.min(users.of(tile ^ 1)) as u64;
                let shared = bytes(elements - own - keepers.of(tile ^ 1));
                traffic.paired_bytes = traffic.paired_bytes.saturating_add(shared.saturating_mul(pairs));
            }
            if used == Use::Copied {
                self.copied.push((tile, (elements - own) * vertices));
            } else {
                self.buffers.extend(std::iter::repeat_n((tile, bytes(elements)), vertices));
            }
        }
        // A keeper sends once, however many listen.
        let lone_user = users.iter().next().filter(|_| users.iter().len() == 1).map(|(tile, _)| tile);
        for (tile, kept) in keepers.iter().filter(|&(tile, _)| Some(tile) != lone_user) {
            note(&mut exchange.tiles[tile], !is_read, bytes(kept), 1);
        }

        if target.ipus > 1 {
            exchange.ipus.resize(target.ipus, [0; 2]);
            let mut far: Vec<_> = users.iter().map(|(tile, _)| tile / target.tiles_per_ipu).collect();
            far.dedup();
            for (near, kept) in keepers.iter().map(|(tile, kept)| (tile / target.tiles_per_ipu, bytes(kept))) {
                for &far in far.iter().filter(|&&far| far != near) {
                    let (from, to) = if is_read { (near, far) } else { (far, near) };
                    exchange.ipus[from][0] = exchange.ipus[from][0].saturating_add(kept);
                    exchange.ipus[to][1] = exchange.ipus[to][1].saturating_add(kept);
                }
            }
        }
    }
}

fn note(traffic: &mut Traffic, receives: bool, bytes: u64, messages: usize) {
    let (total, count) = match receives {
        true => (&mut traffic.received_bytes, &mut traffic.received_messages),
        false => (&mut traffic.sent_bytes, &mut traffic.sent_messages),
    };
    (*total, *count) = (total.saturating_add(bytes), *count + messages as u64);
}

impl Needs {
    /// The smallest box that holds them all.
    fn hull(&self) -> Vec<Range<usize>> {
        let mut hull = self.ranges[..self.rank].to_vec();
        for region in self.ranges.chunks_exact(self.rank.max(1)) {
            hull.iter_mut().zip(region).for_each(|(all, one)| *all = all.start.min(one.start)..all.end.max(one.end));
        }
        hull
    }
}

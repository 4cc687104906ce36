//! What each tile sends and receives around one compute step.

use poptorch_program::ipu::cost::Traffic;
use poptorch_program::ipu::{TileProgram, Vertex};
use poptorch_tensor::DType;

use super::overlaps::Overlaps;
use super::tally::Tally;
use super::turn::Turn;

/// The two exchanges of a compute step, and the buffers that they fill and empty.
pub(super) struct Exchanges<'a> {
    program: &'a TileProgram,
    /// Of inputs, before the vertices run.
    pub(super) before: Exchange,
    /// Of outputs, after they have run.
    pub(super) after: Exchange,
    /// The tile and the bytes of each buffer.
    pub(super) buffers: Vec<(usize, u64)>,
    /// The tile, and the elements that the exchange brings to it, for each input that is copied.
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
pub(super) enum Use {
    Read,
    /// Read straight into the output.
    Copied,
    Written,
}

impl<'a> Exchanges<'a> {
    pub(super) fn new(program: &'a TileProgram) -> Self {
        let tiles = program.target().tiles();
        let (before, after, buffers, copied) = Default::default();
        Self { program, before, after, buffers, copied, keepers: Tally::new(tiles), users: Tally::new(tiles) }
    }

    pub(super) fn add_vertex(&mut self, vertex: &Vertex) {
        for (fields, used) in [(&vertex.inputs, Use::Read), (&vertex.outputs, Use::Written)] {
            for (_, operand) in fields {
                let variable = self.program.variable(operand.variable);
                let overlaps = Overlaps::of_whole(&operand.layout, vertex.tile, &variable.mapping);
                self.add(&overlaps, [&Turn::NONE; 2], variable.ty.dtype, used);
            }
        }
    }

    /// Adds an operand, with its users moved by the first of `turns` and its keepers by the second.
    pub(super) fn add(&mut self, overlaps: &Overlaps, turns: [&Turn; 2], dtype: DType, used: Use) {
        if overlaps.is_local() && turns[0] == turns[1] {
            return;
        }
        for overlap in overlaps.iter() {
            self.users.clear();
            self.keepers.clear();
            overlap.users.iter().for_each(|&tile| self.users.add(turns[0].apply(tile), 1));
            overlap.keepers.iter().for_each(|&(tile, elements)| self.keepers.add(turns[1].apply(tile), elements));
            if self.users.iter().any(|(tile, _)| self.keepers.of(tile) < overlap.elements) {
                self.transfer(overlap.elements, dtype.size(), used);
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
            far.sort_unstable();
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

//! Each tile's memory as the program goes on. Only the present and the peak are kept.

use poptorch_program::ipu::cost;
use rustc_hash::FxHashMap;

use super::compute::Compute;
use super::memory::padding;
use super::{Memory, MemoryKind};

/// A tile, and some bytes on it.
pub(super) type Share = (usize, u64);

pub(super) struct Ledger {
    always: Vec<Memory>,
    now: Vec<Passing>,
    peaks: Vec<Peak>,
    /// For each kind of vertex code, a bit for each tile that has it.
    code: FxHashMap<u64, Vec<u64>>,
}

/// What one tile holds for a while.
#[derive(Clone, Copy, Default)]
struct Passing {
    temporaries: u64,
    buffers: u64,
    padding: u64,
}

#[derive(Clone, Copy, Default)]
struct Peak {
    held: Passing,
    bytes: u64,
    moment: usize,
    /// Without gaps the peak may come at another moment.
    data: u64,
}

/// One tile at its fullest.
pub(super) struct Fullest {
    pub(super) memory: Memory,
    pub(super) moment: usize,
    pub(super) data_bytes: u64,
}

impl Ledger {
    pub(super) fn new(tiles: usize) -> Self {
        let mut base = Memory::default();
        base.add(MemoryKind::Stacks, cost::TILE_BASE_BYTES);
        let (now, peaks) = (vec![Passing::default(); tiles], vec![Peak::default(); tiles]);
        Self { always: vec![base; tiles], now, peaks, code: FxHashMap::default() }
    }

    /// Adds a variable that is always live.
    pub(super) fn keep(&mut self, kind: MemoryKind, shares: &[Share]) {
        for &(tile, bytes) in shares {
            self.always[tile].add(kind, bytes);
            self.always[tile].add(MemoryKind::Alignment, padding(bytes));
        }
    }

    pub(super) fn allocate(&mut self, shares: &[Share]) {
        self.change(shares, u64::saturating_add);
    }

    pub(super) fn free(&mut self, shares: &[Share]) {
        self.change(shares, u64::saturating_sub);
    }

    fn change(&mut self, shares: &[Share], by: impl Fn(u64, u64) -> u64) {
        for &(tile, bytes) in shares {
            let now = &mut self.now[tile];
            (now.temporaries, now.padding) = (by(now.temporaries, bytes), by(now.padding, padding(bytes)));
        }
    }

    /// Adds `bytes` of code to each of `tiles`.
    pub(super) fn add_code(&mut self, kind: MemoryKind, bytes: u64, tiles: impl IntoIterator<Item = usize>) {
        tiles.into_iter().for_each(|tile| self.always[tile].add(kind, bytes));
    }

    pub(super) fn add_code_of(&mut self, compute: &Compute) {
        for (tile, needs) in &compute.tiles {
            let memory = &mut self.always[*tile];
            memory.add(MemoryKind::ControlCode, cost::CONTROL_CODE_BYTES);
            memory.add(MemoryKind::VertexState, needs.vertex_state.into());
            memory.add(MemoryKind::ExchangeCode, needs.messages * cost::EXCHANGE_CODE_BYTES);
        }
        for (code, tiles) in &compute.code {
            let holders = self.code.entry(code.key).or_insert_with(|| vec![0; self.always.len().div_ceil(64)]);
            for tile in tiles.iter().map(|&tile| tile as usize) {
                if holders[tile / 64] & 1 << (tile % 64) == 0 {
                    holders[tile / 64] |= 1 << (tile % 64);
                    self.always[tile].add(MemoryKind::VertexCode, code.bytes);
                }
            }
        }
    }

    /// Notes the peaks of `moment`, and returns the data that is not always live: in all, and on the fullest tile.
    pub(super) fn observe(&mut self, moment: usize, compute: Option<&Compute>) -> (u64, u64) {
        let mut needs = compute.map_or(&[][..], |compute| &compute.tiles).iter().peekable();
        let (mut total, mut most) = (0_u64, 0);
        for (tile, (&(mut held), peak)) in self.now.iter().zip(&mut self.peaks).enumerate() {
            if let Some((_, needs)) = needs.next_if(|(needy, _)| *needy == tile) {
                (held.buffers, held.padding) = (needs.buffers, held.padding + u64::from(needs.padding));
            }
            let data = held.temporaries.saturating_add(held.buffers);
            let bytes = data.saturating_add(held.padding);
            if bytes > peak.bytes {
                (peak.held, peak.bytes, peak.moment) = (held, bytes, moment);
            }
            (peak.data, total, most) = (peak.data.max(data), total.saturating_add(data), most.max(data));
        }
        (total, most)
    }

    pub(super) fn finish(self) -> Vec<Fullest> {
        let fullest = |(mut memory, peak): (Memory, Peak)| {
            let data = memory.kinds().filter(|(kind, _)| kind.is_data()).map(|(_, bytes)| bytes);
            let data_bytes = data.fold(peak.data, u64::saturating_add);
            memory.add(MemoryKind::Temporaries, peak.held.temporaries);
            memory.add(MemoryKind::Buffers, peak.held.buffers);
            memory.add(MemoryKind::Alignment, peak.held.padding);
            Fullest { memory, moment: peak.moment, data_bytes }
        };
        self.always.into_iter().zip(self.peaks).map(fullest).collect()
    }
}

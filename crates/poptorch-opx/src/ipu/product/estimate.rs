//! The cycles and the temporary memory of a plan, by the model's own formulas.
//!
//! A plan cannot know where its factors will be, so it is charged for fetching all of both. The exception is the larger
//! factor of a matmul, which is mostly laid out for it: its blocks that no two tiles share are taken to be in place.

use poptorch_primitive::Product;
use poptorch_program::ipu::cost::{self, ProductBlock, Traffic};
use poptorch_program::ipu::{IpuTarget, Method};

use super::problem::{Problem, RESULT, Role};
use super::share::Share;

/// The least that is worth putting on a tile, of a factor and of the result. Smaller pieces only add messages.
const LEAST_PIECE_BYTES: [usize; 3] = [128, 128, 32];

/// What a plan costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Estimate {
    pub(super) cycles: u64,
    /// The most that a tile holds beside the factors and the result.
    pub(super) bytes: u64,
    /// The role whose parts are on neighbouring tiles.
    pub(super) innermost: Role,
}

/// Prices the plans that share a method and a serial split.
pub(super) struct Estimator<'a> {
    pub(super) problem: &'a Problem,
    pub(super) target: &'a IpuTarget,
    pub(super) method: Method,
    /// The role that is sliced, and the trips.
    pub(super) serial: Option<(Role, usize)>,
    taps: [usize; 3],
    block: ProductBlock,
    /// The larger factor, if the product is a matmul.
    resident: Option<usize>,
}

impl<'a> Estimator<'a> {
    pub(super) fn new(
        problem: &'a Problem,
        target: &'a IpuTarget,
        method: Method,
        serial: Option<(Role, usize)>,
    ) -> Self {
        let windows = problem.conv().map_or(&[][..], |conv| &conv.windows);
        let all_taps = windows.iter().map(|window| window.size).product();
        let mut block = ProductBlock::new(1, 1, 1);
        match problem.product {
            Product::ConvFilterGrad(_) => block.rows = all_taps,
            Product::ConvInputGrad(..) => {
                block.taps = windows.iter().map(|window| window.size.div_ceil(window.stride)).product();
            }
            _ => block.taps = all_taps,
        }
        let taps = [0, 1, 2].map(|tensor| problem.taps(tensor));
        let resident =
            problem.conv().is_none().then(|| usize::from(problem.size(Role::Column) >= problem.size(Role::Row)));
        Self { problem, target, method, serial, taps, block, resident }
    }

    /// The time of the product's vertices alone, which no fewer parts can better.
    pub(super) fn compute_cycles(&self, [groups, rows, columns, depth]: [&Share; 4]) -> u64 {
        let mut block = self.block;
        (block.groups, block.columns, block.depth) = (groups.extent, columns.extent, depth.extent);
        block.rows = block.rows.saturating_mul(rows.extent);
        block.lines = if self.taps[1] > 1 { rows.extent / rows.line } else { 1 };
        block.cycles(self.target, self.problem.types, self.method).saturating_mul(self.trips())
    }

    /// The whole cost of the shares, which are in the order of [`Role::ALL`], given their `compute_cycles`.
    pub(super) fn estimate(&self, shares: [&Share; 4], compute_cycles: u64) -> Estimate {
        let [_, rows, columns, depth] = shares;
        let [left, right, results] = [0, 1, RESULT].map(|tensor| {
            let own = Role::ALL.iter().zip(shares).filter(|(role, _)| **role != Role::sharing(tensor));
            own.map(|(_, share)| share.reach[tensor]).fold(self.taps[tensor], usize::saturating_mul).min(1 << 48)
        });
        let types = self.problem.types;
        let [left_bytes, right_bytes] = [left * types.factors[0].size(), right * types.factors[1].size()];
        let paired = |bytes: usize, sharers: &Share| if sharers.parts.is_multiple_of(2) { bytes } else { 0 };
        let [by_columns, by_rows] = [paired(left_bytes, columns), paired(right_bytes, rows)];
        let mut traffic = Traffic::default();
        for (factor, (bytes, sharers)) in [(left_bytes, columns), (right_bytes, rows)].into_iter().enumerate() {
            if sharers.parts > 1 || self.resident != Some(factor) {
                traffic.received_bytes += bytes as u64;
                traffic.received_messages += pieces(factor, bytes, sharers.parts) as u64;
            }
        }
        traffic.paired_bytes = by_columns.max(by_rows) as u64;
        let (mut trip, partials) = (self.exchange(&traffic), types.partials.size());
        let mut bytes = left_bytes + right_bytes + results * partials;
        let mut kept = results;
        for stage in stages(depth.parts) {
            let held = kept * partials;
            let ways = pieces(RESULT, held, stage.ways());
            kept = kept.div_ceil(ways);
            let mut traffic = Traffic::default();
            traffic.received_messages = stage.fan_in() as u64 - 1;
            traffic.received_bytes = traffic.received_messages * (kept * partials) as u64;
            trip += self.exchange(&traffic) + cost::sum_cycles(self.target, types.partials, kept, stage.fan_in());
            bytes = bytes.max(held + (stage.fan_in() + 1) * kept * partials);
        }
        if let Some((Role::Depth, _)) = self.serial {
            trip += cost::sum_cycles(self.target, types.partials, kept, 2);
            bytes += kept * partials;
        }
        Estimate {
            cycles: compute_cycles.saturating_add(trip.saturating_mul(self.trips())),
            bytes: bytes as u64,
            innermost: if by_rows > by_columns { Role::Row } else { Role::Column },
        }
    }

    fn trips(&self) -> u64 {
        self.serial.map_or(1, |(_, trips)| trips as u64)
    }

    fn exchange(&self, traffic: &Traffic) -> u64 {
        self.target.sync_cycles + cost::exchange_cycles(self.target, traffic)
    }
}

/// The pieces in which a block of `bytes` of `tensor` is kept by the `sharers` tiles that use it.
pub(super) fn pieces(tensor: usize, bytes: usize, sharers: usize) -> usize {
    (bytes / LEAST_PIECE_BYTES[tensor]).clamp(1, sharers)
}

/// One round of adding partial sums: `depth` of them become `left`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stage {
    pub(super) depth: usize,
    pub(super) left: usize,
}

impl Stage {
    /// The most partial sums that become one.
    fn fan_in(self) -> usize {
        self.depth.div_ceil(self.left)
    }

    /// The fewest, which is the number of tiles that can share the work.
    pub(super) fn ways(self) -> usize {
        self.depth / self.left
    }
}

/// One stage below 16 partial sums, two below 125 and three otherwise, with about equal fan-in.
pub(super) fn stages(mut depth: usize) -> impl Iterator<Item = Stage> {
    let count = [2, 16, 125].into_iter().filter(|&least| depth >= least).count() as u32;
    (1..=count).rev().map(move |to_go| {
        let fan_in = if to_go == 1 { depth } else { (2..depth).find(|n| n.pow(to_go) >= depth).unwrap_or(depth) };
        let stage = Stage { depth, left: depth.div_ceil(fan_in) };
        depth = stage.left;
        stage
    })
}

//! The search for the quickest plan that keeps within its memory.

use poptorch_program::Cut;
use poptorch_program::ipu::{IpuTarget, Method};

use super::estimate::{Estimate, Estimator};
use super::problem::{Problem, Role};
use super::share::{Share, shares};

/// The trips that a serial split may have. Each is written out, so there are not many.
const TRIPS: [usize; 14] = [2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64];
/// Of two plans that take about the same memory, the quicker is better: this many bytes count as the same.
const MEMORY_GRAIN: u64 = 256;

/// How a product is spread over tiles and over time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) method: Method,
    /// The parts of each dimension that run side by side.
    pub(super) parts: Vec<usize>,
    /// The multiples at which those parts start.
    pub(super) grains: Vec<usize>,
    /// The dimension whose slices run one after another, and those slices.
    pub(super) serial: Option<(usize, Cut)>,
    pub(super) estimate: Estimate,
}

/// The quickest plan whose temporaries take at most `proportion` of a tile; with 0, the smallest.
///
/// If there is none, the bound is doubled until there is, and dropped once it reaches two tiles.
pub(super) fn plan(problem: &Problem, target: &IpuTarget, proportion: f64) -> Plan {
    let search = |goal| Search { problem, target, goal, best: None }.run();
    let tile = target.bytes_per_tile as u64;
    let first = (proportion * tile as f64) as u64;
    let doubled = std::iter::successors(Some(first.max(1)), |bound| bound.checked_mul(2));
    let mut bounds = doubled.take_while(|&bound| bound < 2 * tile);
    let found =
        if proportion > 0.0 { bounds.find_map(|bound| search(Goal::Cycles(bound))) } else { search(Goal::Memory) };
    found.or_else(|| search(Goal::Cycles(u64::MAX))).expect("one tile can always do it all")
}

#[derive(Clone, Copy)]
enum Goal {
    /// The fewest cycles within this many bytes.
    Cycles(u64),
    Memory,
}

struct Search<'a> {
    problem: &'a Problem,
    target: &'a IpuTarget,
    goal: Goal,
    best: Option<Plan>,
}

impl Search<'_> {
    fn run(mut self) -> Option<Plan> {
        for method in self.methods() {
            // Slices only ever save memory.
            if !self.try_all(method, None) {
                continue;
            }
            let held =
                if method == Method::AmpSwapped && self.problem.conv().is_none() { Role::Row } else { Role::Column };
            for role in [held, Role::Depth] {
                let _ = TRIPS.into_iter().find(|&trips| !self.try_all(method, Some((role, trips))));
            }
        }
        self.best
    }

    /// The matrix unit holds the larger factor of a matrix product: measured products of a matrix by a few vectors take
    /// the time of that choice, though streaming the matrix would be quicker by the formulas.
    fn methods(&self) -> Vec<Method> {
        let has_unit = self.problem.types.grains(self.target).is_some();
        let [rows, columns] = [Role::Row, Role::Column].map(|role| self.problem.size(role));
        let is_conv = self.problem.conv().is_some();
        let methods = [
            (Method::Amp, has_unit && (is_conv || columns >= rows)),
            (Method::AmpSwapped, has_unit && (is_conv || rows > columns)),
            (Method::Vector, true),
        ];
        methods.into_iter().filter_map(|(method, applies)| applies.then_some(method)).collect()
    }

    /// Tries every parallel split, and says whether more slices might do better.
    fn try_all(&mut self, method: Method, serial: Option<(Role, usize)>) -> bool {
        let (problem, tiles) = (self.problem, self.target.tiles_per_ipu);
        let grains = self.grains(method);
        let mut slices: Vec<_> = problem.dimensions.iter().map(|dimension| Cut::whole(dimension.size)).collect();
        let sliced = serial.and_then(|(role, trips)| {
            let at = problem.sliceable(role)?;
            slices[at] = Cut::new(problem.dimensions[at].size, trips, grains[at]);
            (slices[at].parts() == trips).then_some((at, slices[at]))
        });
        if serial.is_some() && sliced.is_none() {
            return false;
        }
        let [groups, rows, columns, depths] = Role::ALL.map(|role| shares(problem, role, &grains, &slices, tiles));
        let estimator = Estimator::new(problem, self.target, method, serial);
        let mut quickest_refused = u64::MAX;
        for group in groups.iter().rev() {
            let allows = |share: &&Share| !share.cuts_groups || group.extent == 1;
            for depth in fitting(&depths, tiles / group.parts).filter(allows) {
                for column in fitting(&columns, tiles / (group.parts * depth.parts)).filter(allows) {
                    for row in fitting(&rows, tiles / (group.parts * depth.parts * column.parts)).filter(allows) {
                        let shares = [group, row, column, depth];
                        let compute_cycles = estimator.compute_cycles(shares);
                        if compute_cycles >= self.cycles_to_beat() {
                            break;
                        }
                        let estimate = estimator.estimate(shares, compute_cycles);
                        if matches!(self.goal, Goal::Cycles(bound) if estimate.bytes > bound) {
                            // Fewer parts make larger blocks.
                            quickest_refused = quickest_refused.min(estimate.cycles);
                            break;
                        }
                        if self.best.as_ref().is_none_or(|best| self.rank(estimate) < self.rank(best.estimate)) {
                            let (parts, grains) = (parts(problem, shares), grains.clone());
                            self.best = Some(Plan { method, parts, grains, serial: sliced, estimate });
                        }
                        if matches!(self.goal, Goal::Memory) {
                            break;
                        }
                    }
                }
            }
        }
        matches!(self.goal, Goal::Memory) || quickest_refused < self.cycles_to_beat()
    }

    fn rank(&self, estimate: Estimate) -> (u64, u64) {
        match self.goal {
            Goal::Cycles(_) => (estimate.cycles, estimate.bytes),
            Goal::Memory => (estimate.bytes / MEMORY_GRAIN, estimate.cycles),
        }
    }

    fn cycles_to_beat(&self) -> u64 {
        let best = self.best.as_ref().filter(|_| matches!(self.goal, Goal::Cycles(_)));
        best.map_or(u64::MAX, |best| best.estimate.cycles)
    }

    /// Parts of the depth and of the held factor fill whole passes. Several dimensions fill them together.
    fn grains(&self, method: Method) -> Vec<usize> {
        let problem = self.problem;
        let (terms, units, held) = match (method, problem.types.grains(self.target)) {
            (Method::Amp, Some((terms, units))) => (terms, units, Role::Column),
            (Method::AmpSwapped, Some((terms, units))) => (terms, units, Role::Row),
            _ => (self.target.vector_width(problem.types.factors[0]), 1, Role::Column),
        };
        let grains = problem.dimensions.iter().map(|dimension| match dimension.role {
            role if dimension.size < problem.size(role) => 1,
            Role::Depth => terms,
            role if role == held => units,
            _ => 1,
        });
        grains.collect()
    }
}

/// The shares of at most `tiles` parts, most first.
fn fitting(shares: &[Share], tiles: usize) -> impl Iterator<Item = &Share> {
    shares[..shares.partition_point(|share| share.parts <= tiles)].iter().rev()
}

fn parts(problem: &Problem, shares: [&Share; 4]) -> Vec<usize> {
    let mut parts = vec![1; problem.dimensions.len()];
    for (role, share) in Role::ALL.into_iter().zip(shares) {
        problem.with_role(role).zip(&share.cuts).for_each(|(at, &count)| parts[at] = count);
    }
    parts
}

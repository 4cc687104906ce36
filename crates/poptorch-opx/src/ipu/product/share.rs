//! The ways worth trying in which to cut the dimensions of one role.

use poptorch_program::Cut;

use super::problem::{Problem, Role};

/// The dimensions of one role, cut, and what the largest part of them amounts to.
#[derive(Clone, Debug)]
pub(super) struct Share {
    /// The number of parts of each dimension of the role.
    pub(super) cuts: Vec<usize>,
    /// Their product.
    pub(super) parts: usize,
    /// The positions in a part.
    pub(super) extent: usize,
    /// The positions along the last dimension.
    pub(super) line: usize,
    /// The positions of each tensor that a part needs, halo included.
    pub(super) reach: [usize; 3],
    /// Whether it cuts channels within a group, which it may only if no block has two groups.
    pub(super) cuts_groups: bool,
}

/// The cuts of `role` that no cut into fewer parts matches, fewest parts first. `slices` are each dimension's trips.
pub(super) fn shares(problem: &Problem, role: Role, grains: &[usize], slices: &[Cut], tiles: usize) -> Vec<Share> {
    let mut shares = vec![Share { cuts: Vec::new(), parts: 1, extent: 1, line: 1, reach: [1; 3], cuts_groups: false }];
    for at in problem.with_role(role) {
        let is_within_groups = problem.is_within_groups(at);
        let shortest_slice = slices[at].size().div_ceil(grains[at]) / slices[at].parts();
        let most = if is_within_groups && problem.hidden_depth() == Some(at) { 1 } else { tiles.min(shortest_slice) };
        let cuts = useful_cuts(slices[at].longest(), grains[at], most);
        let reaches: Vec<_> = cuts.iter().map(|&(_, length)| reach(problem, at, length)).collect();
        let mut joined = Vec::new();
        for (number, share) in shares.iter().enumerate() {
            let fitting = cuts.iter().enumerate().take_while(|(_, (parts, _))| share.parts * parts <= tiles);
            joined.extend(fitting.map(|(cut, &(parts, length))| {
                let work = share.extent.saturating_mul(length);
                let load = work.saturating_add(share.reach[0].saturating_mul(reaches[cut][0]));
                (share.parts * parts, load, share.cuts_groups || (is_within_groups && parts > 1), number, cut)
            }));
        }
        joined.sort_unstable();
        // An even number of parts lets neighbours share what they receive, so no odd number rules it out.
        let mut least = [[usize::MAX; 2]; 2];
        joined.retain(|&(parts, load, cuts_groups, ..)| {
            let [of_even, of_all] = &mut least[usize::from(cuts_groups)];
            let is_useful = parts == 1 || load < if parts % 2 == 0 { *of_even } else { *of_all };
            *of_all = load.min(*of_all);
            *of_even = if parts % 2 == 0 { load.min(*of_even) } else { *of_even };
            is_useful
        });
        let join = |&(parts, _, cuts_groups, number, cut): &(usize, usize, bool, usize, usize)| {
            let (share, (own_parts, line)): (&Share, _) = (&shares[number], cuts[cut]);
            let reach = [0, 1, 2].map(|tensor| share.reach[tensor].saturating_mul(reaches[cut][tensor]));
            let extent = share.extent.saturating_mul(line);
            Share { cuts: [&share.cuts[..], &[own_parts]].concat(), parts, extent, line, reach, cuts_groups }
        };
        shares = joined.iter().map(join).collect();
    }
    shares
}

/// For each length that the longest part can have, the fewest parts that give it, and the fewest that are even.
pub(super) fn useful_cuts(size: usize, grain: usize, most: usize) -> Vec<(usize, usize)> {
    let (grains, mut cuts, mut parts) = (size.div_ceil(grain), Vec::new(), 1);
    loop {
        let each = grains.div_ceil(parts);
        cuts.push((parts, (each * grain).min(size)));
        let shorter = if each > 1 { grains.div_ceil(each - 1) } else { usize::MAX };
        parts = if parts % 2 == 1 { parts + 1 } else { shorter };
        if parts > most.min(grains) {
            return cuts;
        }
    }
}

fn reach(problem: &Problem, dimension: usize, length: usize) -> [usize; 3] {
    [0, 1, 2].map(|tensor| {
        let axis = problem.axes[tensor].iter().position(|follow| follow.dimension() == Some(dimension));
        axis.map_or(length, |axis| problem.reach(tensor, axis, length))
    })
}

//! Where to cut a forward pass. A cut is named by the node before it, and keeps whatever is alive there.

use std::ops::Range;

/// One node of a forward pass, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Link {
    /// What it makes that the backward pass reads.
    pub(super) kept: u128,
    /// What later forward nodes still need once it has run.
    pub(super) alive: u128,
}

/// PopART's standard: runs of K, K - 1, ..., 1, 1, ... nodes, each cut where least is alive.
pub(super) fn in_shrinking_runs(links: &[Link]) -> Vec<usize> {
    let (mut length, mut start, mut cuts) = ((2 * links.len()).isqrt().saturating_sub(1) * 3 / 4, 0, Vec::new());
    while start < links.len() {
        let end = links.len().min(start + length.max(1));
        cuts.push(narrowest(links, start..end));
        (start, length) = (end, length.saturating_sub(1));
    }
    cuts
}

/// The cuts for which the checkpoints, with the one stretch that is alive at a time, take the least memory.
pub(super) fn for_least_memory(links: &[Link]) -> Vec<usize> {
    let total: u128 = links.iter().map(|link| link.kept).sum();
    // The best number of stretches is about the root of the number of layers.
    let tries = (1..=4 * links.len().isqrt() as u128).map(|quarter| within(links, 2 * total / (1 + quarter)));
    tries.min_by_key(|(peak, _)| *peak).map_or_else(Vec::new, |(_, cuts)| cuts)
}

/// Cuts that leave each stretch at most `budget` to keep, where its nodes allow that, and the peak that they lead to.
fn within(links: &[Link], budget: u128) -> (u128, Vec<usize>) {
    let (mut start, mut held, mut peak, mut cuts) = (0, 0, 0, Vec::new());
    let kept = |nodes: Range<usize>| links[nodes].iter().map(|link| link.kept).sum::<u128>();
    while start < links.len() {
        let sums = links[start..].iter().scan(0, |sum, link| {
            *sum += link.kept;
            Some(*sum)
        });
        let end = start + sums.take_while(|&sum| sum <= budget).count().max(1);
        let cut = if end == links.len() { end - 1 } else { narrowest(links, start.midpoint(end)..end) };
        peak = peak.max(held + kept(start..cut + 1));
        (held, start) = (held + links[cut].alive, cut + 1);
        cuts.push(cut);
    }
    (peak, cuts)
}

/// The last of `nodes` after which least is alive.
fn narrowest(links: &[Link], nodes: Range<usize>) -> usize {
    nodes.rev().min_by_key(|&at| links[at].alive).expect("a run has a node")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifty_nodes_have_runs_of_six_down_to_one() {
        let mut links = vec![Link { kept: 1, alive: 2 }; 50];
        links[2].alive = 1;
        let cuts = in_shrinking_runs(&links);
        assert_eq!(cuts[..7], [2, 10, 14, 17, 19, 20, 21]);
        assert_eq!(cuts.len(), 6 + 29);
    }

    #[test]
    fn a_chain_of_equal_nodes_is_cut_into_about_its_root_of_stretches() {
        let cuts = for_least_memory(&vec![Link { kept: 1, alive: 1 }; 100]);
        assert!((7..=12).contains(&cuts.len()), "{cuts:?}");
    }
}

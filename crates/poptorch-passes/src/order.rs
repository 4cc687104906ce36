//! Topological ordering.

use std::collections::BTreeSet;

/// How firmly one item has to precede another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Firmness {
    /// Always. These edges make no cycle.
    Required,
    /// Unless nothing else can go next.
    Preferred,
}

/// Constraints on the order of the items `0..count`.
pub(crate) struct Precedence {
    followers: Vec<Vec<(usize, Firmness)>>,
    /// For each item, how many of its edges of each firmness are yet to be met.
    waits: Vec<[usize; 2]>,
}

impl Precedence {
    pub(crate) fn new(count: usize) -> Self {
        Self { followers: vec![Vec::new(); count], waits: vec![[0; 2]; count] }
    }

    /// Puts `first` before `second`, unless they are the same.
    pub(crate) fn add(&mut self, first: usize, second: usize, firmness: Firmness) {
        if first != second {
            self.followers[first].push((second, firmness));
            self.waits[second][firmness as usize] += 1;
        }
    }

    /// Every item. Of those that can go next, the one with the least `key` does.
    pub(crate) fn order<K: Ord>(mut self, key: impl Fn(usize) -> K) -> Vec<usize> {
        let entry =
            |item: usize, [required, preferred]: [usize; 2]| (required == 0).then(|| (preferred > 0, key(item), item));
        let mut ready: BTreeSet<_> =
            self.waits.iter().enumerate().filter_map(|(item, &waits)| entry(item, waits)).collect();
        let (mut order, mut is_placed) = (Vec::with_capacity(self.waits.len()), vec![false; self.waits.len()]);
        while let Some((.., item)) = ready.pop_first() {
            order.push(item);
            is_placed[item] = true;
            for &(follower, firmness) in self.followers[item].iter().filter(|(follower, _)| !is_placed[*follower]) {
                if let Some(stale) = entry(follower, self.waits[follower]) {
                    ready.remove(&stale);
                }
                self.waits[follower][firmness as usize] -= 1;
                ready.extend(entry(follower, self.waits[follower]));
            }
        }
        assert_eq!(order.len(), self.waits.len(), "required edges make no cycle");
        order
    }
}

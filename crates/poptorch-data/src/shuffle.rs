//! Seeded orders of rows that are the same on every machine and in every release.

use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

/// Part of the key, so that one seed gives unrelated orders for different uses.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Batches = 0,
    Split = 1,
}

/// The numbers below `count` in an order fixed by the other arguments.
///
/// `rand`'s own shuffle may change between its releases, which would change a resumed run.
pub(crate) fn permutation(count: usize, purpose: Purpose, seed: u64, epoch: u64) -> Vec<usize> {
    let mut key = [0; 32];
    key[..24].copy_from_slice([seed, epoch, purpose as u64].map(u64::to_le_bytes).as_flattened());
    let mut generator = ChaCha20Rng::from_seed(key);
    let mut order: Vec<_> = (0..count).collect();
    for last in (1..count).rev() {
        // Scaling 64 random bits has a bias below count / 2^64.
        let chosen = (u128::from(generator.next_u64()) * (last as u128 + 1)) >> 64;
        order.swap(last, chosen as usize);
    }
    order
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_order_follows_the_published_keystream() {
        // RFC 8439, A.1: the zero key's stream begins 76b8e0ada0f13d90 405d6ae55386bd28 bdd219b8a08ded1a
        // a836efcc8b770dc7. As little-endian fractions these are 0.56, 0.16, 0.11 and 0.78, so positions 4, 3, 2 and 1
        // swap with 2, 0, 0 and 1.
        assert_eq!(permutation(5, Purpose::Batches, 0, 0), [4, 1, 3, 0, 2]);
    }

    #[test]
    fn every_order_is_about_as_likely() {
        let mut counts = HashMap::new();
        for epoch in 0..6000 {
            *counts.entry(permutation(3, Purpose::Batches, 1, epoch)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        // Four standard deviations either side of 1000.
        assert!(counts.values().all(|count| (885..1115).contains(count)), "{counts:?}");
    }
}

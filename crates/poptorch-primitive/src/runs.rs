//! Where the elements of one piece of a tensor lie in the whole.

use serde::{Deserialize, Serialize};

/// A piece of a tensor whose elements, in row-major order, are dealt out to several pieces a run at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Runs([u64; 3]);

impl Runs {
    /// The piece `number` of so many `pieces`, each of which gets `length` elements in its turn.
    pub fn new(length: u64, pieces: u64, number: u64) -> Self {
        Self([length, pieces, number])
    }

    /// The three numbers that [`new`](Self::new) takes.
    pub fn words(self) -> [u64; 3] {
        self.0
    }

    /// Where the element at `position` lay before these `cuts`, the last of which comes first; and how many elements
    /// from there on are neighbours in both.
    #[inline]
    pub fn locate(cuts: impl Iterator<Item = Self>, position: u64) -> (u64, u64) {
        cuts.fold((position, u64::MAX), |(position, neighbours), Self([length, pieces, number])| {
            let length = length.max(1);
            let run = (position / length).wrapping_mul(pieces).wrapping_add(number);
            (run.wrapping_mul(length).wrapping_add(position % length), neighbours.min(length - position % length))
        })
    }
}

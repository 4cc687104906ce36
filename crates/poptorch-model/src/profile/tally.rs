//! Counts by tile.

/// A count for each tile, which is quick to list and to clear when few have one.
pub(super) struct Tally {
    counts: Vec<usize>,
    tiles: Vec<usize>,
}

impl Tally {
    pub(super) fn new(tiles: usize) -> Self {
        // An odd last tile has a neighbour to be asked about.
        Self { counts: vec![0; tiles + 1], tiles: Vec::new() }
    }

    /// `count` must be above 0.
    #[inline]
    pub(super) fn add(&mut self, tile: usize, count: usize) {
        if self.counts[tile] == 0 {
            self.tiles.push(tile);
        }
        self.counts[tile] += count;
    }

    #[inline]
    pub(super) fn of(&self, tile: usize) -> usize {
        self.counts[tile]
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (usize, usize)> {
        self.tiles.iter().map(|&tile| (tile, self.counts[tile]))
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.tiles.drain(..).for_each(|tile| self.counts[tile] = 0);
    }
}

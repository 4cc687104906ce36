//! Grids and mappings apart from the tile at which they start.
//!
//! Layers that are alike start at different tiles, to spread the load. What does not depend on that is worked out once.

use std::ops::Range;

use poptorch_program::ipu::{Grid, Mapping};

/// A move round a range of tiles.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Turn {
    tiles: Range<usize>,
    distance: usize,
}

impl Turn {
    pub(super) const NONE: Self = Self { tiles: 0..usize::MAX, distance: 0 };

    /// The grid as it would be if it started at its first tile, and the turn that brings it back.
    pub(super) fn of_grid(grid: &Grid) -> (Grid, Self) {
        let turn = Self { tiles: grid.tiles(), distance: grid.tile(0) - grid.tiles().start };
        (turn.undone(grid), turn)
    }

    /// The same for a mapping, which can be turned only if its pieces go round the same tiles.
    pub(super) fn of_mapping(mapping: &Mapping) -> (Mapping, Self) {
        let pieces = mapping.pieces();
        match pieces.first().filter(|first| pieces.iter().all(|piece| piece.tiles() == first.tiles())) {
            Some(first) => {
                let (_, turn) = Self::of_grid(first);
                (Mapping::new(pieces.iter().map(|piece| turn.undone(piece))), turn)
            }
            None => (mapping.clone(), Self::NONE),
        }
    }

    #[inline]
    pub(super) fn apply(&self, tile: usize) -> usize {
        let moved = tile + self.distance;
        if moved >= self.tiles.end { moved - self.tiles.len() } else { moved }
    }

    fn undone(&self, grid: &Grid) -> Grid {
        grid.clone().rotated(self.tiles.len() - self.distance)
    }
}

//! Boxes of a shape, dealt out to tiles.

use std::ops::Range;

use poptorch_primitive::Region;
use poptorch_tensor::Shape;

use super::Split;

/// A [`Split`] for each axis of a shape. Each choice of one part per axis is a block, which belongs to a tile.
///
/// A block's tile is `rotation` plus its parts' offsets, counted round the grid's range of tiles. A tile may get any
/// number of blocks. Over a variable a grid says where elements are kept; over an iteration space, where work is done.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    splits: Vec<Split>,
    tiles: Range<usize>,
    rotation: usize,
}

impl Grid {
    /// A grid on `tiles`, starting at the first. An empty range counts as its start alone.
    pub fn new(splits: impl IntoIterator<Item = Split>, tiles: Range<usize>) -> Self {
        let start = tiles.start.min(usize::MAX - 1);
        let tiles = start..tiles.end.max(start + 1);
        Self { splits: splits.into_iter().collect(), tiles, rotation: 0 }
    }

    /// All of `shape` on one tile.
    pub fn on_tile(shape: &[usize], tile: usize) -> Self {
        Self::new(shape.iter().map(|&size| Split::whole(size)), tile..tile)
    }

    /// The same, with every block `distance` tiles further round.
    pub fn rotated(self, distance: usize) -> Self {
        Self { rotation: ((self.rotation as u128 + distance as u128) % self.tiles.len() as u128) as usize, ..self }
    }

    /// Other splits on the same tiles, from the same start.
    pub fn with_splits(&self, splits: impl IntoIterator<Item = Split>) -> Self {
        Self { splits: splits.into_iter().collect(), tiles: self.tiles.clone(), rotation: self.rotation }
    }

    /// The split of each axis.
    pub fn splits(&self) -> &[Split] {
        &self.splits
    }

    /// The tiles round which it counts. It need not use them all.
    pub fn tiles(&self) -> Range<usize> {
        self.tiles.clone()
    }

    /// The shape that it cuts.
    pub fn shape(&self) -> Shape {
        self.splits.iter().map(Split::size).collect()
    }

    /// A shape that no block exceeds.
    pub fn largest_block(&self) -> Shape {
        self.splits.iter().map(Split::longest).collect()
    }

    /// The number of positions that lie in a block.
    pub fn covered(&self) -> usize {
        self.splits.iter().map(Split::covered).fold(1, usize::saturating_mul)
    }

    /// The number of blocks.
    pub fn count(&self) -> usize {
        self.splits.iter().map(Split::count).fold(1, usize::saturating_mul)
    }

    /// The tile of a block whose parts' offsets add up to `offset`.
    pub fn tile(&self, offset: usize) -> usize {
        self.tiles.start + (self.rotation + offset) % self.tiles.len()
    }

    /// The positions and the tile of one block. Blocks are numbered in row-major order.
    ///
    /// # Panics
    /// May panic unless `number` is below [`count`](Self::count).
    pub fn block(&self, mut number: usize) -> (Region, usize) {
        let (mut region, mut offset): (Region, _) = (self.splits.iter().map(|_| 0..0).collect(), 0);
        for (positions, split) in region.iter_mut().zip(&self.splits).rev() {
            let part = split.part(number % split.count());
            (*positions, offset, number) = (part.0, offset + part.1, number / split.count());
        }
        (region, self.tile(offset))
    }

    /// Every [`block`](Self::block).
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (Region, usize)> + Clone {
        (0..self.count()).map(|number| self.block(number))
    }

    /// The tile of the block that holds `index`, if one does.
    pub fn tile_at(&self, index: &[usize]) -> Option<usize> {
        let offset = |(split, &at): (&Split, &usize)| Some(split.part(split.overlapping(at..at + 1).next()?).1);
        self.splits.iter().zip(index).map(offset).sum::<Option<usize>>().map(|offset| self.tile(offset))
    }
}

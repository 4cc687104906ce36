//! How a table that is indexed along one axis, and the work on it, are dealt out to tiles.
//!
//! Positions along that axis are called rows, and those across all the other axes columns.

use poptorch_program::Cut;
use poptorch_program::ipu::{Grid, Split};
use poptorch_tensor::Shape;

use super::spread::{even_parts, grid_of, part_counts, tiles_for};
use crate::ipu::Site;

/// Columns are dealt out in pairs, which fill a word even if they have 16 bits.
const GRAIN: usize = 2;
/// The copies of a table that training keeps: itself, its gradient, and at least one of the optimizer's.
const COPIES: usize = 3;
/// The elements that a tile handles in the time of the extra steps that cut rows need.
const MERGE_ELEMENTS: usize = 512;
/// The most parts of the indices, each of which makes its own partial sums when they are scattered.
const MOST_INDEX_PARTS: usize = 64;

/// The most trips of a loop over slices, which keeps the program small however many indices there are.
const MOST_SLICES: usize = 32;

/// The bytes that a tile receives in the time in which it handles an element.
const BYTES_PER_ELEMENT: usize = 12;

/// How a gather from a table whose rows are cut is dealt out.
pub(super) struct Teams {
    /// The part of the table that each tile of the first team works on.
    pub(super) grid: Grid,
    /// The number of teams of tiles, each of which has all the table and a part of the indices.
    pub(super) count: usize,
    /// The indices that are taken at a time.
    pub(super) slices: Cut,
}

/// A table, and the number of rows that are picked from it or added to it.
pub(super) struct Table<'a> {
    pub(super) shape: &'a Shape,
    pub(super) axis: usize,
    pub(super) indices: usize,
}

impl Table<'_> {
    /// The grid on which the table is best kept. It depends on shapes alone, so a gradient lies beside its table.
    ///
    /// Cutting rows evens out the shares, but every group of rows works on all the indices.
    pub(super) fn home(&self, op: &Site) -> Grid {
        let (tiles, rows) = (tiles_for(op, self.shape.elements()), self.shape[self.axis]);
        let grain = if self.axis + 1 == self.shape.rank() { 1 } else { GRAIN };
        let turn = self.shape.iter().fold(0_usize, |turn, &size| turn.wrapping_mul(31).wrapping_add(size));
        let start = Grid::new([], op.tiles()).rotated(turn);
        let grids = part_counts(rows, tiles).map(|groups| {
            let mut parts = even_parts(&self.shape.with(self.axis, 1), tiles / groups, grain);
            parts[self.axis] = groups;
            grid_of(self.shape, &parts, grain, &start)
        });
        let cost = |grid: &Grid| COPIES * grid.largest_block().elements() + self.cost_in_place(grid) / 2;
        grids.min_by_key(cost).expect("one group is always tried")
    }

    /// The parts of the picked rows' shape, if it is cheaper to give each tile all the rows of its columns than to
    /// work where the table is, on `grid`.
    pub(super) fn parts_if_moved(&self, op: &Site, grid: Option<&Grid>) -> Option<Vec<usize>> {
        let (rows, across) = (self.shape[self.axis], self.shape.with(self.axis, 1));
        let tiles = tiles_for(op, across.elements().saturating_mul(rows + self.indices));
        let plans = part_counts(self.indices, tiles.min(MOST_INDEX_PARTS)).map(|groups| {
            let (mut parts, indices) = (even_parts(&across, tiles / groups, 1), self.indices.div_ceil(groups));
            let columns: usize = across.iter().zip(&parts).map(|(size, &parts)| size.div_ceil(parts)).product();
            parts[self.axis] = groups;
            // The rows are both sent and held a second time.
            ((2 * rows + indices) * columns + indices, parts)
        });
        let (cost, parts) = plans.min().expect("one group is always tried");
        // Only work on groups of rows can be sliced to fit.
        let fits = |grid: &Grid| grid.splits()[self.axis].count() == 1 || cost * op.stored()[0].size() <= available(op);
        grid.is_none_or(|grid| cost < self.cost_in_place(grid) && fits(grid)).then_some(parts)
    }

    /// Slices of the indices whose temporaries fit the available memory, if the table's rows are cut by `grid`.
    pub(super) fn slices(&self, op: &Site, grid: &Grid) -> Cut {
        // A row is held once where it is picked, and once more on its way.
        let each = 2 * grid.largest_block().with(self.axis, 1).elements() * op.stored()[0].size() + size_of::<i32>();
        Cut::new(self.indices, self.indices.div_ceil((available(op) / each).max(1)).min(MOST_SLICES), 1)
    }

    /// One team, which works where the table is, on `home`; or several, if that is at least twice as quick.
    ///
    /// Every group of rows works on all its team's indices. So many indices are better shared among teams, each with a
    /// copy of the table in fewer and longer groups.
    pub(super) fn teams(&self, op: &Site, home: &Grid) -> Teams {
        let (groups, size) = (home.splits()[self.axis].count(), op.stored()[0].size());
        let counts = std::iter::successors(Some(2), |count| Some(count * 2)).take_while(|count| groups / count > 1);
        let several = counts.filter_map(|count| {
            let mut parts: Vec<_> = home.splits().iter().map(Split::count).collect();
            parts[self.axis] = groups / count;
            let (grid, indices) = (grid_of(self.shape, &parts, 1, home), self.indices.div_ceil(count));
            let copy = grid.largest_block().elements() * size;
            // The copy takes up to half the available memory, so the indices get slices for twice as many.
            let slices = Table { indices: indices.saturating_mul(2), ..*self }.slices(op, &grid).parts();
            let cost = Table { indices, ..*self }.cost_in_place(&grid) + slices * copy / BYTES_PER_ELEMENT;
            let fits = 2 * copy <= available(op) && count * grid.count() <= op.tiles().len();
            fits.then(|| (cost, Teams { grid, count, slices: Cut::new(self.indices, slices, 1) }))
        });
        let best = several.min_by_key(|(cost, _)| *cost).filter(|(cost, _)| 2 * cost <= self.cost_in_place(home));
        best.map_or_else(|| Teams { grid: home.clone(), count: 1, slices: self.slices(op, home) }, |(_, teams)| teams)
    }

    /// The elements that the busiest tile handles if the table stays on `grid`.
    fn cost_in_place(&self, grid: &Grid) -> usize {
        let picked = grid.largest_block().with(self.axis, self.indices).elements();
        let merging = if grid.splits()[self.axis].count() > 1 { picked + MERGE_ELEMENTS } else { 0 };
        (picked + self.indices + merging) * grid.count().div_ceil(grid.tiles().len())
    }
}

/// The bytes of a tile that `op` may use for temporaries.
fn available(op: &Site) -> usize {
    (op.available_memory_proportion() * op.target().bytes_per_tile as f64) as usize
}

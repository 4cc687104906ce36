//! Which input's layout an op follows.

use std::cmp::Reverse;
use std::collections::HashMap;

use poptorch_program::Operand;
use poptorch_program::ipu::{Grid, Mapping, Split};

use crate::ipu::{GrowCx, Site};

/// The elements by which a tile may exceed twice its fair share. Moving fewer takes longer than working on them.
const SLACK: usize = 256;

/// How a mapping loads the tiles. Less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Load {
    largest_share: usize,
    tiles: Reverse<usize>,
    regions: usize,
}

/// The load of each single grid so far, wherever it starts.
#[derive(Default)]
struct Loads(HashMap<(Vec<Split>, usize), Load>);

/// The best of `mappings`, unless it piles the elements on too few tiles.
pub(super) fn best(op: &Site, mappings: impl IntoIterator<Item = Mapping>) -> Option<Mapping> {
    let loaded = mappings.into_iter().map(|mapping| (load(op, &mapping), mapping));
    let (load, mapping) = loaded.min_by_key(|(load, _)| *load)?;
    (load.largest_share <= 2 * mapping.covered().div_ceil(op.tiles().len()) + SLACK).then_some(mapping)
}

/// The same for single grids.
pub(super) fn best_grid(op: &Site, grids: impl IntoIterator<Item = Grid>) -> Option<Grid> {
    best(op, grids.into_iter().map(Mapping::from))?.pieces().first().cloned()
}

/// The one grid, over its own shape, that says where `operand` is. A broadcast has none.
pub(super) fn grid_behind(cx: &GrowCx, operand: &Operand) -> Option<Grid> {
    let [grid] = operand.layout.is_injective().then(|| cx.grids_of(operand))??.try_into().ok()?;
    Some(grid)
}

/// The most elements on any tile.
pub(super) fn largest_share(op: &Site, mapping: &Mapping) -> usize {
    load(op, mapping).largest_share
}

fn load(op: &Site, mapping: &Mapping) -> Load {
    let count = || {
        let shares = mapping.elements_per_tile(op.target().tiles());
        Load {
            largest_share: shares.iter().copied().max().unwrap_or(0),
            tiles: Reverse(shares.iter().filter(|&&share| share > 0).count()),
            regions: mapping.pieces().iter().map(Grid::count).sum(),
        }
    };
    let [grid] = mapping.pieces() else { return count() };
    op.with_cache(|loads: &mut Loads| {
        *loads.0.entry((grid.splits().to_vec(), grid.tiles().len())).or_insert_with(count)
    })
}

//! Which tile keeps each element of a variable.

use std::ops::Range;
use std::sync::Arc;

use poptorch_tensor::TensorType;

use super::{Grid, IpuTarget, Split};
use crate::Cut;

/// Which tile keeps each element of a variable. Clones are cheap.
///
/// It is a list of pieces. Each is a [`Grid`] over some shape with as many elements as the variable, read in row-major
/// order, and between them they hold every element once. How a tile orders its own elements is left open.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping(Arc<[Grid]>);

impl Mapping {
    /// The least that a linear mapping puts on a tile, unless the whole tensor is smaller.
    const LINEAR_MINIMUM_BYTES: usize = 128;

    /// A mapping of these pieces. It is checked when the program is finished.
    pub fn new(pieces: impl IntoIterator<Item = Grid>) -> Self {
        Self(pieces.into_iter().filter(|piece| piece.count() > 0).collect())
    }

    /// Nearly equal runs of whole vectors, at least 128 bytes each, on the first IPU from tile `first` round.
    pub fn linear(ty: &TensorType, target: &IpuTarget, first: usize) -> Self {
        Self::linear_on(ty, target, target.tiles_of(0), first)
    }

    /// A [`linear`](Self::linear) mapping on any `tiles`, among which `first` is counted.
    pub fn linear_on(ty: &TensorType, target: &IpuTarget, tiles: Range<usize>, first: usize) -> Self {
        let (elements, grain) = (ty.shape.elements(), target.vector_width(ty.dtype));
        let grains = elements.div_ceil(grain);
        let most_tiles = (grains / (Self::LINEAR_MINIMUM_BYTES / ty.dtype.size()).div_ceil(grain)).max(1);
        let most_grains = grains.div_ceil(most_tiles.min(tiles.len()).max(1)).max(1);
        let cut = Cut::new(elements, grains.div_ceil(most_grains), grain);
        Grid::new([Split::even(cut, 1)], tiles).rotated(first).into()
    }

    /// Its pieces.
    pub fn pieces(&self) -> &[Grid] {
        &self.0
    }

    /// The number of elements on each of `tiles` tiles, which must include all that it uses.
    pub fn elements_per_tile(&self, tiles: usize) -> Vec<usize> {
        let mut elements = vec![0; tiles];
        self.0.iter().flat_map(Grid::blocks).for_each(|(region, tile)| elements[tile] += region.elements());
        elements
    }

    /// The longest runs of elements that share a tile, in order, with their tiles. There may be one for each element.
    pub fn runs(&self) -> Vec<(Range<usize>, usize)> {
        let mut runs = Vec::new();
        for piece in self.0.iter() {
            // Inner axes that are not cut only make the runs longer.
            let is_whole = |split: &&Split| split.count() == 1 && split.covered() == split.size();
            let inner = piece.splits().iter().rev().take_while(is_whole);
            let (length, offset) =
                inner.clone().fold((1, 0), |(length, offset), split| (length * split.size(), offset + split.part(0).1));
            let outer = &piece.splits()[..piece.splits().len() - inner.count()];
            visit_runs(outer, 0, offset, &mut |run, offset| {
                runs.push((run.start * length..run.end * length, piece.tile(offset)));
            });
        }
        runs.sort_by_key(|(run, _)| run.start);
        runs.dedup_by(|(next, tile), (run, known)| {
            let joins = tile == known && next.start == run.end;
            if joins {
                run.end = next.end;
            }
            joins
        });
        runs
    }
}

impl From<Grid> for Mapping {
    fn from(grid: Grid) -> Self {
        Self::new([grid])
    }
}

fn visit_runs(splits: &[Split], row: usize, offset: usize, visit: &mut impl FnMut(Range<usize>, usize)) {
    let Some((split, inner)) = splits.split_first() else { return visit(row..row + 1, offset) };
    let start = row * split.size();
    for (positions, own) in split.parts() {
        if inner.is_empty() {
            visit(start + positions.start..start + positions.end, offset + own);
        } else {
            positions.for_each(|at| visit_runs(inner, start + at, offset + own, visit));
        }
    }
}

#[cfg(test)]
mod tests {
    use poptorch_tensor::DType;

    use super::*;

    #[test]
    fn a_linear_mapping_keeps_to_its_minimum_and_wraps_round() {
        for (case, elements, first, tiles_used, most, last_tile) in [
            ("a thousand", 1000, 0, 30, 34, 29),
            ("under the minimum", 31, 7, 1, 31, 7),
            ("wrapped", 96, 1471, 3, 32, 1),
            ("every tile", 1472 * 100, 0, 1472, 100, 1471),
        ] {
            let mapping = Mapping::linear(&TensorType::new(DType::F32, [elements]), &IpuTarget::default(), first);
            let runs = mapping.runs();
            assert_eq!((runs.len(), runs[runs.len() - 1].1), (tiles_used, last_tile), "{case}");
            assert_eq!(mapping.elements_per_tile(1472).into_iter().max(), Some(most), "{case}");
        }
    }

    #[test]
    fn runs_follow_the_rows() {
        let splits = [Split::even(Cut::new(3, 2, 1), 2), Split::even(Cut::new(2, 2, 1), 1), Split::whole(2)];
        let runs = Mapping::from(Grid::new(splits, 4..8)).runs();
        assert_eq!(runs, [(0..2, 4), (2..4, 5), (4..6, 6), (6..8, 7), (8..10, 6), (10..12, 7)]);
    }
}

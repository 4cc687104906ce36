//! Which tiles keep a box of a view, by arithmetic.
//!
//! The variable's flat index is cut into digits, wherever an axis of the mapping ends and no axis of the view crosses.
//! Both a box of the view and a block of the mapping are then products of one set for each digit, and so is their
//! overlap. A transpose or a slice has a digit for each axis; an unrelated reshape has one digit with many runs.

use std::cmp::Reverse;
use std::ops::Range;

use poptorch_program::ipu::{Grid, Mapping, Split};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::lattice::Lattice;

/// A tile offset, and a number of elements that lie there.
type Share = (usize, usize);

/// Finds the tiles that keep boxes of one view of one variable.
pub(super) struct Owners {
    pieces: Vec<Piece>,
    shares: [Vec<Share>; 2],
}

struct Piece {
    tiles: Range<usize>,
    /// The offset, among `tiles`, of a block whose parts add nothing.
    rotation: usize,
    digits: Vec<Digit>,
}

/// Neighbouring axes of a piece, and the axes of the view that move within them.
struct Digit {
    /// The view's axes and their strides within the digit, the longest first.
    moves: SmallVec<[(usize, isize); 4]>,
    /// The digit's value where those axes are at 0.
    origin: isize,
    axes: Vec<PieceAxis>,
    /// Where in `shares` the answer is, by the start and the lengths of a box.
    known: FxHashMap<SmallVec<[usize; 4]>, Range<usize>>,
    shares: Vec<Share>,
}

struct PieceAxis {
    /// The distance between neighbours, within the digit.
    stride: usize,
    size: usize,
    parts: Vec<(Range<usize>, usize)>,
}

impl Owners {
    /// For the view with these `strides` whose index 0 lies at `offset`. Every box must lie in `hull`, which may not be
    /// empty.
    pub(super) fn new(mapping: &Mapping, offset: isize, strides: &[isize], hull: &[Range<usize>]) -> Self {
        let pieces = mapping.pieces().iter().map(|grid| Piece::new(grid, offset, strides, hull)).collect();
        Self { pieces, shares: Default::default() }
    }

    /// Visits tiles, each with a number of the elements of `region` that it keeps. A tile may come more than once.
    pub(super) fn visit(&mut self, region: &[Range<usize>], mut visit: impl FnMut(usize, usize)) {
        let [product, next] = &mut self.shares;
        for piece in &mut self.pieces {
            let tiles = piece.tiles.len();
            let round = |offset: usize| if offset >= tiles { offset - tiles } else { offset };
            // Most digits have one share, and those need no list.
            let mut lone = (piece.rotation, 1);
            product.clear();
            product.push((0, 1));
            for digit in &mut piece.digits {
                match *digit.shares(region, tiles) {
                    [(offset, count)] => lone = (round(lone.0 + offset), lone.1 * count),
                    ref shares => {
                        next.clear();
                        for &(offset, count) in product.iter() {
                            next.extend(shares.iter().map(|share| (round(offset + share.0), count * share.1)));
                        }
                        std::mem::swap(product, next);
                    }
                }
                if product.is_empty() {
                    break;
                }
            }
            product.iter().for_each(|share| visit(piece.tiles.start + round(lone.0 + share.0), lone.1 * share.1));
        }
    }
}

impl Piece {
    fn new(grid: &Grid, offset: isize, strides: &[isize], hull: &[Range<usize>]) -> Self {
        let corner = offset + strides.iter().zip(hull).map(|(stride, at)| stride * at.start as isize).sum::<isize>();
        let mut moving: Vec<_> =
            strides.iter().copied().enumerate().filter(|&(axis, _)| hull[axis].len() > 1).collect();
        moving.sort_by_key(|(_, stride)| Reverse(stride.unsigned_abs()));
        let never_carries = |boundary: isize| {
            let inside = moving.iter().filter(|(_, stride)| stride % boundary != 0);
            let reaches = inside.map(|&(axis, stride)| (hull[axis].len() as isize - 1) * stride);
            let low = corner % boundary;
            let (least, most) = reaches.fold((low, low), |(least, most), by| (least + by.min(0), most + by.max(0)));
            least >= 0 && most < boundary
        };

        let (splits, tiles) = (grid.splits(), grid.tiles());
        let (mut digits, mut end, mut unit, mut boundary) = (Vec::new(), splits.len(), 1, 1);
        let mut unplaced = moving.clone();
        for start in (0..splits.len()).rev() {
            boundary *= splits[start].size() as isize;
            if start == 0 || never_carries(boundary) {
                let (inside, outside): (Vec<_>, _) =
                    unplaced.iter().partition(|(_, stride)| start == 0 || stride % boundary != 0);
                let moves: SmallVec<[_; 4]> = inside.iter().map(|&(axis, stride)| (axis, stride / unit)).collect();
                let moved: isize = moves.iter().map(|&(axis, stride)| hull[axis].start as isize * stride).sum();
                let origin = if start == 0 { corner } else { corner % boundary } / unit - moved;
                digits.push(Digit::new(&splits[start..end], tiles.len(), moves, origin));
                (end, unit, unplaced) = (start, boundary, outside);
            }
        }
        Self { rotation: grid.tile(0) - tiles.start, tiles, digits }
    }
}

impl Digit {
    fn new(splits: &[Split], tiles: usize, moves: SmallVec<[(usize, isize); 4]>, origin: isize) -> Self {
        let (mut axes, mut stride) = (Vec::new(), 1);
        for split in splits.iter().rev() {
            let parts: Vec<_> = split.parts().map(|(positions, offset)| (positions, offset % tiles)).collect();
            if parts != [(0..split.size(), 0)] {
                axes.push(PieceAxis { stride, size: split.size(), parts });
            }
            stride *= split.size();
        }
        axes.reverse();
        Self { moves, origin, axes, known: FxHashMap::default(), shares: Vec::new() }
    }

    /// The offsets that this digit adds within `region`, each once.
    fn shares(&mut self, region: &[Range<usize>], tiles: usize) -> &[Share] {
        let lengths = self.moves.iter().map(|&(axis, _)| region[axis].len());
        if self.axes.is_empty() {
            self.shares.clear();
            self.shares.push((0, lengths.product()));
            return &self.shares;
        }
        let lowest = |&(axis, stride): &(usize, isize)| {
            stride * if stride < 0 { region[axis].end - 1 } else { region[axis].start } as isize
        };
        let start = (self.origin + self.moves.iter().map(lowest).sum::<isize>()) as usize;
        let found = self.known.entry(lengths.chain([start]).collect()).or_insert_with(|| {
            let steps = self.moves.iter().map(|&(axis, stride)| (region[axis].len(), stride.unsigned_abs()));
            let steps: SmallVec<[_; 4]> = steps.filter(|&(count, _)| count > 1).collect();
            let first = self.shares.len();
            Lattice::cover(start, &steps, &mut |lattice| {
                let note = |offset: Option<usize>, count| self.shares.extend(offset.map(|at| (at % tiles, count)));
                lattice.tally(|position| stretch_at(&self.axes, position), note);
            });
            merge(&mut self.shares, first);
            first..self.shares.len()
        });
        &self.shares[found.clone()]
    }
}

/// Where the run of one block that holds `position` ends, and the block's offset; or the same of a gap, with no offset.
fn stretch_at(axes: &[PieceAxis], position: usize) -> (usize, Option<usize>) {
    let (mut end, mut offset) = (position + 1, 0);
    for axis in axes {
        let steps = position / axis.stride;
        let at = steps % axis.size;
        let end_of = |part_end: usize| (steps - at + part_end) * axis.stride;
        match axis.parts.get(axis.parts.partition_point(|(part, _)| part.end <= at)) {
            Some((part, own)) if part.start <= at => (end, offset) = (end_of(part.end), offset + own),
            next => return (end_of(next.map_or(axis.size, |(part, _)| part.start)), None),
        }
    }
    (end, Some(offset))
}

/// Adds up the shares from `first` on that have one offset.
fn merge(shares: &mut Vec<Share>, first: usize) {
    shares[first..].sort_unstable();
    let mut kept = first;
    for at in first..shares.len() {
        if kept > first && shares[kept - 1].0 == shares[at].0 {
            shares[kept - 1].1 += shares[at].1;
        } else {
            shares[kept] = shares[at];
            kept += 1;
        }
    }
    shares.truncate(kept);
}

/// Visits the tile and the number of elements of each block of `mapping`.
pub(super) fn elements_by_tile(mapping: &Mapping, mut visit: impl FnMut(usize, usize)) {
    for grid in mapping.pieces() {
        let mut shares = vec![(0, 1)];
        for split in grid.splits() {
            let parts: Vec<_> = split.parts().collect();
            let spread = |&(offset, count): &Share| parts.iter().map(move |(at, own)| (offset + own, count * at.len()));
            shares = shares.iter().flat_map(spread).collect();
        }
        shares.into_iter().for_each(|(offset, count)| visit(grid.tile(offset), count));
    }
}

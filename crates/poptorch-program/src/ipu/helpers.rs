//! Small aids for programs that are built by hand: dealing elements out to tiles, showing that, and half floats.
//!
//! ```
//! use poptorch_program::ipu::helpers::{create_tile_mapping, tile_count};
//!
//! let tiles = tile_count(400, 1472, 6, 16)?;
//! let mapping = create_tile_mapping(10, tiles, 1472, 8)?;
//! assert_eq!(mapping.to_string(), "T=8: [(0,2)] T=9: [(2,4)] T=10: [(4,7)] T=11: [(7,10)]");
//! # Ok::<(), poptorch_program::ipu::TileError>(())
//! ```

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::ops::Range;

use poptorch_tensor::f16;

use super::{IpuTarget, TileError};

/// For each tile, the intervals of a tensor's elements that it keeps. Elements are counted in row-major order.
///
/// It prints as `T=0: [(0,2),(5,6)] T=3: [(2,5)]`, without the tiles that keep nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TileIntervals(Vec<Vec<Range<usize>>>);

impl TileIntervals {
    /// One list for each tile, from tile 0. Empty intervals are dropped.
    pub fn new(tiles: impl IntoIterator<Item = impl IntoIterator<Item = Range<usize>>>) -> Self {
        Self(tiles.into_iter().map(|list| list.into_iter().filter(|range| !range.is_empty()).collect()).collect())
    }

    /// Each tile's intervals.
    pub fn tiles(&self) -> &[Vec<Range<usize>>] {
        &self.0
    }

    /// The tiles that keep something, with their intervals.
    pub fn used(&self) -> impl Iterator<Item = (usize, &[Range<usize>])> {
        self.0.iter().map(Vec::as_slice).enumerate().filter(|(_, list)| !list.is_empty())
    }

    /// A line of `tile : elements` for each tile that keeps something.
    pub fn dump(&self) -> String {
        let elements = |list: &[Range<usize>]| list.iter().map(Range::len).fold(0, usize::saturating_add);
        self.used().map(|(tile, list)| format!("{tile} : {}\n", elements(list))).collect()
    }
}

impl fmt::Display for TileIntervals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles: Vec<_> = self.used().map(|(tile, list)| format!("T={tile}: {}", intervals_text(list))).collect();
        f.write_str(&tiles.join(" "))
    }
}

/// Deals `elements` out in nearly equal intervals to `tiles` of `total_tiles`, from `first_tile`. The longer come last.
pub fn create_tile_mapping(
    elements: usize,
    tiles: usize,
    total_tiles: usize,
    first_tile: usize,
) -> Result<TileIntervals, TileError> {
    check_total(total_tiles)?;
    if tiles == 0 {
        return Err(TileError::Sharing("elements cannot be dealt out to 0 tiles; use at least 1".into()));
    }
    if first_tile.checked_add(tiles).is_none_or(|end| end > total_tiles) {
        return Err(TileError::Sharing(format!(
            "{tiles} tiles from tile {first_tile} do not lie within {total_tiles}; use fewer, or start earlier"
        )));
    }
    let (each, shorter) = (elements / tiles, tiles - elements % tiles);
    let start = |number: usize| number * each + number.saturating_sub(shorter);
    let number = |tile: usize| tile.checked_sub(first_tile).filter(|&number| number < tiles);
    Ok(TileIntervals::new((0..total_tiles).map(|tile| number(tile).map(|number| start(number)..start(number + 1)))))
}

/// The tiles that `elements` are worth: the greatest power of two that leaves each of a tile's `workers` at least
/// `per_worker` elements. It is at least 1 and at most `total_tiles`.
pub fn tile_count(elements: usize, total_tiles: usize, workers: usize, per_worker: usize) -> Result<usize, TileError> {
    check_total(total_tiles)?;
    if workers == 0 || per_worker == 0 {
        return Err(TileError::Sharing(format!(
            "{workers} workers with {per_worker} elements each do no work; give at least 1 of both"
        )));
    }
    Ok(total_tiles.min(1 << (elements / workers / per_worker).max(1).ilog2()))
}

/// Shares the [`tile_count`] of several tensors' sum among them, in proportion to their `sizes`.
///
/// Each gets at least one tile. Tiles that are left over go to the last tensors, and any excess is taken from those
/// with the most.
pub fn tile_shares(
    sizes: &[usize],
    total_tiles: usize,
    workers: usize,
    per_worker: usize,
) -> Result<Vec<usize>, TileError> {
    let sum = match sizes.iter().try_fold(0_usize, |sum, &size| sum.checked_add(size)) {
        None => return Err(TileError::Sharing("the sum of the sizes overflows; check the sizes".into())),
        Some(0) => return Err(TileError::Sharing("the sizes add up to 0; give a tensor that has elements".into())),
        Some(sum) => sum,
    };
    let tiles = tile_count(sum, total_tiles, workers, per_worker)?.max(sizes.len());
    if tiles > total_tiles {
        return Err(TileError::Sharing(format!(
            "{tiles} tensors cannot each have one of {total_tiles} tiles; use more tiles, or fewer tensors at a time"
        )));
    }
    let share = |&size: &usize| ((size as u128 * tiles as u128 / sum as u128) as usize).max(1);
    let mut shares: Vec<_> = sizes.iter().map(share).collect();
    let dealt: usize = shares.iter().sum();
    shares.iter_mut().rev().take(tiles.saturating_sub(dealt)).for_each(|share| *share += 1);
    let mut largest: BinaryHeap<_> = shares.iter().enumerate().map(|(at, &share)| (share, Reverse(at))).collect();
    for _ in tiles..dealt {
        if let Some(mut first) = largest.peek_mut() {
            first.0 -= 1;
            shares[first.1.0] = first.0;
        }
    }
    Ok(shares)
}

/// The bits of the nearest binary16 numbers. A tie goes to the even one, and what is too large becomes an infinity.
pub fn to_half(values: &[f32]) -> Vec<u16> {
    values.iter().map(|&value| f16::from_f32(value).to_bits()).collect()
}

/// The values of binary16 numbers with these bits.
pub fn to_float(bits: &[u16]) -> Vec<f32> {
    bits.iter().map(|&bits| f16::from_bits(bits).to_f32()).collect()
}

/// An interval as `(begin,end)`.
pub fn interval_text(interval: &Range<usize>) -> String {
    format!("({},{})", interval.start, interval.end)
}

/// Intervals as `[(begin,end),(begin,end)]`.
pub fn intervals_text(intervals: &[Range<usize>]) -> String {
    format!("[{}]", intervals.iter().map(interval_text).collect::<Vec<_>>().join(","))
}

fn check_total(total_tiles: usize) -> Result<(), TileError> {
    const MOST: usize = IpuTarget::MAX_IPUS * IpuTarget::MAX_TILES_PER_IPU;
    match total_tiles {
        1..=MOST => Ok(()),
        found => Err(TileError::Target { figure: "number of tiles", found: found as u64, most: MOST as u64 }),
    }
}

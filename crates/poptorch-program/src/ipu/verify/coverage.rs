//! Whether grids hold every element once, without a visit to each.
//!
//! A set of positions is summed up as Σ xᵖ in a prime field. A grid's sum is the product of its axes' sums, and a
//! range's is a geometric series. Pieces hold each element once just if their sums add up to that of all the elements,
//! but for a chance of at most `elements` in 2⁶¹ that a bad mapping has the right sum.

use std::ops::Range;

use crate::ipu::{Grid, Split};

const PRIME: u64 = (1 << 61) - 1;
/// Any number with no pattern will do: these are bits of the golden ratio.
const X: u64 = 0x9e37_79b9_7f4a_7c15 % PRIME;

pub(super) fn is_exact(pieces: &[Grid], elements: usize) -> bool {
    pieces.iter().map(sum_of_grid).fold(0, add) == series(X, elements).0
}

fn sum_of_grid(grid: &Grid) -> u64 {
    let (mut product, mut ratio) = (1, X);
    for split in grid.splits().iter().rev() {
        let (of_all, next_ratio) = series(ratio, split.size());
        let sum = if split.covered() == split.size() { of_all } else { sum_of_parts(split, ratio) };
        (product, ratio) = (multiply(product, sum), next_ratio);
    }
    product
}

fn sum_of_parts(split: &Split, ratio: u64) -> u64 {
    let sum = |part: Range<usize>| multiply(series(ratio, part.start).1, series(ratio, part.len()).0);
    split.parts().map(|(part, _)| sum(part)).fold(0, add)
}

/// The sum of the first `count` powers of `ratio`, and the next power.
fn series(ratio: u64, count: usize) -> (u64, u64) {
    (0..usize::BITS - count.leading_zeros()).rev().fold((0, 1), |(sum, power), bit| {
        let (sum, power) = (add(sum, multiply(sum, power)), multiply(power, power));
        if count >> bit & 1 == 1 { (add(sum, power), multiply(power, ratio)) } else { (sum, power) }
    })
}

fn add(a: u64, b: u64) -> u64 {
    if a + b < PRIME { a + b } else { a + b - PRIME }
}

fn multiply(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    add(product as u64 & PRIME, (product >> 61) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every box of a [2, 3] tensor, with every set of the flat positions.
    #[test]
    fn it_agrees_with_a_count_of_each_element() {
        let ranges = |size: usize| (0..size).flat_map(move |start| (start + 1..=size).map(move |end| start..end));
        for (rows, columns) in ranges(2).flat_map(|rows| ranges(3).map(move |columns| (rows.clone(), columns))) {
            let splits =
                [(2, &rows), (3, &columns)].map(|(size, part)| Split::listed(size, [(part.clone(), 0)]).unwrap());
            for set in 0..64_usize {
                let is_listed = |at: &usize| set >> at & 1 == 1;
                let flat = Split::listed(6, (0..6).filter(is_listed).map(|at| (at..at + 1, 0))).unwrap();
                let once = (0..6).all(|at| is_listed(&at) != (rows.contains(&(at / 3)) && columns.contains(&(at % 3))));
                let pieces = [Grid::new(splits.clone(), 0..1), Grid::new([flat], 0..1)];
                assert_eq!(is_exact(&pieces, 6), once, "{rows:?} {columns:?} {set:06b}");
            }
        }
    }
}

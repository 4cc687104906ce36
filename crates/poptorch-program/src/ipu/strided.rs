//! A grid in the coordinates of a strided layout.
//!
//! The grid's axes fall into groups between which no index of the layout carries. Each group is solved by itself, run
//! by run, and the answers multiply.

use std::collections::HashMap;
use std::ops::Range;

use poptorch_primitive::Layout;

use super::{Grid, Split};

/// The most runs that one question may look at.
const MOST_RUNS: usize = 1 << 18;
/// The most grids in an answer.
const MOST_GRIDS: usize = 1 << 15;
/// The most blocks in an answer, unless the mapping itself has more.
const MOST_BLOCKS: usize = 1 << 20;

type Parts = Vec<(Range<usize>, usize)>;

/// An axis of the layout.
#[derive(Clone, Copy)]
struct Axis {
    number: usize,
    size: usize,
    stride: isize,
}

pub(super) fn see(pieces: &[Grid], layout: &Layout) -> Option<Vec<Grid>> {
    let (mut grids, mut budget) = (Vec::new(), MOST_RUNS);
    if layout.shape().contains(&0) {
        return Some(grids);
    }
    let (extent, is_plain) = (layout.extent(), layout.is_equivalent(&Layout::row_major(layout.shape())));
    for piece in pieces {
        let shape = piece.shape();
        if extent.start < 0 || extent.end as usize > shape.elements() {
            return None;
        } else if is_plain && shape == *layout.shape() {
            grids.push(piece.clone());
        } else {
            grids.extend(see_piece(piece, layout, &mut budget)?);
        }
    }
    let blocks = |grids: &[Grid]| grids.iter().map(Grid::count).fold(0, usize::saturating_add);
    (grids.len() <= MOST_GRIDS.max(pieces.len()) && blocks(&grids) <= MOST_BLOCKS.max(blocks(pieces))).then_some(grids)
}

fn see_piece(piece: &Grid, layout: &Layout, budget: &mut usize) -> Option<Vec<Grid>> {
    let order = layout.order();
    let axes =
        order.iter().map(|&number| Axis { number, size: layout.shape()[number], stride: layout.strides()[number] });
    let mut axes: Vec<_> = axes.filter(|axis| axis.size > 1 && axis.stride != 0).collect();
    let mut answers = vec![layout.shape().iter().map(|&size| Split::whole(size)).collect::<Vec<_>>()];
    let (mut offset, mut rotation, mut end, mut weight) = (layout.offset(), 0, piece.splits().len(), 1);
    for start in (0..end).rev() {
        weight *= piece.splits()[start].size() as isize;
        let (outer, inner): (Vec<Axis>, Vec<_>) = axes.iter().partition(|axis| axis.stride % weight == 0);
        let (base, reach) = (offset % weight, reach(&inner));
        if base + reach.start < 0 || base + reach.end > weight {
            continue;
        }
        let group = &piece.splits()[start..end];
        match (group, &inner[..]) {
            (_, []) => match run_at(group, base as usize).1 {
                Some(distance) => rotation += distance,
                None => return Some(Vec::new()),
            },
            ([split], [axis]) if axis.stride == 1 && axis.size == split.size() => {
                answers.iter_mut().for_each(|splits| splits[axis.number] = split.clone());
            }
            _ => answers = multiply(&answers, &inner, solve(group, &inner, base, budget)?)?,
        }
        axes = outer.into_iter().map(|axis| Axis { stride: axis.stride / weight, ..axis }).collect();
        (offset, end, weight) = (offset / weight, start, 1);
    }
    let grids = answers.into_iter().map(|splits| piece.with_splits(splits).rotated(rotation));
    Some(grids.filter(|grid| grid.count() > 0).collect())
}

/// Each of `answers` with each of a group's `solutions`.
fn multiply(answers: &[Vec<Split>], axes: &[Axis], solutions: Vec<Vec<Parts>>) -> Option<Vec<Vec<Split>>> {
    if answers.len() * solutions.len() > MOST_GRIDS {
        return None;
    }
    let mut products = Vec::new();
    for solution in solutions {
        let first = products.len();
        products.extend_from_slice(answers);
        for (axis, parts) in axes.iter().zip(solution) {
            let split = Split::listed(axis.size, parts)?;
            products[first..].iter_mut().for_each(|splits| splits[axis.number] = split.clone());
        }
    }
    Some(products)
}

/// Parts for each of `axes`, outermost first, as often as it takes to cover what they reach from `base` in `group`.
fn solve(group: &[Split], axes: &[Axis], base: isize, budget: &mut usize) -> Option<Vec<Vec<Parts>>> {
    let (axis, inner) = axes.split_first()?;
    let (reach, mut index, mut whole_rows) = (reach(inner), 0, Parts::new());
    // Rows that are cut alike, but for a distance along the tiles, share a solution.
    let mut cut_rows: HashMap<Vec<Parts>, (usize, Parts)> = HashMap::new();
    while index < axis.size {
        *budget = budget.checked_sub(1)?;
        let row = base + index as isize * axis.stride;
        let (run, offset) = run_at(group, (row + reach.start) as usize);
        let (below, above) = (row + reach.start - run.start as isize, run.end as isize - (row + reach.end));
        if above >= 0 {
            let further = if axis.stride > 0 { above / axis.stride } else { below / -axis.stride };
            let end = axis.size.min(index + 1 + further as usize);
            offset.into_iter().for_each(|offset| extend(&mut whole_rows, index..end, offset));
            index = end;
            continue;
        }
        for mut solution in solve(group, inner, row, budget)? {
            let distance = solution[0].iter().map(|(_, offset)| *offset).min()?;
            solution[0].iter_mut().for_each(|(_, offset)| *offset -= distance);
            let number = cut_rows.len();
            extend(&mut cut_rows.entry(solution).or_insert((number, Parts::new())).1, index..index + 1, distance);
        }
        index += 1;
    }
    let mut cut_rows: Vec<_> = cut_rows.into_iter().collect();
    cut_rows.sort_by_key(|(_, (number, _))| *number);
    let uncut =
        (!whole_rows.is_empty()).then(|| (inner.iter().map(|axis| vec![(0..axis.size, 0)]).collect(), whole_rows));
    let solutions = uncut.into_iter().chain(cut_rows.into_iter().map(|(solution, (_, rows))| (solution, rows)));
    Some(solutions.map(|(solution, rows): (Vec<_>, _)| std::iter::once(rows).chain(solution).collect()).collect())
}

/// Appends a part, which joins the last if it follows on with the same offset.
pub(super) fn extend(parts: &mut Parts, positions: Range<usize>, offset: usize) {
    match parts.last_mut() {
        Some((last, known)) if last.end == positions.start && *known == offset => last.end = positions.end,
        _ => parts.push((positions, offset)),
    }
}

/// The distances from the first element that `axes` span.
fn reach(axes: &[Axis]) -> Range<isize> {
    let ends = axes.iter().map(|axis| (axis.size as isize - 1) * axis.stride);
    ends.fold(0..1, |reach, end| reach.start + end.min(0)..reach.end + end.max(0))
}

/// Row-major positions round `position` that share its block or its gap, and the block's tile offset.
fn run_at(group: &[Split], position: usize) -> (Range<usize>, Option<usize>) {
    let mut weight: usize = group.iter().map(Split::size).product();
    let (mut run, mut offset) = (0..weight, 0);
    for split in group {
        let row = position - position % weight;
        weight /= split.size();
        let at = (position - row) / weight;
        let scaled = |positions: Range<usize>| row + positions.start * weight..row + positions.end * weight;
        let numbers = split.overlapping(at..at + 1);
        if numbers.is_empty() {
            let start = numbers.start.checked_sub(1).map_or(0, |before| split.part(before).0.end);
            let end = if numbers.start < split.count() { split.part(numbers.start).0.start } else { split.size() };
            return (scaled(start..end), None);
        }
        let (positions, own) = split.part(numbers.start);
        offset += own;
        if positions.len() < split.size() {
            run = scaled(positions);
        }
    }
    (run, Some(offset))
}

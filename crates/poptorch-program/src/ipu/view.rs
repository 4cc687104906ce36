//! Grids and mappings through views, both ways.

use std::ops::Range;

use poptorch_primitive::{Layout, Span, View};

use super::{Grid, Mapping, Split};

/// The most parts that a stepped slice may scatter one axis into.
const MOST_PARTS: usize = 1 << 16;

impl Mapping {
    /// Grids over `layout`'s own shape that say which tile keeps each element that it picks from the variable.
    ///
    /// A broadcast axis is one part. A view that cuts across the mapping's axes may take a grid for every few blocks.
    /// `None` if the blocks would be absurdly many, or if the layout reaches outside the variable.
    pub fn seen_through(&self, layout: &Layout) -> Option<Vec<Grid>> {
        super::strided::see(self.pieces(), layout)
    }

    /// The mapping of a view's `input`, given this one of its output. See [`Grid::back_through`].
    pub fn back_through(&self, view: &View, input: &[usize]) -> Option<Self> {
        if let View::Reshape(_) = view {
            return Some(self.clone());
        }
        let output = view.apply(&Layout::row_major(input))?;
        let mut pieces = Vec::new();
        for grid in self.seen_through(&Layout::row_major(output.shape()))? {
            pieces.extend(grid.back_through(view, input)?);
        }
        Some(Self::new(pieces))
    }

    /// The number of elements that it places. A part of a mapping may place fewer than the variable has.
    pub fn covered(&self) -> usize {
        self.pieces().iter().map(Grid::covered).sum()
    }
}

impl Grid {
    /// Grids over what `layout` picks from this grid's positions, counted in row-major order, as
    /// [`Mapping::seen_through`] gives them.
    pub fn seen_through(&self, layout: &Layout) -> Option<Vec<Self>> {
        super::strided::see(std::slice::from_ref(self), layout)
    }

    /// Grids over the output of a view whose input this grid cuts. `None` if the blocks would be absurdly many.
    ///
    /// # Panics
    /// May panic if the view does not apply to the grid's shape.
    pub fn through(&self, view: &View) -> Option<Vec<Self>> {
        self.seen_through(&view.apply(&Layout::row_major(&self.shape()))?)
    }

    /// Grids over the `input` of a view whose output this grid cuts. `None` if the blocks would be absurdly many.
    ///
    /// What a slice leaves out is in no block, and a broadcast element goes where its first copy is.
    ///
    /// # Panics
    /// May panic unless the view turns `input` into the grid's shape.
    pub fn back_through(&self, view: &View, input: &[usize]) -> Option<Vec<Self>> {
        let grid = match view {
            View::Reshape(_) => return self.seen_through(&Layout::row_major(input)),
            View::Transpose(order) => {
                let mut splits = self.splits().to_vec();
                order.iter().zip(self.splits()).for_each(|(&axis, split)| splits[axis] = split.clone());
                self.with_splits(splits)
            }
            View::Broadcast(shape) => {
                let added = shape.rank() - input.len();
                let first: Vec<_> = std::iter::repeat_n(1, added).chain(input.iter().copied()).collect();
                let firsts = Layout::row_major(shape).slice(&Span::whole(&first));
                let firsts = View::Reshape(input.into()).apply(&firsts)?;
                return if shape.contains(&0) { Some(Vec::new()) } else { self.seen_through(&firsts) };
            }
            View::Slice(spans) => {
                let axes = self.splits().iter().zip(spans).zip(input);
                let splits = axes.map(|((split, span), &size)| unslice(split, span, size));
                self.with_splits(splits.collect::<Option<Vec<_>>>()?)
            }
            _ => return None,
        };
        Some([grid].into_iter().filter(|grid| grid.count() > 0).collect())
    }

    /// What is left of its blocks without the positions that lie in a block of `other`, which cuts the same shape.
    pub fn without(&self, other: &Self) -> Vec<Self> {
        let divided: Vec<_> = self.splits().iter().zip(other.splits()).map(|(own, other)| divide(own, other)).collect();
        if divided.iter().any(|(inside, _)| inside.count() == 0) {
            return vec![self.clone()];
        }
        let leaving_at = |axis: usize| {
            let before = divided[..axis].iter().map(|(inside, _)| inside);
            self.with_splits(before.chain([&divided[axis].1]).chain(&self.splits()[axis + 1..]).cloned())
        };
        (0..divided.len()).map(leaving_at).filter(|grid| grid.count() > 0).collect()
    }
}

fn unslice(split: &Split, span: &Span, size: usize) -> Option<Split> {
    let at = |number: usize| span.start.wrapping_add_signed(number as isize * span.step);
    match span.step {
        1 if span.count == size => Some(split.clone()),
        1 => Split::listed(size, split.parts().map(|(part, offset)| (at(part.start)..at(part.end), offset))),
        -1 => Split::listed(size, split.parts().map(|(part, offset)| (at(part.end - 1)..at(part.start) + 1, offset))),
        _ if split.covered() > MOST_PARTS => None,
        _ => {
            let singly =
                |(part, offset): (Range<usize>, _)| part.map(move |number| (at(number)..at(number) + 1, offset));
            Split::listed(size, split.parts().flat_map(singly))
        }
    }
}

/// The positions of `own` that lie in a part of `other`, and those that do not.
fn divide(own: &Split, other: &Split) -> (Split, Split) {
    let listed = |parts| Split::listed(own.size(), parts).expect("pieces of parts do not overlap");
    if other.covered() == other.size() {
        return (own.clone(), listed(Vec::new()));
    }
    let (mut inside, mut outside): (Vec<(Range<usize>, usize)>, _) = (Vec::new(), Vec::new());
    for (part, offset) in own.parts() {
        let mut next = part.start;
        for (theirs, _) in other.overlapping(part.clone()).map(|number| other.part(number)) {
            let shared = theirs.start.max(part.start)..theirs.end.min(part.end);
            outside.push((next..shared.start, offset));
            next = shared.end;
            super::strided::extend(&mut inside, shared, offset);
        }
        outside.push((next..part.end, offset));
    }
    (listed(inside), listed(outside))
}

#[cfg(test)]
mod tests;

//! Evenly spaced positions, counted without visiting them.

use smallvec::SmallVec;

/// The positions of a strided box in a flat buffer, in ascending order.
pub(super) struct Lattice {
    start: usize,
    /// Outermost first. Each stride is more than the axes after it can reach.
    axes: SmallVec<[Axis; 4]>,
    count: usize,
}

#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    stride: usize,
    /// The positions in one step of this axis.
    inner: usize,
}

impl Lattice {
    /// Visits lattices that together hold `start` plus every choice along `axes`, which are counts and strides, the
    /// longest stride first. There is one unless the axes interleave.
    pub(super) fn cover(start: usize, axes: &[(usize, usize)], visit: &mut impl FnMut(&Self)) {
        let (mut lattice, mut reach) = (Self { start, axes: SmallVec::new(), count: 1 }, 0);
        for &(count, stride) in axes.iter().rev() {
            if stride <= reach {
                let (count, stride) = axes[0];
                return (0..count).for_each(|at| Self::cover(start + at * stride, &axes[1..], visit));
            }
            match lattice.axes.last_mut() {
                Some(inner) if inner.count * inner.stride == stride => inner.count *= count,
                _ => lattice.axes.push(Axis { count, stride, inner: lattice.count }),
            }
            (lattice.count, reach) = (lattice.count * count, reach + (count - 1) * stride);
        }
        lattice.axes.reverse();
        visit(&lattice);
    }

    /// Cuts it into stretches. `stretch_at` takes a position and gives where its stretch ends, with a value for it;
    /// `visit` gets that value and the number of positions inside. Stretches that hold none are jumped over.
    pub(super) fn tally<T>(&self, mut stretch_at: impl FnMut(usize) -> (usize, T), mut visit: impl FnMut(T, usize)) {
        let mut done = 0;
        while done < self.count {
            let (end, value) = stretch_at(self.nth(done));
            let below = self.count_below(end);
            visit(value, below - done);
            done = below;
        }
    }

    fn nth(&self, mut number: usize) -> usize {
        let mut position = self.start;
        for axis in &self.axes {
            position += number / axis.inner * axis.stride;
            number %= axis.inner;
        }
        position
    }

    fn count_below(&self, position: usize) -> usize {
        let (mut rest, mut count) = (position - self.start, 0);
        for axis in &self.axes {
            let steps = rest / axis.stride;
            if steps >= axis.count {
                return count + axis.count * axis.inner;
            }
            (count, rest) = (count + steps * axis.inner, rest % axis.stride);
        }
        count + usize::from(rest > 0)
    }
}

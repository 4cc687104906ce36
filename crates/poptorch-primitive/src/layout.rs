use std::ops::Range;

use poptorch_tensor::Shape;
use smallvec::{SmallVec, smallvec};

use crate::{Region, Span};

/// Where a tensor's elements lie in a flat buffer, counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    strides: SmallVec<[isize; 6]>,
    offset: isize,
}

impl Layout {
    /// The dense layout with the last axis innermost.
    pub fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, &(0..shape.len()).collect::<Shape>())
    }

    /// The dense layout that stores the axes in `order`, outermost first.
    ///
    /// # Panics
    /// If `order` names an axis that `shape` lacks.
    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        let mut strides = smallvec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    /// The layout of a tensor of `shape` of which only `region` is stored, densely and with its axes in `order`.
    ///
    /// # Panics
    /// If `order` names an axis that `region` lacks.
    pub fn holding(shape: &[usize], region: &Region, order: &[usize]) -> Self {
        let stored = Self::dense(&region.shape(), order);
        Self { shape: shape.into(), offset: -stored.restrict(region).offset, strides: stored.strides }
    }

    /// The size along each axis.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The distance between neighbours along each axis: 0 where it is broadcast, negative where it is reversed.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The position of the first element.
    pub fn offset(&self) -> isize {
        self.offset
    }

    /// The position of the element at `index`.
    pub fn position(&self, index: &[usize]) -> isize {
        self.offset + index.iter().zip(&self.strides).map(|(&at, stride)| at as isize * stride).sum::<isize>()
    }

    /// The positions from the lowest used to one past the highest; `0..0` if there are no elements.
    pub fn extent(&self) -> Range<isize> {
        if self.shape.contains(&0) {
            return 0..0;
        }
        let reaches = self.shape.iter().zip(&self.strides).map(|(&size, stride)| (size as isize - 1) * stride);
        reaches
            .fold(self.offset..self.offset + 1, |extent, reach| extent.start + reach.min(0)..extent.end + reach.max(0))
    }

    /// The axes from outermost to innermost.
    pub fn order(&self) -> Shape {
        let mut order: Shape = (0..self.shape.rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// Whether every element has a position of its own, as a layout that is written must.
    pub fn is_injective(&self) -> bool {
        let mut reach = 0;
        self.shape.contains(&0)
            || self.order().iter().rev().filter(|&&axis| self.shape[axis] > 1).all(|&axis| {
                let (stride, inner_reach) = (self.strides[axis].unsigned_abs(), reach);
                reach += (self.shape[axis] - 1) * stride;
                stride > inner_reach
            })
    }

    /// Whether both put every element in the same position. The stride of an axis of size 1 makes no difference.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let same_strides = |axis: usize| self.shape[axis] <= 1 || self.strides[axis] == other.strides[axis];
        self.shape == other.shape && self.offset == other.offset && (0..self.shape.rank()).all(same_strides)
    }

    /// The layout of one region of the tensor.
    pub fn restrict(&self, region: &Region) -> Self {
        let origin: Shape = region.iter().map(|range| range.start).collect();
        Self { shape: region.shape(), strides: self.strides.clone(), offset: self.position(&origin) }
    }

    /// The layout of the positions that `spans` pick, one span for each axis.
    pub fn slice(&self, spans: &[Span]) -> Self {
        let step = |span: &Span| if span.count > 1 { span.step } else { 1 };
        Self {
            shape: spans.iter().map(|span| span.count).collect(),
            strides: spans.iter().zip(&self.strides).map(|(span, stride)| stride * step(span)).collect(),
            offset: self.position(&spans.iter().map(|span| span.start).collect::<Shape>()),
        }
    }

    pub(crate) fn transpose(&self, permutation: &[usize]) -> Self {
        Self {
            shape: permutation.iter().map(|&axis| self.shape[axis]).collect(),
            strides: permutation.iter().map(|&axis| self.strides[axis]).collect(),
            offset: self.offset,
        }
    }

    pub(crate) fn broadcast(&self, shape: &Shape) -> Self {
        let kept = self.shape.iter().zip(&self.strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, shape.rank() - self.shape.rank()).chain(kept).collect();
        Self { shape: shape.clone(), strides, offset: self.offset }
    }

    /// `None` if axes that are to be merged do not lie one inside the other.
    pub(crate) fn reshape(&self, shape: &Shape) -> Option<Self> {
        if shape.contains(&0) {
            return Some(Self::row_major(shape));
        }
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1);
        let mut strides = smallvec![0; shape.rank()];
        // `left` elements of an evenly spaced run are not yet dealt out; the next lies `stride` away.
        let (mut left, mut stride) = (1, 1);
        for (&size, new_stride) in shape.iter().zip(&mut strides).rev() {
            while left % size != 0 {
                let (&old_size, &old_stride) = old.next()?;
                if left == 1 {
                    stride = old_stride;
                } else if old_stride != stride * left as isize {
                    return None;
                }
                left *= old_size;
            }
            *new_stride = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(Self { shape: shape.clone(), strides, offset: self.offset })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<isize> {
        let mut positions = Vec::new();
        Region::whole(layout.shape()).for_each(|index| positions.push(layout.position(index)));
        positions
    }

    #[test]
    fn a_reshape_keeps_the_order_of_elements_or_is_refused() {
        let dense = Layout::row_major(&[2, 3, 4]);
        let reversed = dense.slice(&[Span::new(0, 2, 1), Span::new(0, 3, 1), Span::new(3, 4, -1)]);
        for (case, layout, shape, possible) in [
            ("dense", dense.clone(), vec![4, 1, 6], true),
            ("split a transposed axis", dense.transpose(&[2, 0, 1]), vec![2, 2, 6], true),
            ("merge transposed axes", dense.transpose(&[2, 0, 1]), vec![8, 3], false),
            ("broadcast", Layout::row_major(&[4]).broadcast(&[2, 3, 4].into()), vec![6, 2, 2], true),
            ("merge into a broadcast", Layout::row_major(&[4]).broadcast(&[3, 4].into()), vec![12], false),
            ("reversed", reversed, vec![6, 2, 2], true),
        ] {
            let reshaped = layout.reshape(&shape.into());
            assert_eq!(reshaped.as_ref().map(positions), possible.then(|| positions(&layout)), "{case}");
        }
    }

    #[test]
    fn extents_and_overlaps_are_found() {
        let reversed = Layout::row_major(&[3, 4]).slice(&[Span::new(2, 2, -1), Span::new(1, 2, 2)]);
        assert_eq!(positions(&reversed), [9, 11, 5, 7]);
        assert_eq!(reversed.extent(), 5..12);
        assert!(reversed.is_injective());
        assert!(!Layout::row_major(&[4]).broadcast(&[2, 4].into()).is_injective());
    }
}

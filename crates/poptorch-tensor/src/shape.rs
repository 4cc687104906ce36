use std::fmt;
use std::ops::{Deref, DerefMut};
use std::str::FromStr;

use smallvec::SmallVec;

use crate::{DType, TensorError};

/// A tensor's size along each axis, outermost first. The default is a scalar's.
#[derive(Clone, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Shape(SmallVec<[usize; 6]>);

impl Shape {
    /// The most axes that a tensor may have, as in NumPy.
    pub const MAX_RANK: usize = 64;

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// The number of elements, saturating at `usize::MAX`.
    pub fn elements(&self) -> usize {
        self.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The shape that both broadcast to under NumPy's rules, if there is one.
    pub fn broadcast(&self, other: &[usize]) -> Option<Self> {
        let rank = self.len().max(other.len());
        let size = |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |at| shape[at]);
        (0..rank)
            .map(|axis| match (size(self, axis), size(other, axis)) {
                (1, size) | (size, 1) => Some(size),
                (a, b) => (a == b).then_some(a),
            })
            .collect()
    }

    /// This shape with another size along `axis`.
    ///
    /// # Panics
    /// If there is no such axis.
    pub fn with(&self, axis: usize, size: usize) -> Self {
        let mut shape = self.clone();
        shape[axis] = size;
        shape
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.0
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(sizes: I) -> Self {
        Self(sizes.into_iter().collect())
    }
}

impl From<&[usize]> for Shape {
    fn from(sizes: &[usize]) -> Self {
        Self(SmallVec::from_slice(sizes))
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}

impl From<Vec<usize>> for Shape {
    fn from(sizes: Vec<usize>) -> Self {
        sizes[..].into()
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    fn from(sizes: [usize; N]) -> Self {
        sizes[..].into()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An element type and a shape, written `f32[2,3]`.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of each element.
    pub dtype: DType,
    /// The size along each axis.
    pub shape: Shape,
}

impl TensorType {
    /// Pairs an element type with a shape.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The bytes that a dense tensor of this type takes, or an error if no address space could hold them, or it has
    /// over [`Shape::MAX_RANK`] axes.
    pub fn bytes(&self) -> Result<usize, TensorError> {
        if self.shape.rank() > Shape::MAX_RANK {
            return Err(TensorError::Rank { rank: self.shape.rank() });
        }
        // An empty tensor's strides must not overflow either, so zero sizes count as one in the check.
        let span = self.shape.iter().try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        match span {
            Some(span) if span <= isize::MAX as usize / 2 => Ok(self.shape.elements() * self.dtype.size()),
            _ => Err(TensorError::TooLarge { ty: self.clone() }),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

impl fmt::Debug for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TensorType {
    type Err = TensorError;

    fn from_str(text: &str) -> Result<Self, TensorError> {
        let malformed = || TensorError::Parse { text: text.into(), expected: "a tensor type such as f32[2,3]" };
        let (dtype, sizes) = text.strip_suffix(']').and_then(|text| text.split_once('[')).ok_or_else(malformed)?;
        let shape = sizes.split_terminator(',').map(|size| size.trim().parse().map_err(|_| malformed()));
        Ok(Self { dtype: dtype.parse()?, shape: shape.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasting_follows_numpy() {
        let broadcast = |a: &[usize], b: &[usize]| Shape::from(a).broadcast(b).map(|shape| shape.to_vec());
        assert_eq!(broadcast(&[8, 1, 6, 1], &[7, 1, 5]), Some(vec![8, 7, 6, 5]));
        assert_eq!(broadcast(&[], &[3]), Some(vec![3]));
        assert_eq!(broadcast(&[1], &[0]), Some(vec![0]));
        assert_eq!(broadcast(&[2, 1], &[8, 4, 3]), None);
    }

    #[test]
    fn types_parse_back() {
        for text in ["f32[2,3]", "bf16[]", "bool[0]"] {
            assert_eq!(text.parse::<TensorType>().unwrap().to_string(), text);
        }
        for text in ["f32", "f33[1]", "f32[-1]", "f32[,]"] {
            assert!(text.parse::<TensorType>().is_err(), "{text}");
        }
    }

    #[test]
    fn overflowing_sizes_are_errors() {
        assert_eq!(TensorType::new(DType::F64, [3, 0]).bytes(), Ok(0));
        assert_eq!(TensorType::new(DType::U8, [1; 64]).bytes(), Ok(1));
        assert_eq!(TensorType::new(DType::U8, [1; 65]).bytes(), Err(TensorError::Rank { rank: 65 }));
        assert!(TensorType::new(DType::F32, [usize::MAX / 2, 3]).bytes().is_err());
        assert!(TensorType::new(DType::F32, [0, usize::MAX / 2, 3]).bytes().is_err());
    }
}

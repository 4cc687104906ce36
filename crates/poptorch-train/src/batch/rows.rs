//! Where the batch is in a tensor.

/// The size of `axis` is `outer × batch size × inner`, and the row is the middle digit of a position along it.
///
/// Only with a batch of one can a scalar have rows. It then stands for a vector of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rows {
    pub(super) axis: usize,
    pub(super) inner: usize,
    /// Whether a reshape left several axes that would do equally well, as happens only with a batch of one.
    pub(super) is_movable: bool,
}

impl Rows {
    pub(super) const FIRST: Self = Self { axis: 0, inner: 1, is_movable: false };

    /// The number of elements from one row to the next, in row-major order.
    pub(super) fn stride(self, shape: &[usize]) -> usize {
        self.inner * after(shape, self.axis)
    }

    /// The rows that are `stride` elements apart in `shape`, if one axis holds them.
    pub(super) fn find(shape: &[usize], stride: usize, batch: usize) -> Option<Self> {
        if shape.is_empty() {
            return Some(Self::FIRST);
        }
        let fitting: Vec<_> = (0..shape.len()).filter_map(|axis| Self::along(shape, axis, stride, batch)).collect();
        let alone: Vec<_> = fitting.iter().filter(|rows| shape[rows.axis] == 1).collect();
        // Rows are merged with the heads that follow them, and with the positions in front of them, but not with features.
        let merged = fitting.iter().rfind(|rows| rows.axis + 1 < shape.len()).or(fitting.first());
        let is_movable = fitting.len() > 1 && alone.len() != 1;
        alone.first().copied().or(merged).map(|&rows| Self { is_movable, ..rows })
    }

    /// These rows of `shape` on `axis`, if that moves no element.
    pub(super) fn moved_to(self, axis: usize, shape: &[usize]) -> Option<Self> {
        match self {
            _ if axis == self.axis => Some(self),
            Self { is_movable: true, .. } => Self::along(shape, axis, self.stride(shape), 1),
            _ => None,
        }
    }

    /// The sizes that reshape a tensor with any number of rows to `shape`.
    pub(super) fn open_sizes(self, shape: &[usize]) -> Vec<i64> {
        let mut sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        sizes.resize(shape.len().max(1), 1);
        sizes[self.axis] = -1;
        sizes
    }

    fn along(shape: &[usize], axis: usize, stride: usize, batch: usize) -> Option<Self> {
        let inner = stride.checked_div(after(shape, axis)).filter(|&inner| inner > 0)?;
        let fits = inner * after(shape, axis) == stride && shape[axis] > 0 && shape[axis].is_multiple_of(inner * batch);
        fits.then_some(Self { axis, inner, is_movable: true })
    }
}

fn after(shape: &[usize], axis: usize) -> usize {
    shape.iter().skip(axis + 1).product()
}

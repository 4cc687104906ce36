use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::storage::Storage;
use crate::{DType, Element, Scalar, Shape, TensorError, TensorType, TensorView, TensorViewMut};

/// A dense row-major tensor in host memory, aligned to 64 bytes.
///
/// Clones share their storage until one is written. Equality compares bits, so NaN equals itself.
#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    byte_count: usize,
    storage: Arc<Storage>,
}

impl Tensor {
    /// Copies `values` into a tensor of `shape`.
    pub fn new<T: Element>(shape: impl Into<Shape>, values: &[T]) -> Result<Self, TensorError> {
        TensorView::new(&shape.into(), values)?.to_tensor()
    }

    /// A tensor of booleans.
    pub fn from_bools(shape: impl Into<Shape>, values: &[bool]) -> Result<Self, TensorError> {
        Self::from_scalars(TensorType::new(DType::Bool, shape), values.iter().map(|&value| value.into()))
    }

    /// Copies native-endian `bytes`, which need no alignment.
    pub fn from_bytes(ty: TensorType, bytes: &[u8]) -> Result<Self, TensorError> {
        let expected = ty.bytes()?;
        if bytes.len() != expected {
            return Err(TensorError::ByteCount { ty, expected, found: bytes.len() });
        }
        let mut tensor = Self::zeros(ty)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A tensor of `values`, each converted to the element type as by [`DType::cast`].
    pub fn from_scalars(ty: TensorType, values: impl ExactSizeIterator<Item = Scalar>) -> Result<Self, TensorError> {
        let (dtype, expected) = (ty.dtype, ty.shape.elements());
        if values.len() != expected {
            return Err(TensorError::ElementCount { shape: ty.shape, expected, found: values.len() });
        }
        let mut tensor = Self::zeros(ty)?;
        for (bytes, value) in tensor.bytes_mut().chunks_exact_mut(dtype.size()).zip(values) {
            dtype.write(value, bytes);
        }
        Ok(tensor)
    }

    /// A tensor of zeros. Fails, rather than aborting, if the memory cannot be had.
    pub fn zeros(ty: TensorType) -> Result<Self, TensorError> {
        let byte_count = ty.bytes()?;
        match Storage::zeroed(byte_count) {
            Some(storage) => Ok(Self { ty, byte_count, storage: Arc::new(storage) }),
            None => Err(TensorError::TooLarge { ty }),
        }
    }

    /// A tensor of rank 0.
    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        let mut storage = Storage::line();
        dtype.write(value.into(), &mut storage.bytes_mut()[..dtype.size()]);
        Self { ty: TensorType::new(dtype, []), byte_count: dtype.size(), storage: Arc::new(storage) }
    }

    /// The element type and shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The size along each axis.
    pub fn shape(&self) -> &Shape {
        &self.ty.shape
    }

    /// The elements' native-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[..self.byte_count]
    }

    /// The bytes for writing, copied first if a clone shares them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.view_mut().into_bytes()
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T], TensorError> {
        self.view().values()
    }

    /// The elements for writing, if they are of type `T`.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        self.values::<T>()?;
        Ok(bytemuck::cast_slice_mut(self.bytes_mut()))
    }

    /// The elements in row-major order, whatever their type.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.bytes().chunks_exact(self.dtype().size()).map(|bytes| self.dtype().read(bytes))
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.ty.dtype, shape: &self.ty.shape, bytes: self.bytes() }
    }

    /// Borrows the tensor for writing.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        let bytes = Arc::make_mut(&mut self.storage).bytes_mut();
        TensorViewMut { dtype: self.ty.dtype, shape: &self.ty.shape, bytes: &mut bytes[..self.byte_count] }
    }

    /// The same elements, shared, under another shape.
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<Self, TensorError> {
        let (ty, found) = (TensorType::new(self.dtype(), shape), self.shape().elements());
        if ty.bytes()? != self.byte_count {
            return Err(TensorError::ElementCount { expected: ty.shape.elements(), shape: ty.shape, found });
        }
        Ok(Self { ty, ..self.clone() })
    }

    /// The tensor converted to `dtype` as by [`DType::cast`].
    pub fn cast(&self, dtype: DType) -> Result<Self, TensorError> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        Self::from_scalars(TensorType::new(dtype, self.shape()), self.scalars())
    }

    /// The slices at `rows` of the first axis, in that order.
    pub fn select_rows(&self, rows: &[usize]) -> Result<Self, TensorError> {
        let count = self.shape().first().copied().unwrap_or(0);
        if self.shape().is_empty() || rows.iter().any(|&row| row >= count) {
            let row = rows.iter().copied().max().unwrap_or(0);
            return Err(TensorError::RowOutOfRange { row, shape: self.shape().clone() });
        }
        let mut selected = Self::zeros(TensorType::new(self.dtype(), self.shape().with(0, rows.len())))?;
        let width = self.byte_count / count.max(1);
        for (target, row) in selected.bytes_mut().chunks_exact_mut(width.max(1)).zip(rows) {
            target.copy_from_slice(&self.bytes()[row * width..][..width]);
        }
        Ok(selected)
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.bytes() == other.bytes()
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // A prefix tells tensors apart well enough, and keeps hashing a large one cheap.
        (&self.ty, &self.bytes()[..self.byte_count.min(256)]).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let values: Vec<_> = self.scalars().take(SHOWN).map(|value| value.to_string()).collect();
        write!(f, "{} [{}{}]", self.ty, values.join(", "), if self.scalars().len() > SHOWN { ", …" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_leaves_clones_alone() {
        let mut tensor = Tensor::new([3], &[1.0_f32, 2.0, 3.0]).unwrap();
        let clone = tensor.clone();
        tensor.values_mut::<f32>().unwrap()[0] = 9.0;
        assert_eq!(clone.values::<f32>().unwrap(), [1.0, 2.0, 3.0]);
        assert_eq!(tensor.values::<f32>().unwrap(), [9.0, 2.0, 3.0]);
        assert_eq!(tensor.bytes().as_ptr().addr() % 64, 0);
    }

    #[test]
    fn rows_are_selected_in_order() {
        let tensor = Tensor::new([3, 2], &[1_i64, 2, 3, 4, 5, 6]).unwrap();
        assert_eq!(tensor.select_rows(&[2, 0]).unwrap(), Tensor::new([2, 2], &[5_i64, 6, 1, 2]).unwrap());
        assert!(matches!(tensor.select_rows(&[3]), Err(TensorError::RowOutOfRange { row: 3, .. })));
        assert!(Tensor::scalar(DType::F32, 1.0).select_rows(&[]).is_err());
    }

    #[test]
    fn mismatches_are_errors() {
        assert!(matches!(Tensor::new([2, 2], &[1_u8]), Err(TensorError::ElementCount { expected: 4, found: 1, .. })));
        assert!(Tensor::scalar(DType::F32, 1.0).values::<i32>().is_err());
        assert!(Tensor::scalar(DType::F32, 1.0).reshape([2]).is_err());
        assert!(Tensor::from_bytes(TensorType::new(DType::F32, [1]), &[0; 3]).is_err());
        assert!(Tensor::zeros(TensorType::new(DType::F32, [1 << 58])).is_err());
    }
}

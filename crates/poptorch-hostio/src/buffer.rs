//! Tensors in the caller's memory, which need no alignment.

use poptorch_tensor::{DType, Element, Tensor, TensorError, TensorType, TensorView};

use crate::StreamError;

/// A row-major tensor that a step reads. A `&Tensor` and a [`TensorView`] convert to it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl<'a> Buffer<'a> {
    /// Sees `values` as a tensor of `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self, TensorError> {
        TensorView::new(shape, values).map(Self::from)
    }

    /// Sees native-endian `bytes` as a tensor. If they are not aligned for `dtype`, a step copies them as it goes.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self, TensorError> {
        let ty = TensorType::new(dtype, shape);
        match ty.bytes()? {
            expected if expected == bytes.len() => Ok(Self { dtype, shape, bytes }),
            expected => Err(TensorError::ByteCount { ty, expected, found: bytes.len() }),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size along each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The element type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape)
    }

    /// Whether it is of type `ty`. This allocates nothing.
    #[inline]
    pub fn has_type(&self, ty: &TensorType) -> bool {
        self.dtype == ty.dtype && self.shape.iter().eq(ty.shape.iter())
    }

    /// Refuses it, as the buffer of the tensor `name`, unless it is of the `expected` type.
    #[inline]
    pub fn check_type(&self, name: &str, expected: &TensorType) -> Result<(), StreamError> {
        if self.has_type(expected) {
            return Ok(());
        }
        Err(StreamError::Mismatch { name: name.into(), expected: expected.clone().into(), found: self.ty().into() })
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Copies the elements into a tensor that owns them.
    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(self.ty(), self.bytes)
    }
}

impl<'a> From<TensorView<'a>> for Buffer<'a> {
    #[inline]
    fn from(view: TensorView<'a>) -> Self {
        Self { dtype: view.dtype(), shape: view.shape(), bytes: view.bytes() }
    }
}

impl<'a> From<&'a Tensor> for Buffer<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

/// A row-major tensor that a step writes.
#[derive(Debug)]
pub struct BufferMut<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a mut [u8],
}

impl<'a> BufferMut<'a> {
    /// Sees `values` as a tensor of `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a mut [T]) -> Result<Self, TensorError> {
        TensorView::new(shape, values)?;
        Ok(Self { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice_mut(values) })
    }

    /// Sees `bytes` as a native-endian tensor. If they are not aligned for `dtype`, a step copies into them as it goes.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a mut [u8]) -> Result<Self, TensorError> {
        Buffer::from_bytes(dtype, shape, bytes)?;
        Ok(Self { dtype, shape, bytes })
    }

    /// Borrows it for reading.
    pub fn as_buffer(&self) -> Buffer<'_> {
        Buffer { dtype: self.dtype, shape: self.shape, bytes: self.bytes }
    }

    /// The elements' bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}

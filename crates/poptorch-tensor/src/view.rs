use crate::{DType, Element, Shape, Tensor, TensorError, TensorType};

/// A dense row-major tensor in memory that someone else owns.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Sees `values` as a tensor of `shape`, without copying.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self, TensorError> {
        check_count(shape, values.len())?;
        Ok(Self { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice(values) })
    }

    /// Sees native-endian `bytes`, which must be aligned for `dtype`, as a tensor of `shape`, without copying.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self, TensorError> {
        check_bytes(dtype, shape, bytes)?;
        Ok(Self { dtype, shape, bytes })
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

    /// The elements' bytes, aligned for the element type.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&'a [T], TensorError> {
        if self.dtype != T::DTYPE {
            return Err(TensorError::WrongType { expected: T::DTYPE, found: self.dtype });
        }
        Ok(bytemuck::cast_slice(self.bytes))
    }

    /// Copies the elements into a tensor that owns them.
    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(self.ty(), self.bytes)
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

/// A [`TensorView`] that can be written.
#[derive(Debug)]
pub struct TensorViewMut<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a mut [u8],
}

impl<'a> TensorViewMut<'a> {
    /// Sees `values` as a tensor of `shape`, without copying.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a mut [T]) -> Result<Self, TensorError> {
        check_count(shape, values.len())?;
        Ok(Self { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice_mut(values) })
    }

    /// Sees native-endian `bytes`, which must be aligned for `dtype`, as a tensor of `shape`, without copying.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a mut [u8]) -> Result<Self, TensorError> {
        check_bytes(dtype, shape, bytes)?;
        Ok(Self { dtype, shape, bytes })
    }

    /// The elements for writing, if they are of type `T`.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        self.view().values::<T>()?;
        Ok(bytemuck::cast_slice_mut(self.bytes))
    }

    /// Borrows the view for reading.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: self.shape, bytes: self.bytes }
    }

    /// The elements' bytes, aligned for the element type.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    pub(crate) fn into_bytes(self) -> &'a mut [u8] {
        self.bytes
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

fn check_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<(), TensorError> {
    let ty = TensorType::new(dtype, shape);
    let expected = ty.bytes()?;
    if bytes.len() != expected {
        return Err(TensorError::ByteCount { ty, expected, found: bytes.len() });
    }
    if bytes.as_ptr().addr().is_multiple_of(dtype.size()) { Ok(()) } else { Err(TensorError::Misaligned { dtype }) }
}

fn check_count(shape: &[usize], found: usize) -> Result<(), TensorError> {
    let shape = Shape::from(shape);
    let expected = shape.elements();
    if expected == found { Ok(()) } else { Err(TensorError::ElementCount { shape, expected, found }) }
}

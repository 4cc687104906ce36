//! The memory of PyTorch's tensors, read and written where it is.

use poptorch_compiler::{Buffer, BufferMut, DType, Tensor, TensorType};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::error::{OrRaise, error};

/// PyTorch's name for each element type.
const DTYPES: &[(&str, DType)] = &[
    ("float32", DType::F32),
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("bool", DType::Bool),
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("float64", DType::F64),
    ("int16", DType::I16),
    ("int8", DType::I8),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
];

/// The objects of `torch` that are needed, looked up once.
struct Torch {
    tensor: Py<PyAny>,
    empty: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

fn torch(py: Python<'_>) -> PyResult<&Torch> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    TORCH.get_or_try_init(py, || {
        let module = py.import("torch")?;
        let get = |name: &str| module.getattr(name).map(Bound::unbind);
        let dtypes = DTYPES.iter().map(|&(name, dtype)| Ok((get(name)?, dtype))).collect::<PyResult<_>>()?;
        Ok(Torch { tensor: get("Tensor")?, empty: get("empty")?, dtypes })
    })
}

/// The element type that a `torch.dtype` stands for.
pub(crate) fn dtype_from_torch(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    let found = torch(dtype.py())?.dtypes.iter().find(|(known, _)| known.is(dtype));
    let unknown = || error(format!("tensors of {dtype} are not supported; use a real type of 8 bits or more"));
    found.map(|&(_, dtype)| dtype).ok_or_else(unknown)
}

/// The `torch.dtype` for an element type.
pub(crate) fn dtype_to_torch(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let found = torch(py)?.dtypes.iter().find(|(_, known)| *known == dtype);
    found.map(|(object, _)| object.bind(py).clone()).ok_or_else(|| error(format!("PyTorch has no type for {dtype}")))
}

/// A contiguous CPU tensor of PyTorch's, which this keeps alive.
///
/// As with PyTorch's own operators, which also release the GIL, no other thread may resize or write the tensor while
/// it is in use.
pub(crate) struct HostTensor<'py> {
    object: Bound<'py, PyAny>,
    ty: TensorType,
    address: usize,
    length: usize,
}

impl<'py> FromPyObject<'_, 'py> for HostTensor<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Self::new(object.to_owned())
    }
}

impl<'py> HostTensor<'py> {
    pub(crate) fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let is_plain = object.is_instance(torch(py)?.tensor.bind(py))?
            && object.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && object.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !object.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        if !is_plain {
            return Err(error("only dense, contiguous tensors on the CPU can be used; call `.cpu().contiguous()`"));
        }
        let shape: Vec<usize> = object.getattr(intern!(py, "shape"))?.extract()?;
        let ty = TensorType::new(dtype_from_torch(&object.getattr(intern!(py, "dtype"))?)?, shape);
        Self::of_type(object, ty)
    }

    /// A new tensor whose elements are yet to be written.
    pub(crate) fn empty(py: Python<'py>, ty: &TensorType) -> PyResult<Self> {
        let settings = PyDict::new(py);
        settings.set_item(intern!(py, "dtype"), dtype_to_torch(py, ty.dtype)?)?;
        settings.set_item(intern!(py, "device"), intern!(py, "cpu"))?;
        Self::of_type(torch(py)?.empty.bind(py).call((&ty.shape[..],), Some(&settings))?, ty.clone())
    }

    /// A new tensor with the elements of `tensor`.
    pub(crate) fn copy_of(py: Python<'py>, tensor: &Tensor) -> PyResult<Self> {
        let mut copy = Self::empty(py, tensor.ty())?;
        copy.buffer_mut()?.bytes_mut().copy_from_slice(tensor.bytes());
        Ok(copy)
    }

    fn of_type(object: Bound<'py, PyAny>, ty: TensorType) -> PyResult<Self> {
        let (address, length) = (object.call_method0(intern!(object.py(), "data_ptr"))?.extract()?, ty.bytes());
        match length.or_raise()? {
            0 => Ok(Self { object, ty, address: std::ptr::dangling::<u64>().addr(), length: 0 }),
            _ if address == 0 => Err(error("a tensor with no memory of its own cannot be used; give a plain tensor")),
            length => Ok(Self { object, ty, address, length }),
        }
    }

    pub(crate) fn buffer(&self) -> PyResult<Buffer<'_>> {
        // SAFETY: a contiguous CPU tensor has `length` bytes at its address, and `object` keeps them alive.
        let bytes = unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) };
        Buffer::from_bytes(self.ty.dtype, &self.ty.shape, bytes).or_raise()
    }

    /// No other tensor of the same call may share its memory.
    pub(crate) fn buffer_mut(&mut self) -> PyResult<BufferMut<'_>> {
        // SAFETY: as for `buffer`. Callers write only tensors that they made, or a module's, one at a time.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.length) };
        BufferMut::from_bytes(self.ty.dtype, &self.ty.shape, bytes).or_raise()
    }

    pub(crate) fn to_tensor(&self) -> PyResult<Tensor> {
        self.buffer()?.to_tensor().or_raise()
    }

    pub(crate) fn into_object(self) -> Bound<'py, PyAny> {
        self.object
    }
}

//! Collectives that a Python object makes, over `torch.distributed`.

use poptorch_compiler::{Bucket, Collectives, DType, RankError};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::calls::in_python;
use crate::host::{HostTensor, dtype_to_torch};

/// Calls a `poptorch._executor.ranks.Group`.
///
/// The bytes are copied through a tensor of PyTorch's, as its threads may still use that after a call has failed.
#[derive(Debug)]
pub(crate) struct Group {
    object: Py<PyAny>,
    rank: usize,
    ranks: usize,
}

impl Group {
    pub(crate) fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let (rank, ranks) = (object.getattr("rank")?.extract()?, object.getattr("ranks")?.extract()?);
        Ok(Self { object: object.unbind(), rank, ranks })
    }

    /// Broadcasts from `root` if there is one, and otherwise sums.
    fn exchange(&self, bytes: &mut [u8], dtype: DType, root: Option<usize>) -> Result<(), RankError> {
        let mut exchange = |py: Python| {
            let group = self.object.bind(py);
            let room = group.call_method1(intern!(py, "room"), (bytes.len(), dtype_to_torch(py, dtype)?))?;
            let mut tensor = HostTensor::new(room.clone())?;
            tensor.buffer_mut()?.bytes_mut().copy_from_slice(bytes);
            match root {
                Some(root) => group.call_method1(intern!(py, "broadcast"), (room, root))?,
                None => group.call_method1(intern!(py, "all_reduce"), (room,))?,
            };
            bytes.copy_from_slice(tensor.buffer()?.bytes());
            PyResult::Ok(())
        };
        let cause = |py: Python, error: PyErr| match error.is_instance_of::<PyException>(py) {
            true => error.to_string(),
            // Such as `KeyboardInterrupt`, which the caller must get as it is.
            false => in_python(|_| Err(error)).err().map(|marked| marked.to_string()).unwrap_or_default(),
        };
        Python::attach(|py| exchange(py).map_err(|error| RankError::Lost { cause: cause(py, error) }))
    }
}

impl Collectives for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_reduce(&self, bucket: Bucket<'_>) -> Result<(), RankError> {
        let dtype = bucket.dtype();
        self.exchange(bucket.into_bytes(), dtype, None)
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<(), RankError> {
        self.exchange(bytes, DType::U8, Some(root))
    }
}

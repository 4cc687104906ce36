//! Collectives that a Python object makes, over `torch.distributed`.

use std::cell::RefCell;

use poptorch_compiler::{Bucket, Collectives, DType, RankError};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::calls::in_python;
use crate::host::{HostTensor, dtype_to_torch};

/// Calls a `poptorch._executor.ranks.Group`.
///
/// The bytes pass through a tensor of PyTorch's, as its threads may still use that after a call has failed.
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

    fn exchange(&self, bytes: &mut [u8], dtype: DType, root: Option<usize>) -> Result<(), RankError> {
        let (size, bytes) = (bytes.len(), RefCell::new(bytes));
        let mut fill = |room: &mut [u8]| room.copy_from_slice(&bytes.borrow());
        self.in_room(size, dtype, root, &mut fill, &mut |room| bytes.borrow_mut().copy_from_slice(room))
    }

    /// Broadcasts what `fill` writes from `root` if there is one, and otherwise sums it.
    fn in_room(
        &self,
        size: usize,
        dtype: DType,
        root: Option<usize>,
        fill: &mut dyn FnMut(&mut [u8]),
        drain: &mut dyn FnMut(&[u8]),
    ) -> Result<(), RankError> {
        let mut exchange = |py: Python| {
            let group = self.object.bind(py);
            let room = group.call_method1(intern!(py, "room"), (size, dtype_to_torch(py, dtype)?))?;
            let mut tensor = HostTensor::new(room.clone())?;
            fill(tensor.buffer_mut()?.bytes_mut());
            match root {
                Some(root) => group.call_method1(intern!(py, "broadcast"), (room, root))?,
                None => group.call_method1(intern!(py, "all_reduce"), (room,))?,
            };
            drain(tensor.buffer()?.bytes());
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

    fn all_reduce_between(
        &self,
        bucket: Bucket<'_>,
        fill: &mut dyn FnMut(&mut [u8]),
        drain: &mut dyn FnMut(&[u8]),
    ) -> Result<(), RankError> {
        let dtype = bucket.dtype();
        self.in_room(bucket.into_bytes().len(), dtype, None, fill, drain)
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<(), RankError> {
        self.exchange(bytes, DType::U8, Some(root))
    }
}

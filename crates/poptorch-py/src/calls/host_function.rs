//! Python functions that a step calls, and the way back for their exceptions.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use poptorch_ir::CallError;
use poptorch_tensor::{TensorType, TensorView, TensorViewMut};
use pyo3::prelude::*;

use super::{ids, wrapped};
use crate::builder::{Builder, Id};
use crate::error::{OrRaise, error, guarded};
use crate::host::{HostTensor, dtype_from_torch};

/// Exceptions on their way out of a step, whose errors are text. Each waits here under a mark that its text has.
static RAISED: Mutex<VecDeque<(String, PyErr)>> = Mutex::new(VecDeque::new());

/// Several replicas may fail at once, of which only one is reported.
const MOST_WAITING: usize = 16;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(host_call, module)?)
}

/// Calls `function` in each step. It takes a list of tensors, and gives a list of contiguous ones of these types.
#[pyfunction]
fn host_call(
    builder: &mut Builder,
    name: &str,
    function: Py<PyAny>,
    inputs: Vec<Id>,
    outputs: Vec<(Bound<'_, PyAny>, Vec<usize>)>,
) -> PyResult<Vec<Id>> {
    let types = outputs.into_iter().map(|(dtype, shape)| Ok(TensorType::new(dtype_from_torch(&dtype)?, shape)));
    let types = types.collect::<PyResult<Vec<_>>>()?;
    let call = move |inputs: &[TensorView], outputs: &mut [TensorViewMut]| {
        in_python(|py| fill(outputs, function.bind(py).call1((to_torch(py, inputs)?,))?.extract()?))
    };
    builder.0.registry_mut().add_host_function(name, call).or_raise()?;
    guarded(|| builder.0.host_call(name, &ids(&inputs), &types).map(wrapped).or_raise())
}

/// Copies, as Python may keep or change them.
pub(super) fn to_torch<'py>(py: Python<'py>, tensors: &[TensorView]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let copy = |tensor: &TensorView| {
        let mut copy = HostTensor::empty(py, &tensor.ty())?;
        copy.buffer_mut()?.bytes_mut().copy_from_slice(tensor.bytes());
        Ok(copy.into_object())
    };
    tensors.iter().map(copy).collect()
}

fn fill(outputs: &mut [TensorViewMut], results: Vec<HostTensor>) -> PyResult<()> {
    let results = results.iter().map(HostTensor::to_tensor).collect::<PyResult<Vec<_>>>()?;
    if !results.iter().map(|result| result.ty().clone()).eq(outputs.iter().map(|output| output.view().ty())) {
        return Err(error("a host function must always give the same types and shapes"));
    }
    outputs.iter_mut().zip(results).for_each(|(output, result)| output.bytes_mut().copy_from_slice(result.bytes()));
    Ok(())
}

/// Runs `work` from within a step, which has released the GIL.
pub(crate) fn in_python(work: impl FnOnce(Python<'_>) -> PyResult<()>) -> Result<(), CallError> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    Python::attach(|py| {
        let Err(exception) = work(py) else { return Ok(()) };
        let mark = format!("(Python exception {})", COUNT.fetch_add(1, Ordering::Relaxed));
        let message = format!("{exception} {mark}");
        let mut raised = RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        raised.push_back((mark, exception));
        // Dropping an exception can run Python, which must not find the lock held.
        let oldest = (raised.len() > MOST_WAITING).then(|| raised.pop_front());
        drop(raised);
        drop(oldest);
        Err(message.into())
    })
}

/// The exception that caused the error with this `message`, if one did.
pub(crate) fn raised_in(message: &str) -> Option<PyErr> {
    let mut raised = RAISED.lock().unwrap_or_else(PoisonError::into_inner);
    let at = raised.iter().position(|(mark, _)| message.contains(mark))?;
    raised.remove(at).map(|(_, exception)| exception)
}

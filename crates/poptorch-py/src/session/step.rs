//! One step on PyTorch's tensors.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use poptorch_compiler::{BufferMut, DType, Mode, OutputBuffers, Session, StepIo, Tensor, TensorType, Timestamps};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use super::raise;
use crate::error::{OrRaise, error};
use crate::host::HostTensor;

/// Looking for Ctrl-C takes the GIL, for which a busy thread can make it wait 5 ms.
const MILLISECONDS_BETWEEN_LOOKS: u64 = 100;

/// The inputs and outputs of a whole step.
pub(super) struct Ports {
    inputs: Vec<(String, TensorType)>,
    outputs: Vec<Output>,
}

struct Output {
    name: String,
    /// As the caller gets it.
    ty: TensorType,
    /// Whether the program makes it as `i64`, which PopTorch's callers get as `i32`.
    is_narrowed: bool,
}

impl Ports {
    pub(super) fn new(
        inputs: impl Iterator<Item = (String, TensorType)>,
        outputs: Vec<(String, TensorType)>,
        never_narrowed: &[String],
    ) -> Self {
        let outputs = outputs.into_iter().map(|(name, ty)| {
            let is_narrowed = ty.dtype == DType::I64 && !never_narrowed.contains(&name);
            Output { name, ty: if is_narrowed { TensorType::new(DType::I32, ty.shape) } else { ty }, is_narrowed }
        });
        Self { inputs: inputs.collect(), outputs: outputs.collect() }
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.inputs.iter().map(|(name, ty)| (name.as_str(), ty))
    }

    pub(super) fn output_names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|output| output.name.as_str())
    }

    pub(super) fn run<'py>(
        &self,
        session: &mut Session,
        mode: Mode,
        timestamps: &Timestamps,
        given: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let py = given.py();
        let Some(inputs) = self.accept(given) else { return Ok(None) };
        let ctrl_c = CtrlC { start: Instant::now(), last_look: 0.into() };
        let should_stop = || ctrl_c.was_pressed();
        let mut io = StepIo::new().timed(timestamps).interrupted_by(&should_stop);
        for ((name, _), input) in self.inputs.iter().zip(&inputs) {
            io.set(name, input.buffer()?);
        }

        let mut places = self.outputs.iter().map(|output| output.place(py)).collect::<PyResult<Vec<_>>>()?;
        let mut buffers = OutputBuffers::new();
        for (Output { name, ty, .. }, (tensor, wide)) in self.outputs.iter().zip(&mut places) {
            match wide {
                Some(wide) => {
                    buffers.set(name, BufferMut::from_bytes(DType::I64, &ty.shape, wide.bytes_mut()).or_raise()?)
                }
                None => buffers.set(name, tensor.buffer_mut()?),
            }
        }
        py.detach(|| match mode {
            Mode::TrainingWithOutputs => session.train_into(&io, &mut buffers).map(drop),
            _ => session.infer_and_update_into(&io, &mut buffers),
        })
        .map_err(raise)?;
        drop(buffers);

        let finish = |(output, (mut tensor, wide)): (&Output, (HostTensor<'py>, Option<Tensor>))| {
            wide.map_or(Ok(()), |wide| narrow(&output.name, &wide, &mut tensor))?;
            Ok(tensor.into_object())
        };
        self.outputs.iter().zip(places).map(finish).collect::<PyResult<_>>().map(Some)
    }

    /// The inputs, if they can be used as they are.
    fn accept<'py>(&self, given: &Bound<'py, PyTuple>) -> Option<Vec<HostTensor<'py>>> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = given.py();
        let plain = TENSOR.import(py, "torch", "Tensor").ok().filter(|_| given.len() == self.inputs.len())?;
        let accept = |(object, (_, ty)): (Bound<'py, PyAny>, &(String, TensorType))| {
            if !object.get_type().is(plain) || object.getattr(intern!(py, "requires_grad")).ok()?.is_truthy().ok()? {
                return None;
            }
            HostTensor::new(object).ok().filter(|tensor| tensor.buffer().is_ok_and(|buffer| buffer.has_type(ty)))
        };
        given.iter().zip(&self.inputs).map(accept).collect()
    }
}

impl Output {
    /// The tensor that the caller gets, and the one that the program writes if that is another.
    fn place<'py>(&self, py: Python<'py>) -> PyResult<(HostTensor<'py>, Option<Tensor>)> {
        let wide = self.is_narrowed.then(|| Tensor::zeros(TensorType::new(DType::I64, self.ty.shape.clone())));
        Ok((HostTensor::empty(py, &self.ty)?, wide.transpose().or_raise()?))
    }
}

fn narrow(name: &str, wide: &Tensor, tensor: &mut HostTensor) -> PyResult<()> {
    let mut buffer = tensor.buffer_mut()?;
    for (place, &value) in buffer.bytes_mut().as_chunks_mut().0.iter_mut().zip(wide.values::<i64>().or_raise()?) {
        let too_large = |_| {
            error(format!(
                "`{name}` holds {value}, but int64 outputs are returned as int32, which cannot; \
                 return its high and low bits apart"
            ))
        };
        *place = i32::try_from(value).map_err(too_large)?.to_ne_bytes();
    }
    Ok(())
}

/// Looks for Ctrl-C now and then while a step runs.
struct CtrlC {
    start: Instant,
    /// In milliseconds from the start.
    last_look: AtomicU64,
}

impl CtrlC {
    fn was_pressed(&self) -> bool {
        let now = u64::try_from(self.start.elapsed().as_millis()).unwrap_or(u64::MAX);
        if now - self.last_look.load(Relaxed) < MILLISECONDS_BETWEEN_LOOKS {
            return false;
        }
        self.last_look.store(now, Relaxed);
        // A script's own handler may want the call to finish, or to read the weights, so it waits for the end.
        let is_pending = |py: Python| {
            // SAFETY: the thread is attached to the interpreter.
            has_default_handler(py).unwrap_or(false) && unsafe { pyo3::ffi::PyOS_InterruptOccurred() != 0 }
        };
        Python::try_attach(is_pending).unwrap_or(false)
    }
}

fn has_default_handler(py: Python<'_>) -> PyResult<bool> {
    // Not `signal`, and not imported, as running any Python code would run the handlers.
    // SAFETY: the thread is attached, and the interpreter's table of modules is never null.
    let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
    let signal = modules.get_item("_signal")?;
    let handler = signal.call_method1("getsignal", (signal.getattr("SIGINT")?,))?;
    Ok(handler.is(signal.getattr("default_int_handler")?))
}

//! A graph as a plain function from tensors to tensors.

use poptorch_compiler::{Compiler, OutputBuffers, Session, StepIo, TensorType};
use pyo3::prelude::*;

use crate::builder::Graph;
use crate::error::{OrRaise, error, guarded};
use crate::host::HostTensor;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Program>()
}

/// Runs a graph on the CPU, changing no state. Inputs and outputs are in the graph's order.
#[pyclass(frozen, module = "poptorch._core")]
struct Program {
    session: Session,
    inputs: Vec<String>,
    outputs: Vec<(String, TensorType)>,
}

#[pymethods]
impl Program {
    /// Takes over `graph`, which is left empty.
    #[new]
    fn new(graph: &mut Graph) -> PyResult<Self> {
        let graph = std::mem::take(&mut graph.0);
        let inputs = graph.inputs().map(|(_, input)| input.name.clone()).collect();
        let outputs = graph.outputs().filter_map(|(name, x)| Some((name.into(), graph.ty(x)?.clone()))).collect();
        Ok(Self { session: guarded(|| Compiler::new(graph).build().or_raise())?, inputs, outputs })
    }

    fn __call__<'py>(&self, py: Python<'py>, inputs: Vec<HostTensor<'py>>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        if inputs.len() != self.inputs.len() {
            return Err(error(format!("the program takes {} tensors, not {}", self.inputs.len(), inputs.len())));
        }
        let mut outputs = self.outputs.iter().map(|(_, ty)| HostTensor::empty(py, ty)).collect::<PyResult<Vec<_>>>()?;
        let (mut io, mut buffers) = (StepIo::new(), OutputBuffers::new());
        for (name, input) in self.inputs.iter().zip(&inputs) {
            io.set(name, input.buffer()?);
        }
        for ((name, _), output) in self.outputs.iter().zip(&mut outputs) {
            buffers.set(name, output.buffer_mut()?);
        }
        py.detach(|| guarded(|| self.session.infer_into(&io, &mut buffers).or_raise()))?;
        drop(buffers);
        Ok(outputs.into_iter().map(HostTensor::into_object).collect())
    }
}

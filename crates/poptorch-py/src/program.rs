//! A graph as a plain function from tensors to tensors.

use std::sync::{PoisonError, RwLock};

use poptorch_compiler::{Compiler, OutputBuffers, Session, StepIo, TensorType};
use poptorch_passes::Halves;
use pyo3::prelude::*;

use crate::builder::Graph;
use crate::error::{OrRaise, error, guarded};
use crate::host::HostTensor;
use crate::openmp::Lull;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Program>()
}

/// Runs a graph on the CPU, changing no state. Inputs and outputs are in the graph's order.
#[pyclass(frozen, module = "poptorch._core")]
struct Program {
    session: RwLock<Session>,
    #[pyo3(get)]
    inputs: Vec<String>,
    outputs: Vec<(String, TensorType)>,
    #[pyo3(get)]
    is_random: bool,
    lull: Lull,
}

impl Program {
    fn of(graph: poptorch_ir::Graph) -> PyResult<Self> {
        let inputs = graph.inputs().map(|(_, input)| input.name.clone()).collect();
        let outputs = graph.outputs().filter_map(|(name, x)| Some((name.into(), graph.ty(x)?.clone()))).collect();
        let is_random = graph.random_state().is_some();
        let session = guarded(|| Compiler::new(graph).build().or_raise())?.into();
        Ok(Self { session, inputs, outputs, is_random, lull: Lull::default() })
    }

    fn run(&self, io: &StepIo, buffers: &mut OutputBuffers, seed: Option<u64>) -> PyResult<()> {
        let Some(seed) = seed else {
            return self.session.read().unwrap_or_else(PoisonError::into_inner).infer_into(io, buffers).or_raise();
        };
        let mut session = self.session.write().unwrap_or_else(PoisonError::into_inner);
        session.set_random_seed(seed);
        session.infer_into(io, buffers).or_raise()
    }
}

#[pymethods]
impl Program {
    /// Takes over `graph`, which is left empty.
    #[new]
    fn new(graph: &mut Graph) -> PyResult<Self> {
        Self::of(std::mem::take(&mut graph.0))
    }

    /// The two [`Halves`] of `graph`, of which the second gives the outputs called `late`.
    #[staticmethod]
    fn halves(graph: &Graph, late: Vec<String>) -> PyResult<(Self, Self)> {
        let halves = guarded(|| Halves::new(&graph.0, |name| late.iter().any(|each| each == name)).or_raise())?;
        Ok((Self::of(halves.first)?, Self::of(halves.second)?))
    }

    #[getter]
    fn outputs(&self) -> Vec<&str> {
        self.outputs.iter().map(|(name, _)| name.as_str()).collect()
    }

    #[pyo3(signature = (inputs, seed = None))]
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<HostTensor<'py>>,
        seed: Option<u64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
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
        py.detach(|| self.lull.run(|| guarded(|| self.run(&io, &mut buffers, seed))))?;
        drop(buffers);
        Ok(outputs.into_iter().map(HostTensor::into_object).collect())
    }
}

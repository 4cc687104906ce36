//! The graph builder, as the tracer uses it.

use poptorch_ir::{Location, Role, State, TensorId};
use poptorch_tensor::{Scalar, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyTuple};

use crate::error::{OrRaise, error, guarded};
use crate::host::{HostTensor, dtype_from_torch, dtype_to_torch};
use crate::ops;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Id>()?;
    module.add_class::<Graph>()?;
    module.add_class::<Builder>()
}

/// A tensor of one builder.
#[pyclass(frozen, eq, hash, from_py_object, module = "poptorch._core")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub(crate) TensorId);

/// A finished graph. It prints as its text form.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Graph(pub(crate) poptorch_ir::Graph);

#[pymethods]
impl Graph {
    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// Makes a graph in which every shape is known.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Builder(pub(crate) poptorch_ir::Builder);

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Self(poptorch_ir::Builder::specialising())
    }

    fn input(&mut self, name: &str, dtype: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Id> {
        self.0.input(name, dtype_from_torch(dtype)?, shape).map(Id).or_raise()
    }

    fn state(&mut self, name: &str, value: HostTensor, is_trained: bool) -> PyResult<Id> {
        let role = if is_trained { Role::Weight } else { Role::Buffer };
        self.0.state(State::new(name, role, value.to_tensor()?)).map(Id).or_raise()
    }

    fn replica_number(&mut self) -> PyResult<Id> {
        self.0.replica_number().map(Id).or_raise()
    }

    fn constant(&mut self, value: HostTensor) -> PyResult<Id> {
        Ok(Id(self.0.constant(value.to_tensor()?)))
    }

    fn scalar(&mut self, value: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> PyResult<Id> {
        let whole = if value.is_instance_of::<PyFloat>() { None } else { value.extract().ok() };
        let value = whole.map_or_else(|| value.extract().map(Scalar::Float), |whole| Ok(Scalar::Int(whole)))?;
        Ok(Id(self.0.constant(Tensor::scalar(dtype_from_torch(dtype)?, value))))
    }

    /// Adds the op called `name`. An operand that is optional may be `None`.
    fn op(&mut self, name: &str, operands: Vec<Option<Id>>, settings: &Bound<'_, PyDict>) -> PyResult<Vec<Id>> {
        let operands: Vec<_> = operands.into_iter().map(|operand| operand.map(|id| id.0)).collect();
        Ok(guarded(|| ops::apply(&mut self.0, name, &operands, settings))?.into_iter().map(Id).collect())
    }

    fn type_of<'py>(&self, py: Python<'py>, x: Id) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let ty = guarded(|| self.0.graph().ty(x.0).ok_or_else(|| error("a tensor's shape depends on the data")))?;
        Ok((dtype_to_torch(py, ty.dtype)?, PyTuple::new(py, ty.shape.iter())?))
    }

    /// The tensor's elements, if they depend on constants alone.
    fn value_of<'py>(&self, py: Python<'py>, x: Id) -> PyResult<Option<Bound<'py, PyAny>>> {
        let value = guarded(|| self.0.graph().constant_value(x.0).or_raise())?;
        value.map(|value| Ok(HostTensor::copy_of(py, &value)?.into_object())).transpose()
    }

    /// For each of `tensors`, whether any of `results` is it or is computed from it.
    fn reach(&self, tensors: Vec<Id>, results: Vec<Id>) -> PyResult<Vec<bool>> {
        guarded(|| {
            let graph = self.0.graph();
            let is_needed = graph.ancestors(results.iter().map(|id| id.0));
            Ok(tensors.iter().map(|id| is_needed[graph.producer(id.0).index()]).collect())
        })
    }

    fn pull_back(&mut self, seeds: Vec<(Id, Id)>, inputs: Vec<Id>) -> PyResult<Vec<Option<Id>>> {
        let seeds: Vec<_> = seeds.iter().map(|(tensor, seed)| (tensor.0, seed.0)).collect();
        let inputs: Vec<_> = inputs.iter().map(|id| id.0).collect();
        let gradients = guarded(|| self.0.pull_back(&seeds, &inputs).or_raise())?;
        Ok(gradients.into_iter().map(|gradient| gradient.map(Id)).collect())
    }

    /// Says which layer and which line of source the ops added from now on come from.
    fn set_origin(&mut self, label: Option<&str>, location: Option<(String, u32)>) {
        self.0.set_label(label);
        self.0.set_location(location.map(|(file, line)| Location::new(file, line)));
    }

    fn set_attribute(&mut self, attribute: &str, key: &str, value: &str) {
        self.0.set_attribute(attribute, key, value);
    }

    fn clear_attribute(&mut self, attribute: &str, key: &str) -> PyResult<()> {
        self.0.clear_attribute(attribute, key).or_raise()
    }

    fn set_formulas(&mut self, options: &crate::options::Options) {
        self.0.set_formulas(poptorch_compiler::formulas(&options.0));
    }

    fn serialise_matmul(&mut self, y: Id, mode: &str, factor: usize, keep_precision: bool) -> PyResult<()> {
        let mode = match mode {
            "input_channels" => poptorch_ir::SerialisationMode::InputChannels,
            "reducing_dim" => poptorch_ir::SerialisationMode::ReducingDim,
            "output_channels" => poptorch_ir::SerialisationMode::OutputChannels,
            _ => return Err(pyo3::exceptions::PyValueError::new_err(format!("there is no mode {mode:?}"))),
        };
        let mark = poptorch_ir::Serialisation::new(mode, factor);
        self.0.serialise_matmul(y.0, if keep_precision { mark.keep_precision() } else { mark }).or_raise()
    }

    fn set_available_memory(&mut self, y: Id, proportion: f64) -> PyResult<()> {
        self.0.set_available_memory(y.0, proportion).or_raise()
    }

    fn output(&mut self, name: &str, x: Id) -> PyResult<()> {
        self.0.output(name, x.0).or_raise()
    }

    fn set_loss(&mut self, x: Id) -> PyResult<()> {
        self.0.set_loss(x.0).or_raise()
    }

    fn update(&mut self, state: Id, value: Id) -> PyResult<()> {
        self.0.update(state.0, value.0).or_raise()
    }

    /// Hands over the graph, and starts an empty one.
    fn finish(&mut self) -> Graph {
        Graph(std::mem::replace(self, Self::new()).0.finish())
    }
}

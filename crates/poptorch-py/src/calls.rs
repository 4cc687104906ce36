//! The ops that hold other code: loops, conditionals, recorded gradients, host calls and custom ops.

mod beam_search;
mod host_function;
mod identities;
mod inspect;

use std::cell::RefCell;

use poptorch_ir::{AttributeValue, Custom, GraphError, Registry, TensorId};
use pyo3::prelude::*;

pub(crate) use self::host_function::{in_python, raised_in};
use crate::builder::{Builder, Id};
use crate::error::{OrRaise, error, guarded};

/// The domain of the custom ops that come with the package.
const DOMAIN: &str = "poptorch";

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(repeat, module)?)?;
    module.add_function(wrap_pyfunction!(if_else, module)?)?;
    module.add_function(wrap_pyfunction!(with_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(without_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(custom, module)?)?;
    host_function::register(module)?;
    inspect::register(module)
}

/// Gives `registry` the custom ops that come with the package, unless it has them.
fn add_own_ops(registry: &mut Registry) -> Result<(), GraphError> {
    if registry.op_versions().next().is_none() {
        registry.add_op(identities::Nop)?;
        registry.add_op(identities::Print)?;
        registry.add_op(beam_search::BeamSearch)?;
    }
    Ok(())
}

/// Runs `body`, a function from the carried tensors to their next values, `trips` times.
#[pyfunction]
fn repeat(builder: &Bound<'_, Builder>, trips: u64, initial: Vec<Id>, body: &Bound<'_, PyAny>) -> PyResult<Vec<Id>> {
    Nesting::run(builder, |g, nesting| {
        g.repeat(trips, &ids(&initial), |g, _, carried| nesting.tensors(g, body, carried))
    })
}

/// The results of one of two functions, each of which is given an empty list.
#[pyfunction]
fn if_else(
    builder: &Bound<'_, Builder>,
    condition: Id,
    then: &Bound<'_, PyAny>,
    otherwise: &Bound<'_, PyAny>,
) -> PyResult<Vec<Id>> {
    Nesting::run(builder, |g, nesting| {
        g.if_else(condition.0, |g| nesting.tensors(g, then, &[]), |g| nesting.tensors(g, otherwise, &[]))
    })
}

/// Copies of `values`, from whose gradients `backward` makes one, or `None`, for each of `inputs`.
#[pyfunction]
fn with_gradient(
    builder: &Bound<'_, Builder>,
    inputs: Vec<Id>,
    values: Vec<Id>,
    backward: &Bound<'_, PyAny>,
) -> PyResult<Vec<Id>> {
    Nesting::run(builder, |g, nesting| {
        g.with_gradient(&ids(&inputs), &ids(&values), |g, gradients| nesting.call(g, backward, gradients))
    })
}

/// Copies of `values`, for which a gradient for any of `inputs` is an error.
#[pyfunction]
fn without_gradient(builder: &mut Builder, inputs: Vec<Id>, values: Vec<Id>, reason: &str) -> PyResult<Vec<Id>> {
    guarded(|| builder.0.without_gradient(&ids(&inputs), &ids(&values), reason).map(wrapped).or_raise())
}

/// Applies the registered op of this domain, name and opset.
#[pyfunction]
fn custom(
    builder: &mut Builder,
    op: (String, String, u32),
    inputs: Vec<Id>,
    attributes: Vec<(String, Bound<'_, PyAny>)>,
) -> PyResult<Vec<Id>> {
    let mut op = Custom::new(op.0, op.1, op.2);
    for (name, value) in &attributes {
        op = op.attribute(name, attribute(name, value)?);
    }
    add_own_ops(builder.0.registry_mut()).or_raise()?;
    guarded(|| builder.0.custom(op, &ids(&inputs)).map(wrapped).or_raise())
}

fn attribute(name: &str, value: &Bound<'_, PyAny>) -> PyResult<AttributeValue> {
    (value.extract::<String>().map(|text| text.as_str().into()))
        .or_else(|_| value.extract::<i64>().map(Into::into))
        .or_else(|_| value.extract::<f64>().map(Into::into))
        .or_else(|_| value.extract::<Vec<i64>>().map(|list| list[..].into()))
        .or_else(|_| value.extract::<Vec<f64>>().map(|list| list[..].into()))
        .map_err(|_| error(format!("custom ops take no list of strings, as `{name}` is; join them into one")))
}

fn ids(tensors: &[Id]) -> Vec<TensorId> {
    tensors.iter().map(|id| id.0).collect()
}

fn wrapped(tensors: Vec<TensorId>) -> Vec<Id> {
    tensors.into_iter().map(Id).collect()
}

/// Hands the builder back to Python for as long as Python builds a body.
struct Nesting<'a, 'py> {
    builder: &'a Bound<'py, Builder>,
    raised: RefCell<Option<PyErr>>,
}

impl<'a, 'py> Nesting<'a, 'py> {
    fn run(
        builder: &'a Bound<'py, Builder>,
        add: impl FnOnce(&mut poptorch_ir::Builder, &Self) -> Result<Vec<TensorId>, GraphError>,
    ) -> PyResult<Vec<Id>> {
        let nesting = Self { builder, raised: RefCell::default() };
        let mut g = std::mem::take(&mut builder.try_borrow_mut()?.0);
        let outputs = guarded(|| {
            add(&mut g, &nesting).map_err(|problem| nesting.raised.take().unwrap_or_else(|| error(problem)))
        });
        builder.try_borrow_mut()?.0 = g;
        outputs.map(wrapped)
    }

    fn call(
        &self,
        g: &mut poptorch_ir::Builder,
        body: &Bound<'_, PyAny>,
        arguments: &[TensorId],
    ) -> Result<Vec<Option<TensorId>>, GraphError> {
        std::mem::swap(g, &mut self.builder.borrow_mut().0);
        let results =
            body.call1((wrapped(arguments.to_vec()),)).and_then(|results| results.extract::<Vec<Option<Id>>>());
        std::mem::swap(g, &mut self.builder.borrow_mut().0);
        match results {
            Ok(results) => Ok(results.into_iter().map(|result| result.map(|id| id.0)).collect()),
            Err(exception) => {
                // Any error makes the builder drop the body, and `run` raises the real one.
                self.raised.replace(Some(exception));
                Err(GraphError::ForeignTensor)
            }
        }
    }

    fn tensors(
        &self,
        g: &mut poptorch_ir::Builder,
        body: &Bound<'_, PyAny>,
        arguments: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        Ok(self.call(g, body, arguments)?.into_iter().flatten().collect())
    }
}

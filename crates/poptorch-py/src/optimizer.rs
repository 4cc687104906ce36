//! An optimizer's description.

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Optimizer>()
}

/// An update rule, with its parameter groups and their settings.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Optimizer(pub(crate) poptorch_compiler::Optimizer);

//! A session's options.

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Options>()
}

/// The options that the compiler knows.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Options(pub(crate) poptorch_compiler::Options);

//! `poptorch._core`, the native module of the Python package. It forwards to the other crates.
//!
//! It does not link against PyTorch, whose tensors it reads and writes through their Python attributes. The package's
//! own source is in `python/`, and `python/poptorch/_core.pyi` gives this module's types.
//!
//! ```python
//! import poptorch, torch
//!
//! model = poptorch.inferenceModel(torch.nn.Linear(4, 2))
//! print(model(torch.ones(3, 4)))
//! ```

mod builder;
mod calls;
mod collectives;
mod devices;
mod error;
mod fit;
mod host;
mod logging;
mod openmp;
mod ops;
mod optimizer;
mod options;
mod program;
mod session;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.py().import("torch")?;
    openmp::find_runtime();
    builder::register(module)?;
    calls::register(module)?;
    devices::register(module)?;
    fit::register(module)?;
    logging::register(module)?;
    optimizer::register(module)?;
    options::register(module)?;
    program::register(module)?;
    session::register(module)?;
    Ok(())
}

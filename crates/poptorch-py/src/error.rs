//! Rust's errors and panics as Python's exceptions.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use pyo3::prelude::*;

pyo3::import_exception!(poptorch.poptorch_core, Error);
pyo3::import_exception!(poptorch.poptorch_core, UnrecoverableError);

/// `poptorch.Error`, with the message of `problem`; or the exception of a host function, if that is its cause.
pub(crate) fn error(problem: impl Display) -> PyErr {
    let message = problem.to_string();
    crate::calls::raised_in(&message).unwrap_or_else(|| Error::new_err(message))
}

/// Turns the error of any of the crates into `poptorch.Error`.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: std::error::Error> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(error)
    }
}

/// Runs `work`. A panic becomes an exception that `except Exception` catches, which pyo3's own is not.
pub(crate) fn guarded<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let text = text.unwrap_or("no message");
        Err(UnrecoverableError::new_err(format!("poptorch has a bug; please report it: {text}")))
    })
}

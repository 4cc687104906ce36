//! The builder's ops by name. An op's settings are named as the builder's arguments are.

mod elementwise;
mod layers;
mod tensors;

use std::cell::Cell;

use poptorch_ir::{Builder, GraphError, TensorId};
use poptorch_tensor::DType;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{OrRaise, error};
use crate::host::dtype_from_torch;

/// An op's outputs, or `None` from a family that does not have it.
type Applied = PyResult<Option<Vec<TensorId>>>;

pub(crate) fn apply(
    g: &mut Builder,
    name: &str,
    operands: &[Option<TensorId>],
    settings: &Bound<'_, PyDict>,
) -> PyResult<Vec<TensorId>> {
    let call = Call { name, operands, settings, read: Cell::new(0) };
    for family in [elementwise::apply, tensors::apply, layers::apply] {
        if let Some(outputs) = family(g, &call)? {
            let is_all_read = call.read.get() >= settings.len();
            return if is_all_read { Ok(outputs) } else { Err(call.misuse(&format!("not all of {settings}"))) };
        }
    }
    Err(error(format!("there is no op called `{name}`")))
}

/// One use of an op.
struct Call<'a, 'py> {
    name: &'a str,
    operands: &'a [Option<TensorId>],
    settings: &'a Bound<'py, PyDict>,
    /// How many settings have been read, so that none is ignored.
    read: Cell<usize>,
}

impl<'py> Call<'_, 'py> {
    fn operand(&self, at: usize) -> PyResult<TensorId> {
        self.optional(at).ok_or_else(|| self.misuse(&format!("an operand at position {at}")))
    }

    fn optional(&self, at: usize) -> Option<TensorId> {
        self.operands.get(at).copied().flatten()
    }

    /// The operands from position `first` on.
    fn rest(&self, first: usize) -> PyResult<Vec<TensorId>> {
        (first..self.operands.len()).map(|at| self.operand(at)).collect()
    }

    fn array<const N: usize>(&self, first: usize) -> PyResult<[TensorId; N]> {
        let operands = (first..first + N).map(|at| self.operand(at)).collect::<PyResult<Vec<_>>>()?;
        Ok(std::array::from_fn(|at| operands[at]))
    }

    /// A setting that may be absent or `None`.
    fn maybe<T: FromPyObjectOwned<'py>>(&self, key: &str) -> PyResult<Option<T>> {
        let Some(value) = self.settings.get_item(key)? else { return Ok(None) };
        self.read.set(self.read.get() + 1);
        if value.is_none() { Ok(None) } else { value.extract().map(Some).map_err(Into::into) }
    }

    fn get<T: FromPyObjectOwned<'py>>(&self, key: &str) -> PyResult<T> {
        self.maybe(key)?.ok_or_else(|| self.misuse(&format!("the setting `{key}`")))
    }

    fn flag(&self, key: &str) -> PyResult<bool> {
        Ok(self.maybe(key)?.unwrap_or(false))
    }

    fn ints(&self, key: &str) -> PyResult<Vec<i64>> {
        self.get(key)
    }

    fn sizes(&self, key: &str) -> PyResult<Vec<usize>> {
        self.get(key)
    }

    fn dtype(&self) -> PyResult<DType> {
        dtype_from_torch(&self.get::<Bound<'py, PyAny>>("dtype")?)
    }

    /// The one of `choices` that the setting `key` names.
    fn choice<T: Clone>(&self, key: &str, choices: &[(&str, T)]) -> PyResult<T> {
        let word: String = self.get(key)?;
        let found = choices.iter().find(|(known, _)| *known == word);
        found.map(|(_, choice)| choice.clone()).ok_or_else(|| self.misuse(&format!("another `{key}` than `{word}`")))
    }

    fn misuse(&self, wanted: &str) -> PyErr {
        error(format!("poptorch has a bug; please report it: the op `{}` takes {wanted}", self.name))
    }
}

fn one(output: Result<TensorId, GraphError>) -> Applied {
    Ok(Some(vec![output.or_raise()?]))
}

fn many(outputs: Result<impl Into<Vec<TensorId>>, GraphError>) -> Applied {
    Ok(Some(outputs.or_raise()?.into()))
}

//! A session's options.

use poptorch_device::DeviceManager;
use poptorch_options::Key;
use pyo3::prelude::*;

use crate::error::OrRaise;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Options>()?;
    module.add_function(wrap_pyfunction!(option_key, module)?)
}

/// The options that the compiler knows. Values cross as the text that its table parses and prints.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Options(pub(crate) poptorch_compiler::Options);

#[pymethods]
impl Options {
    #[new]
    fn new() -> Self {
        Self(poptorch_compiler::Options::default())
    }

    fn set(&mut self, key: &str, value: &str) -> PyResult<()> {
        self.0.set(key, value).or_raise()
    }

    fn insert_item(&mut self, key: &str, item: &str) -> PyResult<()> {
        self.0.insert_item(key, item).or_raise()
    }

    fn insert_entry(&mut self, key: &str, name: &str, value: &str) -> PyResult<()> {
        self.0.insert_entry(key, name, value).or_raise()
    }

    fn get(&self, key: &str) -> PyResult<String> {
        self.0.get(key).or_raise()
    }

    fn is_set(&self, key: &str) -> PyResult<bool> {
        self.0.is_set(key).or_raise()
    }

    fn to_toml(&self) -> String {
        self.0.to_toml()
    }

    /// Refuses options that contradict each other or cannot be honoured.
    fn check(&self) -> PyResult<()> {
        self.0.check().or_raise()
    }

    /// The name of the kind of device that these options and the environment choose.
    fn device(&self) -> PyResult<&'static str> {
        Ok(DeviceManager::global().kind_for(&self.0).or_raise()?.name())
    }
}

/// The table's own name for the option `name`, which may be an alias, or `None` if there is no such option.
#[pyfunction]
fn option_key(name: &str) -> Option<&'static str> {
    Key::find(name).ok().map(Key::name)
}

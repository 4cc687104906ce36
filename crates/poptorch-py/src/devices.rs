//! The IPUs that could be acquired.

use poptorch_device::{DeviceManager, Request};
use pyo3::prelude::*;

use crate::error::OrRaise;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(ipu_versions, module)?)
}

/// The version, such as `ipu2`, of each device that has exactly so many `ipus`, free or not.
#[pyfunction]
fn ipu_versions(ipus: usize) -> PyResult<Vec<&'static str>> {
    let devices = DeviceManager::global().enumerate(&Request::ipus(ipus)).or_raise()?;
    Ok(devices.iter().filter_map(|device| Some(device.description().ipu_target()?.version.name())).collect())
}

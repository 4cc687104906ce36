//! The search for options under which a model fits.

use std::ops::ControlFlow;
use std::time::Duration;

use poptorch_compiler::{Compiler, Mode};
use poptorch_fit::{Fit, FitError, Progress, Step};
use pyo3::prelude::*;

use crate::builder::Graph;
use crate::error::{OrRaise, error, guarded};
use crate::host::HostTensor;
use crate::optimizer::Optimizer;
use crate::options::Options;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(fit, module)?)
}

/// The plan's options as TOML, the rows of its micro-batch, its seconds on IPUs or bytes on the CPU, and its text.
type Outcome = (String, usize, Option<f64>, Option<u64>, String);

/// Searches on IPUs for at most `seconds`, or on the CPU if there is a `max_memory`. It raises if nothing fits.
///
/// `capture(rows, is_evaluated)` gives a micro-batch's graph and tensors like its inputs; for `None`, as the options cut the call.
#[pyfunction]
fn fit(
    py: Python<'_>,
    capture: Py<PyAny>,
    options: &Options,
    optimizer: Option<&Optimizer>,
    max_memory: Option<u64>,
    seconds: f64,
    show: Py<PyAny>,
) -> PyResult<Outcome> {
    let step = |rows: Option<usize>, is_evaluated: bool| {
        Python::attach(|py| {
            let found = capture.bind(py).call1((rows, is_evaluated))?;
            let (mut graph, inputs): (PyRefMut<'_, Graph>, Vec<HostTensor<'_>>) = found.extract()?;
            let graph = std::mem::take(&mut graph.0);
            let types = graph.inputs().zip(&inputs).map(|((_, it), given)| Ok((it.name.clone(), given.buffer()?.ty())));
            let types = types.collect::<PyResult<Vec<_>>>()?;
            PyResult::Ok(match optimizer {
                Some(it) => Step::new(Compiler::new(graph).optimizer(it.0.clone()), Mode::TrainingWithOutputs, types),
                None => Step::new(Compiler::new(graph), Mode::InferenceWithUpdates, types),
            })
        })
    };
    let time_limit = Duration::try_from_secs_f64(seconds).map_err(|_| error("`seconds` must be 0 or more"))?;
    let search = || {
        let mut raised = None;
        let watch = |Progress { tried, best, .. }: Progress| {
            let line = format!("{tried} plans {best}");
            raised = Python::attach(|py| py.check_signals().and_then(|()| show.call1(py, (line,)))).err();
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let fit =
            Fit::new(step(None, false)?).options(options.0.clone()).other_sizes(|rows| Ok(step(Some(rows), false)?));
        let fit = fit.checked_on(|rows| Ok(step(Some(rows), true)?));
        if let Some(bytes) = max_memory {
            let plan = fit.within(bytes).or_raise()?;
            let text = format!("{plan}, needs {} bytes; the plain run needs {}", plan.peak_bytes, plan.plain_bytes);
            return match plan.fits {
                true => Ok((plan.options.to_toml(), plan.rows, None, Some(plan.peak_bytes), text)),
                false => Err(error(format!("nothing fits in {bytes} bytes: the smallest plan, {text}; allow more"))),
            };
        }
        let found = match fit.time_limit(time_limit).watched_by(watch).on_ipus() {
            Err(stopped @ FitError::Stopped) => return Err(raised.unwrap_or_else(|| error(stopped))),
            found => found.or_raise()?,
        };
        let best = found.best();
        match found.refusal() {
            None => Ok((best.options().to_toml(), best.rows(), Some(best.seconds()), None, found.to_string())),
            Some(refusal) => Err(error(format!("{refusal}\n\n{found}"))),
        }
    };
    py.detach(|| guarded(search))
}

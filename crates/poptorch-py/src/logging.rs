//! The crates' warnings and traces.
//!
//! They go straight to their destination. Python's `logging` would need the GIL, and a thread that waits for it while
//! it holds a session's lock could wait for ever.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use pyo3::prelude::*;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{FmtSpan, Writer};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use crate::error::{OrRaise, error};

static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(start_logging, module)?)?;
    module.add_function(wrap_pyfunction!(set_log_level, module)?)
}

/// Logs to `stderr`, to `stdout`, or to the end of the file `destination`. Only the first call in a process counts.
#[pyfunction]
fn start_logging(destination: PathBuf) -> PyResult<()> {
    let writer = match destination.to_str() {
        Some("stderr") => BoxMakeWriter::new(io::stderr),
        Some("stdout") => BoxMakeWriter::new(io::stdout),
        _ => BoxMakeWriter::new(Arc::new(File::options().create(true).append(true).open(&destination)?)),
    };
    let (level, handle) = reload::Layer::new(LevelFilter::WARN);
    // A span's closing line gives its time.
    let lines = tracing_subscriber::fmt::layer().with_span_events(FmtSpan::CLOSE).log_internal_errors(false);
    let subscriber = Registry::default().with(level).with(lines.with_writer(writer).event_format(Line));
    if LEVEL.set(handle).is_ok() {
        tracing::subscriber::set_global_default(subscriber).or_raise()?;
    }
    Ok(())
}

/// `level` is one of off, error, warn, info, debug and trace.
#[pyfunction]
fn set_log_level(level: &str) -> PyResult<()> {
    let level: LevelFilter = level.parse().or_raise()?;
    LEVEL.get().ok_or_else(|| error("logging has not been started"))?.reload(level).or_raise()
}

/// A line in the form of the package's own, with the innermost span.
struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level = *event.metadata().level();
        let name = if level == Level::WARN { "warning".into() } else { level.as_str().to_lowercase() };
        write!(writer, "[poptorch::rust] [{name}] ")?;
        if let Some(span) = context.parent_span() {
            write!(writer, "{}: ", span.name())?;
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

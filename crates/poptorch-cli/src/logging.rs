//! Warnings and traces, on standard error.

use std::{env, fmt, io};

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{FmtSpan, Writer};
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::args::wrong_call;

const VARIABLE: &str = "POPTORCH_LOG_LEVEL";

/// Shows the level that the environment asks for, or else warnings, and in any case `at_least`.
pub(crate) fn start(at_least: Option<Level>) -> Result<()> {
    let level = level_from_environment()?.max(at_least.into());
    let subscriber = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level).log_internal_errors(false);
    match level > LevelFilter::WARN {
        // A span's closing line gives its time.
        true => subscriber.with_span_events(FmtSpan::CLOSE).with_timer(uptime()).with_target(false).init(),
        false => subscriber.event_format(Plain).init(),
    }
    Ok(())
}

fn level_from_environment() -> Result<LevelFilter> {
    let text = env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().to_lowercase();
    match text.as_str() {
        "" | "warning" => Ok(LevelFilter::WARN),
        // PopTorch's spellings.
        "err" => Ok(LevelFilter::ERROR),
        "trace_all" => Ok(LevelFilter::TRACE),
        _ => text.parse().map_err(|_| {
            wrong_call(format!("{VARIABLE} cannot be `{text}`; choose off, error, warn, info, debug or trace"))
        }),
    }
}

/// Warnings in the same form as the command's errors.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        writer.write_str(if *event.metadata().level() == Level::ERROR { "error: " } else { "warning: " })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

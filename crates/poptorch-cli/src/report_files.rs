//! The files of `--html`, `--trace` and `--dot`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use poptorch_compiler::{Mode, Session};
use poptorch_data::write_atomically;
use poptorch_report::{Page, Trace};

use crate::args::ModelArgs;
use crate::destinations;

#[derive(Args)]
#[command(next_help_heading = "Reporting")]
pub(crate) struct ReportFiles {
    /// Write the report as one page that works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the timeline as a Chrome trace, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the model's graph for Graphviz
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
}

impl ReportFiles {
    /// Checks that each can be written, and would destroy neither the model, its `data` nor another of them.
    pub(crate) fn check(&self, model: &ModelArgs, data: &[&Path]) -> Result<()> {
        let mut taken: Vec<_> = model.files().collect();
        taken.extend(data);
        for (flag, path) in [("--html", &self.html), ("--trace", &self.trace), ("--dot", &self.dot)] {
            if let Some(path) = path {
                destinations::check(flag, path, taken.iter().copied())?;
                taken.push(path);
            }
        }
        Ok(())
    }

    /// Whether any needs the time of each op.
    pub(crate) fn shows_times(&self) -> bool {
        self.html.is_some() || self.trace.is_some()
    }

    pub(crate) fn save_page(&self, page: impl FnOnce() -> Result<Page>) -> Result<()> {
        self.html.as_ref().map_or(Ok(()), |path| Ok(page()?.save(path)?))
    }

    pub(crate) fn save_trace(&self, trace: impl FnOnce() -> Trace) -> Result<()> {
        self.trace.as_ref().map_or(Ok(()), |path| Ok(trace().save(path)?))
    }

    pub(crate) fn save_graph(&self, session: &Session, mode: Mode) -> Result<()> {
        let Some(path) = &self.dot else { return Ok(()) };
        let dot = session.graph(mode)?.dot().with_labels();
        Ok(write_atomically(path, |file| write!(file, "{dot}"))?)
    }
}

/// What a page calls the model in this file.
pub(crate) fn title(model: &Path) -> String {
    model.file_name().unwrap_or(model.as_os_str()).to_string_lossy().into_owned()
}

//! The file of `--log`.
//!
//! Its lines go to a new file beside it, where they can be watched, and replace it only when the run has succeeded.
//! So a run that fails or is killed leaves both its own losses and the earlier log.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use poptorch_data::write_atomically;
use serde_json::json;

use crate::destinations::is_stream;

pub(crate) struct LossLog {
    path: PathBuf,
    /// The file being written, unless `path` is a stream.
    partial: Option<PathBuf>,
    file: File,
}

impl LossLog {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let opened = match is_stream(path) {
            true => File::options().append(true).open(path).map(|file| (None, file)),
            false => create_beside(path).map(|(partial, file)| (Some(partial), file)),
        };
        let (partial, file) = opened.with_context(|| format!("cannot write `{}`", path.display()))?;
        Ok(Self { path: path.into(), partial, file })
    }

    pub(crate) fn record(&mut self, step: u64, loss: f64) -> Result<()> {
        match self.file.write_all(format!("{{\"step\": {step}, \"loss\": {}}}\n", json!(loss)).as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.with_context(|| format!("cannot write `{}`", self.path.display())),
        }
    }

    /// Puts the log in its place.
    pub(crate) fn finish(mut self) -> Result<()> {
        if let Some(partial) = &self.partial {
            write_atomically(&self.path, |file| io::copy(&mut File::open(partial)?, file).map(drop))?;
        }
        self.discard();
        Ok(())
    }

    fn discard(&mut self) {
        // A file that cannot be removed is only clutter.
        let _ = self.partial.take().map(fs::remove_file);
    }
}

impl Drop for LossLog {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|written| written.len() == 0) {
            self.discard();
        }
        if let Some(partial) = &self.partial {
            tracing::warn!("the run did not finish; its losses so far are in `{}`", partial.display());
        }
    }
}

/// Creates `PATH.partial`, or `PATH.partial2` and so on if that is taken.
fn create_beside(path: &Path) -> io::Result<(PathBuf, File)> {
    let mut attempt = 1;
    loop {
        let mut name = path.as_os_str().to_owned();
        name.push(if attempt == 1 { ".partial".into() } else { format!(".partial{attempt}") });
        match File::create_new(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            created => return created.map(|file| (name.into(), file)),
        }
    }
}

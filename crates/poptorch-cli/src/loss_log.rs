//! The file of `--log`.
//!
//! Its lines go to a new file beside it, where they can be watched, and replace it only when the run has succeeded.
//! So a run that fails or is killed leaves both its own losses and the earlier log. A run that resumes takes over
//! the lines up to its checkpoint from whichever has them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use poptorch_data::write_atomically;
use poptorch_train::Step;
use serde_json::json;

use crate::destinations::is_stream;

/// How many unfinished logs a run that resumes looks through.
const MOST_PARTIALS: usize = 100;

pub(crate) struct LossLog {
    path: PathBuf,
    /// The file being written, unless `path` is a stream.
    partial: Option<PathBuf>,
    file: File,
}

impl LossLog {
    /// The log of a run that starts afresh, or has `resumed` after a step.
    pub(crate) fn create(path: &Path, resumed: Option<Step>) -> Result<Self> {
        let opened = match is_stream(path) {
            true => File::options().append(true).open(path).map(|file| (None, file)),
            false => create_beside(path).map(|(partial, file)| (Some(partial), file)),
        };
        let (partial, file) = opened.with_context(|| format!("cannot write `{}`", path.display()))?;
        let mut log = Self { path: path.into(), partial, file };
        if let Some(step) = resumed.filter(|_| log.partial.is_some()) {
            log.take_over(step).with_context(|| format!("cannot write `{}`", path.display()))?;
        }
        Ok(log)
    }

    /// Copies an earlier log's lines up to that of `last`. The loss tells the right run's log from another's.
    fn take_over(&mut self, last: Step) -> io::Result<()> {
        let partials = (1..=MOST_PARTIALS).rev().map(|attempt| partial_path(&self.path, attempt));
        let mut earlier = partials.chain([self.path.clone()]).filter(|path| path.is_file());
        let wanted = line(last.number, last.loss);
        let Some((path, length)) = earlier.find_map(|path| length_through(&path, &wanted).map(|length| (path, length)))
        else {
            return Ok(());
        };
        io::copy(&mut File::open(&path)?.take(length), &mut self.file)?;
        if path == self.path { Ok(()) } else { fs::remove_file(path) }
    }

    pub(crate) fn record(&mut self, step: u64, loss: f64) -> Result<()> {
        match self.file.write_all(line(step, loss).as_bytes()) {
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

fn line(step: u64, loss: f64) -> String {
    format!("{{\"step\": {step}, \"loss\": {}}}\n", json!(loss))
}

/// The bytes of the file at `path` up to the end of the line `wanted`, if it has that.
fn length_through(path: &Path, wanted: &str) -> Option<u64> {
    let (mut file, mut line, mut length) = (BufReader::new(File::open(path).ok()?), String::new(), 0);
    while line != wanted {
        line.clear();
        length += file.read_line(&mut line).ok().filter(|&read| read > 0)? as u64;
    }
    Some(length)
}

/// Creates `PATH.partial`, or `PATH.partial2` and so on if that is taken.
fn create_beside(path: &Path) -> io::Result<(PathBuf, File)> {
    let mut attempt = 1;
    loop {
        let name = partial_path(path, attempt);
        match File::create_new(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            created => return created.map(|file| (name, file)),
        }
    }
}

fn partial_path(path: &Path, attempt: usize) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(if attempt == 1 { ".partial".into() } else { format!(".partial{attempt}") });
    name.into()
}

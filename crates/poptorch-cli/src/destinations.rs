//! Checking where results will go, before the work starts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use poptorch_data::check_writable;

use crate::args::wrong_call;

/// Checks that `path`, given to `flag`, can be written, and that doing so would destroy none of `others`.
pub(crate) fn check<'a>(flag: &str, path: &Path, others: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    check_writable(path)?;
    let Some(target) = identity(path) else { return Ok(()) };
    match others.into_iter().find(|other| identity(other).as_ref() == Some(&target)) {
        Some(other) => Err(wrong_call(format!(
            "{flag} would overwrite `{}`, which this command also uses; choose another path",
            other.display()
        ))),
        None => Ok(()),
    }
}

/// Whether `path` is something like a pipe or a terminal, which writing does not replace.
pub(crate) fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// One spelling for all the paths of a file, which need not exist yet.
fn identity(path: &Path) -> Option<PathBuf> {
    let in_folder = || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).filter(|_| !is_stream(path))
}

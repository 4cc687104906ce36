//! The bytes of an executable.

use std::fs;
use std::path::Path;

use poptorch_data::{Container, ContainerProblem};

use super::ExecutableError;

const FORMAT: Container = Container::new(*b"POPTEXE\0", 1);

/// Writes the file whole or not at all.
pub(super) fn write(path: &Path, parts: &[&[u8]]) -> Result<(), ExecutableError> {
    FORMAT.write(path, parts).map_err(|error| ExecutableError::Write { path: path.into(), problem: error.to_string() })
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, ExecutableError> {
    fs::read(path).map_err(|error| ExecutableError::Read { path: path.into(), problem: error.to_string() })
}

/// The parts of the `bytes` that were read from `path`.
pub(super) fn split<'a>(path: &Path, bytes: &'a [u8]) -> Result<Vec<&'a [u8]>, ExecutableError> {
    FORMAT.split(bytes).map_err(|problem| match problem {
        ContainerProblem::Foreign => ExecutableError::NotAnExecutable { path: path.into() },
        ContainerProblem::Version { found, known } => {
            ExecutableError::FormatVersion { path: path.into(), found, known }
        }
        _ => ExecutableError::Corrupt { path: path.into(), problem: problem.to_string() },
    })
}

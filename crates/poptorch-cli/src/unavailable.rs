//! Spellings that are reserved for features still to come, so that they are not reported as typing mistakes.

use clap::error::{ContextKind, ErrorKind};
use clap::{Error, Parser};

use crate::args::Cli;

const COMMANDS: &[&str] = &["fit"];

/// The command line. Exits after printing help, or with status 2 after a wrong call.
pub(crate) fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| match explain(&error) {
        Some(message) => Error::raw(error.kind(), message + "\n").exit(),
        None => error.exit(),
    })
}

fn explain(error: &Error) -> Option<String> {
    let context = |kind| error.get(kind).map(ToString::to_string);
    match error.kind() {
        ErrorKind::InvalidSubcommand => {
            let command = context(ContextKind::InvalidSubcommand).filter(|name| COMMANDS.contains(&name.as_str()))?;
            Some(format!("`poptorch {command}` is not yet available; `poptorch --help` lists the commands"))
        }
        _ => None,
    }
}

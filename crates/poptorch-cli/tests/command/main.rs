//! The `poptorch` command, run as a user would run it.

mod bad_input;
mod folder;
mod options;
mod purposes;
mod results;

//! The `poptorch` command, run as a user would run it.

mod bad_input;
mod checkpoints;
mod devices;
mod fit;
mod folder;
mod ipus;
mod options;
mod profile;
mod purposes;
mod replicas;
mod results;

//! An open model of the IPU: what a tile program costs in memory and cycles, and a simulator that runs it.
//!
//! This crate knows nothing of graphs.
#![forbid(unsafe_code)]

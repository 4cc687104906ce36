//! Sessions on the CPU, from a graph to its results.

mod awkward_graphs;
mod convolutions;
mod determinism;
mod docs;
mod mistakes;
mod programs;
mod random_graphs;
mod segments;

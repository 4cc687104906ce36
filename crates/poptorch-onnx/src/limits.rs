//! How large a model's structure may be. Each limit is far above any real model's.

use std::cell::Cell;

use crate::error::{ModelProblem, Result};
use crate::proto::ModelProto;

/// In all graphs, and with functions inlined.
pub(crate) const MOST_NODES: usize = 1_000_000;
/// Two bytes of a file can stand for a message that takes hundreds in memory.
const MOST_STRUCTURE_BYTES: usize = 1 << 30;

thread_local! {
    /// What the messages of the file that is being decoded take. prost has no way to hand a decoder any state.
    static TAKEN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `decode`, during which [`take`] counts.
pub(crate) fn counting<T>(decode: impl FnOnce() -> T) -> Result<T> {
    TAKEN.set(Some(0));
    let decoded = decode();
    match TAKEN.take() {
        Some(..=MOST_STRUCTURE_BYTES) => Ok(decoded),
        _ => Err(ModelProblem::Limit { what: "bytes of structure, not counting tensors", most: MOST_STRUCTURE_BYTES }),
    }
}

/// Notes so many `bytes`, and returns whether decoding may go on.
pub(crate) fn take(bytes: usize) -> bool {
    let taken = TAKEN.get().map(|taken| taken.saturating_add(bytes));
    TAKEN.set(taken);
    taken.is_none_or(|taken| taken <= MOST_STRUCTURE_BYTES)
}

pub(crate) fn check_nodes(model: &mut ModelProto) -> Result<()> {
    let mut count = 0;
    model.main_mut().visit_graphs(&mut |graph| count += graph.node.len());
    if count > MOST_NODES { Err(ModelProblem::Limit { what: "nodes", most: MOST_NODES }) } else { Ok(()) }
}

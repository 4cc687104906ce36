use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use indexmap::IndexMap;

/// A moment in the transfer of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transfer {
    /// A micro-batch is about to start, and asks for its chunk of an input.
    InputRequested,
    /// The chunk is where the program reads it.
    InputComplete,
    /// The last micro-batch that goes into a chunk of an output has been computed.
    OutputRequested,
    /// The chunk is in the caller's buffer.
    OutputComplete,
}

/// When each chunk of a step's inputs and outputs was transferred, by the monotonic clock, in nanoseconds.
///
/// Lend one to [`StepIo::timed`](crate::StepIo::timed). A step that is not given one never reads the clock.
#[derive(Debug, Default)]
pub struct Timestamps {
    lists: Mutex<[IndexMap<String, Vec<Instant>>; 4]>,
}

impl Timestamps {
    /// Empty lists.
    pub fn new() -> Self {
        Self::default()
    }

    /// The times of `transfer` for the tensor `name`, one for each request, in order. None if it was not streamed.
    pub fn get(&self, transfer: Transfer, name: &str) -> Vec<Instant> {
        self.lock()[transfer as usize].get(name).cloned().unwrap_or_default()
    }

    /// Notes that `transfer` happens now for the tensor `name`.
    pub fn record(&self, transfer: Transfer, name: &str) {
        let (now, lists) = (Instant::now(), &mut self.lock()[transfer as usize]);
        match lists.get_mut(name) {
            Some(list) => list.push(now),
            None => _ = lists.insert(name.into(), vec![now]),
        }
    }

    /// Empties every list, but keeps its memory.
    pub fn clear(&self) {
        self.lock().iter_mut().flat_map(IndexMap::values_mut).for_each(Vec::clear);
    }

    fn lock(&self) -> MutexGuard<'_, [IndexMap<String, Vec<Instant>>; 4]> {
        self.lists.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

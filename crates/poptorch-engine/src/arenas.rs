//! The large arenas of an engine, which its executables take turns with.
//!
//! An arena holds nothing between steps, so programs for many shapes need no more memory than the largest of them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::EngineError;
use crate::pages::Pages;

/// A smaller arena stays with its executable, as a tiny step would feel the lock.
pub(crate) const SHARED_FROM: usize = 1 << 20;

/// One for each step that has ever run at the same time as the others.
#[derive(Debug)]
pub(crate) struct Arenas(Mutex<Vec<Pages>>);

impl Arenas {
    pub(crate) fn new() -> Self {
        // A step, its update and the bodies of its loops give theirs back without allocating.
        Self(Mutex::new(Vec::with_capacity(8)))
    }

    /// The smallest that has so many `bytes`, or else a new one in place of the largest.
    pub(crate) fn take(&self, bytes: usize) -> Result<Pages, EngineError> {
        let mut idle = self.idle();
        let at = idle.partition_point(|pages| pages.len() < bytes);
        if at < idle.len() {
            return Ok(idle.remove(at));
        }
        let outgrown = idle.pop();
        drop((idle, outgrown));
        Pages::new(bytes)
    }

    pub(crate) fn give_back(&self, pages: Pages) {
        let mut idle = self.idle();
        let at = idle.partition_point(|other| other.len() < pages.len());
        idle.insert(at, pages);
    }

    /// Smallest first.
    fn idle(&self) -> MutexGuard<'_, Vec<Pages>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_steps_that_run_together_get_an_arena_each() {
        let (arenas, megabytes) = (Arenas::new(), |count: usize| count << 20);
        let sizes = || arenas.idle().iter().map(|pages| pages.len() >> 20).collect::<Vec<_>>();
        [2, 6, 4].into_iter().for_each(|size| arenas.give_back(arenas.take(megabytes(size)).unwrap()));
        assert_eq!(sizes(), [6]);
        let together = [5, 2].map(|size| arenas.take(megabytes(size)).unwrap());
        together.into_iter().for_each(|pages| arenas.give_back(pages));
        assert_eq!(sizes(), [2, 6]);
        assert_eq!(arenas.take(megabytes(1)).unwrap().len(), megabytes(2));
    }
}

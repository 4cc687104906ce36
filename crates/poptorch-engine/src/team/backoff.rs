use std::{hint, thread};

/// How much longer a waiting thread spins before it offers its core to others.
#[derive(Clone, Copy)]
pub(super) struct Backoff {
    spins: u32,
}

impl Backoff {
    /// Some tens of microseconds; but hardly any if the thread that is waited for may need this very core.
    pub(super) fn new(threads: usize) -> Self {
        let has_own_core = thread::available_parallelism().is_ok_and(|cores| threads <= cores.get());
        Self { spins: if has_own_core { 2048 } else { 16 } }
    }

    /// Spins once, unless it is time to yield.
    pub(super) fn spin(&mut self) -> bool {
        let Some(spins) = self.spins.checked_sub(1) else { return false };
        self.spins = spins;
        hint::spin_loop();
        true
    }
}

//! Persistent workers that help one caller at a time through the blocks of each compute set.
//!
//! A set ends when its blocks are done, whoever did them. Nobody waits for a worker that holds no block, so one that is
//! asleep or has lost its core costs only its help.

mod backoff;
mod board;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

use self::backoff::Backoff;
use self::board::Board;
use crate::float_mode::FloatMode;

/// How long a worker stays awake after a step. Waking takes tens of microseconds, and the next step is seldom far off.
const LINGER: Duration = Duration::from_micros(200);

/// Blocks that can run on any thread.
pub(crate) trait Work: Sync {
    /// Runs one block. No two calls that overlap in time have the same `thread`, which is below the team's count.
    fn run(&self, set: usize, block: usize, thread: usize);
}

/// The workers. The caller is thread 0.
pub(crate) struct Team {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    board: Board,
    backoff: Backoff,
    is_hired: AtomicBool,
    is_disbanded: AtomicBool,
    started: AtomicUsize,
    is_asleep: Box<[AtomicBool]>,
}

impl Team {
    pub(crate) fn new(threads: usize) -> io::Result<Self> {
        let shared = Shared {
            board: Board::new(threads),
            backoff: Backoff::new(threads),
            is_hired: AtomicBool::new(false),
            is_disbanded: AtomicBool::new(false),
            started: AtomicUsize::new(0),
            is_asleep: (0..threads).map(|_| AtomicBool::new(false)).collect(),
        };
        let mut team = Self { shared: Arc::new(shared), workers: Vec::new() };
        for thread in 1..threads {
            let shared = Arc::clone(&team.shared);
            team.workers
                .push(thread::Builder::new().name(format!("poptorch-{thread}")).spawn(move || shared.serve(thread))?);
        }
        // A thread allocates as it starts, which must not happen during a step.
        while team.shared.started.load(Acquire) < team.workers.len() {
            thread::yield_now();
        }
        Ok(team)
    }

    pub(crate) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Wakes the workers for a step, unless there are none or another caller has them.
    pub(crate) fn hire(&self) -> Option<Hire<'_>> {
        if self.workers.is_empty() || self.shared.is_hired.swap(true, SeqCst) {
            return None;
        }
        for (worker, is_asleep) in self.workers.iter().zip(&self.shared.is_asleep[1..]) {
            if is_asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }
        Some(Hire { shared: &self.shared })
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.is_disbanded.store(true, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        // Workers catch every panic, so there is none to pass on.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

/// The sole use of a team, for one step.
pub(crate) struct Hire<'a> {
    shared: &'a Shared,
}

impl Hire<'_> {
    /// Runs each block of `set` once. If one panics, so does this, but only when no thread is using `work` any more.
    pub(crate) fn share(&mut self, work: &dyn Work, set: usize, blocks: usize) {
        // SAFETY: there is one `Hire` at a time, and it is borrowed mutably.
        unsafe { self.shared.board.lead(work, set, blocks, self.shared.backoff) };
    }
}

impl Drop for Hire<'_> {
    fn drop(&mut self) {
        self.shared.is_hired.store(false, Release);
    }
}

impl Shared {
    /// A worker's life.
    fn serve(&self, thread: usize) {
        let _mode = FloatMode::enter();
        self.started.fetch_add(1, Release);
        let (mut seen, mut backoff, mut idle_since) = (0, self.backoff, None);
        loop {
            if self.board.help(thread, &mut seen) {
                (backoff, idle_since) = (self.backoff, None);
            } else if backoff.spin() {
                continue;
            } else if self.is_disbanded.load(SeqCst) {
                return;
            } else if self.is_hired.load(SeqCst) || idle_since.get_or_insert_with(Instant::now).elapsed() < LINGER {
                thread::yield_now();
            } else {
                self.sleep(thread);
                (backoff, idle_since) = (self.backoff, None);
            }
        }
    }

    fn sleep(&self, thread: usize) {
        // `hire` sets its flag and then reads this one, so at least one side sees the other.
        self.is_asleep[thread].store(true, SeqCst);
        if !self.is_hired.load(SeqCst) {
            thread::park();
        }
        self.is_asleep[thread].store(false, SeqCst);
    }
}

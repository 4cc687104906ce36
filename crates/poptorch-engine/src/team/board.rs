//! How the blocks of a compute set are handed out.
//!
//! Every block that was ever posted has a ticket: a number that only grows, and is too wide to wrap. So no counter is
//! reset between sets, and a worker that acts on old news finds all of that set's tickets taken. Each thread has a
//! contiguous share of a set's tickets, which keeps the same data in the same core's cache from set to set, and takes
//! from the others' shares when its own is gone.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::{mem, thread};

use crossbeam_utils::CachePadded;

use super::Work;
use super::backoff::Backoff;

pub(super) struct Board {
    notice: CachePadded<Notice>,
    /// For each share, one more than the last ticket that was taken from it.
    cursors: Box<[CachePadded<AtomicU64>]>,
    /// The blocks that workers have ever finished. The leader counts its own apart, to leave this line to them.
    finished: CachePadded<AtomicU64>,
    has_panicked: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The latest set. It is one cache line, which is all that a worker must fetch to start.
struct Notice {
    first: AtomicU64,
    end: AtomicU64,
    /// Read only by the holder of an unfinished ticket, and written only when there is none.
    job: UnsafeCell<Option<Job>>,
}

#[derive(Clone, Copy)]
struct Job {
    work: *const dyn Work,
    set: usize,
}

// SAFETY: tickets order every access to `job`, and the `Work` that it points to is `Sync`.
unsafe impl Sync for Notice {}
// SAFETY: a notice does not own what it points to.
unsafe impl Send for Notice {}

impl Board {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            notice: Notice { first: AtomicU64::new(0), end: AtomicU64::new(0), job: UnsafeCell::new(None) }.into(),
            cursors: (0..threads).map(|_| CachePadded::default()).collect(),
            finished: CachePadded::default(),
            has_panicked: AtomicBool::new(false),
            panic: Mutex::new(None),
        }
    }

    /// Posts a set, works on it as thread 0, and returns when all of its blocks are done.
    ///
    /// # Safety
    /// Each call must be over before the next begins.
    pub(super) unsafe fn lead(&self, work: &dyn Work, set: usize, blocks: usize, mut backoff: Backoff) {
        let first = self.notice.end.load(Relaxed);
        let tickets = first..first + blocks as u64;
        let mut awaited = self.finished.load(Relaxed) + blocks as u64;
        // SAFETY: this erases only the lifetime. `work` is used only under a ticket, and this function neither returns
        // nor unwinds until every ticket is finished.
        let work = unsafe { mem::transmute::<*const (dyn Work + '_), *const dyn Work>(work) };
        // SAFETY: the last call saw all of its tickets finished, and the new ones are not yet posted.
        unsafe { *self.notice.job.get() = Some(Job { work, set }) };
        self.notice.first.store(tickets.start, Relaxed);
        self.notice.end.store(tickets.end, Release);

        for share in 0..self.cursors.len() {
            // Even a look at a worker's cursor costs that worker a cache miss.
            if share > 0 && self.finished.load(Relaxed) == awaited {
                break;
            }
            awaited -= self.drain(share, &tickets, 0);
        }
        while self.finished.load(Acquire) != awaited {
            if !backoff.spin() {
                thread::yield_now();
            }
        }
        if self.has_panicked.load(Relaxed) {
            self.has_panicked.store(false, Relaxed);
            let payload = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
            panic::resume_unwind(payload.expect("the flag follows the payload"));
        }
    }

    /// Works on the latest set if it is newer than `seen`, and says whether it was.
    pub(super) fn help(&self, thread: usize, seen: &mut u64) -> bool {
        let end = self.notice.end.load(Acquire);
        if mem::replace(seen, end) == end {
            return false;
        }
        // A `first` from a later set is at least `end`, which leaves no tickets.
        let tickets = self.notice.first.load(Relaxed).min(end)..end;
        for share in (thread..self.cursors.len()).chain(0..thread) {
            let done = self.drain(share, &tickets, thread);
            if done > 0 {
                self.finished.fetch_add(done, Release);
            }
        }
        true
    }

    /// Runs blocks of `share` until none is left, and returns how many.
    fn drain(&self, share: usize, tickets: &Range<u64>, thread: usize) -> u64 {
        // Rounding up gives the spare blocks to the leader, which has a head start.
        let (blocks, shares) = (tickets.end - tickets.start, self.cursors.len() as u64);
        let [start, end] = [share, share + 1].map(|share| tickets.start + (blocks * share as u64).div_ceil(shares));
        let take = |cursor: u64| Some(cursor.max(start) + 1).filter(|&next| next <= end);
        let mut done = 0;
        while let Ok(cursor) = self.cursors[share].fetch_update(Relaxed, Relaxed, take) {
            // SAFETY: this thread holds an unfinished ticket, so the job is still the one that was posted with it.
            let Job { work, set } = unsafe { *self.notice.job.get() }.expect("a job is posted before its tickets");
            // SAFETY: the leader, which lent `work`, waits for this ticket.
            let work = unsafe { &*work };
            let block = (cursor.max(start) - tickets.start) as usize;
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| work.run(set, block, thread))) {
                self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
                self.has_panicked.store(true, Relaxed);
            }
            done += 1;
        }
        done
    }
}

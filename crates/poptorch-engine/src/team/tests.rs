use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Barrier, Mutex};
use std::thread;

use super::backoff::Backoff;
use super::board::Board;
use super::{Team, Work};

impl<F: Fn(usize, usize, usize) + Sync> Work for F {
    fn run(&self, set: usize, block: usize, thread: usize) {
        self(set, block, thread);
    }
}

#[test]
fn every_block_runs_once_and_after_the_set_before() {
    for threads in [2, 3, 8] {
        let team = Team::new(threads).unwrap();
        let is_busy: Vec<_> = (0..threads).map(|_| AtomicBool::new(false)).collect();
        for step in 0..300 {
            let counts: Vec<_> = (0..step % 23).map(|_| AtomicUsize::new(0)).collect();
            let work = |set: usize, block: usize, thread: usize| {
                assert!(!is_busy[thread].swap(true, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) >= set));
                assert_eq!(counts[block].fetch_add(1, Relaxed), set);
                if (step + set + block).is_multiple_of(61) {
                    thread::yield_now();
                }
                is_busy[thread].store(false, Relaxed);
            };
            let mut hire = team.hire().unwrap();
            (0..10).for_each(|set| hire.share(&work, set, counts.len()));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 10), "{threads} threads, step {step}");
        }
    }
}

#[test]
fn workers_fall_asleep_and_wake_to_their_own_shares() {
    let team = Team::new(3).unwrap();
    for _ in 0..3 {
        while !team.shared.is_asleep[1..].iter().all(|is_asleep| is_asleep.load(SeqCst)) {
            thread::yield_now();
        }
        // Nobody can steal while waiting for the other two.
        let (together, ran) = (Barrier::new(3), Mutex::new(Vec::new()));
        let work = |_, block, thread| {
            ran.lock().unwrap().push((block, thread));
            together.wait();
        };
        team.hire().unwrap().share(&work, 0, 6);
        let mut ran = ran.into_inner().unwrap();
        ran.sort_unstable();
        assert_eq!(ran, [(0, 0), (1, 0), (2, 1), (3, 1), (4, 2), (5, 2)]);
    }
}

#[test]
fn absent_workers_do_not_hold_up_a_set_and_find_nothing_when_they_come() {
    let (board, runs) = (Board::new(4), AtomicUsize::new(0));
    let work = |_, _, _| _ = runs.fetch_add(1, Relaxed);
    for blocks in [9, 2] {
        // SAFETY: only this thread has the board.
        unsafe { board.lead(&work, 0, blocks, Backoff::new(1)) };
        assert!(board.help(3, &mut 0));
    }
    assert_eq!(runs.into_inner(), 11);
}

#[test]
fn a_panic_reaches_the_caller_after_the_other_blocks_and_spares_the_team() {
    let team = Team::new(2).unwrap();
    for culprit in [0, 1] {
        let (together, finished) = (Barrier::new(2), AtomicUsize::new(0));
        let work = |_, _, thread: usize| {
            together.wait();
            if thread == culprit {
                panic::resume_unwind(Box::new("broken kernel"));
            }
            (0..100).for_each(|_| thread::yield_now());
            finished.fetch_add(1, Relaxed);
        };
        let payload = panic::catch_unwind(AssertUnwindSafe(|| team.hire().unwrap().share(&work, 0, 2))).unwrap_err();
        assert_eq!((payload.downcast_ref(), finished.load(Relaxed)), (Some(&"broken kernel"), 1));
    }
    team.hire().unwrap().share(&|_, _, _| {}, 0, 5);
}

#[test]
fn one_caller_has_the_workers_at_a_time() {
    let team = Team::new(2).unwrap();
    let hire = team.hire();
    assert!(hire.is_some() && team.hire().is_none());
    drop(hire);
    assert!(team.hire().is_some());
}

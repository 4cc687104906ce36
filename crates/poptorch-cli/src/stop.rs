//! Ctrl-C, SIGTERM and a hang-up, which let training finish its step and save.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

pub(crate) struct Stop {
    /// The signal that has come, or 0.
    signal: Arc<AtomicUsize>,
    /// Until it is, there is nothing to save, and a signal ends the process at once.
    is_training: Arc<AtomicBool>,
}

/// The error of a run that a signal has stopped.
#[derive(Debug)]
pub(crate) struct Stopped {
    signal: u8,
    message: String,
}

impl Stop {
    /// `rank` is this process's, if it is one of several.
    pub(crate) fn listen(rank: Option<usize>) -> Result<Self> {
        let stop = Self { signal: Arc::default(), is_training: Arc::default() };
        let signals = heeded();
        for &signal in &signals {
            signal_hook::flag::register_usize(signal, Arc::clone(&stop.signal), signal as usize)
                .context("cannot listen for signals")?;
        }
        #[cfg(unix)]
        watch(&signals, rank, Arc::clone(&stop.is_training)).context("cannot listen for signals")?;
        Ok(stop)
    }

    pub(crate) fn begin_training(&self) {
        self.is_training.store(true, SeqCst);
    }

    pub(crate) fn is_asked(&self) -> bool {
        self.signal.load(SeqCst) != 0
    }

    /// A rank that has had no signal of its own was stopped by another's.
    pub(crate) fn error(&self, message: String) -> anyhow::Error {
        let signal = Some(self.signal.load(SeqCst)).filter(|&signal| signal != 0).unwrap_or(SIGTERM as usize);
        Stopped { signal: signal as u8, message }.into()
    }
}

impl Stopped {
    /// As shells give it for a process that the signal has ended.
    pub(crate) fn exit_status(&self) -> u8 {
        128 + self.signal
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Stopped {}

/// A hang-up counts only where it is known not to be ignored, as it is under `nohup`.
fn heeded() -> Vec<i32> {
    const SIGHUP: i32 = 1;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    [SIGINT, SIGTERM].into_iter().chain(ignored.filter(|mask| mask & 1 << (SIGHUP - 1) == 0).map(|_| SIGHUP)).collect()
}

/// Ends the process where waiting for the step would not do.
#[cfg(unix)]
fn watch(signals: &[i32], rank: Option<usize>, is_training: Arc<AtomicBool>) -> std::io::Result<()> {
    use std::io::{self, Write};
    use std::time::{Duration, Instant};
    use std::{process, thread};

    /// `timeout` and some launchers send one signal twice.
    const ECHO: Duration = Duration::from_secs(1);
    /// When a rank dies, the launcher's signal finds the others waiting for it inside MPI.
    const PATIENCE: Duration = Duration::from_secs(60);

    let mut signals = signal_hook::iterator::Signals::new(signals)?;
    let listen = move || {
        let mut first = None;
        for signal in signals.forever() {
            if let Some(rank) = rank {
                let message = format!(
                    "error: rank {rank}: told to stop, because another rank has died or the job was cancelled; \
                     this update is saved only if the launcher waits for it, and any earlier checkpoint is whole\n"
                );
                let _ = io::stderr().write_all(message.as_bytes());
                thread::sleep(if is_training.load(SeqCst) { PATIENCE } else { Duration::ZERO });
            }
            if rank.is_some() || !is_training.load(SeqCst) || first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                process::exit(128 + signal);
            }
        }
    };
    thread::Builder::new().spawn(listen).map(drop)
}

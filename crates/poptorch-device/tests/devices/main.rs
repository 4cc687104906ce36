//! The manager, its providers and a session's choice, each test in an environment of its own.

mod acquisition;
mod choice;
mod fallback;
mod host;
mod processes;
mod providers;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use poptorch_device::{Device, DeviceError, DeviceManager, Environment};
use poptorch_options::Options;
use tempfile::TempDir;

/// A simulated system with its own locks and access log.
struct System {
    folder: TempDir,
    ipus: usize,
}

impl System {
    fn new(ipus: usize) -> Self {
        Self { folder: TempDir::new().unwrap(), ipus }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn variables(&self) -> [(&'static str, String); 4] {
        [
            ("POPTORCH_SIMULATED_IPUS", self.ipus.to_string()),
            ("POPTORCH_SIMULATED_IPU_DIR", self.path("locks").display().to_string()),
            ("POPART_LOG_DEVICE_ACCESS_IN_TESTS", self.path("log").display().to_string()),
            ("POPTORCH_IPU_RETRY_MS", "5".into()),
        ]
    }

    /// A manager that also sees the variables `more`, written `A=1 B=2`.
    fn manager(&self, more: &str) -> DeviceManager {
        let own = self.variables();
        DeviceManager::new(Environment::fixed(own.iter().map(|(name, value)| (*name, &**value)).chain(pairs(more))))
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Each event's name and IPUs.
    fn events(&self) -> Vec<String> {
        let event = |line: &str| line.split(", ").skip(1).take(2).collect::<String>().replace("ipus:", "");
        self.log().lines().map(|line| event(line).replace("event:", "")).collect()
    }
}

fn pairs(text: &str) -> Vec<(&str, &str)> {
    text.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect()
}

fn manager(variables: &str) -> DeviceManager {
    DeviceManager::new(Environment::fixed(pairs(variables)))
}

fn open(manager: &DeviceManager, settings: &str) -> Result<Device, DeviceError> {
    let mut options = Options::default().with_threads(1);
    pairs(settings).into_iter().try_for_each(|(key, value)| options.set(key, value))?;
    Device::open_in(manager, &options)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, DeviceError>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

/// The limit only keeps a failing test from hanging.
#[track_caller]
fn wait_until(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Collects warnings.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<u8>>>);

impl Warnings {
    fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        // With a single subscriber, tracing lets the first thread to reach a message decide who hears it.
        let _second = tracing::Dispatch::new(tracing_subscriber::fmt().finish());
        let sink = self.clone();
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        tracing::subscriber::with_default(subscriber.with_writer(move || sink.clone()).finish(), work)
    }

    fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}

impl io::Write for Warnings {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

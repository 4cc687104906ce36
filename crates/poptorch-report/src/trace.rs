//! Timelines in Chrome's Trace Event format.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Write;
use std::path::Path;

use poptorch_compiler::OpProfile;
use poptorch_data::{DataError, write_atomically};
use poptorch_model::{Profile, RoutineCost};
use serde_json::{Value, json};

use crate::cpu;
use crate::ipu::tracks::{ACTIVITIES, Tiles, Track, cycles_by_activity};

/// Micro-batches are all alike, so only as many get their steps as keep the file to some tens of megabytes.
const MOST_STEPS: usize = 50_000;
const MOST_RUNS: usize = 100_000;
/// The thread of an IPU's runs. Each of its tracks has two more: one of ops, and one of what they spend time on.
const RUNS_THREAD: usize = 1;

/// A timeline that Perfetto opens. It prints as JSON.
#[derive(Clone, Debug)]
#[must_use]
pub struct Trace {
    events: Vec<String>,
}

impl Trace {
    /// A step on IPUs. Each is a process, with threads for its micro-batches, its ops, and their sync, exchange and
    /// compute. Of very many micro-batches, only the first have their ops.
    pub fn of_profile(profile: &Profile) -> Self {
        let (mut trace, routines) = (Self { events: Vec::new() }, profile.routines());
        let steps: usize = routines.iter().map(|routine| routine.spans.len()).sum();
        let detailed = (MOST_STEPS / steps.max(1)).max(1) as u64;
        let mut all_tracks = BTreeSet::new();
        for routine in routines {
            let tracks = routine.spans.iter().flat_map(|span| Track::of(routine, span, profile.target().ipus));
            let tracks: BTreeSet<_> = tracks.collect();
            let ipus: BTreeSet<_> = tracks.iter().map(|track| track.ipu).collect();
            let runs = routine.runs.iter().flat_map(|runs| (0..runs.count).map(move |nth| (runs, nth)));
            for (runs, nth) in runs.take(MOST_RUNS / routines.len()) {
                let (number, start) = (runs.first + nth, runs.start.saturating_add(runs.period.saturating_mul(nth)));
                let time = nanoseconds(profile, start, runs.cycles);
                for ipu in &ipus {
                    let args = json!({"run": number, "cycles": runs.cycles, "has_ops": number < detailed});
                    trace.slice([ipu + 1, RUNS_THREAD], [&routine.name, "run"], time, args);
                }
                if number < detailed {
                    trace.add_steps(profile, routine, start);
                }
            }
            all_tracks.extend(tracks);
        }
        for ipu in 0..profile.target().ipus {
            trace.name("process_name", [ipu + 1, 0], &format!("IPU {ipu}"));
            trace.name("thread_name", [ipu + 1, RUNS_THREAD], "runs");
        }
        for track in all_tracks {
            let (thread, suffix) = (ops_thread(track.tiles), track.tiles.suffix());
            trace.name("thread_name", [track.ipu + 1, thread], &format!("ops{suffix}"));
            trace.name("thread_name", [track.ipu + 1, thread + 1], &format!("activity{suffix}"));
        }
        trace
    }

    /// A step on the CPU: the ops end to end, each as long as it took over all the micro-batches.
    pub fn of_ops(ops: &[OpProfile]) -> Self {
        let (mut trace, mut start) = (Self { events: Vec::new() }, 0);
        trace.name("process_name", [1, 0], "CPU");
        trace.name("thread_name", [1, 1], "ops");
        for op in ops {
            let end = start + op.time.as_nanos();
            let args = json!({"types": cpu::types(op), "flops": op.flops, "bytes": op.bytes, "runs": op.runs});
            trace.slice([1, 1], [or_else(&op.label, op.primitive), op.primitive], [start, end], args);
            start = end;
        }
        trace
    }

    /// Writes it, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), DataError> {
        write_atomically(path, |file| write!(file, "{self}"))
    }

    /// Adds the steps of a run that starts at the cycle `run_start`.
    fn add_steps(&mut self, profile: &Profile, routine: &RoutineCost, run_start: u64) {
        for span in &routine.spans {
            let (moment, cycles) = (&profile.moments()[span.moment], span.cost.cycles());
            for track in Track::of(routine, span, profile.target().ipus) {
                let (process, thread) = (track.ipu + 1, ops_thread(track.tiles));
                let mut start = run_start.saturating_add(span.start);
                let (name, time) = (or_else(&moment.label, &moment.op), nanoseconds(profile, start, cycles));
                self.slice([process, thread], [name, &moment.op], time, json!({"cycles": cycles}));
                for (activity, cycles) in ACTIVITIES.into_iter().zip(cycles_by_activity(&span.cost)) {
                    if cycles > 0 {
                        let time = nanoseconds(profile, start, cycles);
                        self.slice([process, thread + 1], [activity, "activity"], time, json!({"cycles": cycles}));
                    }
                    start = start.saturating_add(cycles);
                }
            }
        }
    }

    fn slice(&mut self, [pid, tid]: [usize; 2], [name, category]: [&str; 2], [start, end]: [u128; 2], args: Value) {
        let [ts, dur] = [start, end - start].map(|nanoseconds| nanoseconds as f64 / 1e3);
        let event = json!({
            "ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args,
        });
        // Perfetto takes the quote after an escaped backslash for an escaped quote, and then refuses the whole file.
        self.events.push(event.to_string().replace(r"\\", r"\u005c"));
    }

    fn name(&mut self, what: &str, [pid, tid]: [usize; 2], name: &str) {
        self.events.push(json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}).to_string());
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        for (at, event) in self.events.iter().enumerate() {
            write!(f, "{}\n{event}", if at == 0 { "" } else { "," })?;
        }
        f.write_str("\n]}\n")
    }
}

fn ops_thread(tiles: Tiles) -> usize {
    RUNS_THREAD + 1 + 2 * tiles as usize
}

/// The start and the end, each rounded by itself: Perfetto drops a slice that overlaps its neighbour by any amount.
fn nanoseconds(profile: &Profile, start: u64, cycles: u64) -> [u128; 2] {
    let clock = u128::from(profile.target().clock_hz).max(1);
    [start, start.saturating_add(cycles)].map(|cycle| u128::from(cycle) * 1_000_000_000 / clock)
}

fn or_else<'a>(label: &'a str, op: &'a str) -> &'a str {
    if label.is_empty() { op } else { label }
}

//! Keeps PyTorch's threads off the cores during a step.
//!
//! After each of PyTorch's operators its OpenMP threads spin for milliseconds, on the cores that the step's workers
//! need. No call tells them to stop, so the step runs in a parallel region in which all threads but the caller sleep.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// Shorter steps would lose more, by waking the threads again, than they gain.
const WORTHWHILE: Duration = Duration::from_millis(2);

/// Runs one program's steps.
#[derive(Default)]
pub(crate) struct Lull {
    was_long: AtomicBool,
}

impl Lull {
    /// Runs `step`, which may not panic, on this thread.
    pub(crate) fn run<T>(&self, mut step: impl FnMut() -> T) -> T {
        let mut timed = || {
            let (start, result) = (Instant::now(), step());
            self.was_long.store(start.elapsed() > WORTHWHILE, Relaxed);
            result
        };
        // A forked child has none of its parent's threads, and would wait for them for ever.
        let runtime = RUNTIME.get().filter(|it| self.was_long.load(Relaxed) && it.process == std::process::id());
        let Some(runtime) = runtime else { return timed() };
        let mut result = None;
        runtime.with_others_asleep(&mut || result = Some(timed()));
        result.expect("thread 0 of a region is the one that began it")
    }
}

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

struct Runtime {
    parallel: Parallel,
    thread_number: ThreadNumber,
    process: u32,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Finds the OpenMP runtime that PyTorch has loaded, if it has one.
#[cfg(target_os = "linux")]
pub(crate) fn find_runtime() {
    unsafe extern "C" {
        fn dlsym(library: *mut c_void, name: *const std::ffi::c_char) -> *mut c_void;
    }
    // SAFETY: a null handle searches the global symbols. GNU's, LLVM's and Intel's runtimes give these two such types.
    let (parallel, thread_number) = unsafe {
        let [parallel, number] =
            [c"GOMP_parallel", c"omp_get_thread_num"].map(|it| dlsym(std::ptr::null_mut(), it.as_ptr()));
        (
            std::mem::transmute::<*mut c_void, Option<Parallel>>(parallel),
            std::mem::transmute::<*mut c_void, Option<ThreadNumber>>(number),
        )
    };
    if let (Some(parallel), Some(thread_number)) = (parallel, thread_number) {
        _ = RUNTIME.set(Runtime { parallel, thread_number, process: std::process::id() });
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn find_runtime() {}

/// What the threads of a region share.
struct Region<'a> {
    thread_number: ThreadNumber,
    /// Only thread 0 uses it.
    lead: *mut (dyn FnMut() + 'a),
    /// Held until the step is over.
    gate: &'a RwLock<()>,
}

impl Runtime {
    fn with_others_asleep(&self, step: &mut dyn FnMut()) {
        extern "C" fn enter(region: *mut c_void) {
            // SAFETY: the pointer is to the `Region` below, which outlives every thread's part, and thread 0 is the
            // thread that owns `lead`.
            unsafe {
                let region = &*region.cast::<Region>();
                if (region.thread_number)() == 0 { (*region.lead)() } else { drop(region.gate.read()) }
            }
        }
        let gate = RwLock::new(());
        let mut held = Some(gate.write().unwrap_or_else(PoisonError::into_inner));
        let mut lead = || {
            step();
            drop(held.take());
        };
        let region = Region { thread_number: self.thread_number, lead: &raw mut lead, gate: &gate };
        // SAFETY: this is how compiled code begins a region, with the default number of threads and no flags.
        unsafe { (self.parallel)(enter, (&raw const region).cast_mut().cast(), 0, 0) };
    }
}

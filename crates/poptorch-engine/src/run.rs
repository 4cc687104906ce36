//! The loop over a step's compute sets.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use poptorch_primitive::Fault;

use crate::call::run_call;
use crate::float_mode::FloatMode;
use crate::team::{Hire, Team, Work};
use crate::workspace::{Locker, Workspace};
use crate::{EngineError, Executable};

/// The threads of a step, held through all of its iterations: the caller's, and the workers if they are free.
pub(crate) struct Crew<'a> {
    team: Option<&'a Team>,
    hire: Option<Hire<'a>>,
    mode: FloatMode,
}

impl<'a> Crew<'a> {
    #[inline]
    pub(crate) fn new(team: Option<&'a Team>) -> Self {
        Self { team, hire: team.and_then(Team::hire), mode: FloatMode::enter() }
    }

    /// Runs `work` as if no step were under way.
    fn stand_aside<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.hire = None;
        let result = self.mode.outside(work);
        self.hire = self.team.and_then(Team::hire);
        result
    }
}

/// Runs the sets in order until one faults. If there are `times`, one for each set, it fills them in.
///
/// # Safety
/// `workspace` was made for `executable`. Each port's entries point to a buffer of its size and alignment that nobody
/// else writes, and that nobody else reads, and no other port overlaps, if the port is written. If the workspace
/// `is_packed`, the packs that it points to are alive.
pub(crate) unsafe fn run_sets(
    executable: &Executable,
    (workspace, is_packed): (&mut Workspace, bool),
    crew: &mut Crew,
    mut times: Option<&mut [Duration]>,
) -> Result<(), EngineError> {
    let busy = times.iter().flat_map(|times| times.iter()).map(|_| AtomicU64::new(0)).collect();
    // Padded, so that this thread's writes to its stack do not take the line from the workers.
    let run = CachePadded::new(Run {
        executable,
        workspace,
        is_packed,
        has_fault: false.into(),
        fault: Mutex::new(None),
        busy,
    });
    let mut set = 0;
    while let Some(bound) = executable.sets.get(set) {
        let start = times.is_some().then(Instant::now);
        if let (Some((offset, true)), Some(packing)) = (executable.memory.reused[set], bound.kernel.packing()) {
            let (operand, to) = (run.workspace.operands[bound.operands.start + 1], run.workspace.at(offset));
            // SAFETY: the plan keeps this place for the copy, and no set of this step is running.
            unsafe {
                to.write_bytes(0, packing.bytes());
                packing.fill(operand, to);
            }
        }
        match (&bound.function, &mut crew.hire) {
            (Some(function), _) => {
                let operands = &run.workspace.operands[bound.operands.clone()];
                // SAFETY: these are the set's entries, and no other set of this step is running.
                crew.stand_aside(|| unsafe { run_call(function, &executable.program.sets()[set], operands) })?;
            }
            (None, Some(hire)) if bound.blocks.len() > 1 => hire.share(&*run, set, bound.blocks.len()),
            (None, _) => (0..bound.blocks.len()).for_each(|block| run.run(set, block, 0)),
        }
        if run.has_fault.load(Relaxed)
            && let Some(((set, _), fault)) = *run.fault.lock().unwrap_or_else(PoisonError::into_inner)
        {
            return Err(EngineError::Fault { label: executable.program.sets()[set].label().into(), fault });
        }
        let span = set..set + bound.span;
        if let (Some(times), Some(start)) = (&mut times, start) {
            apportion(start.elapsed(), &run.busy[span.clone()], &mut times[span.clone()]);
        }
        set = span.end;
    }
    Ok(())
}

/// Shares a chain's time among its sets, by how long threads were `busy` with each.
fn apportion(elapsed: Duration, busy: &[AtomicU64], times: &mut [Duration]) {
    let weight = |nanoseconds: &AtomicU64| nanoseconds.load(Relaxed) as f64 + 1.0;
    let total: f64 = busy.iter().map(weight).sum();
    times.iter_mut().zip(busy).for_each(|(time, busy)| *time = elapsed.mul_f64(weight(busy) / total));
}

/// What every thread of a step needs. Only `run_sets` makes one.
struct Run<'a> {
    executable: &'a Executable,
    workspace: &'a Workspace,
    is_packed: bool,
    has_fault: AtomicBool,
    /// That of the lowest set and block, so that the report does not depend on which thread came first.
    fault: Mutex<Option<((usize, usize), Fault)>>,
    /// If the step is timed, the nanoseconds spent on each set of a chain.
    busy: Vec<AtomicU64>,
}

// SAFETY: threads only read the workspace's table. Through it they touch their own lockers, and the regions of blocks
// of one set or chain, which a checked program keeps apart.
unsafe impl Sync for Run<'_> {}

impl Work for Run<'_> {
    fn run(&self, first: usize, number: usize, thread: usize) {
        let (span, locker) = (self.executable.sets[first].span, self.workspace.locker(&self.executable.memory, thread));
        for set in first..first + span {
            let timer = self.busy.get(set).filter(|_| span > 1).map(|busy| (busy, Instant::now()));
            if let Err(fault) = self.run_block(set, number, &locker) {
                return self.report((set, number), fault);
            }
            if let Some((busy, start)) = timer {
                busy.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
            }
        }
    }
}

impl Run<'_> {
    #[inline]
    fn run_block(&self, set: usize, number: usize, locker: &Locker) -> Result<(), Fault> {
        let bound = &self.executable.sets[set];
        let reused = self.executable.memory.reused[set].map(|(offset, _)| self.workspace.at(offset).cast_const());
        let packed = reused.or(self.workspace.packed[set].filter(|_| self.is_packed));
        let (block, mut operands) = (&bound.blocks[number], &self.workspace.operands[bound.operands.clone()]);
        if block.output_shift != 0 || bound.is_chained {
            // SAFETY: a locker has aligned, initialised room for any set's operands, and only this thread uses it.
            let own = unsafe { slice::from_raw_parts_mut(locker.operands, operands.len()) };
            own.copy_from_slice(operands);
            let set = &self.executable.program.sets()[set];
            for (pointer, ty) in own[set.inputs().len()..].iter_mut().zip(set.computation().outputs()) {
                *pointer = pointer.wrapping_add(block.output_shift * ty.dtype.size());
            }
            for (pointer, operand) in own.iter_mut().zip(set.operands()) {
                if let Some(local) = &self.executable.memory.locals[operand.variable.index()] {
                    *pointer = locker.room.wrapping_offset(local.starts[number]);
                }
            }
            operands = own;
        }
        // SAFETY: the block is of the partition for which the kernel was bound. The program's checks keep each operand
        // inside its variable, and what a block writes away from other blocks and from constants; the plan keeps live
        // scratch variables apart, and the caller of `run_sets` the ports. The locker is this thread's alone, and holds
        // this block's slab of each local variable.
        unsafe { bound.kernel.run_packed(&block.region, operands, locker.kernel_scratch, packed) }
    }

    #[cold]
    fn report(&self, place: (usize, usize), fault: Fault) {
        let mut lowest = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        if lowest.is_none_or(|(other, _)| place < other) {
            *lowest = Some((place, fault));
        }
        self.has_fault.store(true, Relaxed);
    }
}

//! The loop over a step's compute sets.

use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use crossbeam_utils::CachePadded;
use poptorch_primitive::Fault;

use crate::call::run_call;
use crate::float_mode::FloatMode;
use crate::team::{Hire, Team, Work};
use crate::workspace::Workspace;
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

/// Runs the sets in order until one faults. Calls `mark` before the first and after each.
///
/// # Safety
/// `workspace` was made for `executable`. Each port's entries point to a buffer of its size and alignment that nobody
/// else writes, and that nobody else reads, and no other port overlaps, if the port is written.
pub(crate) unsafe fn run_sets(
    executable: &Executable,
    workspace: &mut Workspace,
    crew: &mut Crew,
    mut mark: impl FnMut(),
) -> Result<(), EngineError> {
    // Padded, so that this thread's writes to its stack do not take the line from the workers.
    let run =
        CachePadded::new(Run { executable, workspace, has_fault: AtomicBool::new(false), fault: Mutex::new(None) });
    mark();
    for (set, bound) in executable.sets.iter().enumerate() {
        if let Some(function) = &bound.function {
            let operands = &run.workspace.operands[bound.operands.clone()];
            // SAFETY: these are the set's entries, and no other set of this step is running.
            crew.stand_aside(|| unsafe { run_call(function, &executable.program.sets()[set], operands) })?;
            mark();
            continue;
        }
        match &mut crew.hire {
            Some(hire) if bound.blocks.len() > 1 => hire.share(&*run, set, bound.blocks.len()),
            _ => (0..bound.blocks.len()).for_each(|block| run.run(set, block, 0)),
        }
        if run.has_fault.load(Relaxed)
            && let Some((_, fault)) = *run.fault.lock().unwrap_or_else(PoisonError::into_inner)
        {
            return Err(EngineError::Fault { label: executable.program.sets()[set].label().into(), fault });
        }
        mark();
    }
    Ok(())
}

/// What every thread of a step needs. Only `run_sets` makes one.
struct Run<'a> {
    executable: &'a Executable,
    workspace: &'a Workspace,
    has_fault: AtomicBool,
    /// That of the lowest block, so that the report does not depend on which thread came first.
    fault: Mutex<Option<(usize, Fault)>>,
}

// SAFETY: threads only read the workspace's table. Through it they touch their own lockers, and the regions of blocks
// of one set, which a checked program keeps apart.
unsafe impl Sync for Run<'_> {}

impl Work for Run<'_> {
    fn run(&self, set: usize, number: usize, thread: usize) {
        let bound = &self.executable.sets[set];
        let (block, locker) = (&bound.blocks[number], self.workspace.locker(&self.executable.memory, thread));
        let mut operands = &self.workspace.operands[bound.operands.clone()];
        if block.output_shift != 0 {
            // SAFETY: a locker has aligned, initialised room for any set's operands, and only this thread uses it.
            let shifted = unsafe { slice::from_raw_parts_mut(locker.operands, operands.len()) };
            shifted.copy_from_slice(operands);
            let outputs = self.executable.program.sets()[set].computation().outputs();
            for (pointer, ty) in shifted[operands.len() - outputs.len()..].iter_mut().zip(outputs) {
                *pointer = pointer.wrapping_add(block.output_shift * ty.dtype.size());
            }
            operands = shifted;
        }
        // SAFETY: the block is of the partition for which the kernel was bound. The program's checks keep each operand
        // inside its variable, and what a block writes away from other blocks and from constants; the plan keeps live
        // scratch variables apart, and the caller of `run_sets` the ports. The locker is this thread's alone.
        if let Err(fault) = unsafe { bound.kernel.run(&block.region, operands, locker.kernel_scratch) } {
            self.report(number, fault);
        }
    }
}

impl Run<'_> {
    #[cold]
    fn report(&self, block: usize, fault: Fault) {
        let mut lowest = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        if lowest.is_none_or(|(other, _)| block < other) {
            *lowest = Some((block, fault));
        }
        self.has_fault.store(true, Relaxed);
    }
}

use std::num::NonZeroUsize;
use std::sync::Arc;

use poptorch_kernels::Cpu;
use poptorch_program::Program;

use crate::arenas::Arenas;
use crate::team::Team;
use crate::{EngineError, Executable};

/// Host threads, and the processor for which kernels are bound.
///
/// Its workers sleep between steps, and end when the engine and all of its executables are gone.
#[derive(Debug)]
pub struct Engine {
    team: Arc<Team>,
    arenas: Arc<Arenas>,
    cpu: Cpu,
}

impl Engine {
    /// An engine on which `threads` share each step: the caller's own, and workers for the rest.
    pub fn new(threads: NonZeroUsize, cpu: Cpu) -> Result<Self, EngineError> {
        let threads = threads.get();
        let team = Team::new(threads).map_err(|cause| EngineError::Threads { threads, cause: cause.to_string() })?;
        Ok(Self { team: Arc::new(team), arenas: Arc::new(Arenas::new()), cpu })
    }

    /// The number of threads that share a step.
    pub fn threads(&self) -> usize {
        self.team.threads()
    }

    /// The processor for which kernels are bound.
    pub fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    /// Binds the kernels of `program` and plans its memory.
    pub fn load(&self, program: Program) -> Result<Executable, EngineError> {
        Executable::new(program, Arc::clone(&self.team), Arc::clone(&self.arenas), &self.cpu)
    }
}

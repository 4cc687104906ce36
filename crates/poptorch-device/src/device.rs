use std::num::NonZeroUsize;
use std::{fmt, thread};

use poptorch_engine::{Engine, EngineError, Executable};
use poptorch_kernels::{Cpu, InstructionSet, KernelError};
use poptorch_options::{OptionError, Options};
use poptorch_program::{CpuTarget, Program, Target};

/// Something that runs programs: the host's processor, with the threads that work on it.
#[derive(Debug)]
pub struct Device {
    engine: Engine,
    target: Target,
}

/// Why a device could not be opened.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum DeviceError {
    #[error(transparent)]
    Options(#[from] OptionError),
    #[error(transparent)]
    Processor(#[from] KernelError),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl Device {
    /// Opens the device that `options` describe, and starts its threads.
    pub fn open(options: &Options) -> Result<Self, DeviceError> {
        options.check()?;
        let cores = || thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let threads = options.threads().and_then(NonZeroUsize::new).unwrap_or_else(cores);
        // The two crates share only the names, and `auto` is none of them.
        let name = options.get("instruction_set")?;
        let wanted = InstructionSet::ALL.iter().find(|set| set.name() == name);
        let cpu = wanted.map_or_else(|| Ok(Cpu::detect()), |&set| Cpu::with_instruction_set(set))?;
        let target = Target::Cpu(CpuTarget::new(threads.get(), cpu.tile(), cpu.cache_bytes()));
        let device = Self { engine: Engine::new(threads, cpu)?, target };
        tracing::info!(%device, "opened");
        Ok(device)
    }

    /// The number of threads that share a step.
    pub fn threads(&self) -> usize {
        self.engine.threads()
    }

    /// The name of the instruction set that its kernels use.
    pub fn instruction_set(&self) -> &'static str {
        self.engine.cpu().instruction_set().name()
    }

    /// What to lower a program for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Makes `program` ready to run here.
    pub fn load(&self, program: Program) -> Result<Executable, EngineError> {
        self.engine.load(program)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.threads() == 1 { "" } else { "s" };
        write!(f, "cpu ({}, {} thread{plural})", self.instruction_set(), self.threads())
    }
}

#[cfg(test)]
mod tests {
    use poptorch_options::Key;

    use super::*;

    #[test]
    fn the_default_is_every_core_at_its_fastest() {
        let device = Device::open(&Options::default()).unwrap();
        assert_eq!(device.threads(), thread::available_parallelism().unwrap().get());
        assert_eq!(device.instruction_set(), Cpu::detect().instruction_set().name());
    }

    #[test]
    fn each_instruction_set_is_used_or_refused() {
        let names: Vec<_> = InstructionSet::ALL.iter().map(|set| set.name()).collect();
        assert_eq!(Key::find("instruction_set").unwrap().range(), format!("auto or one of {}", names.join(", ")));
        for set in InstructionSet::ALL {
            let mut options = Options::default().with_threads(1);
            options.set("instruction_set", set.name()).unwrap();
            let used = Device::open(&options).map(|device| device.instruction_set());
            assert_eq!(used.ok(), set.is_available().then_some(set.name()));
        }
    }

    #[test]
    fn no_threads_is_an_error() {
        assert!(matches!(Device::open(&Options::default().with_threads(0)), Err(DeviceError::Options(_))));
    }
}

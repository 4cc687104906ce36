use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

use poptorch_engine::{Engine, EngineError, Executable};
use poptorch_kernels::{Cpu, InstructionSet};
use poptorch_options::{Options, ProductPrecision};
use poptorch_program::ipu::IpuTarget;
use poptorch_program::{CpuTarget, Program, Target};

use crate::choice::{Choice, choose};
use crate::{ConnectionType, Description, DeviceError, DeviceKind, DeviceManager, Handle, Request};

/// What a session runs on: the device that its options choose, and the host's threads, which compute its numbers.
///
/// Dropping it detaches.
#[derive(Debug)]
pub struct Device {
    engine: Engine,
    target: Target,
    kind: DeviceKind,
    ipu_target: Option<IpuTarget>,
    manager: DeviceManager,
    /// How IPUs are acquired afresh at each attachment. Other kinds keep their handle.
    request: Option<Request>,
    handle: Mutex<Handle>,
    /// Held by the thread that attaches, which may wait for long.
    attaching: Mutex<()>,
    /// A copy of the handle's state, so that a step takes no lock.
    is_attached: AtomicBool,
}

impl Device {
    /// Opens the device that `options` describe, from the [global](DeviceManager::global) manager, and starts its
    /// threads. It is attached unless it is offline or the connection is on demand.
    pub fn open(options: &Options) -> Result<Self, DeviceError> {
        Self::open_in(DeviceManager::global(), options)
    }

    /// As [`open`](Self::open), with the providers and the environment of `manager`.
    pub fn open_in(manager: &DeviceManager, options: &Options) -> Result<Self, DeviceError> {
        options.check()?;
        let Choice { mut handle, request } = choose(options, manager)?;
        let (engine, target) = start_engine(options)?;
        let kind = handle.description().kind();
        // On demand, nothing is acquired yet, and the first match only gives the figures.
        if kind != DeviceKind::OfflineIpu && options.connection_type() == ConnectionType::Always {
            match &request {
                Some(request) => handle = manager.acquire(request)?,
                None => _ = handle.try_attach()?,
            }
        }
        let ipu_target = handle.description().ipu_target().map(|all| all.clone().with_ipus(options.num_ipus()));
        // Programs are compiled for these figures, so a later device must have them too.
        let tiles = ipu_target.as_ref().map(|target| target.tiles_per_ipu);
        let request = request.map(|request| Request { like: ipu_target.clone(), tiles, ..request });
        let device = Self {
            engine,
            target,
            kind,
            ipu_target,
            manager: manager.clone(),
            request,
            is_attached: handle.is_attached().into(),
            handle: handle.into(),
            attaching: Mutex::default(),
        };
        tracing::info!(%device, "opened");
        Ok(device)
    }

    /// Its kind.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// What it is, with the IPUs of all replicas. The id of acquired IPUs may change at each attachment.
    pub fn description(&self) -> Description {
        self.handle().description().clone()
    }

    /// The number of threads that share a step.
    pub fn threads(&self) -> usize {
        self.engine.threads()
    }

    /// The name of the instruction set that its kernels use.
    pub fn instruction_set(&self) -> &'static str {
        self.engine.cpu().instruction_set().name()
    }

    /// What to lower a program for, so that the host can [`load`](Self::load) it.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The IPUs of one replica, to lower a tile program for, or `None` for the CPU.
    pub fn ipu_target(&self) -> Option<&IpuTarget> {
        self.ipu_target.as_ref()
    }

    /// Makes `program` ready to run on the host's threads. It stays so while the device is detached.
    pub fn load(&self, program: Program) -> Result<Executable, EngineError> {
        self.engine.load(program)
    }

    /// Whether it is attached, which an offline IPU never is.
    pub fn is_attached(&self) -> bool {
        self.is_attached.load(Ordering::Acquire)
    }

    /// Attaches a device that is detached. IPUs are acquired afresh, so any free match will do.
    pub fn attach(&mut self) -> Result<(), DeviceError> {
        if self.is_attached() { Err(DeviceError::AlreadyAttached) } else { self.attach_once() }
    }

    /// Detaches a device that is attached, so that others can have it.
    pub fn detach(&mut self) -> Result<(), DeviceError> {
        self.handle().detach()?;
        if self.is_attached.swap(false, Ordering::AcqRel) { Ok(()) } else { Err(DeviceError::AlreadyDetached) }
    }

    /// Attaches if need be. Call it before each step: once attached, it costs one load.
    #[inline]
    pub fn ensure_ready(&self) -> Result<(), DeviceError> {
        if self.is_attached.load(Ordering::Acquire) { Ok(()) } else { self.attach_once() }
    }

    #[cold]
    fn attach_once(&self) -> Result<(), DeviceError> {
        let _turn = self.attaching.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_attached() {
            return Ok(());
        }
        match &self.request {
            Some(request) => {
                let fresh = self.manager.acquire(request)?;
                *self.handle() = fresh;
            }
            // The host is never in use.
            None => _ = self.handle().try_attach()?,
        }
        self.is_attached.store(true, Ordering::Release);
        Ok(())
    }

    fn handle(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn start_engine(options: &Options) -> Result<(Engine, Target), DeviceError> {
    let cores = || thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let threads = options.threads().and_then(NonZeroUsize::new).unwrap_or_else(cores);
    // The two crates share only the names, and `auto` is none of them.
    let name = options.get("instruction_set")?;
    let wanted = InstructionSet::ALL.iter().find(|set| set.name() == name);
    let mut cpu = wanted.map_or_else(|| Ok(Cpu::detect()), |&set| Cpu::with_instruction_set(set))?;
    if options.product_precision() == ProductPrecision::Bf16 {
        cpu = cpu.with_bf16_products().unwrap_or_else(|| {
            tracing::warn!("products stay f32: product_precision=bf16 needs a CPU with AVX512-BF16");
            cpu
        });
    }
    let target = Target::Cpu(CpuTarget::new(threads.get(), cpu.tile(), cpu.cache_bytes()));
    Ok((Engine::new(threads, cpu)?, target))
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind != DeviceKind::Cpu {
            return self.description().fmt(f);
        }
        let plural = if self.threads() == 1 { "" } else { "s" };
        let products = if self.engine.cpu().has_bf16_products() { ", bf16 products" } else { "" };
        write!(f, "cpu ({}{products}, {} thread{plural})", self.instruction_set(), self.threads())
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

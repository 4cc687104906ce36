use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use poptorch_options::Options;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::host::Host;
use crate::request::Wanted;
use crate::simulated::SimulatedSystem;
use crate::{
    ConnectionType, Description, DeviceError, DeviceKind, Environment, Handle, Provider, Request, Selection,
    SyncPattern,
};

const WAIT_PERIOD: Duration = Duration::from_secs(15);

/// Lists, creates and acquires devices, by asking its [`Provider`]s in the order of their registration.
///
/// Clones share their providers.
#[derive(Clone, Debug)]
pub struct DeviceManager {
    providers: Arc<RwLock<Vec<Arc<dyn Provider>>>>,
    pub(crate) environment: Environment,
}

impl DeviceManager {
    /// The one that sessions use, on the process's environment.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<DeviceManager> = LazyLock::new(|| DeviceManager::new(Environment::process()));
        &GLOBAL
    }

    /// A private manager with the two built-in providers: the host's devices, then the simulated system.
    pub fn new(environment: Environment) -> Self {
        let manager = Self::without_providers(environment.clone());
        manager.register(Host);
        manager.register(SimulatedSystem(environment));
        manager
    }

    /// A private manager that knows of no device yet.
    pub fn without_providers(environment: Environment) -> Self {
        Self { providers: Arc::default(), environment }
    }

    /// Adds a provider, which is asked after the earlier ones.
    pub fn register(&self, provider: impl Provider + 'static) {
        self.providers.write().unwrap_or_else(PoisonError::into_inner).push(Arc::new(provider));
    }

    /// The kind of device that a session with `options` would open.
    pub fn kind_for(&self, options: &Options) -> Result<DeviceKind, DeviceError> {
        crate::choice::kind(options, &self.environment)
    }

    /// Every provider's devices, of every kind, unattached.
    pub fn devices(&self) -> Result<Vec<Handle>, DeviceError> {
        self.listed(Some)
    }

    /// The IPU devices that match `request`, unattached, in the order in which they would be tried.
    pub fn enumerate(&self, request: &Request) -> Result<Vec<Handle>, DeviceError> {
        let mut matches = match request.wanted {
            Wanted::Ipus(_) => self.listed(|device| request.fit(device))?,
            Wanted::Id(id) => {
                let answer = self.first_answer(|provider| provider.device(id))?;
                Vec::from_iter(answer.and_then(|(device, owner)| Some(self.handle((request.fit(device)?, owner)))))
            }
        };
        matches.iter_mut().for_each(|handle| handle.timeout = request.timeout);
        if request.selection == Selection::Random {
            matches.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
        }
        Ok(matches)
    }

    /// Acquires an IPU device, or gives `None` if no match is free. It never waits.
    pub fn try_acquire(&self, request: &Request) -> Result<Option<Handle>, DeviceError> {
        request.check()?;
        for handle in self.enumerate(request)? {
            if request.connection == ConnectionType::OnDemand {
                handle.log("select", &[]);
            } else if !handle.try_attach_logging(&["select", "attach"])? {
                continue;
            }
            return Ok(Some(handle));
        }
        Ok(None)
    }

    /// Acquires an IPU device, or tells why not: there are no IPUs, none matches, or every match is in use.
    ///
    /// In the last case, with `POPTORCH_WAIT_FOR_IPU` set, it tries again every 15 seconds for as long as it takes.
    pub fn acquire(&self, request: &Request) -> Result<Handle, DeviceError> {
        let may_wait = self.environment.is_on("POPTORCH_WAIT_FOR_IPU")?;
        let period = self.environment.retry_period(WAIT_PERIOD)?;
        let (start, mut has_waited) = (Instant::now(), false);
        loop {
            if let Some(handle) = self.try_acquire(request)? {
                if has_waited {
                    handle.log("try-attach-success", &[("try-time", start.elapsed())]);
                }
                return Ok(handle);
            }
            let matches = self.enumerate(request)?;
            if matches.is_empty() {
                return Err(self.absence(request)?);
            }
            let devices = summary(&matches);
            if !may_wait {
                return Err(DeviceError::Busy { wanted: request.to_string(), devices });
            }
            if !std::mem::replace(&mut has_waited, true) {
                matches[0].log("try-attach-start", &[]);
                tracing::warn!("waiting for a device {request}, as each is in use ({devices})");
            }
            matches[0].log("try-attach-wait", &[("wait", period)]);
            thread::sleep(period);
        }
    }

    /// Makes a device that needs no hardware, unattached, from options as keys and values.
    ///
    /// `sync_pattern` must be full; an offline IPU takes another as its option `syncPattern`.
    pub fn create_host_device(
        &self,
        kind: DeviceKind,
        options: &[(&str, &str)],
        sync_pattern: SyncPattern,
    ) -> Result<Handle, DeviceError> {
        if kind == DeviceKind::Ipu {
            return Err(DeviceError::OnlyAcquired);
        }
        if sync_pattern != SyncPattern::Full {
            let cure = "give Full; an `offline-ipu` takes another as its option `syncPattern`";
            return Err(DeviceError::Conflict { kind, setting: "this sync pattern", cure });
        }
        let answer = self.first_answer(|provider| provider.create_host_device(kind, options))?;
        Ok(self.handle(answer.ok_or(DeviceError::NoProvider { kind })?))
    }

    /// An offline IPU with the figures and settings of `device`.
    pub fn offline_from_device(&self, device: &Description) -> Result<Handle, DeviceError> {
        let answer = self.first_answer(|provider| provider.offline_from_device(device))?;
        Ok(self.handle(answer.ok_or(DeviceError::NoProvider { kind: DeviceKind::OfflineIpu })?))
    }

    /// So many offline IPUs of the kind that `system` names, such as `ipu21`.
    pub fn offline_from_system(&self, system: &str, ipus: usize) -> Result<Handle, DeviceError> {
        let answer = self.first_answer(|provider| provider.offline_from_system(system, ipus))?;
        Ok(self.handle(answer.ok_or_else(|| DeviceError::Version { version: system.into() })?))
    }

    pub(crate) fn hardware(&self) -> Result<Vec<Handle>, DeviceError> {
        self.listed(|device| (device.kind == DeviceKind::Ipu).then_some(device))
    }

    /// The first device that matches `request`, free or not.
    pub(crate) fn first_match(&self, request: &Request) -> Result<Handle, DeviceError> {
        self.enumerate(request)?.into_iter().next().map_or_else(|| Err(self.absence(request)?), Ok)
    }

    /// Why nothing matches `request`.
    fn absence(&self, request: &Request) -> Result<DeviceError, DeviceError> {
        let hardware = self.hardware()?;
        Ok(match hardware.is_empty() {
            true => DeviceError::NoDriver,
            false => DeviceError::NoMatch { wanted: request.to_string(), present: summary(&hardware) },
        })
    }

    fn listed(&self, keep: impl Fn(Description) -> Option<Description>) -> Result<Vec<Handle>, DeviceError> {
        let mut handles = Vec::new();
        for provider in self.providers() {
            let kept = provider.enumerate()?.into_iter().filter_map(&keep);
            handles.extend(kept.map(|device| self.handle((device, provider.clone()))));
        }
        Ok(handles)
    }

    fn first_answer(
        &self,
        ask: impl Fn(&dyn Provider) -> Result<Option<Description>, DeviceError>,
    ) -> Result<Option<Answer>, DeviceError> {
        let answer = |provider: Arc<dyn Provider>| Some(ask(&*provider).transpose()?.map(|device| (device, provider)));
        self.providers().into_iter().find_map(answer).transpose()
    }

    /// A copy, so that no lock is held while a provider works.
    fn providers(&self) -> Vec<Arc<dyn Provider>> {
        self.providers.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn handle(&self, (device, provider): Answer) -> Handle {
        Handle::new(device, provider, self.environment.clone())
    }
}

/// A device, and the provider that it came from.
type Answer = (Description, Arc<dyn Provider>);

/// The first of each run of like devices, and how many follow it.
fn summary(devices: &[Handle]) -> String {
    let likeness = |handle: &Handle| (handle.description().target.clone(), handle.description().is_simulated);
    let runs = devices.chunk_by(|a, b| likeness(a) == likeness(b)).map(|run| match run.len() - 1 {
        0 => run[0].to_string(),
        more => format!("{} and {more} more like it", run[0]),
    });
    runs.collect::<Vec<_>>().join("; ")
}

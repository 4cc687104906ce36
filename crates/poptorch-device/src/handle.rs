use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::{Attachment, Description, DeviceError, DeviceKind, Environment, Provider, access_log};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// One device from a [`DeviceManager`](crate::DeviceManager), attached or not. Dropping it detaches.
#[derive(Debug)]
pub struct Handle {
    description: Description,
    provider: Arc<dyn Provider>,
    environment: Environment,
    pub(crate) timeout: Duration,
    hold: Mutex<Option<Hold>>,
}

/// What lasts only as long as the device is attached.
#[derive(Debug)]
struct Hold {
    attachment: Box<dyn Attachment>,
    loaded: Option<u64>,
}

impl Handle {
    pub(crate) fn new(description: Description, provider: Arc<dyn Provider>, environment: Environment) -> Self {
        Self { description, provider, environment, timeout: Duration::ZERO, hold: Mutex::new(None) }
    }

    /// What the device is.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// A model's IPU version, an attached IPU's driver version, or else a placeholder in angle brackets.
    pub fn version(&self) -> String {
        let Description { kind, model_version, target, .. } = &self.description;
        match (kind, target, &*self.hold()) {
            (DeviceKind::IpuModel, Some(target), _) => model_version.clone().unwrap_or_else(|| target.name().into()),
            (DeviceKind::Ipu, _, Some(hold)) => hold.attachment.driver_version(),
            (DeviceKind::Ipu, _, None) => "<unknown-ipu-unattached>".into(),
            (DeviceKind::OfflineIpu, ..) => "<offline-ipu>".into(),
            _ => format!("<unknown-{kind}>"),
        }
    }

    /// Whether this handle holds the device.
    pub fn is_attached(&self) -> bool {
        self.hold().is_some()
    }

    /// Whether any handle, in any process, keeps others from the device, or `None` if its provider cannot tell.
    pub fn is_in_use(&self) -> Result<Option<bool>, DeviceError> {
        self.provider.is_in_use(&self.description)
    }

    /// Attaches unless another holds the device, and tells whether this handle now does.
    pub fn try_attach(&self) -> Result<bool, DeviceError> {
        self.try_attach_logging(&["attach"])
    }

    /// The same, with these `events` in the access log if it attaches.
    pub(crate) fn try_attach_logging(&self, events: &[&str]) -> Result<bool, DeviceError> {
        self.refuse_offline()?;
        let mut hold = self.hold();
        if hold.is_none() {
            *hold = self.provider.try_attach(&self.description)?.map(|attachment| Hold { attachment, loaded: None });
            events.iter().filter(|_| hold.is_some()).for_each(|event| self.log(event, &[]));
        }
        Ok(hold.is_some())
    }

    /// Attaches, trying each second until its request's [timeout](crate::Request::with_timeout). Call it at first use.
    pub fn attach(&self) -> Result<(), DeviceError> {
        self.refuse_offline()?;
        if self.is_attached() {
            return Ok(());
        }
        let period = self.environment.retry_period(RETRY_PERIOD)?;
        let (start, timeout) = (Instant::now(), ("timeout", self.timeout));
        self.log("try-attach-start", &[timeout]);
        while !self.try_attach()? {
            let wait = period.min(self.timeout.saturating_sub(start.elapsed()));
            if wait.is_zero() {
                self.log("try-attach-fail", &[timeout, ("try-time", start.elapsed())]);
                return Err(DeviceError::Timeout { device: self.to_string(), seconds: self.timeout.as_secs_f64() });
            }
            self.log("try-attach-wait", &[timeout, ("wait", wait)]);
            thread::sleep(wait);
        }
        self.log("try-attach-success", &[timeout, ("try-time", start.elapsed())]);
        Ok(())
    }

    /// Lets the device go, if this handle holds it.
    pub fn detach(&self) -> Result<(), DeviceError> {
        self.refuse_offline()?;
        self.release("detach");
        Ok(())
    }

    /// Notes that the program which the caller knows as `program` is the one on the device.
    pub fn mark_loaded(&self, program: u64) -> Result<(), DeviceError> {
        self.refuse_offline()?;
        self.hold().as_mut().ok_or(DeviceError::AlreadyDetached)?.loaded = Some(program);
        Ok(())
    }

    /// Whether `program` is still on the device. Detaching forgets it, as another holder may then load its own.
    pub fn is_most_recently_loaded(&self, program: u64) -> bool {
        self.hold().as_ref().is_some_and(|hold| hold.loaded == Some(program))
    }

    pub(crate) fn log(&self, event: &str, times: &[(&str, Duration)]) {
        access_log::record(&self.environment, event, &self.description, times);
    }

    fn release(&self, event: &str) {
        // Logged while still held, so that the next holder's line comes after this one.
        if let Some(_hold) = self.hold().take() {
            self.log(event, &[]);
        }
    }

    fn refuse_offline(&self) -> Result<(), DeviceError> {
        if self.description.kind == DeviceKind::OfflineIpu { Err(DeviceError::Offline) } else { Ok(()) }
    }

    fn hold(&self) -> MutexGuard<'_, Option<Hold>> {
        self.hold.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.release("detach-on-destruct");
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.description.fmt(f)
    }
}

//! A provider of IPUs that are not there. Each is a lock on a file, so processes really contend for them, and the
//! operating system frees those of a process that dies.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::{env, io};

use poptorch_program::ipu::IpuTarget;

use crate::{Attachment, Description, DeviceError, Environment, Provider, version};

const FOLDER_VARIABLE: &str = "POPTORCH_SIMULATED_IPU_DIR";

/// It has no devices unless the environment asks for some.
#[derive(Debug)]
pub(crate) struct SimulatedSystem(pub(crate) Environment);

#[derive(Debug)]
struct Lock(File);

#[derive(Debug)]
struct Held {
    _ipus: Vec<Lock>,
}

impl Provider for SimulatedSystem {
    /// The single IPUs come first, then aligned pairs, then fours, and so on.
    fn enumerate(&self) -> Result<Vec<Description>, DeviceError> {
        let count = self.0.count("POPTORCH_SIMULATED_IPUS", 0..=IpuTarget::MAX_IPUS)?;
        let Some(count) = count.filter(|&count| count > 0) else { return Ok(Vec::new()) };
        let ipu = version::target(&self.0.model_version()?, 1, None)?;
        let singles: Vec<usize> = (0..count).collect();
        let groups = (0..=count.ilog2()).flat_map(|power| singles.chunks_exact(1 << power));
        let describe = |(id, group): (usize, &[usize])| Description::hardware(id, group.into(), ipu.clone());
        Ok(groups.enumerate().map(describe).map(Description::simulated).collect())
    }

    fn try_attach(&self, device: &Description) -> Result<Option<Box<dyn Attachment>>, DeviceError> {
        self.try_locks(device, |locks| locks.map(|locks| Box::new(Held { _ipus: locks }) as _))
    }

    fn is_in_use(&self, device: &Description) -> Result<Option<bool>, DeviceError> {
        self.try_locks(device, |locks| Some(locks.is_none()))
    }
}

impl SimulatedSystem {
    /// Gives `then` the locks of all the IPUs of `device`, or none.
    ///
    /// Callers take turns, so that locks which one takes only to give back never make another fail.
    fn try_locks<T>(&self, device: &Description, then: impl FnOnce(Option<Vec<Lock>>) -> T) -> Result<T, DeviceError> {
        let folder = self.folder();
        let attempt = || {
            fs::create_dir_all(&folder)?;
            let _turn = Lock::wait(&folder.join("turn.lock"))?;
            let locks = device.child_ids().iter().map(|id| Lock::try_take(&folder.join(format!("ipu-{id}.lock"))));
            Ok(then(locks.map(Result::transpose).collect::<Option<io::Result<_>>>().transpose()?))
        };
        attempt().map_err(|error: io::Error| DeviceError::Provider {
            provider: "simulated IPUs".into(),
            problem: format!(
                "cannot lock files in `{}`: {error}; set {FOLDER_VARIABLE} to a folder that you can write to",
                folder.display()
            ),
        })
    }

    fn folder(&self) -> PathBuf {
        self.0.path(FOLDER_VARIABLE).unwrap_or_else(|| {
            // Another user's folder could not be written to.
            let user = self.0.text("USER").or_else(|| self.0.text("USERNAME")).map(|user| format!("-{user}"));
            env::temp_dir().join(format!("poptorch-simulated-ipus{}", user.unwrap_or_default()))
        })
    }
}

impl Attachment for Held {
    fn driver_version(&self) -> String {
        concat!(env!("CARGO_PKG_VERSION"), " (simulated)").into()
    }
}

impl Lock {
    fn wait(path: &Path) -> io::Result<Self> {
        let file = open(path)?;
        file.lock()?;
        Ok(Self(file))
    }

    fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let file = open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// Closing is not enough while a child process that is being started shares the file.
impl Drop for Lock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(path)
}

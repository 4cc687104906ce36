//! The provider of the devices that need no hardware.

use poptorch_program::ipu::IpuTarget;

use crate::settings::Settings;
use crate::{Attachment, Description, DeviceError, DeviceKind, Provider, SyncPattern, version};

/// The tiles of a model or simulator whose options give none, and of the small model.
pub(crate) const FEW_TILES: usize = 4;

#[derive(Debug)]
pub(crate) struct Host;

/// Any number of holders can share the host.
#[derive(Debug)]
struct Shared;

impl Provider for Host {
    fn enumerate(&self) -> Result<Vec<Description>, DeviceError> {
        let kinds = [DeviceKind::Cpu, DeviceKind::IpuModel, DeviceKind::Sim, DeviceKind::OfflineIpu];
        Ok(kinds.map(|kind| Description::host(kind, IpuTarget::default())).into())
    }

    fn try_attach(&self, _: &Description) -> Result<Option<Box<dyn Attachment>>, DeviceError> {
        Ok(Some(Box::new(Shared)))
    }

    fn is_in_use(&self, _: &Description) -> Result<Option<bool>, DeviceError> {
        Ok(Some(false))
    }

    fn create_host_device(
        &self,
        kind: DeviceKind,
        options: &[(&str, &str)],
    ) -> Result<Option<Description>, DeviceError> {
        let settings = |valid| Settings::new(kind, valid, options);
        Ok(Some(match kind {
            DeviceKind::Cpu => settings(&[]).map(|_| Description::cpu())?,
            DeviceKind::IpuModel => model(&settings(&["numIPUs", "tilesPerIPU", "compileIPUCode", "ipuVersion"])?)?,
            DeviceKind::Sim => {
                Description::host(kind, target(&settings(&["numIPUs", "tilesPerIPU"])?, Some(FEW_TILES))?)
            }
            DeviceKind::OfflineIpu => {
                offline(&settings(&["numIPUs", "tilesPerIPU", "ipuVersion", "syncPattern", "gatewayMode"])?)?
            }
            _ => return Ok(None),
        }))
    }

    fn offline_from_device(&self, device: &Description) -> Result<Option<Description>, DeviceError> {
        let cure = "give a device that has IPUs";
        let no_ipus = DeviceError::Conflict { kind: DeviceKind::OfflineIpu, setting: "the figures of the CPU", cure };
        let offline = Description::host(DeviceKind::OfflineIpu, device.target.clone().ok_or(no_ipus)?);
        Ok(Some(Description { sync_pattern: device.sync_pattern, flags: device.flags.clone(), ..offline }))
    }

    fn offline_from_system(&self, system: &str, ipus: usize) -> Result<Option<Description>, DeviceError> {
        let target = version::is_version(system).then(|| version::target(system, ipus, None)).transpose()?;
        Ok(target.map(|target| Description::host(DeviceKind::OfflineIpu, target)))
    }
}

impl Attachment for Shared {
    fn driver_version(&self) -> String {
        env!("CARGO_PKG_VERSION").into()
    }
}

fn model(settings: &Settings) -> Result<Description, DeviceError> {
    Ok(Description {
        model_version: settings.text("ipuVersion").map(String::from),
        flags: vec![("compileIPUCode", settings.flag("compileIPUCode")?.unwrap_or(true))],
        ..Description::host(DeviceKind::IpuModel, target(settings, Some(FEW_TILES))?)
    })
}

fn offline(settings: &Settings) -> Result<Description, DeviceError> {
    Ok(Description {
        sync_pattern: settings.sync_pattern("syncPattern")?.unwrap_or(SyncPattern::Full),
        flags: vec![("gatewayMode", settings.flag("gatewayMode")?.unwrap_or(false))],
        ..Description::host(DeviceKind::OfflineIpu, target(settings, None)?)
    })
}

fn target(settings: &Settings, usual_tiles: Option<usize>) -> Result<IpuTarget, DeviceError> {
    let name = settings.text("ipuVersion").unwrap_or(version::DEFAULT);
    let tiles = settings.count("tilesPerIPU", IpuTarget::MAX_TILES_PER_IPU)?;
    let ipus = settings.count("numIPUs", IpuTarget::MAX_IPUS)?.unwrap_or(1);
    version::target(name, ipus, tiles.or(usual_tiles.filter(|_| !version::is_file(name))))
}

//! From a session's options and the environment to its device.

use std::sync::Arc;

use poptorch_options::Options;
use poptorch_program::ipu::IpuTarget;

use crate::host::{FEW_TILES, Host};
use crate::{
    ConnectionType, Description, DeviceError, DeviceKind, DeviceManager, Environment, Handle, Request, SyncPattern,
    round_up_ipus, version,
};

/// A device that is not yet attached.
pub(crate) struct Choice {
    pub(crate) handle: Handle,
    /// For IPUs that are acquired: what to ask for at each attachment, which may then get another of the same figures.
    pub(crate) request: Option<Request>,
}

pub(crate) fn choose(options: &Options, manager: &DeviceManager) -> Result<Choice, DeviceError> {
    let kind = kind(options, &manager.environment)?;
    check_agreement(kind, options)?;
    if options.cycle_counter() {
        return Err(DeviceError::NoCycleCounter { kind });
    }
    warn_of_unused(kind, options)?;
    let description = match kind {
        DeviceKind::Cpu => Description::cpu(),
        DeviceKind::Ipu => return hardware(options, manager),
        DeviceKind::OfflineIpu => offline(options, manager)?,
        _ => modelled(kind, options, &manager.environment)?,
    };
    Ok(Choice { handle: Handle::new(description, Arc::new(Host), manager.environment.clone()), request: None })
}

pub(crate) fn kind(options: &Options, environment: &Environment) -> Result<DeviceKind, DeviceError> {
    if let Some(kind) = options.device() {
        return Ok(kind);
    }
    let from_environment =
        || Ok::<_, DeviceError>(environment.is_on("POPTORCH_IPU_MODEL")? || is_small_model(environment)?);
    Ok(if options.use_model().map_or_else(from_environment, Ok)? {
        DeviceKind::IpuModel
    } else if options.connection_type() == ConnectionType::Never {
        DeviceKind::OfflineIpu
    } else if options.ipu_id().is_some() {
        DeviceKind::Ipu
    } else {
        DeviceKind::Cpu
    })
}

fn is_small_model(environment: &Environment) -> Result<bool, DeviceError> {
    Ok(!environment.is_on("POPTORCH_IPU_MODEL")? && environment.is_on("POPTORCH_SMALL_IPU_MODEL")?)
}

fn check_agreement(kind: DeviceKind, options: &Options) -> Result<(), DeviceError> {
    let (is_model, is_offline) = (kind == DeviceKind::IpuModel, kind == DeviceKind::OfflineIpu);
    // A script that names its IPU can still be switched to the model, as in PopTorch.
    let takes_id = kind == DeviceKind::Ipu || (is_model && options.device().is_none());
    let (setting, cure) = if options.use_model().is_some_and(|use_model| use_model != is_model) {
        ("this value of `use_model`", "set only one of `device` and `use_model`")
    } else if options.connection_type() == ConnectionType::Never && !is_offline {
        ("`connection_type` Never", "unset that, or set `device` to offline-ipu")
    } else if options.ipu_id().is_some() && !takes_id {
        ("`ipu_id`", "unset that, or set `device` to ipu")
    } else {
        return Ok(());
    };
    Err(DeviceError::Conflict { kind, setting, cure })
}

/// None of these can change a result, and one set of options may serve several devices.
fn warn_of_unused(kind: DeviceKind, options: &Options) -> Result<(), DeviceError> {
    let is_cpu = kind == DeviceKind::Cpu;
    let has_syncs = matches!(kind, DeviceKind::Ipu | DeviceKind::OfflineIpu);
    for (key, is_unused) in [
        ("ipu_version", is_cpu),
        ("num_ipus", is_cpu && options.num_ipus() > 1),
        ("tiles_per_ipu", is_cpu),
        ("available_memory_proportion", is_cpu),
        ("ipu_id", kind != DeviceKind::Ipu),
        ("sync_pattern", !has_syncs && options.sync_pattern() != SyncPattern::Full),
    ] {
        if is_unused && options.is_set(key)? {
            tracing::warn!("option `{key}` does not apply to the device `{kind}`; set `device` to one that uses it");
        }
    }
    let (proportions, ipus) = (options.get("available_memory_proportion")?, options.num_ipus());
    let named = proportions.split(',').filter_map(|entry| entry.split_once('=')?.0.parse::<usize>().ok());
    for ipu in named.filter(|&ipu| !is_cpu && ipu >= ipus) {
        tracing::warn!(
            "option `available_memory_proportion` names IPU {ipu}, but a replica has {ipus}, numbered from 0, so that \
             entry is ignored; give the proportion alone for every IPU"
        );
    }
    Ok(())
}

/// The IPUs of all replicas.
fn needed_ipus(options: &Options) -> Result<usize, DeviceError> {
    let ipus = options.num_ipus().saturating_mul(options.replication_factor());
    round_up_ipus(ipus).map(|_| ipus)
}

fn modelled(kind: DeviceKind, options: &Options, environment: &Environment) -> Result<Description, DeviceError> {
    let name = options.ipu_version().map_or_else(|| environment.model_version(), |name| Ok(name.into()))?;
    let is_small = kind == DeviceKind::IpuModel && is_small_model(environment)?;
    let target =
        version::target(&name, needed_ipus(options)?, options.tiles_per_ipu().or(is_small.then_some(FEW_TILES)))?;
    Ok(Description { model_version: Some(name), ..Description::host(kind, target) })
}

fn offline(options: &Options, manager: &DeviceManager) -> Result<Description, DeviceError> {
    let (ipus, tiles) = (needed_ipus(options)?, options.tiles_per_ipu());
    let target = match options.ipu_version() {
        Some(name) => version::target(name, ipus, tiles)?,
        None => {
            let present = manager.hardware()?.iter().find_map(|handle| handle.description().target.clone());
            version::with_tiles(present.unwrap_or_default(), tiles).with_ipus(ipus)
        }
    };
    Ok(Description { sync_pattern: options.sync_pattern(), ..Description::host(DeviceKind::OfflineIpu, target) })
}

fn hardware(options: &Options, manager: &DeviceManager) -> Result<Choice, DeviceError> {
    let needed = needed_ipus(options)?;
    let rounded = round_up_ipus(needed)?;
    if rounded != needed {
        if !options.auto_round_num_ipus() {
            return Err(DeviceError::NotPowerOfTwo { ipus: needed, rounded });
        }
        tracing::warn!("{rounded} IPUs are acquired, as that is a power of two, but only {needed} are used");
    }
    let request = options.ipu_id().map_or(Request::ipus(rounded), Request::id);
    let like: Option<IpuTarget> = options.ipu_version().map(|name| version::target(name, 1, None)).transpose()?;
    let request = Request { like, tiles: options.tiles_per_ipu(), ..request.with_sync_pattern(options.sync_pattern()) };
    // Found without attaching, so that a device of the wrong size is never waited for.
    let handle = manager.first_match(&request)?;
    let device = handle.description();
    if device.ipus() < needed {
        return Err(DeviceError::TooSmall { device: device.to_string(), needed });
    }
    if device.ipus() > rounded {
        tracing::warn!("`ipu_id` names {device}, of which only {needed} will be used");
    }
    Ok(Choice { handle, request: Some(request) })
}

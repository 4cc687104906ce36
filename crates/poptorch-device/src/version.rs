//! From the name of a kind of IPU, or a file that describes one, to its figures.

use std::fs::File;
use std::io::Read;

use poptorch_program::ipu::IpuTarget;
use toml::de::{DeTable, DeValue};

use crate::DeviceError;

pub(crate) const DEFAULT: &str = "ipu2";
const FILE_PREFIX: &str = "ipu:";
/// A description may leave it out, and then has version 1.
const FORMAT_KEY: &str = "format_version";
const FORMAT_VERSION: u64 = 1;
/// Far more than any description needs.
const MOST_FILE_BYTES: u64 = 1 << 16;
/// Keeps the model's products of figures within its integers.
const MOST_FIGURE: u64 = 1 << 40;

type Setter = fn(&mut IpuTarget, u64);

const FIGURES: [(&str, Setter); 12] = [
    ("tiles_per_ipu", |ipu, figure| ipu.tiles_per_ipu = count(figure)),
    ("bytes_per_tile", |ipu, figure| ipu.bytes_per_tile = count(figure)),
    ("clock_hz", |ipu, figure| ipu.clock_hz = figure),
    ("workers", |ipu, figure| ipu.workers = count(figure)),
    ("exchange_bytes_per_cycle", |ipu, figure| ipu.exchange_bytes_per_cycle = count(figure)),
    ("sync_cycles", |ipu, figure| ipu.sync_cycles = figure),
    ("message_cycles", |ipu, figure| ipu.message_cycles = figure),
    ("link_bytes_per_second", |ipu, figure| ipu.link_bytes_per_second = figure),
    ("link_latency_ns", |ipu, figure| ipu.link_latency_ns = figure),
    ("host_bytes_per_second", |ipu, figure| ipu.host_bytes_per_second = figure),
    ("off_chip_bytes_per_second", |ipu, figure| ipu.off_chip_bytes_per_second = figure),
    ("host_latency_ns", |ipu, figure| ipu.host_latency_ns = figure),
];

pub(crate) fn is_file(version: &str) -> bool {
    version.starts_with(FILE_PREFIX)
}

pub(crate) fn is_version(version: &str) -> bool {
    is_file(version) || IpuTarget::NAMES.contains(&version)
}

/// So many `ipus` of the kind `version`, with all their tiles unless `tiles` is given. A file's tile count wins.
pub(crate) fn target(version: &str, ipus: usize, tiles: Option<usize>) -> Result<IpuTarget, DeviceError> {
    let target = match version.strip_prefix(FILE_PREFIX) {
        Some(path) => {
            let target = read(path).map_err(|problem| DeviceError::DescriptionFile { path: path.into(), problem })?;
            if let Some(tiles) = tiles.filter(|&tiles| tiles != target.tiles_per_ipu) {
                tracing::warn!("{tiles} tiles were asked for, but `{path}` decides, and has {}", target.tiles_per_ipu);
            }
            target
        }
        None => {
            let target = IpuTarget::named(version).ok_or_else(|| DeviceError::Version { version: version.into() })?;
            with_tiles(target, tiles)
        }
    };
    let target = target.with_ipus(ipus);
    target.check()?;
    Ok(target)
}

/// `ipu` with so many `tiles`, if they are given, and a warning if it has fewer.
pub(crate) fn with_tiles(ipu: IpuTarget, tiles: Option<usize>) -> IpuTarget {
    let (name, real) = (ipu.name(), ipu.tiles_per_ipu);
    if let Some(tiles) = tiles.filter(|&tiles| tiles > real) {
        tracing::warn!("{name} has {real} tiles, so a chip with {tiles} does not exist; ask for at most {real}");
    }
    ipu.with_tiles(tiles.unwrap_or(real))
}

fn read(path: &str) -> Result<IpuTarget, String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MOST_FILE_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|error| format!("{error}; give a TOML file of figures"))? as u64 > MOST_FILE_BYTES {
        return Err(format!("it is longer than {MOST_FILE_BYTES} bytes; give a TOML file of figures"));
    }
    let table = DeTable::parse(&text).map_err(|error| format!("it is not valid TOML: {error}"))?;
    let entries = || table.get_ref().iter().map(|(key, value)| (&**key.get_ref(), value.get_ref()));
    if entries().any(|(key, value)| key == FORMAT_KEY && figure(value) != Some(FORMAT_VERSION)) {
        return Err(format!(
            "this release reads only `{FORMAT_KEY}` = {FORMAT_VERSION}; use the one that it was written for"
        ));
    }
    let base = entries().find(|(key, _)| *key == "version").map_or(Some(DEFAULT), |(_, value)| value.as_str());
    let names = || format!("`version` must be one of {}", IpuTarget::NAMES.join(", "));
    let mut target = base.and_then(IpuTarget::named).ok_or_else(names)?;
    for (key, value) in entries().filter(|(key, _)| !["version", FORMAT_KEY].contains(key)) {
        let keys = || format!("it has a key `{key}`; the valid ones are version, {}", FIGURES.map(|f| f.0).join(", "));
        let (_, set) = FIGURES.iter().find(|(known, _)| *known == key).ok_or_else(keys)?;
        set(&mut target, figure(value).ok_or_else(|| format!("`{key}` must be a whole number up to {MOST_FIGURE}"))?);
    }
    target.check().map_err(|error| error.to_string())?;
    Ok(target)
}

fn figure(value: &DeValue) -> Option<u64> {
    let DeValue::Integer(number) = value else { return None };
    u64::from_str_radix(number.as_str(), number.radix()).ok().filter(|&figure| figure <= MOST_FIGURE)
}

fn count(figure: u64) -> usize {
    usize::try_from(figure).unwrap_or(usize::MAX)
}

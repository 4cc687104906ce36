//! `poptorch devices`.

use anyhow::Result;
use poptorch_device::{DeviceKind, DeviceManager, Handle};
use serde_json::{Value, json};

use crate::report::Report;

const HEADINGS: [&str; 8] = ["device", "id", "IPUs", "version", "tiles/IPU", "KiB/tile", "state", ""];

/// Lists every device, attaching to none.
pub(crate) fn list() -> Result<Report> {
    let devices = DeviceManager::global().devices()?;
    let (mut rows, mut described) = (vec![HEADINGS.map(String::from)], Vec::new());
    for device in &devices {
        let is_in_use = device.is_in_use()?;
        rows.push(row(device, is_in_use));
        described.push(describe(device, is_in_use));
    }
    let mut report = Report::default();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        report.note(cells.collect::<String>().trim_end());
    }
    report.note("");
    if devices.iter().all(|device| device.description().kind() != DeviceKind::Ipu) {
        report.note("No IPU driver is installed. POPTORCH_SIMULATED_IPUS=N adds N simulated IPUs.");
    }
    report.note("Choose one with --device, and an IPU by its id with --option ipu_id=ID.").key("devices", described);
    Ok(report)
}

fn row(device: &Handle, is_in_use: Option<bool>) -> [String; 8] {
    let description = device.description();
    let kind = description.kind();
    let figures = description.ipu_target().map(|ipu| {
        let (ipus, tiles, kibibytes) = (ipu.ipus, ipu.tiles_per_ipu, ipu.bytes_per_tile >> 10);
        [ipus.to_string(), ipu.name().into(), tiles.to_string(), kibibytes.to_string()]
    });
    let [ipus, version, tiles, memory] = figures.unwrap_or_else(|| ["-"; 4].map(String::from));
    let name = if description.is_simulated() { format!("{kind} (simulated)") } else { kind.to_string() };
    let id = if kind == DeviceKind::Ipu { description.id().to_string() } else { "-".into() };
    let state = match is_in_use {
        _ if kind != DeviceKind::Ipu => "-",
        Some(true) => "in use",
        Some(false) => "free",
        None => "unknown",
    };
    let about = match (kind, description.child_ids()) {
        (DeviceKind::Cpu, _) => "this processor, the default".into(),
        (DeviceKind::IpuModel, _) => "the CPU's numbers, an IPU's memory and cycles".into(),
        (DeviceKind::Sim, _) => "runs the IPU's program tile by tile".into(),
        (DeviceKind::OfflineIpu, _) => "compiles, and cannot run".into(),
        (_, children @ [_, _, ..]) => format!("made of {children:?}"),
        _ => String::new(),
    };
    [name, id, ipus, version, tiles, memory, state.into(), about]
}

fn describe(device: &Handle, is_in_use: Option<bool>) -> Value {
    let description = device.description();
    let ipu = description.ipu_target();
    json!({
        "device": description.kind().name(),
        "id": (description.kind() == DeviceKind::Ipu).then_some(description.id()),
        "simulated": description.is_simulated(),
        "ipus": description.ipus(),
        "child_ids": description.child_ids(),
        "ipu_version": ipu.map(|ipu| ipu.name()),
        "tiles_per_ipu": ipu.map(|ipu| ipu.tiles_per_ipu),
        "bytes_per_tile": ipu.map(|ipu| ipu.bytes_per_tile),
        "clock_hz": ipu.map(|ipu| ipu.clock_hz),
        "in_use": is_in_use,
    })
}

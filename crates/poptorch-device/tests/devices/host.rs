//! The devices that need no hardware, and their options.

use std::fs;

use poptorch_device::DeviceKind::{self, Cpu, Ipu, IpuModel, OfflineIpu, Sim};
use poptorch_device::{DeviceError, Handle, IpuTarget, Request, SyncPattern};

use crate::{System, Warnings, assert_says, manager, open, pairs};

fn create(kind: DeviceKind, options: &str) -> Result<Handle, DeviceError> {
    manager("").create_host_device(kind, &pairs(options), SyncPattern::Full)
}

#[test]
fn each_kind_has_its_defaults_and_takes_its_options() {
    for (kind, options, shown, version) in [
        (Cpu, "", "cpu", "<unknown-cpu>"),
        (IpuModel, "", "ipu-model (1 x ipu2, 4 tiles)", "ipu2"),
        (IpuModel, "numIPUs=3 tilesPerIPU=7 ipuVersion=ipu1", "ipu-model (3 x ipu1, 7 tiles)", "ipu1"),
        (Sim, "", "sim (1 x ipu2, 4 tiles)", "<unknown-sim>"),
        (Sim, "numIPUs=5 numIPUs=2 tilesPerIPU=9", "sim (2 x ipu2, 9 tiles)", "<unknown-sim>"),
        (OfflineIpu, "", "offline-ipu (1 x ipu2, 1472 tiles)", "<offline-ipu>"),
        (OfflineIpu, "ipuVersion=ipu1 numIPUs=3", "offline-ipu (3 x ipu1, 1216 tiles)", "<offline-ipu>"),
    ] {
        let device = create(kind, options).unwrap();
        assert_eq!((&*device.to_string(), &*device.version()), (shown, version));
        assert_eq!((device.description().id(), device.description().child_ids()), (0, &[][..]), "{shown}");
        assert!(!device.is_attached(), "{shown}");
    }
    assert_eq!([IpuModel, Cpu, Ipu, OfflineIpu, Sim].map(DeviceKind::code), [0, 1, 2, 3, 4]);
}

#[test]
fn an_offline_ipu_honours_its_tiles_and_keeps_its_gateway_mode() {
    let device = create(OfflineIpu, "tilesPerIPU=64 gatewayMode=true syncPattern=replicaAndLadder").unwrap();
    let copy = manager("").offline_from_device(device.description()).unwrap();
    for device in [device.description(), copy.description()] {
        assert_eq!(device.ipu_target().unwrap().tiles_per_ipu, 64);
        assert_eq!(device.flags(), [("syncConfiguration", "intraReplicaAndLadder"), ("gatewayMode", "true")]);
    }
    assert_eq!(create(OfflineIpu, "").unwrap().description().flags(), [("gatewayMode", "false")]);
}

#[test]
fn enumeration_keeps_the_true_kinds() {
    let devices = System::new(1).manager("").devices().unwrap();
    let kinds: Vec<_> = devices.iter().map(|device| device.description().kind()).collect();
    assert_eq!(kinds, [Cpu, IpuModel, Sim, OfflineIpu, Ipu]);
    for request in [Request::ipus(1), Request::id(0)] {
        assert!(manager("").enumerate(&request).unwrap().is_empty(), "{request}");
    }
}

#[test]
fn options_are_parsed_strictly() {
    for (options, expected) in [("", "true"), ("compileIPUCode=TRUE", "true"), ("compileIPUCode=False", "false")] {
        assert_eq!(create(IpuModel, options).unwrap().description().flags(), [("compileIPUCode", expected)]);
    }
    for (kind, options, words) in [
        (Cpu, "numIPUs=1", "device `cpu` has no option `numIPUs`; it takes none"),
        (Sim, "ipuVersion=ipu2", "the valid ones are numIPUs, tilesPerIPU"),
        (IpuModel, "tiles=4", "numIPUs, tilesPerIPU, compileIPUCode, ipuVersion"),
        (OfflineIpu, "compileIPUCode=true", "numIPUs, tilesPerIPU, ipuVersion, syncPattern, gatewayMode"),
        (IpuModel, "compileIPUCode=1", "cannot be `1`; give true or false"),
        (OfflineIpu, "gatewayMode=yes", "give true or false"),
        (OfflineIpu, "syncPattern=ladder", "full, singlePipeline, replicaAndLadder"),
        (IpuModel, "ipuVersion=ipu0", "ipu1, ipu2, ipu21, bow"),
        (IpuModel, "ipuVersion=my-ipu:file", "there is no IPU version `my-ipu:file`"),
        (Ipu, "", "only acquired"),
    ] {
        assert_says(create(kind, options), words);
    }
    for count in ["-1", "2x", "+2", "0", "", "1.0", "16385", "99999999999999999999"] {
        assert_says(create(Sim, &format!("numIPUs={count}")), "a whole number from 1 to 64");
        assert_says(create(Sim, &format!("tilesPerIPU={count}")), "a whole number from 1 to 16384");
    }
    assert_says(manager("").create_host_device(IpuModel, &[], SyncPattern::SinglePipeline), "give Full");
}

#[test]
fn a_file_describes_an_ipu_and_its_tile_count_wins() {
    let folder = System::new(0);
    let figures = "tiles_per_ipu = 100\nbytes_per_tile = 1_000\nclock_hz = 0x10\nworkers = 2\nversion = 'ipu1'\n\
                   exchange_bytes_per_cycle = 8\nsync_cycles = 0\nlink_bytes_per_second = 11\nlink_latency_ns = 12\n\
                   host_bytes_per_second = 13\nhost_latency_ns = 14";
    fs::write(folder.path("ipu.toml"), figures).unwrap();
    let mut expected = IpuTarget::named("ipu1").unwrap().with_ipus(2).with_tiles(100);
    (expected.bytes_per_tile, expected.clock_hz, expected.workers) = (1000, 16, 2);
    (expected.exchange_bytes_per_cycle, expected.sync_cycles) = (8, 0);
    (expected.link_bytes_per_second, expected.link_latency_ns) = (11, 12);
    (expected.host_bytes_per_second, expected.host_latency_ns) = (13, 14);
    let version = format!("ipu:{}", folder.path("ipu.toml").display());
    for (tiles, warns) in [("", false), ("tilesPerIPU=8", true)] {
        let warnings = Warnings::default();
        let device = warnings.during(|| create(IpuModel, &format!("ipuVersion={version} numIPUs=2 {tiles}"))).unwrap();
        assert_eq!((device.description().ipu_target(), &device.version()), (Some(&expected), &version));
        assert_eq!(warnings.text().contains("8 tiles were asked for"), warns);
    }
    let device = open(&manager(&format!("POPTORCH_IPU_MODEL_VERSION={version}")), "use_model=true num_ipus=2");
    assert_eq!(device.unwrap().ipu_target(), Some(&expected));
}

#[test]
fn a_bad_file_is_explained() {
    let folder = System::new(0);
    let load = || create(IpuModel, &format!("ipuVersion=ipu:{}", folder.path("ipu.toml").display()));
    assert_says(load(), "ipu.toml` cannot be used");
    for (text, words) in [
        ("tiles = 4", "the valid ones are version, tiles_per_ipu, bytes_per_tile"),
        ("workers = ", "not valid TOML"),
        ("workers = -1", "`workers` must be a whole number"),
        ("clock_hz = 1.5e9", "`clock_hz` must be a whole number"),
        ("sync_cycles = 9223372036854775807", "`sync_cycles` must be a whole number up to"),
        ("tiles_per_ipu = 0", "tiles per IPU"),
        ("version = 2", "`version` must be one of"),
        (&" ".repeat(70_000), "longer than"),
    ] {
        fs::write(folder.path("ipu.toml"), text).unwrap();
        assert_says(load(), words);
    }
}

#[test]
fn an_offline_ipu_comes_from_a_device_or_a_name_and_never_attaches() {
    let system = System::new(2);
    let manager = system.manager("");
    let hardware = manager.acquire(&Request::ipus(2).with_tiles(16)).unwrap();
    let copy = manager.offline_from_device(hardware.description()).unwrap();
    assert_eq!(copy.to_string(), "offline-ipu (2 x ipu2, 16 tiles)");
    let named = manager.offline_from_system("ipu21", 3).unwrap();
    assert_eq!(named.to_string(), "offline-ipu (3 x ipu21, 1472 tiles)");
    for result in [named.attach(), named.try_attach().map(drop), named.detach()] {
        assert_eq!(result, Err(DeviceError::Offline));
    }
    assert_says(manager.offline_from_system("pod", 1), "no IPU version `pod`");
    assert_says(manager.offline_from_system("ipu2", 0), "IPUs");
    assert_says(manager.offline_from_device(create(Cpu, "").unwrap().description()), "a device that has IPUs");
}

#[test]
fn detaching_forgets_what_was_loaded() {
    let device = create(IpuModel, "").unwrap();
    assert_eq!(device.mark_loaded(7), Err(DeviceError::AlreadyDetached));
    device.attach().unwrap();
    device.mark_loaded(7).unwrap();
    assert_eq!([7, 8].map(|program| device.is_most_recently_loaded(program)), [true, false]);
    device.detach().unwrap();
    device.attach().unwrap();
    assert!(!device.is_most_recently_loaded(7));
}

#[test]
fn a_description_of_version_1_opens_and_a_later_one_is_refused() {
    let (path, folder) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version-1.toml"), tempfile::tempdir().unwrap());
    let device = create(IpuModel, &format!("ipuVersion=ipu:{path}")).unwrap();
    assert_eq!(
        device.description().ipu_target().map(|it| (it.tiles_per_ipu, it.bytes_per_tile)),
        Some((2048, 1 << 20))
    );
    let later = folder.path().join("ipu.toml");
    std::fs::write(&later, "format_version = 2").unwrap();
    let error = create(IpuModel, &format!("ipuVersion=ipu:{}", later.display())).unwrap_err();
    assert!(error.to_string().contains("reads only `format_version` = 1"), "{error}");
}

//! An IPU if one is free, or else a model.

use poptorch_device::DeviceKind::{Ipu, IpuModel};

use crate::{System, assert_says, manager};

#[test]
fn the_model_stands_in_once_every_ipu_is_taken_and_keeps_the_tile_count() {
    let system = System::new(2);
    let (manager, mut held) = (system.manager(""), Vec::new());
    for (case, asked, kind, tiles, is_virtual) in [
        ("more tiles than an IPU has", 2000, IpuModel, 2000, false),
        ("a whole IPU", 0, Ipu, 1472, false),
        ("a part of one", 16, Ipu, 16, true),
        ("none is free", 16, IpuModel, 16, false),
        ("none is free, all tiles", 0, IpuModel, 1472, false),
    ] {
        let handle = manager.ipu_or_model(asked).unwrap();
        let device = handle.description();
        let found = (device.kind(), device.ipu_target().unwrap().tiles(), device.is_virtual(), handle.is_attached());
        assert_eq!(found, (kind, tiles, is_virtual, true), "{case}");
        held.push(handle);
    }
}

#[test]
fn no_driver_is_needed() {
    assert_eq!(manager("").ipu_or_model(7).unwrap().to_string(), "ipu-model (1 x ipu2, 7 tiles)");
    assert_says(manager("").ipu_or_model(usize::MAX), "tilesPerIPU");
}

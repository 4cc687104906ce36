//! Which device a session's options and the environment choose, and its attachment.

use std::thread;

use poptorch_device::{DeviceError, DeviceKind, Request, SyncPattern};

use crate::{System, Warnings, assert_says, manager, open};

#[test]
fn the_options_decide_and_then_the_environment() {
    let (model, small) = ("POPTORCH_IPU_MODEL=1", "POPTORCH_SMALL_IPU_MODEL=1");
    for (variables, settings, expected) in [
        ("", "", "cpu"),
        ("POPTORCH_IPU_MODEL=0 POPTORCH_SMALL_IPU_MODEL=", "", "cpu"),
        ("POPTORCH_SIMULATED_IPUS=2", "", "cpu"),
        (model, "use_model=false", "cpu"),
        (model, "device=cpu replication_factor=100", "cpu"),
        (model, "", "ipu-model (1 x ipu2, 1472 tiles)"),
        (model, "ipu_id=3", "ipu-model (1 x ipu2, 1472 tiles)"),
        (small, "", "ipu-model (1 x ipu2, 4 tiles)"),
        (small, "tiles_per_ipu=7", "ipu-model (1 x ipu2, 7 tiles)"),
        (small, "device=sim", "sim (1 x ipu2, 1472 tiles)"),
        ("POPTORCH_IPU_MODEL=-2 POPTORCH_SMALL_IPU_MODEL=1", "", "ipu-model (1 x ipu2, 1472 tiles)"),
        ("POPTORCH_IPU_MODEL_VERSION=ipu1", "use_model=true", "ipu-model (1 x ipu1, 1216 tiles)"),
        ("POPTORCH_IPU_MODEL_VERSION=ipu1", "device=sim ipu_version=bow", "sim (1 x bow, 1472 tiles)"),
        ("", "use_model=true num_ipus=3 replication_factor=2", "ipu-model (6 x ipu2, 1472 tiles)"),
        ("", "connection_type=Never ipu_version=21 num_ipus=3", "offline-ipu (3 x ipu21, 1472 tiles)"),
        // With no version, an offline IPU is like the hardware, and with no hardware it is an ipu2.
        ("", "connection_type=Never", "offline-ipu (1 x ipu2, 1472 tiles)"),
        (
            "POPTORCH_SIMULATED_IPUS=1 POPTORCH_IPU_MODEL_VERSION=ipu1",
            "device=offline-ipu tiles_per_ipu=8",
            "offline-ipu (1 x ipu1, 8 tiles)",
        ),
    ] {
        let device = open(&manager(variables), settings).unwrap();
        assert_eq!(device.description().to_string(), expected, "{variables} {settings}");
        assert_eq!(device.ipu_target().is_none(), expected == "cpu");
        assert_eq!(device.is_attached(), device.kind() != DeviceKind::OfflineIpu);
    }
}

#[test]
fn what_cannot_be_had_is_refused() {
    for (variables, settings, words) in [
        ("", "device=ipu", "no IPU driver"),
        ("", "ipu_id=0 connection_type=OnDemand", "no IPU driver"),
        ("", "device=cpu use_model=true", "only one of `device` and `use_model`"),
        ("", "device=ipu-model use_model=false", "only one of `device` and `use_model`"),
        ("POPTORCH_IPU_MODEL=1", "connection_type=Never", "`ipu-model` cannot be used with `connection_type` Never"),
        ("", "connection_type=Never ipu_id=0", "`offline-ipu` cannot be used with `ipu_id`"),
        ("", "device=cpu ipu_id=0", "set `device` to ipu"),
        ("", "device=sim num_ipus=13 replication_factor=5", "65 IPUs cannot be used"),
        ("POPTORCH_IPU_MODEL=true", "", "POPTORCH_IPU_MODEL cannot be `true`"),
        ("POPTORCH_IPU_MODEL=1 POPTORCH_IPU_MODEL_VERSION=ipu3", "", "POPTORCH_IPU_MODEL_VERSION cannot be `ipu3`"),
    ] {
        assert_says(open(&manager(variables), settings), words);
    }
    let system = System::new(4);
    for (settings, words) in [
        ("device=ipu num_ipus=3", "`auto_round_num_ipus`"),
        ("device=ipu replication_factor=8", "no device of 8 IPUs"),
        ("device=ipu ipu_version=1", "no device of 1 IPU, version ipu1"),
        ("ipu_id=0 replication_factor=2", "2 IPUs are needed, but `ipu_id` names simulated ipu 0"),
    ] {
        assert_says(open(&system.manager("POPTORCH_WAIT_FOR_IPU=1"), settings), words);
    }
    for kind in ["cpu", "ipu-model", "sim", "offline-ipu", "ipu"] {
        let settings = format!("device={kind} instrumentWithHardwareCycleCounter=true");
        assert_says(open(&system.manager(""), &settings), "`poptorch profile`");
    }
    assert_eq!(system.log(), "", "a refused session attaches to nothing");
}

#[test]
fn spare_ipus_and_unused_options_draw_warnings() {
    let system = System::new(4);
    for (settings, held, per_replica, warning) in [
        ("device=ipu num_ipus=2 replication_factor=2", 4, 2, ""),
        ("device=ipu num_ipus=3 auto_round_num_ipus=true", 4, 3, "only 3 are used"),
        ("ipu_id=4", 2, 1, "only 1 will be used"),
        ("tiles_per_ipu=4", 0, 0, "`tiles_per_ipu` does not apply to the device `cpu`"),
        ("device=sim sync_pattern=1", 1, 1, "`sync_pattern` does not apply"),
    ] {
        let warnings = Warnings::default();
        let device = warnings.during(|| open(&system.manager(""), settings)).unwrap();
        let ipus = (device.description().ipus(), device.ipu_target().map_or(0, |target| target.ipus));
        assert_eq!(ipus, (held, per_replica), "{settings}");
        assert!(warnings.text().contains(warning) && warnings.text().is_empty() == warning.is_empty(), "{settings}");
    }
    for kind in ["ipu", "offline-ipu"] {
        let device = open(&system.manager(""), &format!("device={kind} sync_pattern=2")).unwrap();
        assert_eq!(device.description().sync_pattern(), SyncPattern::ReplicaAndLadder);
    }
}

#[test]
fn attaching_or_detaching_twice_is_an_error() {
    let system = System::new(1);
    for kind in ["cpu", "ipu-model", "sim", "ipu"] {
        let mut device = open(&system.manager(""), &format!("device={kind} connection_type=OnDemand")).unwrap();
        assert_eq!((device.is_attached(), device.detach()), (false, Err(DeviceError::AlreadyDetached)), "{kind}");
        assert_eq!([device.attach(), device.attach()], [Ok(()), Err(DeviceError::AlreadyAttached)], "{kind}");
        assert_eq!([device.detach(), device.detach()], [Ok(()), Err(DeviceError::AlreadyDetached)], "{kind}");
        assert_eq!((device.ensure_ready(), device.is_attached()), (Ok(()), true), "{kind}");
    }
    let mut offline = open(&manager(""), "device=offline-ipu").unwrap();
    for result in [offline.attach(), offline.detach(), offline.ensure_ready()] {
        assert_eq!(result, Err(DeviceError::Offline));
    }
}

#[test]
fn attaching_acquires_afresh_and_a_failure_leaves_a_usable_device() {
    let system = System::new(2);
    let manager = system.manager("");
    let mut device = open(&manager, "device=ipu tiles_per_ipu=8").unwrap();
    device.detach().unwrap();
    let (_first, second) = (manager.acquire(&Request::id(0)).unwrap(), manager.acquire(&Request::id(1)).unwrap());
    assert!(matches!(device.attach(), Err(DeviceError::Busy { .. })));
    assert_eq!((device.is_attached(), device.detach()), (false, Err(DeviceError::AlreadyDetached)));
    second.detach().unwrap();
    device.attach().unwrap();
    assert_eq!(device.to_string(), "simulated ipu 1 (1 x ipu2, 8 tiles, virtual)");
    assert_eq!(second.try_attach(), Ok(false));
    drop(device);
    assert_eq!(second.try_attach(), Ok(true));
}

#[test]
fn threads_that_share_a_device_attach_it_once() {
    let system = System::new(4);
    let device = open(&system.manager(""), "device=ipu connection_type=OnDemand").unwrap();
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| device.ensure_ready().unwrap())));
    assert_eq!(system.events(), ["select[0]", "attach[0]"]);
}

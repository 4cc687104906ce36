//! Acquiring simulated IPUs within one process.

use std::time::Duration;
use std::{fs, iter, thread};

use poptorch_device::ConnectionType::{Never, OnDemand};
use poptorch_device::{DeviceError, Handle, Request, Selection, SyncPattern, round_up_ipus};

use crate::{System, Warnings, assert_says, manager, wait_until};

fn id(handle: &Handle) -> usize {
    handle.description().id()
}

#[test]
fn single_ipus_come_first_and_then_aligned_groups() {
    let devices = System::new(5).manager("").devices().unwrap();
    let ipus = devices.iter().map(Handle::description).filter(|device| device.is_simulated());
    let expected: [&[usize]; 8] = [&[0], &[1], &[2], &[3], &[4], &[0, 1], &[2, 3], &[0, 1, 2, 3]];
    assert!(ipus.map(|device| (device.id(), device.child_ids())).eq(expected.into_iter().enumerate()));
}

#[test]
fn a_device_is_free_only_if_all_its_ipus_are() {
    let system = System::new(4);
    let manager = system.manager("");
    let one = manager.acquire(&Request::id(1)).unwrap();
    assert!(manager.try_acquire(&Request::ipus(4)).unwrap().is_none());
    let pair = manager.acquire(&Request::ipus(2)).unwrap();
    assert_eq!(pair.description().child_ids(), [2, 3]);
    let in_use: Vec<_> = manager.devices().unwrap()[4..].iter().map(|ipu| ipu.is_in_use().unwrap().unwrap()).collect();
    assert_eq!(in_use, [false, true, true, true, true, true, true]);
    // The tries that failed on IPU 1 gave IPU 0 back.
    assert_eq!(id(&manager.acquire(&Request::ipus(1)).unwrap()), 0);
    drop(one);
    pair.detach().unwrap();
    assert_eq!(manager.acquire(&Request::ipus(4)).unwrap().to_string(), "simulated ipu 6 (4 x ipu2, 1472 tiles)");
}

#[test]
fn threads_that_race_each_get_an_ipu_of_their_own() {
    let system = System::new(8);
    let manager = system.manager("");
    let held = thread::scope(|scope| {
        let looker = || manager.devices().unwrap().iter().for_each(|device| _ = device.is_in_use().unwrap());
        scope.spawn(looker);
        [(); 8].map(|()| scope.spawn(|| manager.acquire(&Request::ipus(1)).unwrap())).map(|one| one.join().unwrap())
    });
    let mut ids = held.each_ref().map(id);
    ids.sort();
    assert_eq!(ids, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_failure_says_which_it_is() {
    let system = System::new(2);
    let simulated = system.manager("");
    let _held = simulated.acquire(&Request::ipus(2)).unwrap();
    for (request, words) in [
        (Request::ipus(1), "every device of 1 IPU is in use (simulated ipu 0"),
        (Request::ipus(4), "there are IPUs, but no device of 4 IPUs"),
        (Request::id(3), "no device with id 3"),
        (Request::ipus(1).with_tiles(1473), "no device of 1 IPU, 1473 tiles each"),
        (Request::ipus(3), "so 3 would take 4"),
        (Request::ipus(0), "ask for 1 to 64"),
        (Request::ipus(128), "ask for 1 to 64"),
        (Request::ipus(1).with_connection_type(Never), "use an `offline-ipu`"),
    ] {
        assert_says(simulated.acquire(&request), words);
    }
    for words in ["no IPU driver", "`cpu`", "`ipu-model`", "`sim`", "`offline-ipu`", "POPTORCH_SIMULATED_IPUS"] {
        assert_says(manager("").acquire(&Request::ipus(1)), words);
    }
    assert!(manager("").try_acquire(&Request::id(0)).unwrap().is_none());
    for variable in ["POPTORCH_SIMULATED_IPUS=65", "POPTORCH_WAIT_FOR_IPU=yes", "POPTORCH_IPU_RETRY_MS=0"] {
        assert_says(system.manager(variable).acquire(&Request::ipus(1)), variable.split('=').next().unwrap());
    }
    let blocked = System::new(1);
    fs::write(blocked.path("locks"), "").unwrap();
    assert_says(blocked.manager("").acquire(&Request::ipus(1)), "set POPTORCH_SIMULATED_IPU_DIR");
}

#[test]
fn counts_round_up_to_a_power_of_two() {
    let rounded = [0, 1, 2, 3, 5, 33, 64, 65, usize::MAX].map(|ipus| round_up_ipus(ipus).unwrap_or(0));
    assert_eq!(rounded, [0, 1, 2, 4, 8, 64, 64, 0, 0]);
}

#[test]
fn fewer_tiles_make_a_virtual_device_that_holds_the_whole_ipu() {
    let system = System::new(1);
    let manager = system.manager("");
    for (tiles, shown) in [(0, "1472 tiles"), (1472, "1472 tiles"), (64, "64 tiles, virtual")] {
        let request = Request::ipus(1).with_tiles(tiles).with_sync_pattern(SyncPattern::SinglePipeline);
        let device = manager.acquire(&request).unwrap();
        assert_eq!(device.to_string(), format!("simulated ipu 0 (1 x ipu2, {shown})"));
        assert_eq!(device.description().flags(), [("syncConfiguration", "ipuAndAll")]);
        assert!(manager.try_acquire(&request).unwrap().is_none());
    }
}

#[test]
fn random_selection_is_one_fixed_shuffle() {
    let system = System::new(16);
    let (manager, request) = (system.manager(""), Request::ipus(1).with_selection(Selection::Random));
    let drain = || iter::from_fn(|| manager.try_acquire(&request).unwrap()).collect::<Vec<_>>();
    let mut order: Vec<_> = drain().iter().map(id).collect();
    assert_eq!(drain().iter().map(id).collect::<Vec<_>>(), order);
    assert!(!order.is_sorted());
    order.sort();
    assert!(order.into_iter().eq(0..16));
}

#[test]
fn the_log_has_each_change_of_state_once() {
    let system = System::new(2);
    let device = system.manager("").acquire(&Request::ipus(2)).unwrap();
    assert!(device.try_attach().unwrap() && device.version().ends_with("(simulated)"));
    device.detach().unwrap();
    device.detach().unwrap();
    assert_eq!(device.version(), "<unknown-ipu-unattached>");
    device.attach().unwrap();
    drop(device);
    let events =
        ["select", "attach", "detach", "try-attach-start", "attach", "try-attach-success", "detach-on-destruct"];
    assert_eq!(system.events(), events.map(|event| format!("{event}[0,1]")));
    assert!(system.log().lines().all(|line| line.ends_with(", simulated:true")));
}

#[test]
fn a_log_that_cannot_be_written_costs_only_a_warning() {
    let (system, warnings) = (System::new(1), Warnings::default());
    fs::create_dir(system.path("log")).unwrap();
    assert!(warnings.during(|| system.manager("").acquire(&Request::ipus(1)).unwrap().is_attached()));
    assert!(warnings.text().contains("cannot write the access log"));
}

#[test]
fn on_demand_takes_the_first_match_and_tries_until_its_timeout() {
    let system = System::new(2);
    let (manager, request) = (system.manager(""), Request::ipus(1).with_connection_type(OnDemand));
    let held = manager.acquire(&Request::id(0)).unwrap();
    let device = manager.acquire(&request).unwrap();
    assert_eq!((id(&device), device.is_attached()), (0, false));
    assert!(matches!(device.attach(), Err(DeviceError::Timeout { seconds: 0.0, .. })));
    assert_eq!(system.events()[2..], ["select[0]", "try-attach-start[0]", "try-attach-fail[0]"]);
    let brief = manager.acquire(&request.clone().with_timeout(Duration::from_millis(20))).unwrap();
    assert_says(brief.attach(), "simulated ipu 0 (1 x ipu2, 1472 tiles) was still in use after 0.02 s");
    assert!(system.log().contains("event:try-attach-fail, ipus:[0], timeout:0.02, try-time:"));

    fs::remove_file(system.path("log")).unwrap();
    let patient = manager.acquire(&request.with_timeout(Duration::MAX)).unwrap();
    let waiter = thread::spawn(move || patient.attach().map(|()| patient));
    wait_until(|| system.log().matches("wait:0.005").count() > 1);
    drop(held);
    let patient = waiter.join().unwrap().unwrap();
    assert!(patient.is_attached());
    assert_eq!(system.events().last().unwrap(), "try-attach-success[0]");
}

#[test]
fn whether_to_wait_is_decided_for_each_request() {
    let system = System::new(1);
    let (manager, warnings) = (system.manager("POPTORCH_WAIT_FOR_IPU=1"), Warnings::default());
    let too_large = || assert!(matches!(manager.acquire(&Request::ipus(2)), Err(DeviceError::NoMatch { .. })));
    too_large();
    let held = manager.acquire(&Request::ipus(1)).unwrap();
    let (shared, heard) = (manager.clone(), warnings.clone());
    let waiter = thread::spawn(move || heard.during(|| shared.acquire(&Request::ipus(1))));
    wait_until(|| warnings.text().contains("waiting for a device of 1 IPU"));
    drop(held);
    assert!(waiter.join().unwrap().unwrap().is_attached());
    too_large();
    assert_says(crate::manager("POPTORCH_WAIT_FOR_IPU=1").acquire(&Request::ipus(1)), "no IPU driver");
}

#[test]
fn a_wait_for_an_ipu_is_logged() {
    let system = System::new(1);
    let manager = system.manager("POPTORCH_WAIT_FOR_IPU=1");
    let held = manager.acquire(&Request::ipus(1)).unwrap();
    let waiter = thread::spawn(move || manager.acquire(&Request::ipus(1)));
    wait_until(|| system.log().contains("try-attach-wait, ipus:[0], wait:0.005"));
    drop(held);
    let _device = waiter.join().unwrap().unwrap();
    let mut events = system.events().split_off(2);
    events.retain(|event| !["try-attach-wait[0]", "detach-on-destruct[0]"].contains(&&**event));
    assert_eq!(events, ["try-attach-start[0]", "select[0]", "attach[0]", "try-attach-success[0]"]);
}

//! Contention between real processes, which are this test program started again.

use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use poptorch_device::{Device, DeviceError, DeviceKind, Request};
use poptorch_options::Options;

use crate::{System, Warnings, wait_until};

const ROLE: &str = "DEVICE_TEST_WAITING_FILE";

/// A process that acquires one IPU from the global manager, and holds it until its input is closed.
struct Holder(Child);

impl Holder {
    fn start(system: &System, name: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "processes::processes_wait_their_turn_and_a_killed_one_frees_its_ipu"]);
        command.envs(system.variables()).env("POPTORCH_WAIT_FOR_IPU", "1").env("POPART_TEST_NAME", name);
        command.env(ROLE, system.path(name)).env_remove("PYTEST_CURRENT_TEST");
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }

    /// What the process does. It makes the file `waiting` if it has to wait.
    fn hold(waiting: String) {
        let warnings = Warnings::default();
        let heard = warnings.clone();
        std::thread::spawn(move || {
            wait_until(|| heard.text().contains("waiting for a device"));
            fs::write(waiting, "").unwrap();
        });
        let options = Options::default().with_device(DeviceKind::Ipu).with_threads(1);
        let _device = warnings.during(|| Device::open(&options)).unwrap();
        io::read_to_string(io::stdin()).unwrap();
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn processes_wait_their_turn_and_a_killed_one_frees_its_ipu() {
    if let Ok(waiting) = env::var(ROLE) {
        return Holder::hold(waiting);
    }
    let system = System::new(2);
    let manager = system.manager("");
    let attaches = |name: &str, id: usize| {
        wait_until(|| system.log().contains(&format!("test:{name}, event:attach, ipus:[{id}]")));
    };
    let mut first = Holder::start(&system, "first");
    attaches("first", 0);
    let second = Holder::start(&system, "second");
    attaches("second", 1);
    assert!(matches!(manager.acquire(&Request::ipus(1)), Err(DeviceError::Busy { .. })));

    let third = Holder::start(&system, "third");
    wait_until(|| system.path("third").exists());
    assert!(!system.log().contains("test:third, event:attach"));
    drop(second);
    attaches("third", 1);
    assert!(!system.log().contains("detach"), "the second had no chance to detach");

    drop(first.0.stdin.take());
    assert!(first.0.wait().unwrap().success());
    assert!(system.log().contains("test:first, event:detach-on-destruct, ipus:[0]"));
    assert!(manager.try_acquire(&Request::ipus(2)).unwrap().is_none());
    drop(third);
    assert!(manager.acquire(&Request::ipus(2)).unwrap().is_attached());
}

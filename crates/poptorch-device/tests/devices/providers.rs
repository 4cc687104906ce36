//! A driver's side: providers that are not built in.

use std::sync::{Arc, Mutex, Weak};

use poptorch_device::{
    Attachment, Description, DeviceError, DeviceKind, DeviceManager, Environment, IpuTarget, Provider, Request,
    SyncPattern,
};

use crate::{assert_says, manager, open};

/// Drives one IPU.
#[derive(Debug)]
struct Driver(Description, Mutex<Weak<()>>);

#[derive(Debug)]
struct Hold {
    _alive: Arc<()>,
}

fn driver(id: usize, version: &str) -> Driver {
    Driver(Description::hardware(id, vec![id], IpuTarget::named(version).unwrap()), Mutex::default())
}

impl Provider for Driver {
    fn enumerate(&self) -> Result<Vec<Description>, DeviceError> {
        Ok(vec![self.0.clone()])
    }

    fn try_attach(&self, _: &Description) -> Result<Option<Box<dyn Attachment>>, DeviceError> {
        let mut holder = self.1.lock().unwrap();
        Ok((holder.strong_count() == 0).then(|| {
            let alive = Arc::new(());
            *holder = Arc::downgrade(&alive);
            Box::new(Hold { _alive: alive }) as _
        }))
    }
}

impl Attachment for Hold {
    fn driver_version(&self) -> String {
        "1.2.3".into()
    }
}

#[test]
fn lists_are_joined_and_the_first_answer_wins() {
    let manager = DeviceManager::without_providers(Environment::fixed([]));
    [driver(7, "ipu1"), driver(7, "bow"), driver(2, "ipu21")].into_iter().for_each(|one| manager.register(one));
    let listed: Vec<_> = manager.devices().unwrap().iter().map(|device| device.description().id()).collect();
    assert_eq!(listed, [7, 7, 2]);
    let device = manager.acquire(&Request::id(7)).unwrap();
    assert_eq!([device.to_string(), device.version()], ["ipu 7 (1 x ipu1, 1216 tiles)", "1.2.3"]);
    assert_eq!(device.is_in_use(), Ok(None));
    assert_eq!(manager.acquire(&Request::ipus(1)).unwrap().to_string(), "ipu 7 (1 x bow, 1472 tiles)");
    assert_says(manager.create_host_device(DeviceKind::Cpu, &[], SyncPattern::Full), "no provider makes");
}

#[test]
fn a_session_never_moves_to_an_ipu_with_other_figures() {
    let manager = manager("");
    [driver(0, "ipu2"), driver(1, "ipu1"), driver(2, "ipu2")].into_iter().for_each(|one| manager.register(one));
    let mut device = open(&manager, "device=ipu").unwrap();
    device.detach().unwrap();
    let _first = manager.acquire(&Request::id(0)).unwrap();
    device.attach().unwrap();
    assert_eq!(device.description().id(), 2);
    assert_eq!(open(&manager, "device=ipu").unwrap().ipu_target().unwrap().name(), "ipu1");
}
